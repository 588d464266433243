"""Tries a network's fused attention on the device at hand, before anything is trained with it."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from robust_vit_jax.errors import first_line
from robust_vit_jax.models.arithmetic import Arithmetic
from robust_vit_jax.models.attention import plain_attention
from robust_vit_jax.models.fused_attention import Attend
from robust_vit_jax.models.network import Network, variable_shapes

# Of each array's length. Rounding to bfloat16 explains less than a hundredth.
TOLERANCE = 0.03
_RESULTS = ("output", "gradient of q", "gradient of k", "gradient of v", "gradient of the bias")


class _Call(NamedTuple):
    shape: tuple[int, ...]  # of q, k and v
    bias_shape: tuple[int, ...] | None
    scale: float
    length: int


def attention_fault(network: Network, attend: Attend, batch_size: int) -> str | None:
    """Why `attend` must not be used for that network and batch, or None if it may be."""
    for call in _calls(network, batch_size):
        try:
            errors = jax.device_get(_errors(attend, call))
        except Exception as error:  # From JAX, XLA or cuDNN: they share no class.
            return f"it fails for inputs of {call.shape} ({first_line(error)[:200]})"
        for name, found in zip(_RESULTS, errors, strict=False):
            if not found < TOLERANCE:
                size = f"is off by {found:.0%}" if np.isfinite(found) else "is not finite"
                return f"its {name} {size} for inputs of {call.shape}"
    return None


def _calls(network: Network, batch_size: int) -> list[_Call]:
    """The different calls that the network makes of a fused attention."""
    calls: dict[_Call, None] = {}

    def note(q: jax.Array, k: Any, v: Any, bias: Any, *, scale: float, length: int) -> jax.Array:
        calls[_Call(q.shape, None if bias is None else bias.shape, scale, length)] = None
        return q

    noting = network.clone(arithmetic=dataclasses.replace(network.arithmetic, fused_attention=note))
    side = network.image_size
    images = jax.ShapeDtypeStruct((batch_size, side, side, network.channels), jnp.float32)
    jax.eval_shape(noting.apply, variable_shapes(network.clone(arithmetic=Arithmetic())), images)
    return list(calls)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _errors(attend: Attend, call: _Call) -> list[jax.Array]:
    """Against plain attention in float32, on random inputs, for each of `_RESULTS`."""
    keys = jax.random.split(jax.random.key(0), 6)
    # Two images are compared, since the plain scores of a whole batch might not fit.
    real = np.array([0, call.shape[0] - 1]), slice(call.length)
    q, k, v, cotangent = (jax.random.normal(key, call.shape, jnp.bfloat16) for key in keys[:4])
    # Large, so that attending to padding would show even beside many real tokens.
    v = v.at[:, call.length :].multiply(call.length)
    bias = None
    if call.bias_shape:
        apart = jax.random.bernoulli(keys[4], 0.3, call.bias_shape)  # As across a Swin's seam.
        apart &= ~jnp.eye(call.length, dtype=bool)
        bias = jnp.where(apart, -100.0, jax.random.normal(keys[5], call.bias_shape))

    def fused(*inputs: Any) -> jax.Array:
        return attend(*inputs, scale=call.scale, length=call.length)[real]

    def plain(q: jax.Array, k: jax.Array, v: jax.Array, bias: Any) -> jax.Array:
        q, k, v = (x[real].astype(jnp.float32) for x in (q, k, v))
        return plain_attention(q, k, v, bias, call.scale, Arithmetic())

    def results(function: Any) -> list[jax.Array]:
        output, pull_back = jax.vjp(function, q, k, v, bias)
        found = output, pull_back(cotangent[real].astype(output.dtype))
        return [x.astype(jnp.float32).ravel() for x in jax.tree.leaves(found)]

    return [
        jnp.linalg.norm(found - expected) / jnp.maximum(jnp.linalg.norm(expected), 1e-3)
        for found, expected in zip(results(fused), results(plain), strict=True)
    ]
