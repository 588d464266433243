"""The L2 norm, under which ε bounds the Euclidean length of the whole perturbation."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from robust_vit_jax.threat import squares
from robust_vit_jax.threat.norm import (
    ROUNDING,
    ImageShape,
    Norm,
    Radius,
    newton_onto_plane,
    pixel_axes,
)


class L2(Norm):
    per_pixel = False
    sparse = False
    # PGD starts near the sphere, almost orthogonal to the gradient. From there, steps that add up
    # to r·ε gain only the fraction tanh(r) of the highest loss of a linear model.
    pgd_reach = 2
    dual_order = 2

    def diameter(self, values: int) -> float:
        return math.sqrt(values)

    def length(self, delta: jax.Array) -> jax.Array:
        return _length(delta).reshape(-1)

    def sample(self, key: jax.Array, shape: tuple[int, ...], eps: Radius) -> jax.Array:
        direction_key, radius_key = jax.random.split(key)
        direction = _direction(jax.random.normal(direction_key, shape))
        volume = jax.random.uniform(radius_key, shape[:1] + (1,) * (len(shape) - 1))
        return eps * volume ** (1 / math.prod(shape[1:])) * direction

    def sample_surface(self, keys: jax.Array, shape: tuple[int, ...], eps: Radius) -> jax.Array:
        return eps * _direction(jax.vmap(lambda key: jax.random.normal(key, shape))(keys))

    def ascent(self, gradient: jax.Array, x: jax.Array) -> jax.Array:
        return _direction(gradient)

    def project(self, delta: jax.Array, images: jax.Array, eps: Radius) -> jax.Array:
        length = _length(delta)
        return jnp.clip(delta * jnp.where(length > eps, eps / length, 1.0), -images, 1 - images)

    def contains(self, delta: jax.Array, eps: Radius) -> jax.Array:
        return self.length(delta) <= eps * (1 + 1e-5) + ROUNDING * delta[0].size ** 0.5

    def move_onto_plane(self, x: jax.Array, normal: jax.Array, gap: jax.Array) -> jax.Array:
        return newton_onto_plane(x, normal, gap, power=1)

    def square_start(self, key: jax.Array, shape: ImageShape) -> jax.Array:
        return squares.tiles(key, shape, order=2)

    def square_sides(self, sides: np.ndarray) -> np.ndarray:
        return squares.odd_sides(sides)

    def square_change(
        self, delta: jax.Array, eps: Radius, side: jax.Array, uniform: jax.Array
    ) -> jax.Array:
        moved = squares.move_mass(delta, eps, side, uniform, order=2)
        return eps * squares.unit(moved, 2, (0, 1, 2))


def _length(x: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.sum(x * x, pixel_axes(x), keepdims=True))


def _direction(x: jax.Array) -> jax.Array:
    """Scales each image to a length of 1, and leaves an image of zeros as it is."""
    # A confident model's gradient can be so small that its squares underflow: rescale it first.
    largest = jnp.max(jnp.abs(x), pixel_axes(x), keepdims=True)
    x /= jnp.where(largest == 0, 1.0, largest)
    return x / jnp.where(largest == 0, 1.0, _length(x))
