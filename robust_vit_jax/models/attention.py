"""Multi-head attention."""

from collections.abc import Callable
from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp

from robust_vit_jax.models.arithmetic import Arithmetic, matmul
from robust_vit_jax.models.fused_attention import pad_tokens
from robust_vit_jax.models.layers import Dense


@jax.custom_jvp
def softmax(x: jax.Array) -> jax.Array:
    """Returns the softmax over the last axis, with a derivative that stores only the output."""
    return jax.nn.softmax(x)


softmax.defjvps(lambda dx, y, _: y * (dx - jnp.sum(y * dx, axis=-1, keepdims=True)))


class Attention(nn.Module):
    """Multi-head attention of queries[batch, q, ..., width] over tokens[batch, k, ..., width].

    An extra axis before the last holds windows. Each window attends only to itself, as if it had
    separate heads.

    Attributes:
        fusable: whether a fused kernel can compute it. It cannot if `weigh` is more than a softmax.
        scale: the factor on q·k. The default is one over the square root of a head's width.
        length: the number of real tokens. Later ones are padding for the fused attention.
    """

    fusable: ClassVar[bool] = True
    heads: int
    arithmetic: Arithmetic
    qkv_bias: bool = True
    scale: float | None = None
    value_init: nn.initializers.Initializer = Dense.kernel_init
    length: int | None = None

    @nn.compact
    def __call__(
        self, queries: jax.Array, tokens: jax.Array, mask: jax.Array | None = None
    ) -> jax.Array:
        """Returns an output for each query.

        `mask` is float[windows, q, k], which a subclass's `score_bias` adds to the scores.
        """
        count, width = queries.shape[1], tokens.shape[-1]
        scale, bias = self.scale or (width // self.heads) ** -0.5, self.score_bias(count, mask)
        # A last block has too few queries to be worth the fused kernel.
        can_fuse = self.fusable and count == tokens.shape[1]
        fused = self.arithmetic.fused_attention if can_fuse else None
        if fused:
            queries = pad_tokens(queries)
            # The barrier makes XLA sum the three input gradients within their matmuls.
            tokens = jax.lax.optimization_barrier(pad_tokens(tokens))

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
        """Returns the float[windows · heads, q, k] to add to the scores, or None."""
        return None

    def weigh(self, scores: jax.Array) -> jax.Array:
        """Turns scores[batch, heads, q, k] into attention weights that sum to 1 over k."""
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
    """Computes unfused attention, with float32 scores, on [batch, tokens, heads, head width]."""
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    q = (q.astype(jnp.float32) * scale).astype(q.dtype)
    scores = matmul("bhqd,bhkd->bhqk", q, k, Arithmetic(arithmetic.precision))
    weights = weigh(scores if bias is None else scores + bias)
    return matmul("bhqk,bhkd->bhqd", weights, v, arithmetic).swapaxes(1, 2)
