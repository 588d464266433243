"""The Vision Transformer (Dosovitskiy et al., 2021, arXiv 2010.11929), which DeiT also is."""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp

from robust_vit_jax.errors import UserError, unknown
from robust_vit_jax.models.arithmetic import Arithmetic
from robust_vit_jax.models.attention import Attention
from robust_vit_jax.models.conv_stem import ConvStem, halvings
from robust_vit_jax.models.dropping import call_or_drop
from robust_vit_jax.models.fused_attention import pad_to_even
from robust_vit_jax.models.layers import Dense, LayerNorm, Mlp, head, small_normal
from robust_vit_jax.models.network import Transformer

STEMS = ("patch", "conv")


class Block(nn.Module):
    attention_layer: Callable[..., Attention]
    hidden: int
    norm_eps: float
    arithmetic: Arithmetic
    outputs: int | None = None  # computes this many leading tokens only

    @nn.compact
    def __call__(self, x: jax.Array, skip: jax.Array | None) -> tuple[jax.Array, None]:
        tokens = LayerNorm(self.norm_eps, name="norm1")(x)
        x, queries = x[:, : self.outputs], tokens[:, : self.outputs]
        attention = self.attention_layer(arithmetic=self.arithmetic, name="attention")
        x += call_or_drop(attention, skip, queries, tokens)
        x += Mlp(self.hidden, self.arithmetic, name="mlp")(
            LayerNorm(self.norm_eps, name="norm2")(x)
        )
        return x, None


def prepend(token: jax.Array, x: jax.Array) -> jax.Array:
    """token[width] in front of each sequence of x[batch, tokens, width]."""
    tokens = jnp.broadcast_to(token.astype(x.dtype), (len(x), 1, len(token)))
    return jnp.concatenate([tokens, x], axis=1)


class ViT(Transformer):
    """All blocks but the last are stacked. Of the last, only what the head reads is computed.

    A `distilled` DeiT (Touvron et al., 2021, arXiv 2012.12877) has a second token with its own
    head, and averages the two heads.
    """

    family = "vit"
    depth: int = 12
    norm_eps: float = 1e-6
    qkv_bias: bool = True
    attention_scale: float | None = None
    distilled: bool = False
    stem: str = "patch"

    @property
    def num_blocks(self) -> int:
        return self.depth

    @property
    def tokens(self) -> int:
        return 1 + self.distilled + self.grid**2

    @nn.nowrap
    def check_sizes(self) -> None:
        super().check_sizes()
        if self.stem not in STEMS:
            raise unknown("stem for a ViT", self.stem, STEMS)
        if self.stem == "conv" and self.patch_size != max(2, 2 ** halvings(self.patch_size)):
            raise UserError(
                f"The convolutional stem halves the image again and again, which cannot give "
                f"patches of {self.patch_size}. Choose a patch_size of 2, 4, 8, 16 or 32."
            )

    @nn.compact
    def __call__(
        self, images: jax.Array, skip: jax.Array | None = None, train: bool = False
    ) -> jax.Array:
        if self.stem == "conv":
            patches = ConvStem(self.patch_size, self.arithmetic, name="stem")(images)
        else:
            patches = self.patches(images)
        x = Dense(self.width, self.arithmetic, name="embed")(patches)
        class_token = self.param("class_token", small_normal, (self.width,))
        if self.distilled:
            x = prepend(self.param("distillation_token", small_normal, (self.width,)), x)
        x = prepend(class_token, x)
        x = (x + self.param("positions", small_normal, (self.tokens, self.width))).astype(x.dtype)

        attention = functools.partial(
            Attention,
            self.heads,
            qkv_bias=self.qkv_bias,
            scale=self.attention_scale,
            length=self.tokens,
        )
        sizes = (attention, int(self.width * self.mlp_ratio), self.norm_eps, self.arithmetic)
        early_skip, last_skip = (None, None) if skip is None else (skip[:-1], skip[-1])
        if self.depth > 1:
            # Once for all blocks, where each attention would otherwise pad a copy.
            x = pad_to_even(x) if self.arithmetic.fused_attention else x
            x = self.through_blocks("blocks", Block, sizes, self.depth - 1, x, early_skip)
        last_block = Block(*sizes, outputs=1 + self.distilled, name="last_block")
        x, _ = last_block(x[:, : self.tokens], last_skip)

        x = LayerNorm(self.norm_eps, name="norm")(x.astype(jnp.float32))
        logits = head(self.num_classes)(x[:, 0])
        if self.distilled:
            return (logits + head(self.num_classes, "head_dist")(x[:, 1])) / 2
        return logits
