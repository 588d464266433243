"""Matrix products, in the precision and layout that a network is given.

Neither setting changes a parameter, and they change results by rounding only. Sums are always
accumulated in float32.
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
_Types = tuple[Any, Any, Any]
_Pair = tuple[jax.Array, jax.Array]


@dataclasses.dataclass(frozen=True)
class Arithmetic:
    """The settings that tell each layer how to compute.

    Attributes:
        precision: the type of the operands of matmuls and convolutions.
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
    def activations(self) -> str:
        """The type of the arrays that one layer passes to the next."""
        return self.precision if self.for_accelerator else "float32"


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
    if arithmetic.precision == "float32":
        # By default, GPUs and TPUs round float32 operands.
        return jnp.einsum(subscripts, a, b, precision=jax.lax.Precision.HIGHEST)
    return _mixed_matmul(subscripts, (a.dtype, b.dtype, arithmetic.activations), a, b)


def _bfloat16_einsum(subscripts: str, a: jax.Array, b: jax.Array, result_type: Any) -> jax.Array:
    a, b = a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)
    return jnp.einsum(subscripts, a, b, preferred_element_type=result_type)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _mixed_matmul(subscripts: str, types: _Types, a: jax.Array, b: jax.Array) -> jax.Array:
    """Computes an einsum in bfloat16. `types` are the dtypes of a, b and the result.

    It has a custom derivative because JAX's would multiply by a float32 cotangent, which is off the
    fast path, and would round the gradient of a float32 operand to bfloat16.
    """
    return _bfloat16_einsum(subscripts, a, b, types[2])


def _forward(subscripts: str, types: _Types, a: jax.Array, b: jax.Array) -> tuple[jax.Array, _Pair]:
    return _bfloat16_einsum(subscripts, a, b, types[2]), (a.astype(jnp.bfloat16), b)


def _backward(subscripts: str, types: _Types, operands: _Pair, cotangent: jax.Array) -> _Pair:
    a, b = operands
    left, right, out = subscripts.replace("->", ",").split(",")
    of_a = _bfloat16_einsum(f"{out},{right}->{left}", cotangent, b, types[0])
    if types[2] == "float32" and subscripts == "ni,io->no" and a.shape[1] % 2 == 0:
        # A CPU's bfloat16 kernel, which is four times as fast, takes no transposed left operand.
        # XLA would fold a plain transpose back into the product, but not one of three axes.
        a, left = a.reshape(len(a), 2, -1).transpose(1, 2, 0).reshape(-1, len(a)), "in"
    return of_a, _bfloat16_einsum(f"{left},{out}->{right}", a, cotangent, types[1])


_mixed_matmul.defvjp(_forward, _backward)
