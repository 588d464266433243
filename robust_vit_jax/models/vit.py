"""The Vision Transformer (Dosovitskiy et al., 2021, arXiv 2010.11929), and DeiT."""

import functools
import math
import re
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util

from robust_vit_jax.errors import UserError, unknown
from robust_vit_jax.models.ard import call_with_ard
from robust_vit_jax.models.arithmetic import Arithmetic
from robust_vit_jax.models.attention import Attention
from robust_vit_jax.models.conv_stem import CONV_STEM, ConvStem, halvings
from robust_vit_jax.models.family import TRANSFORMER_SETTINGS, Family, Pretrained, Rules, Sizes
from robust_vit_jax.models.fused_attention import pad_to_even
from robust_vit_jax.models.layers import Dense, LayerNorm, Mlp, head, small_normal
from robust_vit_jax.models.network import Transformer
from robust_vit_jax.text import verbatim

STEMS = ("patch", "conv")
TIMM_VIT_EPS = 1e-6
_TIMM_HEADS = {"tiny": 3, "small": 6, "base": 12, "large": 16, "huge": 16}


class Block(nn.Module):
    """A pre-norm transformer block. With `outputs`, it computes only that many leading tokens."""

    attention_layer: Callable[..., Attention]
    hidden: int
    norm_eps: float
    arithmetic: Arithmetic
    outputs: int | None = None

    @nn.compact
    def __call__(self, x: jax.Array, skip: jax.Array | None) -> tuple[jax.Array, None]:
        tokens = LayerNorm(self.norm_eps, name="norm1")(x)
        x, queries = x[:, : self.outputs], tokens[:, : self.outputs]
        attention = self.attention_layer(arithmetic=self.arithmetic, name="attention")
        x += call_with_ard(attention, skip, queries, tokens)
        mlp = Mlp(self.hidden, self.arithmetic, name="mlp")
        return x + mlp(LayerNorm(self.norm_eps, name="norm2")(x)), None


def prepend(token: jax.Array, x: jax.Array) -> jax.Array:
    """Puts token[width] in front of each sequence of x[batch, tokens, width]."""
    tokens = jnp.broadcast_to(token.astype(x.dtype), (len(x), 1, len(token)))
    return jnp.concatenate([tokens, x], axis=1)


class ViT(Transformer):
    """A Vision Transformer with a class token.

    All blocks but the last are stacked. The last computes only the tokens that the head reads. A
    `distilled` DeiT (Touvron et al., 2021, arXiv 2012.12877) has a second token with a second head,
    and averages the two heads.
    """

    family = "vit"
    masks_own_patches = True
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
                "The convolutional stem halves the image repeatedly, which cannot give "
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

        options: dict[str, Any] = {"qkv_bias": self.qkv_bias, "scale": self.attention_scale}
        attention = functools.partial(Attention, self.heads, length=self.tokens, **options)
        sizes = (attention, int(self.width * self.mlp_ratio), self.norm_eps, self.arithmetic)
        early_skip, last_skip = (None, None) if skip is None else (skip[:-1], skip[-1])
        if self.depth > 1:
            # Padding once here saves each block's attention from padding a copy.
            x = pad_to_even(x) if self.arithmetic.fused_attention else x
            x = self.through_blocks("blocks", Block, sizes, self.depth - 1, x, early_skip)
        last_block = Block(*sizes, outputs=1 + self.distilled, name="last_block")
        x, _ = last_block(x[:, : self.tokens], last_skip)

        x = LayerNorm(self.norm_eps, name="norm")(x.astype(jnp.float32))
        logits = head(self.num_classes)(x[:, 0])
        if self.distilled:
            return (logits + head(self.num_classes, "head_dist")(x[:, 1])) / 2
        return logits


def _read_sizes(weights: Pretrained, settings: dict[str, Any]) -> Sizes:
    tensors = weights.tensors
    depth, distilled = weights.count_numbered(r"blocks\."), "dist_token" in tensors
    found: Sizes = {"depth": depth, "distilled": distilled}
    if layers := weights.count_numbered(re.escape(f"{CONV_STEM}.")) // 2:
        found["width"] = len(tensors[f"{CONV_STEM}.{3 * layers}.weight"])
        found["channels"] = tensors[f"{CONV_STEM}.0.weight"].shape[1]
        found |= {"patch_size": 2**layers, "stem": "conv"}
    else:
        found |= weights.patch_embedding_sizes()
    found["image_size"] = weights.image_size(found["patch_size"], extra_tokens=1 + distilled)
    size = re.match(r"[a-z]+_([a-z]+)\w*_patch", settings.get("timm_name", ""))
    if heads := settings.get("num_attention_heads", settings.get("num_heads")):
        found["heads"] = heads
    elif size and _TIMM_HEADS.get(size[1]) == found["width"] / 64:  # The paper's ViT-S differs.
        found["heads"] = _TIMM_HEADS[size[1]]
    if "model_type" in settings or "layer_norm_eps" in settings:
        found |= {"norm_eps": float(settings.get("layer_norm_eps", 1e-12)), "attention_scale": None}
    elif weights.origin == "export":  # Even without its config.json, it has timm's constants.
        found |= {"norm_eps": TIMM_VIT_EPS, "attention_scale": None}
    return found


def _check_import(
    weights: Pretrained, name: str, vit: ViT, found: Sizes, given: Sizes
) -> list[str]:
    if found.get("stem") == "conv" and (vit.stem, vit.patch_size) != ("conv", found["patch_size"]):
        raise UserError(
            f"{weights.source} has a convolutional stem for patches of {found['patch_size']}, "
            f"which fits no other model. Set stem=conv and patch_size={found['patch_size']}."
        )
    if (name == "vit" or "width" in given) and "heads" not in {**found, **given}:
        return [
            f"{verbatim(weights.source)} does not say how many heads it has, so it gets those of "
            f"{name}. Set heads to be sure."
        ]
    return []


def _name_rules(vit: ViT) -> Rules:
    rules = ((r"^last_block", f"blocks/{vit.depth - 1}"), (r"^distillation_token", "dist_token"))
    if vit.stem != "conv":
        return rules
    return (
        *rules,
        (r"^stem/conv(\d)", lambda match: f"{CONV_STEM}/{3 * int(match[1])}"),
        (r"^stem/norm(\d)", lambda match: f"{CONV_STEM}/{3 * int(match[1]) + 1}"),
        (r"^embed", f"{CONV_STEM}/{3 * halvings(vit.patch_size)}"),
    )


def _timm_model(name: str, vit: ViT) -> tuple[str, Sizes]:
    name = name.removesuffix("_legacy") if name != "vit" else "vit_base"
    if vit.distilled:
        name = f"{name if name.startswith('deit') else 'deit_base'}_distilled"
    arguments = vit.timm_arguments | {"depth": vit.depth, "qkv_bias": vit.qkv_bias}
    return f"{name}_patch16_224", arguments


def _with_timm_constants(vit: ViT, params: Any) -> tuple[ViT, Any]:
    """Moves the attention scale and LayerNorm's ε, which timm has no argument for, into weights.

    The scale goes into the queries. LayerNorm with ε on x is LayerNorm with c²·ε on c·x, so all
    that writes to the residual stream is multiplied by c. An ε below timm's stays as it is:
    transformers' 1e-12 would take a c of 1,000, which overflows float16.
    """
    eps = min(vit.norm_eps, TIMM_VIT_EPS)
    writers = ("embed", "class_token", "distillation_token", "positions", "out", "fc2")
    factors = dict.fromkeys(writers, (eps / vit.norm_eps) ** 0.5)
    if vit.attention_scale:
        factors["query"] = vit.attention_scale * (vit.width // vit.heads) ** 0.5

    def scaled(path: tuple[Any, ...], leaf: Any) -> Any:
        factor = math.prod(factors.get(name, 1) for name in path)
        return leaf if factor == 1 else leaf * factor

    params = traverse_util.path_aware_map(scaled, params)
    return vit.clone(norm_eps=eps, attention_scale=None), params


FAMILY = Family(
    title="ViT",
    networks={
        "vit_small": ViT(width=384, depth=12, heads=6),
        "vit_base": ViT(width=768, depth=12, heads=12),
        "vit_large": ViT(width=1024, depth=24, heads=16),
        # This is the paper's ViT-S, which timm called vit_small_patch16_224 until 2021.
        "vit_small_legacy": ViT(
            width=768,
            depth=8,
            heads=8,
            mlp_ratio=3.0,
            norm_eps=1e-5,
            qkv_bias=False,
            attention_scale=768**-0.5,
        ),
        "deit_tiny": ViT(width=192, depth=12, heads=3),
        "deit_small": ViT(width=384, depth=12, heads=6),
        # This name is for sizes that the user chooses. Its defaults are the quickstart's.
        "vit": ViT(width=64, depth=3, heads=4, mlp_ratio=2.0),
    },
    markers=("cls_token",),
    read_sizes=_read_sizes,
    timm_names=r"(vit|deit)(_[a-z]+)?(_distilled)?(_patch\d+(_\d+)?)?(_in2[12]k|_dino|_sam)?|"
    r"visiontransformer(distilled)?",
    supported_settings={
        **TRANSFORMER_SETTINGS,
        "model_type": "vit|deit|vit_msn",
        "block_fn": "Block",
        "mlp_layer": "Mlp",
        "attn_layer": "Attention",
        "pos_embed": "learn",
        "no_embed_class": "False",
    },
    name_rules=_name_rules,
    head="head",
    first_conv="patch_embed.proj",
    timm_model=_timm_model,
    stems=STEMS,
    adopted_fields=("norm_eps", "attention_scale", "distilled"),
    check_import=_check_import,
    with_timm_constants=_with_timm_constants,
)
