"""Attention in one kernel, which never writes its scores to memory."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, PartitionSpec

_NO_WEIGHT = -30_000.0  # As a score, its exponential is zero.


# Takes (q, k, v, bias, *, scale, length), as `FusedAttention` does.
Attend = Callable[..., jax.Array]


def pad_to_even(x: jax.Array) -> jax.Array:
    """x[batch, tokens, ...]. Under a gradient, JAX refuses cuDNN an odd number of tokens."""
    return jnp.pad(x, [(0, 0), (0, x.shape[1] % 2)] + [(0, 0)] * (x.ndim - 2))


@dataclasses.dataclass(frozen=True)
class FusedAttention:
    """Computes softmax(scale·q·k + bias)·v, for arrays of [batch, tokens, heads, head width].

    Tokens from `length` on are padding. They must be finite, and no token attends to them. `bias`
    is float[heads, length, length].

    Attributes:
        implementation: `xla` is not fused, but takes the same padding and masks on any device.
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
        attend = functools.partial(self._on_one_device, scale=scale, length=length)
        if self.mesh is None or self.mesh.size == 1 or len(q) % self.mesh.size:
            return attend(q, k, v, bias)
        # Said outright, since the compiler cannot see that the kernel treats each image alone.
        split = PartitionSpec("data")
        inputs = split, split, split, PartitionSpec()
        each = jax.shard_map(
            attend, mesh=self.mesh, in_specs=inputs, out_specs=split, check_vma=False
        )
        return each(q, k, v, bias)

    def _on_one_device(
        self,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        bias: jax.Array | None,
        *,
        scale: float,
        length: int,
    ) -> jax.Array:
        padding, lengths = k.shape[1] - length, None
        if bias is not None:
            bias = jnp.pad(bias, ((0, 0), (0, 0), (0, padding)), constant_values=_NO_WEIGHT)
            bias = jnp.pad(bias, ((0, 0), (0, padding), (0, 0)))[None].astype(q.dtype)
        elif padding:
            lengths = jnp.full(len(k), length, jnp.int32)
            k, v = (_without_gradient_from(length, x) for x in (k, v))
        return jax.nn.dot_product_attention(
            q,
            k,
            v,
            bias,
            scale=scale,
            key_value_seq_lengths=lengths,
            implementation=self.implementation,
        )


# A kernel need not write the rows that it was told to ignore, and the weights' gradient sums all.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _without_gradient_from(token: int, x: jax.Array) -> jax.Array:
    return x


def _zeroed(token: int, _: None, cotangent: jax.Array) -> tuple[jax.Array]:
    zeros = jnp.zeros_like(cotangent[:, token:])
    return (jax.lax.dynamic_update_slice_in_dim(cotangent, zeros, token, axis=1),)


_without_gradient_from.defvjp(lambda token, x: (x, None), _zeroed)
