"""ResNet (He et al., 2016, arXiv 1512.03385), striding in its 3×3 convolutions as timm's does."""

import functools
import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from robust_vit_jax.errors import UserError, unknown
from robust_vit_jax.models.arithmetic import Arithmetic, convolve, in_float32
from robust_vit_jax.models.family import Family, Pretrained, Sizes
from robust_vit_jax.models.layers import head
from robust_vit_jax.models.network import Network
from robust_vit_jax.runtime.devices import with_gathered_kernel

# Each stem gives the size and the stride of the first convolution. Max pooling follows either.
STEMS = {"imagenet": (7, 2), "cifar": (3, 1)}
_he_normal = nn.initializers.variance_scaling(2.0, "fan_out", "normal")


@in_float32
def _normalize(x: jax.Array, mean: jax.Array, factor: jax.Array, bias: jax.Array) -> jax.Array:
    return (x - mean) * factor + bias


class ConvNorm(nn.Module):
    """A convolution, then BatchNorm with PyTorch's ε, momentum and unbiased running variance."""

    features: int
    size: int
    stride: int
    arithmetic: Arithmetic
    scale_init: nn.initializers.Initializer = nn.initializers.ones

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        shape = (self.features,)
        kernel = self.param("kernel", _he_normal, (self.size, self.size, x.shape[-1], *shape))
        scale = self.param("scale", self.scale_init, shape)
        bias = self.param("bias", nn.initializers.zeros, shape)
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, shape)
        running_var = self.variable("batch_stats", "var", jnp.ones, shape)

        layer = functools.partial(convolve, stride=self.stride, arithmetic=self.arithmetic)
        x = with_gathered_kernel(layer, x, kernel)
        mean, var = running_mean.value, running_var.value
        if train:
            # Under jit, the statistics span the global batch, however it is split over devices.
            wide, count = x.astype(jnp.float32), x[..., 0].size
            mean, var = wide.mean(axis=(0, 1, 2)), wide.var(axis=(0, 1, 2))
            running_mean.value += 0.1 * (mean - running_mean.value)
            running_var.value += 0.1 * (var * (count / max(count - 1, 1)) - running_var.value)
        return _normalize(x, mean, scale * jax.lax.rsqrt(var + 1e-5), bias)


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
        return math.ceil(self.image_size / STEMS[self.stem][1] / 8) ** 2

    @nn.nowrap
    def check_sizes(self) -> None:
        if self.stem not in STEMS:
            raise unknown("stem", self.stem, STEMS)
        if len(self.stages) != 4:
            raise UserError(f"A ResNet has 4 stages, not {len(self.stages)}. Give four numbers.")

    @nn.compact
    def __call__(
        self, images: jax.Array, skip: jax.Array | None = None, train: bool = False
    ) -> jax.Array:
        x = nn.relu(ConvNorm(64, *STEMS[self.stem], self.arithmetic, name="stem")(images, train))
        x = nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for stage, depth in enumerate(self.stages):
            width = self.width * 2**stage
            inside = width * self.widen
            for index in range(depth):
                stride = 2 if stage and not index else 1
                basic = ((width, 3, stride), (width, 3, 1))
                bottleneck = ((inside, 1, 1), (inside, 3, stride), (4 * width, 1, 1))
                layers = bottleneck if self.bottleneck else basic
                block = self.block(Block, static_argnums=2)
                x = block(layers, self.arithmetic, name=f"block{stage + 1}_{index}")(x, train)
        return head(self.num_classes)(x.mean(axis=(1, 2), dtype=jnp.float32))


def _read_sizes(weights: Pretrained, settings: dict[str, Any]) -> Sizes:
    tensors = weights.tensors
    _, channels, size, _ = tensors["conv1.weight"].shape
    inside, outside = len(tensors["layer1.0.conv1.weight"]), tensors.get("layer1.0.conv3.weight")
    width = inside if outside is None else len(outside) // 4
    return {
        "channels": channels,
        "stem": {kernel: stem for stem, (kernel, _) in STEMS.items()}[size],
        "stages": tuple(weights.count_numbered(rf"layer{stage}\.") for stage in (1, 2, 3, 4)),
        "width": width,
        "bottleneck": outside is not None,
        "widen": inside // width,
    }


def _check_stem(weights: Pretrained, name: str, _: ResNet, found: Sizes, given: Sizes) -> list[str]:
    if found["stem"] == "cifar" and weights.origin != "export" and "stem" not in given:
        raise UserError(
            f"{weights.source} starts with a 3×3 convolution. Our ResNet follows that with max "
            "pooling, as the paper does, but most CIFAR ResNets do not. If these weights were "
            "trained with max pooling, set stem=cifar."
        )
    return []


def _timm_model(name: str, network: ResNet) -> tuple[str, Sizes]:
    widths = [network.width * 2**stage for stage in range(len(network.stages))]
    return name, {"layers": list(network.stages), "channels": widths}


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
    stems=tuple(STEMS),
    check_import=_check_stem,
)
