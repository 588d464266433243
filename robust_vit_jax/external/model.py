"""The record of a model that runs in another library."""

import dataclasses
from collections.abc import Callable

from robust_vit_jax.attacks.inputs import Model
from robust_vit_jax.models.preprocessing import Normalization
from robust_vit_jax.weights.inputs import Inputs


@dataclasses.dataclass(frozen=True)
class External:
    """A model that is none of our networks, and all that it states about itself.

    Attributes:
        name: for the report, such as `mobilenetv3_large_100 (timm)`. It holds no path.
        parameters: their number, or 0 if that is unknown.
        digest: a hash of the weights, in the form of `model_digest`, or empty if they are unknown.
        channels: those of its images, if it states them.
        build: from the normalisation, returns the model of NHWC pixels in [0, 1].
        oblong: the height and the width of its images, if those are fixed and differ.
    """

    name: str
    parameters: int
    digest: str
    inputs: Inputs
    channels: int | None
    build: Callable[[Normalization], Model]
    oblong: tuple[int, int] | None = None
