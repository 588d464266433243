"""ConvNeXt (Liu et al., 2022, arXiv 2201.03545), with or without a convolutional stem."""

import functools
import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from robust_vit_jax.errors import UserError
from robust_vit_jax.models.arithmetic import Arithmetic
from robust_vit_jax.models.conv_stem import ConvStem, conv_stem_rules
from robust_vit_jax.models.convolution import convolve_depthwise, convolve_patches
from robust_vit_jax.models.family import Family, Pretrained, Rules, Sizes
from robust_vit_jax.models.layers import Conv, LayerNorm, Mlp, head, layer_scale, small_normal
from robust_vit_jax.models.network import Network, staged_body

_NORM_EPS = 1e-6
_DEPTHWISE = "stages.0.blocks.0.conv_dw.weight"
_SMALLEST_SIDE = 32  # The stem and the three later stages divide the side by this.


class Block(nn.Module):
    arithmetic: Arithmetic

    @nn.compact
    def __call__(self, x: jax.Array) -> tuple[jax.Array, None]:
        width = x.shape[-1]
        depthwise = functools.partial(convolve_depthwise, arithmetic=self.arithmetic)
        y = Conv((7, 7, 1, width), depthwise, small_normal, name="conv_dw")(x)
        y = Mlp(4 * width, self.arithmetic, name="mlp")(LayerNorm(_NORM_EPS, name="norm")(y))
        return x + layer_scale(self, "gamma", y, 1e-6), None


class Downsample(nn.Module):
    """Halves the side and doubles the channels."""

    arithmetic: Arithmetic

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        patches = functools.partial(convolve_patches, arithmetic=self.arithmetic)
        conv = Conv((2, 2, x.shape[-1], 2 * x.shape[-1]), patches, small_normal, name="conv")
        return conv(LayerNorm(_NORM_EPS, name="norm")(x))


class ConvNeXt(Network):
    """A ConvNeXt, with the blocks of each of its four stages stacked.

    Attributes:
        width: the width of the first stage, which doubles at each later one.
        stem: `patch` for patches of 4 pixels, or `conv` for the stem of Singh et al.
        deep_stem: whether that stem has a third convolution, as in their two larger models.
        final_norm_eps: the ε of the last LayerNorm, which transformers sets apart.
    """

    family = "convnext"
    width: int = 96
    stages: tuple[int, ...] = (3, 3, 9, 3)
    stem: str = "patch"
    deep_stem: bool = False
    final_norm_eps: float = _NORM_EPS

    @property
    def num_blocks(self) -> int:
        return 0

    @property
    def tokens(self) -> int:
        return math.ceil((self.side // 4) ** 2 / 8)  # This lies between stages two and three.

    @property
    def body(self) -> dict[str, int]:
        return staged_body("downsample", self.stages)

    @nn.nowrap
    def check_sizes(self) -> None:
        if len(self.stages) != 4:
            raise UserError(f"A ConvNeXt has 4 stages, not {len(self.stages)}. Give four numbers.")
        if self.side < _SMALLEST_SIDE:
            raise UserError(
                f"A ConvNeXt needs images of at least {_SMALLEST_SIDE} pixels a side, not "
                f"{self.side}. Set enlarged_size, and the model enlarges them."
            )

    @nn.compact
    def __call__(
        self, images: jax.Array, skip: jax.Array | None = None, train: bool = False
    ) -> jax.Array:
        width = self.width
        if self.stem == "conv":
            later = ((3 * width // 4, 2), (width, 1)) if self.deep_stem else ((width, 2),)
            x = ConvStem(((width // 2, 2), *later), self.arithmetic, name="stem")(images)
        else:
            patches = functools.partial(convolve_patches, arithmetic=self.arithmetic)
            x = Conv((4, 4, self.channels, width), patches, small_normal, name="embed")(images)
            x = LayerNorm(_NORM_EPS, name="embed_norm")(x)
        for stage, depth in enumerate(self.stages):
            if stage:
                x = Downsample(self.arithmetic, name=f"downsample{stage}")(x)
            x = self.through_blocks(f"stage{stage}", Block, (self.arithmetic,), depth, x)
        pooled = x.mean(axis=(1, 2), dtype=jnp.float32)
        return head(self.num_classes)(LayerNorm(self.final_norm_eps, name="norm")(pooled))


def _read_sizes(weights: Pretrained, settings: dict[str, Any]) -> Sizes:
    tensors, layers = weights.tensors, weights.count_numbered(r"stem\.stem\.") // 2
    found: Sizes = {
        "width": len(tensors[_DEPTHWISE]),
        "stages": tuple(weights.count_numbered(rf"stages\.{i}\.blocks\.") for i in range(4)),
        "channels": tensors["stem.stem.0.weight" if layers else "stem.0.weight"].shape[1],
        "stem": "conv" if layers else "patch",
    }
    if layers:
        found["deep_stem"] = layers > 2
    if weights.layout == "transformers":
        found["final_norm_eps"] = float(settings.get("layer_norm_eps", 1e-12))
    return found


def _name_rules(network: ConvNeXt) -> Rules:
    return (
        *conv_stem_rules("stem/stem"),
        (r"^embed_norm", "stem/1"),
        (r"^embed", "stem/0"),
        (r"^stage(\d)", r"stages/\1/blocks"),
        (r"^downsample(\d)/norm", r"stages/\1/downsample/0"),
        (r"^downsample(\d)/conv", r"stages/\1/downsample/1"),
        (r"^head", "head/fc"),
        (r"^norm", "head/norm"),
    )


def _timm_model(name: str, network: ConvNeXt) -> tuple[str, Sizes]:
    widths = [network.width * 2**stage for stage in range(4)]
    name = name if name in FAMILY.networks else "convnext_base"
    return name, {"depths": list(network.stages), "dims": widths}


def _timm_lacks(network: ConvNeXt) -> str:
    if network.stem == "conv":
        return "convolutional stem"
    return "ε in the last LayerNorm" if network.final_norm_eps != _NORM_EPS else ""


FAMILY = Family(
    title="ConvNeXt",
    networks={
        "convnext_tiny": ConvNeXt(),
        "convnext_small": ConvNeXt(stages=(3, 3, 27, 3)),
        "convnext_base": ConvNeXt(width=128, stages=(3, 3, 27, 3), deep_stem=True),
        "convnext_large": ConvNeXt(width=192, stages=(3, 3, 27, 3), deep_stem=True),
    },
    markers=(_DEPTHWISE,),
    read_sizes=_read_sizes,
    timm_names=r"convnext(_(atto|femto|pico|nano|tiny|small|base|x?large)(_mlp|(_384)?_in22\w+)?)?",
    supported_settings={
        "model_type": "convnext",
        "hidden_act": "gelu",
        "act_layer": "gelu",
        "norm_layer": "layernorm(2d)?",
        "norm_eps": "1e-06",
        "global_pool": "avg",
        "output_stride": "32",
        "patch_size": "4",
    },
    name_rules=_name_rules,
    head="head.fc",
    first_conv="stem.0",
    timm_model=_timm_model,
    timm_lacks=_timm_lacks,
    choices={"stem": ("patch", "conv")},
    adopted_fields=("deep_stem", "final_norm_eps"),
)
