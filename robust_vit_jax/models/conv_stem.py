"""The convolutional stem of Singh, Croce and Hein, 2023, arXiv 2303.01870."""

import functools

import flax.linen as nn
import jax

from robust_vit_jax.models.arithmetic import Arithmetic, convolve
from robust_vit_jax.models.layers import LayerNorm, gelu
from robust_vit_jax.runtime.devices import with_gathered_kernel

CONV_STEM = "patch_embed.proj.stem"  # The checkpoints of Singh et al. use this prefix.
_FIRST_WIDTH = 48


def halvings(patch_size: int) -> int:
    """Returns the number of stride-2 convolutions that make patches of that size."""
    return patch_size.bit_length() - 1


class _Halve(nn.Module):
    features: int
    arithmetic: Arithmetic

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        shape = (3, 3, x.shape[-1], self.features)
        kernel = self.param("kernel", nn.initializers.lecun_normal(), shape)
        layer = functools.partial(convolve, stride=2, arithmetic=self.arithmetic)
        bias = self.param("bias", nn.initializers.zeros, shape[-1:])
        x = with_gathered_kernel(layer, x, kernel)
        return x + bias.astype(x.dtype)


class ConvStem(nn.Module):
    """Halves the image and doubles its channels until each position stands for one patch.

    The paper has patches of 16 pixels a side, and so four convolutions. The output is float[batch,
    patches, channels].
    """

    patch_size: int
    arithmetic: Arithmetic

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for stage in range(halvings(self.patch_size)):
            x = _Halve(_FIRST_WIDTH * 2**stage, self.arithmetic, name=f"conv{stage}")(x)
            x = gelu(LayerNorm(1e-6, name=f"norm{stage}")(x))
        return x.reshape(len(x), -1, x.shape[-1])
