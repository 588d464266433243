"""How a network computes. That changes none of its parameters, and its results by rounding only."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from robust_vit_jax.models.fused_attention import Attend

PRECISIONS = ("float32", "bfloat16")
LAYOUTS = ("cpu", "accelerator")


@dataclasses.dataclass(frozen=True)
class Arithmetic:
    """What each layer is told.

    Attributes:
        precision: of the operands of matmuls and convolutions.
        layout: a CPU is short of cache, and an accelerator of memory bandwidth. So `accelerator`
            keeps activations in that precision too, unrolls the blocks and never branches.
        fused_attention: takes the place of the plain attention where it can.
    """

    precision: str = "float32"
    layout: str = "cpu"
    fused_attention: Attend | None = None

    @property
    def for_accelerator(self) -> bool:
        return self.layout == "accelerator"

    @property
    def activations(self) -> str:
        """The type of what one layer hands to the next."""
        return self.precision if self.for_accelerator else "float32"


def in_float32(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """`function(x, ...)` with x widened to float32, and its result in the type of x.

    The backward pass starts again from the narrow x, so that nothing wide is stored for it.
    """

    @functools.wraps(function)
    def call(x: jax.Array, *others: Any) -> jax.Array:
        def widened(x: jax.Array, *others: Any) -> jax.Array:
            return function(x.astype(jnp.float32), *others).astype(x.dtype)

        return (function if x.dtype == jnp.float32 else jax.checkpoint(widened))(x, *others)

    return call
