"""Pre-activation ResNets (He et al., 2016, arXiv 1603.05027), as the field trains them on CIFAR.

A WideResNet (Zagoruyko and Komodakis, 2016, arXiv 1605.07146) is one with three wide stages. timm
has neither, so their tensors take the names of RobustBench's class `PreActResNet`.
"""

import functools
import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from robust_vit_jax.errors import UserError
from robust_vit_jax.models.arithmetic import Arithmetic
from robust_vit_jax.models.convolution import convolve
from robust_vit_jax.models.family import Family, Pretrained, Sizes, Untold
from robust_vit_jax.models.layers import ACTIVATIONS, Conv, batch_norm, he_normal, head
from robust_vit_jax.models.network import Network, separate_body
from robust_vit_jax.models.parts import is_frozen

_SHORTCUT = "layer2.0.shortcut.0.weight"
_WIDE_STEM = 16


class BatchNorm(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        return batch_norm(self, x, train)


class Block(nn.Module):
    """A residual block of two convolutions, each after BatchNorm and the activation."""

    width: int
    stride: int
    activation: str
    shortcut: str
    shortcut_size: int
    same_padding: bool
    arithmetic: Arithmetic

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        activate = ACTIVATIONS[self.activation]
        activated = activate(BatchNorm(name="bn1")(x, train))
        y = self._conv("conv1", activated, 3, self.stride)
        y = self._conv("conv2", activate(BatchNorm(name="bn2")(y, train)), 3, 1)
        if self.stride > 1 or x.shape[-1] != self.width:
            x = activated if self.shortcut == "activated" else x
            x = self._conv("shortcut", x, self.shortcut_size, self.stride)
        return x + y

    def _conv(self, name: str, x: jax.Array, size: int, stride: int) -> jax.Array:
        options: Any = {"stride": stride, "arithmetic": self.arithmetic, "same": self.same_padding}
        shape = size, size, x.shape[-1], self.width
        return Conv(shape, functools.partial(convolve, **options), he_normal, False, name=name)(x)


class PreActResNet(Network):
    """A 3×3 convolution, then stages of pre-activation blocks.

    Attributes:
        width: the width of the first stage, which doubles at each later one.
        shortcut: whether a shortcut's convolution reads the block's `raw` or `activated` input.
        shortcut_size: the side of that convolution's kernel.
        same_padding: whether a stride pads only below and to the right, as in DeepMind's networks.
        final_norm: whether BatchNorm and the activation come before the pooling.
    """

    family = "preact_resnet"
    batch_dependent = True
    image_size: int = 32
    num_classes: int = 10
    stem_width: int = 64
    width: int = 64
    stages: tuple[int, ...] = (2, 2, 2, 2)
    activation: str = "relu"
    shortcut: str = "activated"
    shortcut_size: int = 1
    same_padding: bool = False
    final_norm: bool = True

    @property
    def num_blocks(self) -> int:
        return 0

    @property
    def tokens(self) -> int:
        return math.ceil(self.side / 4) ** 2

    @property
    def body(self) -> dict[str, int]:
        return separate_body(self.stages)

    @property
    def generic_name(self) -> str:
        prefix, layers = "dm_" if self.same_padding else "", 2 * sum(self.stages)
        if self.stem_width == _WIDE_STEM:
            return f"{prefix}wrn_{layers + 4}_{self.width / _WIDE_STEM:g}"
        return f"{prefix}preact_resnet{layers + 2}"

    @nn.nowrap
    def check_sizes(self) -> None:
        if len(self.stages) < 2:
            raise UserError(
                "A WideResNet has 3 stages, and a PreActResNet 4. Give each one's blocks."
            )

    @nn.compact
    def __call__(
        self, images: jax.Array, skip: jax.Array | None = None, train: bool = False
    ) -> jax.Array:
        first = functools.partial(convolve, stride=1, arithmetic=self.arithmetic)
        x = Conv((3, 3, self.channels, self.stem_width), first, he_normal, False, name="stem")(
            images
        )
        options = self.activation, self.shortcut, self.shortcut_size, self.same_padding
        for stage, depth in enumerate(self.stages):
            for index in range(depth):
                sizes = self.width * 2**stage, 2 if stage and not index else 1
                name, kind = f"block{stage + 1}_{index}", self.block(Block, static_argnums=2)
                block = kind(*sizes, *options, self.arithmetic, name=name)
                x = block(x, train and not is_frozen(self, name))
        if self.final_norm:
            x = BatchNorm(name="norm")(x, train and not is_frozen(self, "norm"))
            x = ACTIVATIONS[self.activation](x)
        return head(self.num_classes)(x.mean(axis=(1, 2), dtype=jnp.float32))


def _read_sizes(weights: Pretrained, settings: dict[str, Any]) -> Sizes:
    tensors, stages = weights.tensors, range(1, weights.count_numbered("layer") + 1)
    stem_width, channels, _, _ = tensors["conv1.weight"].shape
    activation = Untold(
        "which activation function it has", "swish, as in nearly all of RobustBench, or relu"
    )
    shortcut = Untold(
        "what the convolution of a shortcut reads",
        "raw, as in Wong et al.'s fast training, or activated, as in Rice et al.'s models",
    )
    by_layout: dict[str, Sizes] = {
        "wide_resnet": {"shortcut": "activated"},
        "dm_wide_resnet": {"shortcut": "activated", "activation": activation},
        "dm_preact_resnet": {"shortcut": "raw", "activation": activation},
    }
    return {
        "channels": channels,
        "image_size": 32,
        "activation": "relu",
        "stem_width": stem_width,
        "width": len(tensors["layer1.0.conv1.weight"]),
        "stages": tuple(weights.count_numbered(rf"layer{stage}\.") for stage in stages),
        "shortcut_size": tensors[_SHORTCUT].shape[-1],
        "same_padding": weights.layout.startswith("dm_"),
        "final_norm": "bn.weight" in tensors,
        **by_layout.get(weights.layout, {"shortcut": shortcut}),
    }


def _wide(depth: int, factor: int, **options: Any) -> PreActResNet:
    """Returns the WideResNet-depth-factor."""
    stages = ((depth - 4) // 6,) * 3
    return PreActResNet(stem_width=_WIDE_STEM, width=16 * factor, stages=stages, **options)


_DEEPMIND: Any = {"activation": "swish", "same_padding": True}
FAMILY = Family(
    title="WideResNet or PreActResNet",
    networks={
        "wrn_28_10": _wide(28, 10),
        "wrn_34_10": _wide(34, 10),
        "dm_wrn_28_10": _wide(28, 10, **_DEEPMIND),
        "dm_wrn_70_16": _wide(70, 16, **_DEEPMIND),
        "preact_resnet18": PreActResNet(),
        "dm_preact_resnet18": PreActResNet(shortcut="raw", shortcut_size=3, **_DEEPMIND),
    },
    markers=("layer1.0.conv1.weight", _SHORTCUT),
    read_sizes=_read_sizes,
    timm_names=r"(dm_?)?(wrn|wide_?resnet|pre_?act_?resnet)[-\w]*",
    supported_settings={},
    name_rules=lambda network: (
        (r"^stem", "conv1"),
        (r"^block(\d+)_", r"layer\1/"),
        (r"shortcut/", "shortcut/0/"),
        (r"/(mean|var)$", r"/running_\1"),
        (r"^norm", "bn"),
        (r"^head", "linear"),
    ),
    head="linear",
    first_conv="conv1",
    timm_model=lambda name, network: (network.family, {}),
    timm_lacks=lambda network: "architecture",
    choices={"activation": ("relu", "swish"), "shortcut": ("raw", "activated")},
    adopted_fields=("activation", "shortcut", "final_norm"),
)
