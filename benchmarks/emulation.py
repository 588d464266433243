"""Rounds a product on a CPU as a GPU would, wherever an attack does not ask for float32.

Each emulation is the coarsest that the hardware has. TF32 cuts its operands off and does not round
them. float16 rounds the results too, as autocast does, and has no subnormal numbers here.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

Product = Callable[[jax.Array, jax.Array], jax.Array]


def in_force(precision: str) -> str:
    """Returns that precision while an attack lets JAX round, and float32 at any other time."""
    return "float32" if jax.config.jax_default_matmul_precision in (None, "highest") else precision


def emulated(product: Product, precision: str, x: jax.Array, weights: jax.Array) -> jax.Array:
    """Computes `product(x, weights)`, and its gradient of x, in that precision."""
    if precision == "tensorfloat32":
        return _passing(_same, _cut_off, product(_passing(_cut_off, _same, x), _cut_off(weights)))
    if precision == "float16":
        both_ways = functools.partial(_passing, _to_float16, _to_float16)
        return both_ways(product(both_ways(x), _to_float16(weights)))
    return product(x, weights)


def _same(x: jax.Array) -> jax.Array:
    return x


def _cut_off(x: jax.Array) -> jax.Array:
    """Keeps 10 of the 23 bits of the mantissa."""
    return (x.view(jnp.uint32) & jnp.uint32(0xFFFFE000)).view(jnp.float32)


def _to_float16(x: jax.Array) -> jax.Array:
    return jax.lax.reduce_precision(x, exponent_bits=5, mantissa_bits=10)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _passing(forward: Callable, backward: Callable, x: jax.Array) -> jax.Array:
    return forward(x)


_passing.defvjp(lambda forward, _, x: (forward(x), None), lambda _, back, __, g: (back(g),))
