"""The precision and layout in which a network computes, and its matrix products and convolutions.

These change no parameter, and change results by rounding only. Sums are always in float32.
"""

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


def matmul(subscripts: str, a: jax.Array, b: jax.Array, arithmetic: Arithmetic) -> jax.Array:
    """A two-operand einsum in which each index occurs in at least two of the three terms."""
    if arithmetic.precision == "float32":
        # By default GPUs and TPUs round float32 operands.
        return jnp.einsum(subscripts, a, b, precision=jax.lax.Precision.HIGHEST)
    return _mixed(subscripts, (a.dtype, b.dtype, arithmetic.activations), a, b)


def convolve(x: jax.Array, kernel: jax.Array, stride: int, arithmetic: Arithmetic) -> jax.Array:
    """x[batch, h, w, in] with kernel[size, size, in, out], padded by size // 2 on every side."""
    as_matmul = functools.partial(_convolve_by_matmul, stride=stride, arithmetic=arithmetic)
    native = functools.partial(_convolve_natively, stride=stride, arithmetic=arithmetic)
    if len(kernel) != 3:
        return (as_matmul if len(kernel) == 1 else native)(x, kernel)
    # On a CPU, XLA's convolutions run at a fraction of its matmuls' speed, their gradients most.
    return jnp.asarray(jax.lax.platform_dependent(x, kernel, cpu=as_matmul, default=native))


def _taps(x: jax.Array, size: int, stride: int) -> list[jax.Array]:
    """What each place in a sliding window sees of x[batch, h, w, c], after zero padding."""
    _, height, width, _ = x.shape
    x = jnp.pad(x, ((0, 0), (size // 2,) * 2, (size // 2,) * 2, (0, 0)))
    rows = [jax.lax.slice_in_dim(x, top, top + height, stride, 1) for top in range(size)]
    return [
        jax.lax.slice_in_dim(r, left, left + width, stride, 2) for r in rows for left in range(size)
    ]


def _convolve_by_matmul(
    x: jax.Array, kernel: jax.Array, stride: int, arithmetic: Arithmetic
) -> jax.Array:
    patches = jnp.concatenate(_taps(x, len(kernel), stride), axis=-1)
    flat = patches.reshape(-1, patches.shape[-1]), kernel.reshape(-1, kernel.shape[-1])
    return matmul("ni,io->no", *flat, arithmetic).reshape(*patches.shape[:-1], -1)


def _convolve_natively(
    x: jax.Array, kernel: jax.Array, stride: int, arithmetic: Arithmetic
) -> jax.Array:
    size, precision = len(kernel), arithmetic.precision
    # The result is rounded too: JAX cannot differentiate a convolution of mixed types.
    return jax.lax.conv_general_dilated(
        x.astype(precision),
        kernel.astype(precision),
        (stride, stride),
        [(size // 2, size // 2)] * 2,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        precision=jax.lax.Precision.HIGHEST if precision == "float32" else None,
    ).astype(arithmetic.activations)


def _rounded(subscripts: str, a: jax.Array, b: jax.Array, result: Any) -> jax.Array:
    a, b = a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)
    return jnp.einsum(subscripts, a, b, preferred_element_type=result)


# JAX's own derivative would multiply by a float32 cotangent, off the fast path, and would round
# the gradient of a float32 operand to bfloat16. `types` are those of a, b and the result.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _mixed(subscripts: str, types: tuple[Any, ...], a: jax.Array, b: jax.Array) -> jax.Array:
    return _rounded(subscripts, a, b, types[2])


def _forward(
    subscripts: str, types: tuple[Any, ...], a: jax.Array, b: jax.Array
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    return _rounded(subscripts, a, b, types[2]), (a.astype(jnp.bfloat16), b)


def _backward(
    subscripts: str,
    types: tuple[Any, ...],
    operands: tuple[jax.Array, jax.Array],
    cotangent: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    a, b = operands
    left, right, out = subscripts.replace("->", ",").split(",")
    return (
        _rounded(f"{out},{right}->{left}", cotangent, b, types[0]),
        _rounded(f"{left},{out}->{right}", a, cotangent, types[1]),
    )


_mixed.defvjp(_forward, _backward)
