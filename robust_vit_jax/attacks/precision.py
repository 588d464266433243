"""The precision of the attacks' passes. Every verdict is in float32 whatever it is."""

import functools
from collections.abc import Callable

import jax
from jax.sharding import Mesh

from robust_vit_jax.attacks.gradient_scaling import with_scaled_gradient
from robust_vit_jax.attacks.inputs import Model
from robust_vit_jax.attacks.protocol import PRECISIONS, Victim
from robust_vit_jax.attacks.pytorch import TorchModel
from robust_vit_jax.attacks.stages import Stage
from robust_vit_jax.errors import unknown
from robust_vit_jax.runtime.devices import has_tensor_cores, platform_of

CHOICES = ("auto", *PRECISIONS)


def chosen_precision(precision: str, model: Model | None, mesh: Mesh) -> str:
    """Resolves `auto`: the fastest precision on the model's device that keeps TF32's 11 bits.

    Without a model, it is that for this package's networks.
    """
    if precision not in CHOICES:
        raise unknown("precision", str(precision), CHOICES)
    if precision != "auto":
        return precision
    if isinstance(model, TorchModel):
        return "float16" if model.has_tensor_cores else "float32"
    if has_tensor_cores(mesh) and (model is None or _own_rounding(model)):
        return "float16"
    # JAX takes this to mean three passes on a TPU, and float32 on a GPU that has no TF32.
    return "float32" if platform_of(mesh) == "cpu" else "tensorfloat32"


def victims_by_stage(
    model: Model, exact: Victim, precision: str, mesh: Mesh, shape: tuple[int, ...]
) -> Callable[[Stage], Victim]:
    """Returns a function that gives each stage its `rounded_victim`, and builds each only once."""
    build = functools.cache(lambda name: rounded_victim(model, exact, name, mesh, shape))
    return lambda stage: build(stage.precision(precision, isinstance(model, TorchModel)))


def rounded_victim(
    model: Model, exact: Victim, precision: str, mesh: Mesh, shape: tuple[int, ...]
) -> Victim:
    """Returns the victim `exact` of that model in a precision, for batches of that shape."""
    # The outputs of a model that needs a repair may not show how near to success a run came.
    if precision == "float32" or exact.repair:
        return exact
    if rounding := _own_rounding(model):
        return in_precision(exact, rounding(precision, mesh, shape[0] // mesh.size), precision)
    if isinstance(model, TorchModel):
        precision = precision if model.runs_in(precision, shape[1:]) else "tensorfloat32"
        return in_precision(exact, model.victim(precision).model, precision)
    return exact.replace(precision="tensorfloat32" if precision == "float16" else precision)


def in_precision(victim: Victim, model: Model, precision: str) -> Victim:
    """Returns the victim with `model`, which computes in that precision, in place of its own."""
    if precision == "float16":
        model = jax.tree_util.Partial(with_scaled_gradient, model)
    return victim.replace(model=model, precision=precision)


def _own_rounding(model: Model) -> Callable[[str, Mesh, int], Model] | None:
    """Returns the function with which one of this package's networks changes its precision."""
    return getattr(model, "_for_attacks", None)
