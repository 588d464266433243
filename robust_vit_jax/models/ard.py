"""Attention Random Dropping: a layer's value as ever, and no gradient through it."""

from typing import Any

import jax
import jax.numpy as jnp

from robust_vit_jax.models.attention import Attention


def call_with_ard(layer: Attention, drop: jax.Array | None, *inputs: Any) -> jax.Array:
    """`layer(*inputs)`, with no gradient where `drop` is true. A CPU does not even compute it.

    Only the backward pass branches: a branch that JAX differentiated would copy the weights. In an
    attack, `jax.jit` removes the weights' gradient, and all that is stored for it.
    """
    if drop is None:
        return jnp.asarray(layer(*inputs))
    if layer.arithmetic.for_accelerator:  # At a branch, a GPU would wait for its host.
        value = layer(*inputs)
        return jnp.where(drop, jax.lax.stop_gradient(value), value)
    unbound, variables = layer.unbind()

    def forward(drop: jax.Array, *arguments: Any) -> tuple[Any, Any]:
        value, pull_back = jax.vjp(unbound.apply, *arguments)
        return value, (drop, pull_back)

    call = jax.custom_vjp(lambda drop, *arguments: unbound.apply(*arguments))
    call.defvjp(forward, _backward)
    return jnp.asarray(call(drop, variables, *inputs))


def _backward(kept: Any, cotangent: jax.Array) -> tuple[Any, ...]:
    drop, pull_back = kept

    def nothing(cotangent: jax.Array) -> Any:
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(pull_back, cotangent))

    return None, *jax.lax.cond(drop, nothing, pull_back, cotangent)
