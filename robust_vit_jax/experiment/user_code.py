"""What a user plugs in from Python: a Flax module, its weights and an objective."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from robust_vit_jax.config.keys import KEYS
from robust_vit_jax.config.resolve import flatten, resolve
from robust_vit_jax.errors import UserError, first_line
from robust_vit_jax.models.classifier import Classifier, TrainingMode
from robust_vit_jax.models.custom import CUSTOM, describe_module
from robust_vit_jax.models.naming import digest, stable_name
from robust_vit_jax.models.network import is_kernel
from robust_vit_jax.training.objectives import UserLoss


@dataclasses.dataclass(frozen=True)
class UserCode:
    """The arguments of `train` of the same names."""

    module: Any = None
    variables: Any = None
    objective: UserLoss | None = None

    def recorded_in(self, config: Any) -> ConfigDict:
        """The config with their names, so that a run without them is another experiment."""
        keys: dict[str, Any] = {}
        if self.module is not None:
            if pretrained := flatten(config).get("model.pretrained"):
                raise UserError(
                    f"model.pretrained={pretrained} cannot be loaded into a module of your own. "
                    "Empty it, and give the module's weights as variables."
                )
            keys = {name: key.default for name, key in KEYS.items() if name.startswith("model.")}
            start = "" if self.variables is None else f" with variables {digest(self.variables)}"
            keys |= {"model.name": CUSTOM, "model.module": describe_module(self.module) + start}
        elif self.variables is not None:
            raise UserError("variables are those of a module of your own. Give module too.")
        if self.objective is not None:
            if not callable(self.objective):
                raise UserError(
                    f"objective is {self.objective!r}. Give a function, or set config.method."
                )
            keys["objective"] = stable_name(self.objective)
        return resolve(config, keys)

    def check_given(self, config: ConfigDict) -> None:
        for argument, named in (("module", config.model.module), ("objective", config.objective)):
            if named and getattr(self, argument) is None:
                raise UserError(
                    f"This experiment trains with the {argument} {named}, which was given in "
                    f"Python. Pass it as {argument}= to rv.train again."
                )

    def check_fit(self, config: ConfigDict, model: Classifier) -> None:
        """Refuses what could not train as the config says."""
        decays = config.optimizer.name == "adamw" and config.optimizer.weight_decay
        has_kernel = any(is_kernel(path) for path, _ in jax.tree.leaves_with_path(model.params))
        if (decays or config.awp.gamma) and not has_kernel:
            key = "optimizer.weight_decay" if decays else "awp.gamma"
            raise UserError(
                f"{key} acts on arrays named kernel, and the module has none. Rename its weight "
                f"matrices, or set {key}=0."
            )
        if (objective := self.objective) is None:
            return

        def call(model: Classifier) -> Any:
            images, targets = jnp.zeros((3, *model.input_shape)), jnp.zeros((3, model.num_classes))
            train = TrainingMode(model, jax.random.key(0))
            return objective(train, images, images, targets), train.model.batch_stats

        form = (
            "It must take (model, images, adversarial, targets), and return the loss of each "
            "example and the logits of the adversarial images."
        )
        try:
            found = jax.tree.map(jnp.shape, jax.eval_shape(call, model)[0])
        except Exception as error:
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise UserError(f"The objective {config.objective} fails ({cause}). {form}") from error
        if found != ((3,), (3, model.num_classes)):
            raise UserError(
                f"The objective {config.objective} gives shapes {found} for 3 images. {form}"
            )


NO_USER_CODE = UserCode()
