"""The code that a user passes in from Python: a Flax module, its weights and an objective."""

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from robust_vit_jax.config.keys import KEYS
from robust_vit_jax.config.resolve import Config, flatten
from robust_vit_jax.errors import UserError, first_line
from robust_vit_jax.experiment.objective_trace import is_same_objective, objective_trace
from robust_vit_jax.models.classifier import Classifier, TrainingMode
from robust_vit_jax.models.custom import CUSTOM, Custom, describe_module
from robust_vit_jax.models.naming import digest, stable_name
from robust_vit_jax.models.network import is_kernel
from robust_vit_jax.models.traces import module_trace
from robust_vit_jax.training.objectives import UserLoss

if TYPE_CHECKING:  # Importing Orbax takes seconds.
    from robust_vit_jax.runs.checkpoints import Checkpoint


@dataclasses.dataclass(frozen=True)
class UserCode:
    """The arguments `module`, `variables` and `objective` of `train`."""

    module: Any = None
    variables: Any = None
    objective: UserLoss | None = None

    def config_keys(self, config: Config) -> dict[str, Any]:
        """Returns the keys that name the code in the config, and so identify the experiment."""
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
            raise UserError("variables are the weights of a module of your own. Give module too.")
        if self.objective is not None:
            if not callable(self.objective):
                raise UserError(
                    f"objective is {self.objective!r}. Give a function, or set config.method."
                )
            keys["objective"] = stable_name(self.objective)
        return keys

    def check_given(self, config: ConfigDict) -> None:
        """Checks that the module and the objective that the config names have been passed in."""
        for argument, named in (("module", config.model.module), ("objective", config.objective)):
            if named and getattr(self, argument) is None:
                raise UserError(
                    f"This experiment trains with the {argument} {named}, which was given in "
                    f"Python. Pass it as {argument}= to rv.train again."
                )

    def check_trainable(self, config: ConfigDict, model: Classifier) -> None:
        """Checks that weight decay and AWP have kernels to act on, and that the objective works."""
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

        signature = (
            "It must take (model, images, adversarial, targets), and return the loss of each "
            "example and the logits of the adversarial images."
        )
        try:
            found = jax.tree.map(jnp.shape, jax.eval_shape(call, model)[0])
        except Exception as error:
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise UserError(
                f"The objective {config.objective} fails ({cause}). {signature}"
            ) from error
        if found != ((3,), (3, model.num_classes)):
            raise UserError(
                f"The objective {config.objective} gives shapes {found} for 3 images. {signature}"
            )

    def check_frozen(self, config: ConfigDict, model: Classifier) -> None:
        """Refuses to freeze a layer of the user's module whose statistics would go on changing."""
        before = model.batch_stats.get("module", {})
        if not (frozen := [name for name in config.optimizer.freeze if name in before]):
            return
        images = np.random.default_rng(0).random((3, *model.input_shape), np.float32)
        after = model.in_training(images, key=jax.random.key(0))[1].batch_stats["module"]
        for name in frozen:
            if digest(before[name]) != digest(after[name]):
                raise UserError(
                    f"optimizer.freeze cannot keep the batch statistics of {name} in a module of "
                    "your own. Give its BatchNorm use_running_average=True, or do not freeze it."
                )

    def identify(self, model: Classifier, last: "Checkpoint | None") -> dict[str, Any]:
        """Returns a checkpoint's `user_code`, and refuses an objective that `last` did not have."""
        record: dict[str, Any] = {}
        if isinstance(model.network, Custom):  # Reading the checkpoint has compared this.
            record["module"] = module_trace(model.network)
        if self.objective is not None:
            found = record["objective"] = objective_trace(self.objective, model)
            if last and not is_same_objective(found, last.user_code.get("objective", found)):
                raise UserError(
                    f"The objective {stable_name(self.objective)} has been edited since this run "
                    "was trained: its code, or a value or a function that it uses. Restore it, or "
                    "train in another work directory, which may start from this one's weights."
                )
        return record


NO_USER_CODE = UserCode()
