"""Attention Random Dropping (ARD), which keeps a layer's output and drops its gradient."""

from typing import Any

import jax
import jax.numpy as jnp

from robust_vit_jax.models.attention import Attention


def call_with_ard(layer: Attention, drop: jax.Array | None, *inputs: Any) -> jax.Array:
    """Returns `layer(*inputs)`, with no gradient through the layer if `drop` is true.

    The CPU layout does not even compute a dropped gradient. Only the backward pass branches,
    because a branch that JAX differentiated would copy the weights. In an attack, `jax.jit` removes
    the weights' gradient and everything that is stored for it.
    """
    if drop is None:
        return jnp.asarray(layer(*inputs))
    if layer.arithmetic.for_accelerator:  # A branch would make a GPU wait for its host.
        value = layer(*inputs)
        return jnp.where(drop, jax.lax.stop_gradient(value), value)
    unbound, variables = layer.unbind()

    def forward(drop: jax.Array, *arguments: Any) -> tuple[Any, Any]:
        value, pull_back = jax.vjp(unbound.apply, *arguments)
        return value, (drop, pull_back)

    call = jax.custom_vjp(lambda drop, *arguments: unbound.apply(*arguments))
    call.defvjp(forward, _backward)
    return jnp.asarray(call(drop, variables, *inputs))


def _backward(residuals: Any, cotangent: jax.Array) -> tuple[Any, ...]:
    drop, pull_back = residuals

    def zero_gradient(cotangent: jax.Array) -> Any:
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(pull_back, cotangent))

    return None, *jax.lax.cond(drop, zero_gradient, pull_back, cotangent)
