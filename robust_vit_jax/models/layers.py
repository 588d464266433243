"""The layers that the networks share. Parameters, norms and activations compute in float32."""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp

from robust_vit_jax.models.arithmetic import Arithmetic, in_float32, matmul
from robust_vit_jax.runtime.devices import with_gathered_kernel

small_normal = nn.initializers.normal(0.02)
he_normal = nn.initializers.variance_scaling(2.0, "fan_out", "normal")


@in_float32
@functools.partial(jax.checkpoint, prevent_cse=False)
def gelu(x: jax.Array) -> jax.Array:
    """Returns the exact GELU, x·Φ(x), which pretrained ViTs use.

    The backward pass recomputes it, which costs less than storing its intermediates.
    """
    return 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5))


def _gated(slope: float) -> Callable[[jax.Array], jax.Array]:
    """Returns the activation x·sigmoid(slope·x), which the backward pass recomputes."""
    return in_float32(jax.checkpoint(lambda x: x * nn.sigmoid(slope * x), prevent_cse=False))


ACTIVATIONS = {"relu": nn.relu, "swish": _gated(1.0), "gelu": gelu, "quick_gelu": _gated(1.702)}


def _mean(x: jax.Array) -> jax.Array:
    return jnp.mean(x, axis=-1, keepdims=True)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _standardize(eps: float, x: jax.Array) -> jax.Array:
    x -= _mean(x)
    return x * jax.lax.rsqrt(_mean(x * x) + eps)


@_standardize.defjvp
def _standardize_jvp(
    eps: float, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """Computes the derivative in closed form, which stores one activation and takes two means.

    The automatic derivative needs more of both.
    """
    x, dx = primals[0] - _mean(primals[0]), tangents[0]
    scale = jax.lax.rsqrt(_mean(x * x) + eps)
    y = x * scale
    return y, scale * (dx - _mean(dx) - y * _mean(y * dx))


class LayerNorm(nn.Module):
    eps: float

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:])
        return in_float32(lambda x, w, b: _standardize(self.eps, x) * w + b)(x, scale, bias)


@in_float32
def _normalize(x: jax.Array, mean: jax.Array, factor: jax.Array, bias: jax.Array) -> jax.Array:
    return (x - mean) * factor + bias


def batch_norm(
    layer: nn.Module,
    x: jax.Array,
    train: bool,
    scale_init: nn.initializers.Initializer = nn.initializers.ones,
) -> jax.Array:
    """Applies BatchNorm with PyTorch's ε, momentum and unbiased running variance.

    Its variables are those of `layer`.
    """
    shape = x.shape[-1:]
    scale = layer.param("scale", scale_init, shape)
    bias = layer.param("bias", nn.initializers.zeros, shape)
    running_mean = layer.variable("batch_stats", "mean", jnp.zeros, shape)
    running_var = layer.variable("batch_stats", "var", jnp.ones, shape)
    mean, var = running_mean.value, running_var.value
    if train:
        # Under jit, the statistics span the global batch, however it is split over devices.
        wide, count = x.astype(jnp.float32), x[..., 0].size
        mean, var = wide.mean(axis=(0, 1, 2)), wide.var(axis=(0, 1, 2))
        running_mean.value += 0.1 * (mean - running_mean.value)
        running_var.value += 0.1 * (var * (count / max(count - 1, 1)) - running_var.value)
    return _normalize(x, mean, scale * jax.lax.rsqrt(var + 1e-5), bias)


def layer_scale(block: nn.Module, name: str, x: jax.Array, initial: float) -> jax.Array:
    """Multiplies each channel by a learned factor (Touvron et al., 2021, arXiv 2103.17239)."""
    factors = block.param(name, nn.initializers.constant(initial), x.shape[-1:])
    return in_float32(jnp.multiply)(x, factors)


class Conv(nn.Module):
    """A convolutional layer, whose result is `operation(x, kernel)`, plus any bias.

    `shape` is the kernel's: its size twice, the channels that an output reads, and the outputs.
    """

    shape: tuple[int, int, int, int]
    operation: Callable[[jax.Array, jax.Array], jax.Array]
    kernel_init: nn.initializers.Initializer = nn.initializers.lecun_normal()
    use_bias: bool = True

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        kernel = self.param("kernel", self.kernel_init, self.shape)
        x = with_gathered_kernel(self.operation, x, kernel)
        if self.use_bias:
            x += self.param("bias", nn.initializers.zeros, self.shape[-1:]).astype(x.dtype)
        return x


class Dense(nn.Module):
    """A linear layer over the last axis, which computes as `arithmetic` says."""

    features: int
    arithmetic: Arithmetic
    kernel_init: nn.initializers.Initializer = nn.initializers.xavier_uniform()
    use_bias: bool = True

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        kernel = self.param("kernel", self.kernel_init, (x.shape[-1], self.features))
        product = functools.partial(matmul, "ni,io->no", arithmetic=self.arithmetic)
        rows = with_gathered_kernel(product, x.reshape(-1, x.shape[-1]), kernel)
        shape = (*x.shape[:-1], self.features)
        # cuBLAS adds the bias within the matmul, but only while its result is still a matrix.
        y = rows if self.arithmetic.for_accelerator else rows.reshape(shape)
        if self.use_bias:
            y += self.param("bias", nn.initializers.zeros, (self.features,)).astype(y.dtype)
        return y.reshape(shape)


def head(num_classes: int, name: str = "head") -> Dense:
    """Returns the classification layer, which always computes in float32.

    That costs nothing, and TRADES compares logits that differ very little.
    """
    return Dense(num_classes, Arithmetic(), small_normal, name=name)


class Mlp(nn.Module):
    """A transformer's feed-forward layer, with `hidden` units."""

    hidden: int
    arithmetic: Arithmetic
    activation: str = "gelu"

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        hidden = ACTIVATIONS[self.activation](Dense(self.hidden, self.arithmetic, name="fc1")(x))
        return Dense(x.shape[-1], self.arithmetic, name="fc2")(hidden)
