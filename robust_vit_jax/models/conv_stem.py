"""The convolutional stem of Singh, Croce and Hein, 2023, arXiv 2303.01870."""

import functools
import re
from collections.abc import Callable

import flax.linen as nn
import jax

from robust_vit_jax.models.arithmetic import Arithmetic
from robust_vit_jax.models.convolution import convolve
from robust_vit_jax.models.layers import Conv, LayerNorm, gelu

CONV_STEM = "patch_embed.proj.stem"  # The ViTs of Singh et al. use this prefix.


def halvings(patch_size: int) -> int:
    """Returns the number of stride-2 convolutions that make patches of that size."""
    return patch_size.bit_length() - 1


def conv_stem_rules(prefix: str) -> tuple[tuple[str, Callable[[re.Match[str]], str]], ...]:
    """Returns the name rules for a `ConvStem` named `stem`, as one `nn.Sequential` in PyTorch."""
    return (
        (r"^stem/conv(\d)", lambda match: f"{prefix}/{3 * int(match[1])}"),
        (r"^stem/norm(\d)", lambda match: f"{prefix}/{3 * int(match[1]) + 1}"),
    )


class ConvStem(nn.Module):
    """3×3 convolutions, each followed by LayerNorm and GELU. `layers` has each width and stride."""

    layers: tuple[tuple[int, int], ...]
    arithmetic: Arithmetic

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for index, (width, stride) in enumerate(self.layers):
            operation = functools.partial(convolve, stride=stride, arithmetic=self.arithmetic)
            x = Conv((3, 3, x.shape[-1], width), operation, name=f"conv{index}")(x)
            x = gelu(LayerNorm(1e-6, name=f"norm{index}")(x))
        return x
