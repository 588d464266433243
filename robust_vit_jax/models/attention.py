"""Multi-head attention."""

from collections.abc import Callable
from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp

from robust_vit_jax.models.arithmetic import Arithmetic, matmul
from robust_vit_jax.models.fused_attention import pad_to_even
from robust_vit_jax.models.layers import Dense


@jax.custom_jvp
def softmax(x: jax.Array) -> jax.Array:
    """Softmax over the last axis, whose derivative needs its output alone."""
    return jax.nn.softmax(x)


softmax.defjvps(lambda dx, y, _: y * (dx - jnp.sum(y * dx, axis=-1, keepdims=True)))


class Attention(nn.Module):
    """Multi-head attention of queries[batch, q, ..., width] over tokens[batch, k, ..., width].

    An axis before the last holds windows, each of which attends alone, as if it had its own heads.
    """

    fusable: ClassVar[bool] = True  # False if `weigh` is more than a softmax
    heads: int
    arithmetic: Arithmetic
    qkv_bias: bool = True
    scale: float | None = None  # of q·k; by default one over the root of a head's width
    value_init: nn.initializers.Initializer = Dense.kernel_init
    length: int | None = None  # Tokens from here on are padding, for fused attention.

    @nn.compact
    def __call__(
        self, queries: jax.Array, tokens: jax.Array, mask: jax.Array | None = None
    ) -> jax.Array:
        """`mask` is float[windows, q, k], which is added to the scores."""
        count, width = queries.shape[1], tokens.shape[-1]
        scale, bias = self.scale or (width // self.heads) ** -0.5, self.score_bias(count, mask)
        # The few queries of a last block have no scores worth the kernel.
        whole = self.fusable and count == tokens.shape[1]
        fused = self.arithmetic.fused_attention if whole else None
        if fused:
            queries = pad_to_even(queries)
            # The barrier has XLA sum the three input gradients within their matmuls.
            tokens = jax.lax.optimization_barrier(pad_to_even(tokens))

        def project(name: str, x: jax.Array, init: nn.initializers.Initializer) -> jax.Array:
            x = Dense(width, self.arithmetic, init, self.qkv_bias, name=name)(x)
            return x.reshape(*x.shape[:2], -1, width // self.heads)

        q = project("query", queries, Dense.kernel_init)
        k, v = project("key", tokens, Dense.kernel_init), project("value", tokens, self.value_init)
        if fused:
            mixed = fused(q, k, v, bias, scale=scale, length=self.length or count)
        else:
            mixed = plain_attention(q, k, v, bias, scale, self.arithmetic, self.weigh)
        return Dense(width, self.arithmetic, name="out")(mixed.reshape(queries.shape))[:, :count]

    def score_bias(self, tokens: int, mask: jax.Array | None) -> jax.Array | None:
        """float[windows · heads, q, k] to add to the scores, if there is any."""
        return None

    def weigh(self, scores: jax.Array) -> jax.Array:
        """From scores[batch, heads, q, k] to weights that sum to 1 over k."""
        return softmax(scores)


def plain_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    bias: jax.Array | None,
    scale: float,
    arithmetic: Arithmetic,
    weigh: Callable[[jax.Array], jax.Array] = softmax,
) -> jax.Array:
    """Of arrays of [batch, tokens, heads, a head's width], with the scores in float32."""
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    q = (q.astype(jnp.float32) * scale).astype(q.dtype)
    scores = matmul("bhqd,bhkd->bhqk", q, k, Arithmetic(arithmetic.precision))
    weights = weigh(scores if bias is None else scores + bias)
    return matmul("bhqk,bhkd->bhqd", weights, v, arithmetic).swapaxes(1, 2)
