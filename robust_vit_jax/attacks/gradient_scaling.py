"""Keeps an input gradient within the range of float16, as loss scaling does in training."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from robust_vit_jax.attacks.protocol import per_image
from robust_vit_jax.threat.norm import pixel_axes

# The gradient of a margin reaches about 10 in an undefended network, and float16 ends at 65,504.
_LARGEST_COTANGENT = 64
_LEAST_PEAK = 2**-10  # A gradient whose largest value is lower has lost many others to zero.


def with_scaled_gradient(model: Callable[..., jax.Array], images: jax.Array, **given: Any) -> Any:
    """Computes `model(images)`. Its backward pass starts from the same size for every image.

    The cross-entropy of a confident image has a gradient that float16 would round to zero. A
    gradient that still leaves the range becomes NaN, for which the run is repeated in float32.
    """

    @jax.custom_vjp
    def call(model: Any, given: Any, x: jax.Array) -> Any:
        return model(x, **given)

    def forward(model: Any, given: Any, x: jax.Array) -> Any:
        return jax.vjp(lambda x: model(x, **given), x)

    def backward(pull_back: Any, cotangent: jax.Array) -> tuple[None, None, jax.Array]:
        largest = jnp.max(jnp.abs(cotangent), pixel_axes(cotangent))
        divisor = per_image(jnp.where(largest > 0, largest, 1), cotangent)
        (gradient,) = pull_back(cotangent / divisor * _LARGEST_COTANGENT)
        peak = jnp.max(jnp.abs(gradient), pixel_axes(gradient))
        lost = jnp.isinf(peak) | ((peak < _LEAST_PEAK) & (largest > 0))
        scale = per_image(jnp.where(lost, jnp.nan, largest), gradient)
        return None, None, gradient / _LARGEST_COTANGENT * scale

    call.defvjp(forward, backward)
    return call(model, given, images)
