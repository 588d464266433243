"""Attention in one kernel, which never writes its scores to memory."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, PartitionSpec

from robust_vit_jax.models.biased_attention import biased_attention

_NO_WEIGHT = -30_000.0  # The softmax gives this score a weight of zero.

# Such a function takes (q, k, v, bias, *, scale, length), as `FusedAttention` does.
Attend = Callable[..., jax.Array]


def pad_tokens(x: jax.Array) -> jax.Array:
    """Pads x[batch, tokens, ...] to a number of tokens that cuDNN's attention can differentiate.

    JAX refuses an odd number. With 64 modulo 128, cuDNN before 9.26 gives a NaN gradient on Hopper
    wherever all of a query's scores are below about −89.
    """
    padding = x.shape[1] % 2
    if (x.shape[1] + padding) % 128 == 64:
        padding += 2
    return jnp.pad(x, [(0, 0), (0, padding)] + [(0, 0)] * (x.ndim - 2))


@dataclasses.dataclass(frozen=True)
class FusedAttention:
    """Computes softmax(scale·q·k + bias)·v, for arrays of [batch, tokens, heads, head width].

    Tokens from `length` on are padding. They must be finite, and no token attends to them. `bias`
    is float[heads, length, length].

    Attributes:
        implementation: `cudnn`, or `xla`, which is not fused but runs the same masks on any device.
        mesh: the devices over which the batch is split.
    """

    implementation: Literal["cudnn", "xla"]
    mesh: AbstractMesh | None = None

    def __call__(
        self,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        bias: jax.Array | None,
        *,
        scale: float,
        length: int,
    ) -> jax.Array:
        def attend(q: jax.Array, k: jax.Array, v: jax.Array, bias: jax.Array | None) -> jax.Array:
            padding, lengths = k.shape[1] - length, None
            if bias is not None:
                bias = jnp.pad(bias, ((0, 0), (0, 0), (0, padding)), constant_values=_NO_WEIGHT)
                bias = jnp.pad(bias, ((0, 0), (0, padding), (0, 0)))[None].astype(q.dtype)
            elif padding:
                lengths = jnp.full(len(k), length, jnp.int32)
                k, v = (_without_gradient_from(length, x) for x in (k, v))
            return self.kernel(q, k, v, bias, lengths, scale=scale)

        if self.mesh is None or self.mesh.size == 1 or len(q) % self.mesh.size:
            return attend(q, k, v, bias)
        # The split is explicit, since the compiler cannot see that the images are independent.
        split = PartitionSpec("data")
        inputs = split, split, split, PartitionSpec()
        per_device = jax.shard_map(
            attend, mesh=self.mesh, in_specs=inputs, out_specs=split, check_vma=False
        )
        return per_device(q, k, v, bias)

    def kernel(self, *arrays: Any, scale: float) -> jax.Array:
        """Takes one device's q, k, v and bias, and the number of real keys for each image."""
        *inputs, lengths = arrays
        if self.implementation == "cudnn" and inputs[3] is not None:
            return biased_attention(scale, *inputs)
        return jax.nn.dot_product_attention(
            *inputs, scale=scale, key_value_seq_lengths=lengths, implementation=self.implementation
        )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _without_gradient_from(token: int, x: jax.Array) -> jax.Array:
    """Returns x, and zeroes its gradient from that token on.

    A fused kernel may leave the rows of padding unwritten, and the weights' gradient sums over all
    rows.
    """
    return x


def _zeroed(token: int, _: None, cotangent: jax.Array) -> tuple[jax.Array]:
    zeros = jnp.zeros_like(cotangent[:, token:])
    return (jax.lax.dynamic_update_slice_in_dim(cotangent, zeros, token, axis=1),)


_without_gradient_from.defvjp(lambda token, x: (x, None), _zeroed)
