"""Checks a network's fused attention on the current device, before it is used."""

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

# This limits each array's relative L2 error. Rounding to bfloat16 explains less than 0.01.
TOLERANCE = 0.03
_LOW_SCORE = -120.0
_OF_INPUTS = ("gradient of q", "gradient of k", "gradient of v")
# An attack, which wants no gradient of the bias, gets the others from another kernel.
_RESULTS = ("output", *_OF_INPUTS, "gradient of the bias", *_OF_INPUTS)


class _Call(NamedTuple):
    """The static arguments of one call to a fused attention. q, k and v all have `shape`."""

    shape: tuple[int, ...]
    dtype: Any
    bias_shape: tuple[int, ...] | None
    scale: float
    length: int


def fused_attention_problem(network: Network, attend: Attend, batch_size: int) -> str | None:
    """Returns why `attend` is unsafe for that network and batch size, or None if it is safe."""
    for call in _calls(network, batch_size):
        try:
            errors, finite = jax.device_get((_errors(attend, call), _stays_finite(attend, call)))
        except Exception as error:  # The errors of JAX, XLA and cuDNN share no base class.
            return f"it fails for inputs of {call.shape} ({first_line(error)[:200]})"
        for name, found in zip(_RESULTS, errors, strict=False):
            if not found < TOLERANCE:
                size = f"is off by {found:.0%}" if np.isfinite(found) else "is not finite"
                return f"its {name} {size} for inputs of {call.shape}"
        if not finite:
            return f"its gradient is not finite at very low scores, for inputs of {call.shape}"
    return None


def _calls(network: Network, batch_size: int) -> list[_Call]:
    """Returns the distinct calls that the network makes to a fused attention."""
    calls: dict[_Call, None] = {}

    def spy(q: jax.Array, k: Any, v: Any, bias: Any, *, scale: float, length: int) -> jax.Array:
        calls[_Call(q.shape, q.dtype, getattr(bias, "shape", None), scale, length)] = None
        return q

    traced = network.clone(arithmetic=dataclasses.replace(network.arithmetic, fused_attention=spy))
    side = network.side
    images = jax.ShapeDtypeStruct((batch_size, side, side, network.channels), jnp.float32)
    jax.eval_shape(traced.apply, variable_shapes(network.clone(arithmetic=Arithmetic())), images)
    return list(calls)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _stays_finite(attend: Attend, call: _Call) -> jax.Array:
    """Checks the gradients where every score is so low that exp(−score) overflows float32.

    A trained network can have such scores, and random inputs never do.
    """
    q = jnp.ones(call.shape, call.dtype)
    k = q * (_LOW_SCORE / (call.scale * call.shape[-1]))
    bias = jnp.zeros(call.bias_shape) if call.bias_shape else None
    _, pull_back = jax.vjp(
        lambda *qkv: attend(*qkv, bias, scale=call.scale, length=call.length)[:, : call.length],
        *(q, k, q),
    )
    return jnp.isfinite(jnp.stack(pull_back(q[:, : call.length]))).all()


@functools.partial(jax.jit, static_argnums=(0, 1))
def _errors(attend: Attend, call: _Call) -> list[jax.Array]:
    """Returns the relative error of each of `_RESULTS` on random inputs.

    The reference is plain attention in float32.
    """
    keys = jax.random.split(jax.random.key(0), 6)
    # Only two images are compared, since a whole batch's plain scores might not fit in memory.
    real = np.array([0, call.shape[0] - 1]), slice(call.length)
    q, k, v, cotangent = (jax.random.normal(key, call.shape, call.dtype) for key in keys[:4])
    # The padding is made large, so that attending to it shows even beside many real tokens.
    v = v.at[:, call.length :].multiply(call.length)
    bias = None
    if call.bias_shape:
        masked = jax.random.bernoulli(keys[4], 0.3, call.bias_shape)  # Swin masks like this.
        masked &= ~jnp.eye(call.length, dtype=bool)
        bias = jnp.where(masked, -100.0, jax.random.normal(keys[5], call.bias_shape))

    def fused(*inputs: Any) -> jax.Array:
        return attend(*inputs, scale=call.scale, length=call.length)[real]

    def plain(q: jax.Array, k: jax.Array, v: jax.Array, bias: Any) -> jax.Array:
        q, k, v = (x[real].astype(jnp.float32) for x in (q, k, v))
        return plain_attention(q, k, v, bias, call.scale, Arithmetic())

    def results(function: Any) -> list[jax.Array]:
        output, pull_back = jax.vjp(function, q, k, v, bias)
        wanted = cotangent[real].astype(output.dtype)
        found = [output, pull_back(wanted)]
        if bias is not None:
            found.append(jax.vjp(lambda *qkv: function(*qkv, bias), q, k, v)[1](wanted))
        return [x.astype(jnp.float32).ravel() for x in jax.tree.leaves(found)]

    return [
        jnp.linalg.norm(found - expected) / jnp.maximum(jnp.linalg.norm(expected), 1e-3)
        for found, expected in zip(results(fused), results(plain), strict=True)
    ]
