"""The layers that the networks share. Parameters, norms and GELU are float32 in every layout."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp

from robust_vit_jax.models.arithmetic import Arithmetic, in_float32, matmul
from robust_vit_jax.runtime.devices import with_gathered_kernel

small_normal = nn.initializers.normal(0.02)


@in_float32
@functools.partial(jax.checkpoint, prevent_cse=False)
def gelu(x: jax.Array) -> jax.Array:
    """Returns the exact GELU, x·Φ(x), which pretrained ViTs use.

    The backward pass recomputes it, which costs less than storing its intermediates.
    """
    return 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5))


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
    """A transformer's feed-forward layer, with `hidden` units and GELU."""

    hidden: int
    arithmetic: Arithmetic

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        hidden = gelu(Dense(self.hidden, self.arithmetic, name="fc1")(x))
        return Dense(x.shape[-1], self.arithmetic, name="fc2")(hidden)
