"""Matrix products, in the precision and layout that a network is given.

Neither setting changes a parameter, and they change results by rounding only. Sums are always
accumulated in float32.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from robust_vit_jax.models.fused_attention import Attend

PRECISIONS = ("float32", "bfloat16")
LAYOUTS = ("cpu", "accelerator")
_Pair = tuple[jax.Array, jax.Array]


@dataclasses.dataclass(frozen=True)
class Arithmetic:
    """The settings that tell each layer how to compute.

    Attributes:
        precision: that of the operands of matmuls and convolutions. Besides `PRECISIONS`, attacks
            use `float16`, and `tensorfloat32`, which lets tensor cores round float32 arrays.
        layout: `cpu` or `accelerator`. A CPU is limited by its cache, and an accelerator by its
            memory bandwidth. So `accelerator` keeps activations in `precision` too, unrolls the
            blocks and never branches.
        fused_attention: a kernel that replaces the plain attention wherever it can.
    """

    precision: str = "float32"
    layout: str = "cpu"
    fused_attention: Attend | None = None

    @property
    def for_accelerator(self) -> bool:
        return self.layout == "accelerator"

    @property
    def operands(self) -> str:
        """The type of the arrays that matmuls and convolutions are given."""
        return "float32" if self.precision == "tensorfloat32" else self.precision

    @property
    def activations(self) -> str:
        """The type of the arrays that one layer passes to the next."""
        return self.operands if self.for_accelerator else "float32"


def in_float32(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Makes `function(x, ...)` compute on x in float32, and return its result in the type of x.

    The backward pass recomputes from the original x, so that no float32 activation is stored.
    """

    @functools.wraps(function)
    def call(x: jax.Array, *others: Any) -> jax.Array:
        def widened(x: jax.Array, *others: Any) -> jax.Array:
            return function(x.astype(jnp.float32), *others).astype(x.dtype)

        return (function if x.dtype == jnp.float32 else jax.checkpoint(widened))(x, *others)

    return call


def matmul(subscripts: str, a: jax.Array, b: jax.Array, arithmetic: Arithmetic) -> jax.Array:
    """Computes an einsum of two operands. Each index must occur in two or more of the terms."""
    if arithmetic.operands == "float32":
        # By default, GPUs and TPUs round float32 operands.
        return jnp.einsum(subscripts, a, b, precision=arithmetic.precision)
    types = _Types(a.dtype, b.dtype, arithmetic.activations, arithmetic.operands)
    return _mixed_matmul(subscripts, types, a, b)


class _Types(NamedTuple):
    """The dtypes of a, of b and of their product, and the one that operands are rounded to."""

    a: Any
    b: Any
    result: Any
    rounded: str

    def einsum(self, subscripts: str, a: jax.Array, b: jax.Array, result: Any) -> jax.Array:
        a, b = a.astype(self.rounded), b.astype(self.rounded)
        return jnp.einsum(subscripts, a, b, preferred_element_type=result)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _mixed_matmul(subscripts: str, types: _Types, a: jax.Array, b: jax.Array) -> jax.Array:
    """Computes an einsum in 16 bits.

    It has a custom derivative because JAX's would multiply by a float32 cotangent, which is off the
    fast path, and would round the gradient of a float32 operand.
    """
    return types.einsum(subscripts, a, b, types.result)


def _forward(subscripts: str, types: _Types, a: jax.Array, b: jax.Array) -> tuple[jax.Array, _Pair]:
    return types.einsum(subscripts, a, b, types.result), (a.astype(types.rounded), b)


def _backward(subscripts: str, types: _Types, operands: _Pair, cotangent: jax.Array) -> _Pair:
    a, b = operands
    left, right, out = subscripts.replace("->", ",").split(",")
    of_a = types.einsum(f"{out},{right}->{left}", cotangent, b, types.a)
    if types.result == "float32" and subscripts == "ni,io->no" and a.shape[1] % 2 == 0:
        # A CPU's bfloat16 kernel, which is four times as fast, takes no transposed left operand.
        # XLA would fold a plain transpose back into the product, but not one of three axes.
        a, left = a.reshape(len(a), 2, -1).transpose(1, 2, 0).reshape(-1, len(a)), "in"
    return of_a, types.einsum(f"{left},{out}->{right}", a, cotangent, types.b)


_mixed_matmul.defvjp(_forward, _backward)
