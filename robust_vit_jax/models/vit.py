"""The Vision Transformer (Dosovitskiy et al., 2021, arXiv 2010.11929), with later options.

The options give DeiT, DeiT III, DINOv2 and CLIP's image tower. `vit_family.py` names those models.
"""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from robust_vit_jax.errors import UserError
from robust_vit_jax.models.ard import call_with_ard
from robust_vit_jax.models.arithmetic import Arithmetic
from robust_vit_jax.models.attention import Attention
from robust_vit_jax.models.conv_stem import ConvStem, halvings
from robust_vit_jax.models.fused_attention import pad_tokens
from robust_vit_jax.models.layers import Dense, LayerNorm, Mlp, head, layer_scale, small_normal
from robust_vit_jax.models.network import Transformer, optional

_INITIAL_LAYER_SCALE = 1e-4  # This is DeiT III's.
_FIRST_STEM_WIDTH = 48


class Block(nn.Module):
    """A pre-norm transformer block. With `outputs`, it computes only that many leading tokens."""

    attention_layer: Callable[..., Attention]
    hidden: int
    norm_eps: float
    arithmetic: Arithmetic
    activation: str = "gelu"
    scaled: bool = False
    outputs: int | None = None

    @nn.compact
    def __call__(self, x: jax.Array, skip: jax.Array | None) -> tuple[jax.Array, None]:
        tokens = LayerNorm(self.norm_eps, name="norm1")(x)
        x, queries = x[:, : self.outputs], tokens[:, : self.outputs]
        attention = self.attention_layer(arithmetic=self.arithmetic, name="attention")
        x += self._scale("layer_scale1", call_with_ard(attention, skip, queries, tokens))
        mlp = Mlp(self.hidden, self.arithmetic, self.activation, name="mlp")
        return x + self._scale("layer_scale2", mlp(LayerNorm(self.norm_eps, name="norm2")(x))), None

    def _scale(self, name: str, branch: jax.Array) -> jax.Array:
        return layer_scale(self, name, branch, _INITIAL_LAYER_SCALE) if self.scaled else branch


def prepend(tokens: jax.Array, x: jax.Array) -> jax.Array:
    """Puts tokens[width] or tokens[count, width] before each sequence of x[batch, n, width]."""
    tokens = jnp.atleast_2d(tokens).astype(x.dtype)
    return jnp.concatenate([jnp.broadcast_to(tokens, (len(x), *tokens.shape)), x], axis=1)


class ViT(Transformer):
    """A Vision Transformer with a class token.

    All blocks but the last are stacked. The last computes only the tokens that the head reads.

    Attributes:
        distilled: whether a second token feeds a second head, and the two heads are averaged, as in
            DeiT (Touvron et al., 2021, arXiv 2012.12877).
        layer_scale: whether a learned factor scales each channel of each residual branch.
        registers: the number of extra tokens that no head reads (Darcet et al., arXiv 2309.16588).
        token_positions: whether the tokens before the patches have position embeddings too.
        pre_norm: whether a LayerNorm comes before the blocks, in place of the patches' bias.
        pooling: what the head reads: the class `token`, the `mean` of the patches, or
            `token_and_mean`, side by side.
        final_norm: whether the last LayerNorm is `before` or `after` the pooling, or `absent`.
    """

    family = "vit"
    masks_own_patches = True
    depth: int = 12
    norm_eps: float = 1e-6
    qkv_bias: bool = True
    attention_scale: float | None = None
    distilled: bool = False
    stem: str = "patch"
    activation: str = optional("gelu")
    layer_scale: bool = optional(False)
    registers: int = optional(0)
    token_positions: bool = optional(True)
    pre_norm: bool = optional(False)
    pooling: str = optional("token")
    final_norm: str = optional("before")

    @property
    def num_blocks(self) -> int:
        return self.depth

    @property
    def tokens(self) -> int:
        return 1 + self.distilled + self.registers + self.grid**2

    @property
    def body(self) -> dict[str, int]:
        return {"blocks": self.depth - 1, "last_block": 1}

    @property
    def timm_norm_eps(self) -> float:
        """LayerNorm's ε in timm's architecture for this network."""
        return 1e-5 if self.pre_norm else 1e-6

    @nn.nowrap
    def check_sizes(self) -> None:
        super().check_sizes()
        if self.stem == "conv" and self.patch_size != max(2, 2 ** halvings(self.patch_size)):
            raise UserError(
                "The convolutional stem halves the image repeatedly, which cannot give "
                f"patches of {self.patch_size}. Choose a patch_size of 2, 4, 8, 16 or 32."
            )
        if self.distilled and self.pooling != "token":
            raise UserError("The heads of a distilled DeiT read its tokens. Leave out pooling.")

    @nn.compact
    def __call__(
        self, images: jax.Array, skip: jax.Array | None = None, train: bool = False
    ) -> jax.Array:
        x = self._embed(images)
        options: dict[str, Any] = {"qkv_bias": self.qkv_bias, "scale": self.attention_scale}
        attention = functools.partial(Attention, self.heads, length=self.tokens, **options)
        sizes = (attention, int(self.width * self.mlp_ratio), self.norm_eps, self.arithmetic)
        fields = (*sizes, self.activation, self.layer_scale)
        early_skip, last_skip = (None, None) if skip is None else (skip[:-1], skip[-1])
        if self.depth > 1:
            # Padding once here saves each block's attention from padding a copy.
            x = pad_tokens(x) if self.arithmetic.fused_attention else x
            x = self.through_blocks("blocks", Block, fields, self.depth - 1, x, early_skip)
        outputs = 1 + self.distilled if self.pooling == "token" else None
        x, _ = Block(*fields, outputs, name="last_block")(x[:, : self.tokens], last_skip)

        features = self._pool(x.astype(jnp.float32))
        logits = head(self.num_classes)(features[:, 0])
        if self.distilled:
            return (logits + head(self.num_classes, "head_dist")(features[:, 1])) / 2
        return logits

    def _embed(self, images: jax.Array) -> jax.Array:
        """Returns the tokens that enter the first block, with the class token first."""
        if self.stem == "conv":
            layers = tuple((_FIRST_STEM_WIDTH * 2**i, 2) for i in range(halvings(self.patch_size)))
            patches = ConvStem(layers, self.arithmetic, name="stem")(images)
            patches = patches.reshape(len(images), self.grid**2, -1)
        else:
            patches = self.patches(images)
        biased = self.stem == "conv" or not self.pre_norm
        x = Dense(self.width, self.arithmetic, use_bias=biased, name="embed")(patches)

        def with_positions(x: jax.Array) -> jax.Array:
            return (x + self.param("positions", small_normal, x.shape[1:])).astype(x.dtype)

        class_token = self.param("class_token", small_normal, (self.width,))
        x = x if self.token_positions else with_positions(x)
        if self.registers:
            x = prepend(self.param("register_token", small_normal, (self.registers, self.width)), x)
        if self.distilled:
            x = prepend(self.param("distillation_token", small_normal, (self.width,)), x)
        x = prepend(class_token, x)
        x = with_positions(x) if self.token_positions else x
        return LayerNorm(self.norm_eps, name="norm_pre")(x) if self.pre_norm else x

    def _pool(self, x: jax.Array) -> jax.Array:
        """Returns what each head reads, as float[batch, heads, features]."""
        if self.final_norm == "before":
            x = LayerNorm(self.norm_eps, name="norm")(x)
        token = x[:, : 1 + self.distilled]
        x = token if self.pooling == "token" else x[:, -(self.grid**2) :].mean(1, keepdims=True)
        if self.pooling == "token_and_mean":
            x = jnp.concatenate([token, x], axis=1)
        if self.final_norm == "after":
            x = LayerNorm(self.norm_eps, name="norm")(x)
        return x.reshape(len(x), 1 + self.distilled, -1)
