"""Matrix products and convolutions at a chosen precision, always accumulated in float32."""

import functools

import jax
import jax.numpy as jnp

PRECISIONS = ("float32", "bfloat16")


def matmul(subscripts: str, a: jax.Array, b: jax.Array, precision: str) -> jax.Array:
    """A two-operand einsum in which each index occurs in at least two of the three terms."""
    if precision == "float32":
        # By default GPUs and TPUs round float32 operands.
        return jnp.einsum(subscripts, a, b, precision=jax.lax.Precision.HIGHEST)
    return _mixed(subscripts, a, b)


def convolve(x: jax.Array, kernel: jax.Array, stride: int, precision: str) -> jax.Array:
    """x[batch, h, w, in] with kernel[size, size, in, out], padded by size // 2 on every side."""
    size = len(kernel)
    if size == 1:
        x = x[:, ::stride, ::stride]
        rows = matmul("ni,io->no", x.reshape(-1, x.shape[-1]), kernel[0, 0], precision)
        return rows.reshape(*x.shape[:-1], -1)
    # The result is rounded too: JAX cannot differentiate a convolution of mixed types.
    return jax.lax.conv_general_dilated(
        x.astype(precision),
        kernel.astype(precision),
        (stride, stride),
        [(size // 2, size // 2)] * 2,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        precision=jax.lax.Precision.HIGHEST if precision == "float32" else None,
    ).astype(jnp.float32)


def _rounded(subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
    a, b = a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)
    return jnp.einsum(subscripts, a, b, preferred_element_type=jnp.float32)


# JAX's own derivative would multiply by a float32 cotangent, off the fast path, and would round
# the resulting gradient to bfloat16.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _mixed(subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
    return _rounded(subscripts, a, b)


def _forward(
    subscripts: str, a: jax.Array, b: jax.Array
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    return _rounded(subscripts, a, b), (a.astype(jnp.bfloat16), b)


def _backward(
    subscripts: str, operands: tuple[jax.Array, jax.Array], cotangent: jax.Array
) -> tuple[jax.Array, jax.Array]:
    a, b = operands
    left, right, out = subscripts.replace("->", ",").split(",")
    return (
        _rounded(f"{out},{right}->{left}", cotangent, b),
        _rounded(f"{left},{out}->{right}", a, cotangent).astype(b.dtype),
    )


_mixed.defvjp(_forward, _backward)
