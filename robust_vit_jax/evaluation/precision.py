"""The precision of the attacks' passes. Every verdict is in float32 whatever it is."""

from typing import TypeGuard

import jax
import numpy as np
from jax.sharding import Mesh

from robust_vit_jax.attacks.callbacks import module_errors
from robust_vit_jax.attacks.gradient_masking import check_independent, is_randomized
from robust_vit_jax.attacks.inputs import Model, as_victim, examined
from robust_vit_jax.attacks.protocol import Victim
from robust_vit_jax.attacks.pytorch import TorchModel
from robust_vit_jax.errors import unknown
from robust_vit_jax.models.arithmetic import PRECISIONS
from robust_vit_jax.models.classifier import Classifier, with_rounded_kernels
from robust_vit_jax.models.custom import Custom
from robust_vit_jax.models.tuning import for_devices, verified
from robust_vit_jax.runtime.devices import fastest_precision, platform_of

CHOICES = ("auto", *PRECISIONS)
_round_kernels = jax.jit(with_rounded_kernels)


def chosen_precision(precision: str, model: Model | None, mesh: Mesh) -> str:
    """Resolves `auto`: bfloat16 if the model is on an accelerator that has it, or else float32."""
    if precision not in CHOICES:
        raise unknown("precision", str(precision), CHOICES)
    if precision != "auto":
        return precision
    if isinstance(model, TorchModel):
        return "bfloat16" if model.has_tensor_cores else "float32"
    return "float32" if platform_of(mesh) == "cpu" else fastest_precision()


def checked_model(model: Model, victim: Victim, images: np.ndarray) -> Model:
    """Refuses a user's model that mixes the images of a batch, and widens a 16-bit module."""
    with module_errors():
        if not (isinstance(model, Classifier) or is_randomized(victim, images)):
            check_independent(victim, images[0])
    return model.in_float32(images.shape[1:]) if isinstance(model, TorchModel) else model


def exact_victim(model: Model, images: np.ndarray) -> Victim:
    """Returns the model in float32, as far as that is ours to choose, for such images."""
    if isinstance(model, Classifier):
        return as_victim(model.with_precision("float32"))
    return examined(model, images)[0]


def rounded_victim(model: Model, exact: Victim, mesh: Mesh, size: int) -> Victim:
    """Returns the victim `exact` of that model for passes in bfloat16, on batches of that size."""
    if isinstance(model, TorchModel):
        return exact.replace(model=model.victim(rounded=True).model, rounded=True)
    if is_built_in(model):
        # A CPU takes the accelerator's layout too, so that it shows what an accelerator would.
        network = for_devices(model.network, mesh, "bfloat16", "accelerator")
        model = _round_kernels(model.replace(network=verified(network, size // mesh.size)))
    return exact.replace(
        model=model if isinstance(model, Classifier) else exact.model, rounded=True
    )


def is_built_in(model: Model) -> TypeGuard[Classifier]:
    """Checks for one of this package's networks, which has none of a user's code in it."""
    return isinstance(model, Classifier) and not isinstance(model.network, Custom)
