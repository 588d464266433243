"""ConViT (d'Ascoli et al., 2021, arXiv 2103.10697)."""

import functools
import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from robust_vit_jax.errors import UserError
from robust_vit_jax.models.attention import Attention, softmax
from robust_vit_jax.models.family import TRANSFORMER_SETTINGS, Family, Pretrained, Sizes
from robust_vit_jax.models.layers import Dense, LayerNorm, head, small_normal
from robust_vit_jax.models.network import Transformer
from robust_vit_jax.models.vit import Block, prepend

_GATE = "blocks.0.attn.gating_param"


def _identity(key: jax.Array, shape: Any, *_: Any) -> jax.Array:
    return jnp.eye(shape[0])


def _like_a_convolution(key: jax.Array, heads: int) -> jax.Array:
    """Returns weights on (δx, δy, δ²) that point each head at one position of a square kernel."""
    side = math.ceil(heads**0.5)
    x, y = np.array(np.divmod(np.arange(heads), side)) - (side - 1) / 2
    return jnp.array([2 * x, 2 * y, -np.ones(heads)], jnp.float32)


class GatedPositionalAttention(Attention):
    """Attention in which each head blends scores by content with scores by relative position."""

    fusable = False

    def weigh(self, scores: jax.Array) -> jax.Array:
        grid = math.isqrt(scores.shape[-1])
        dy, dx = (axis - axis[:, None] for axis in jnp.divmod(jnp.arange(grid**2), grid))
        weights = self.param("position_weights", _like_a_convolution, self.heads)[..., None, None]
        # The softmax ignores this bias. It is here because the published models have it.
        bias = self.param("position_bias", nn.initializers.zeros, (self.heads,))[:, None, None]
        by_position = weights[0] * dx + weights[1] * dy + weights[2] * (dx**2 + dy**2) + bias
        gate = nn.sigmoid(self.param("gate", nn.initializers.ones, (self.heads,)))[:, None, None]
        return (1 - gate) * softmax(scores) + gate * softmax(by_position)


class ConViT(Transformer):
    """A stack of gated blocks, then two blocks of plain attention that the class token joins."""

    family = "convit"
    masks_own_patches = True
    depth: int = 12

    @property
    def num_blocks(self) -> int:
        return self.depth

    @property
    def tokens(self) -> int:
        return self.grid**2

    @property
    def body(self) -> dict[str, int]:
        return {"blocks": self.depth - 2, "plain_block": 1, "last_block": 1}

    @nn.nowrap
    def check_sizes(self) -> None:
        super().check_sizes()
        if self.depth < 3:
            raise UserError(f"A ConViT of depth {self.depth} has no gated block. Give 3 or more.")

    @nn.compact
    def __call__(
        self, images: jax.Array, skip: jax.Array | None = None, train: bool = False
    ) -> jax.Array:
        x = Dense(self.width, self.arithmetic, name="embed")(self.patches(images))
        x = (x + self.param("positions", small_normal, (self.tokens, self.width))).astype(x.dtype)

        plain = functools.partial(Attention, self.heads, qkv_bias=False)
        gated = functools.partial(
            GatedPositionalAttention, self.heads, qkv_bias=False, value_init=_identity
        )
        sizes = (int(self.width * self.mlp_ratio), 1e-6, self.arithmetic)
        skips = (None,) * 3 if skip is None else (skip[:-2], skip[-2], skip[-1])
        x = self.through_blocks("blocks", Block, (gated, *sizes), self.depth - 2, x, skips[0])
        x = prepend(self.param("class_token", small_normal, (self.width,)), x)
        x, _ = Block(plain, *sizes, name="plain_block")(x, skips[1])
        x, _ = Block(plain, *sizes, outputs=1, name="last_block")(x, skips[2])
        return head(self.num_classes)(LayerNorm(1e-6, name="norm")(x[:, 0].astype(jnp.float32)))


def _read_sizes(weights: Pretrained, settings: dict[str, Any]) -> Sizes:
    sizes = weights.patch_embedding_sizes()
    return {
        "depth": weights.count_numbered(r"blocks\."),
        **sizes,
        "mlp_ratio": weights.mlp_ratio("blocks.0"),
        "heads": len(weights.tensors[_GATE]),
        "image_size": weights.image_size(sizes["patch_size"], extra_tokens=0),
    }


def _timm_model(name: str, network: ConViT) -> tuple[str, Sizes]:
    return name if name in FAMILY.networks else "convit_base", network.timm_arguments | {
        "embed_dim": network.width // network.heads,  # In timm's ConViT, this is a head's width.
        "depth": network.depth,
        "local_up_to_layer": network.depth - 2,
    }


FAMILY = Family(
    title="ConViT",
    networks={
        "convit_tiny": ConViT(width=192, heads=4),
        "convit_small": ConViT(width=432, heads=9),
        "convit_base": ConViT(width=768, heads=16),
    },
    markers=(_GATE, "cls_token"),
    read_sizes=_read_sizes,
    timm_names=r"convit(_[a-z]+)?",
    supported_settings={**TRANSFORMER_SETTINGS, "use_pos_embed": "True"},
    name_rules=lambda network: (
        (r"^(blocks/.*)/(query|key)/", r"\1/qk/"),
        (r"^(blocks/.*)/value/", r"\1/v/"),
        (r"position_weights", "pos_proj/weight"),
        (r"position_bias", "pos_proj/bias"),
        (r"/gate$", "/gating_param"),
        (r"^plain_block", f"blocks/{network.depth - 2}"),
        (r"^last_block", f"blocks/{network.depth - 1}"),
    ),
    head="head",
    first_conv="patch_embed.proj",
    timm_model=_timm_model,
)
