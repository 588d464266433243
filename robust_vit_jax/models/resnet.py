"""ResNet (He et al., 2016, arXiv 1512.03385), striding in its 3×3 convolutions as timm's does."""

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
from robust_vit_jax.models.layers import batch_norm, he_normal, head
from robust_vit_jax.models.network import Network, separate_body
from robust_vit_jax.models.parts import is_frozen
from robust_vit_jax.runtime.devices import with_gathered_kernel

# Each stem gives the size and the stride of the first convolution, and whether max pooling follows.
STEMS = {"imagenet": (7, 2, True), "cifar": (3, 1, True), "cifar_no_pool": (3, 1, False)}


class ConvNorm(nn.Module):
    """A convolution, then BatchNorm."""

    features: int
    size: int
    stride: int
    arithmetic: Arithmetic
    scale_init: nn.initializers.Initializer = nn.initializers.ones

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        kernel = self.param("kernel", he_normal, (self.size, self.size, x.shape[-1], self.features))
        layer = functools.partial(convolve, stride=self.stride, arithmetic=self.arithmetic)
        return batch_norm(self, with_gathered_kernel(layer, x, kernel), train, self.scale_init)


class Block(nn.Module):
    """A residual block. `layers` has the features, kernel size and stride of each convolution."""

    layers: tuple[tuple[int, int, int], ...]
    arithmetic: Arithmetic

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        y = x
        for number, layer in enumerate(self.layers[:-1], start=1):
            y = nn.relu(ConvNorm(*layer, self.arithmetic, name=f"conv{number}")(y, train))
        # A scale of zero starts the block as the identity.
        name = f"conv{len(self.layers)}"
        y = ConvNorm(*self.layers[-1], self.arithmetic, nn.initializers.zeros, name=name)(y, train)
        stride = max(stride for _, _, stride in self.layers)
        if stride > 1 or x.shape[-1] != y.shape[-1]:
            x = ConvNorm(y.shape[-1], 1, stride, self.arithmetic, name="shortcut")(x, train)
        return nn.relu(x + y)


class ResNet(Network):
    """A ResNet with four stages of basic or bottleneck blocks.

    `width` is that of the first stage, and doubles at each later one. `widen` multiplies a
    bottleneck's inner width.
    """

    family = "resnet"
    batch_dependent = True
    width: int = 64
    stages: tuple[int, ...] = (3, 4, 6, 3)
    bottleneck: bool = True
    widen: int = 1
    stem: str = "imagenet"

    @property
    def num_blocks(self) -> int:
        return 0

    @property
    def tokens(self) -> int:
        _, stride, pools = STEMS[self.stem]
        return math.ceil(self.side / stride / (8 if pools else 4)) ** 2

    @property
    def body(self) -> dict[str, int]:
        return separate_body(self.stages)

    @property
    def generic_name(self) -> str:
        layers = 2 + sum(self.stages) * (3 if self.bottleneck else 2)
        return f"wide_resnet{layers}_{self.widen}" if self.widen > 1 else f"resnet{layers}"

    @nn.nowrap
    def check_sizes(self) -> None:
        if len(self.stages) != 4:
            raise UserError(f"A ResNet has 4 stages, not {len(self.stages)}. Give four numbers.")

    @nn.compact
    def __call__(
        self, images: jax.Array, skip: jax.Array | None = None, train: bool = False
    ) -> jax.Array:
        size, stride, pools = STEMS[self.stem]
        stem = ConvNorm(64, size, stride, self.arithmetic, name="stem")
        x = nn.relu(stem(images, train and not is_frozen(self, "stem")))
        x = nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1))) if pools else x
        for stage, depth in enumerate(self.stages):
            width = self.width * 2**stage
            inside = width * self.widen
            for index in range(depth):
                stride = 2 if stage and not index else 1
                basic = ((width, 3, stride), (width, 3, 1))
                bottleneck = ((inside, 1, 1), (inside, 3, stride), (4 * width, 1, 1))
                layers = bottleneck if self.bottleneck else basic
                name = f"block{stage + 1}_{index}"
                block = self.block(Block, static_argnums=2)(layers, self.arithmetic, name=name)
                x = block(x, train and not is_frozen(self, name))
        return head(self.num_classes)(x.mean(axis=(1, 2), dtype=jnp.float32))


def _read_sizes(weights: Pretrained, settings: dict[str, Any]) -> Sizes:
    tensors = weights.tensors
    _, channels, size, _ = tensors["conv1.weight"].shape
    inside, outside = len(tensors["layer1.0.conv1.weight"]), tensors.get("layer1.0.conv3.weight")
    width = inside if outside is None else len(outside) // 4
    return {
        "channels": channels,
        **{7: {"stem": "imagenet"}, 3: _small_stem(weights)}[size],
        "stages": tuple(weights.count_numbered(rf"layer{stage}\.") for stage in (1, 2, 3, 4)),
        "width": width,
        "bottleneck": outside is not None,
        "widen": inside // width,
    }


def _small_stem(weights: Pretrained) -> Sizes:
    """Returns the fields of a ResNet that starts with a 3×3 convolution."""
    if weights.layout == "cifar_resnet":
        return {"stem": "cifar_no_pool", "image_size": 32}
    answers = "cifar if it does, as in the paper, or cifar_no_pool, as in most CIFAR ResNets"
    return {"stem": Untold("whether max pooling follows its 3×3 convolution", answers)}


def _timm_model(name: str, network: ResNet) -> tuple[str, Sizes]:
    widths = [network.width * 2**stage for stage in range(len(network.stages))]
    arguments: Sizes = {"layers": list(network.stages), "channels": widths}
    if not network.bottleneck:
        return "resnet18", arguments
    if network.widen > 2:
        arguments["base_width"] = 64 * network.widen
    return "wide_resnet50_2" if network.widen > 1 else "resnet50", arguments


FAMILY = Family(
    title="ResNet",
    networks={
        "resnet18": ResNet(stages=(2, 2, 2, 2), bottleneck=False),
        "resnet50": ResNet(),
        "wide_resnet50_2": ResNet(widen=2),
    },
    markers=("layer1.0.conv1.weight",),
    read_sizes=_read_sizes,
    timm_names=r"(wide_|tv_|s[sw]s?l_)?resnet(\d+(_2)?)?",
    supported_settings={
        "model_type": "resnet",
        "hidden_act": "relu",
        "act_layer": "relu",
        "norm_layer": "batchnorm(2d)?",
        "bn_eps": "1e-05",
        "global_pool": "avg",
        "output_stride": "32",
        "aa_layer": "",
        "avg_down": "False",
        "replace_stem_pool": "False",
        "block_args": r"\{\}",
        "downsample_in_first_stage": "False",
        "downsample_in_bottleneck": "False",
    },
    name_rules=lambda network: (
        (r"^stem", "conv1"),
        (r"^block(\d)_", r"layer\1/"),
        (r"conv(\d)/(?!kernel)", r"bn\1/"),
        (r"shortcut/(?=kernel)", "downsample/0/"),
        (r"shortcut/", "downsample/1/"),
        (r"/(mean|var)$", r"/running_\1"),
        (r"^head", "fc"),
    ),
    head="fc",
    first_conv="conv1",
    timm_model=_timm_model,
    timm_lacks=lambda network: "3×3 first convolution" if network.stem != "imagenet" else "",
    choices={"stem": tuple(STEMS)},
)
