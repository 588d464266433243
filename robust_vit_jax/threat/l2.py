"""The L2 norm, under which ε bounds the Euclidean length of the whole perturbation."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from robust_vit_jax.threat.norm import (
    ROUNDING,
    ImageShape,
    Norm,
    Radius,
    newton_onto_plane,
    pixel_axes,
    random_signs,
    random_square,
)


class L2(Norm):
    per_pixel = False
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

    def steepest_ascent(self, gradient: jax.Array) -> jax.Array:
        return _direction(gradient)

    def project(self, delta: jax.Array, images: jax.Array, eps: Radius) -> jax.Array:
        length = _length(delta)
        return jnp.clip(delta * jnp.where(length > eps, eps / length, 1.0), -images, 1 - images)

    def contains(self, delta: jax.Array, eps: Radius) -> jax.Array:
        return self.length(delta) <= eps * (1 + 1e-5) + ROUNDING * delta[0].size ** 0.5

    def move_onto_plane(self, x: jax.Array, normal: jax.Array, gap: jax.Array) -> jax.Array:
        return newton_onto_plane(x, normal, gap, power=1)

    def square_start(self, key: jax.Array, shape: ImageShape) -> jax.Array:
        """Samples five tiles of η along the shorter side, each with its own rotation and signs."""
        height, width, channels = shape
        side = max(min(height, width) // 5, 1)
        tile = bumps(jnp.arange(side)[:, None], jnp.arange(side)[None], side, side)
        uniform = jax.random.uniform(key, (height // side, 1, width // side, 1, 1 + channels))
        tiles = jnp.where(uniform[..., :1] < 0.5, tile[:, None, :, None], tile.T[:, None, :, None])
        tiles = tiles * random_signs(uniform[..., 1:])
        tiles = tiles.reshape(height // side * side, -1, channels)
        margins = [(length % side // 2, length % side - length % side // 2) for length in shape[:2]]
        return _unit(jnp.pad(tiles, (*margins, (0, 0))), (0, 1, 2))

    def square_sides(self, sides: np.ndarray) -> np.ndarray:
        return np.maximum(sides, 3) | 1

    def square_change(
        self, delta: jax.Array, eps: Radius, side: jax.Array, uniform: jax.Array
    ) -> jax.Array:
        """Moves the mass of δ from one square into another, with any mass that clipping removed."""
        rows, columns, filled = random_square(delta.shape, side, uniform[:2])
        _, _, emptied = random_square(delta.shape, side, uniform[2:4])
        rotated = uniform[4] < 0.5
        rows, columns = jnp.where(rotated, columns, rows), jnp.where(rotated, rows, columns)
        eta = bumps(rows, columns, side, min(delta.shape[:2]))
        # In a single pixel the old sign would cancel the new one, and no sign could ever change.
        pattern = _unit(eta * random_signs(uniform[5:]) + _unit(delta * filled) * (side > 1))
        unused = jnp.maximum(eps**2 - jnp.sum(delta**2), 0) / delta.shape[2]
        length = jnp.sqrt(unused + jnp.sum((delta * (filled | emptied)) ** 2, axis=(0, 1)))
        return eps * _unit(jnp.where(filled, length * pattern, delta * ~emptied), (0, 1, 2))


def bumps(rows: jax.Array, columns: jax.Array, side: jax.Array | int, largest: int) -> jax.Array:
    """Returns the Square Attack's η, of length 1: a peak in half a square, a trough in the rest."""
    # Each ring around a half's centre adds 1 / (radius + 1)² to all that it encloses.
    sums = jnp.asarray(np.cumsum([0, *1 / np.arange(1, largest + 2) ** 2]), jnp.float32)

    def half(top: jax.Array | int, height: jax.Array | int) -> jax.Array:
        radius = jnp.maximum(abs(rows - top - height // 2), abs(columns - side // 2))
        inside = (rows >= top) & (rows < top + height) & (columns >= 0) & (columns < side)
        return _unit(inside * (sums[side // 2 + 1] - sums[jnp.minimum(radius, largest)]))

    return _unit(half(0, side // 2) - half(side // 2, side - side // 2))


def _unit(x: jax.Array, axes: tuple[int, ...] = (0, 1)) -> jax.Array:
    return x / (jnp.sqrt(jnp.sum(x * x, axes, keepdims=True)) + 1e-12)


def _length(x: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.sum(x * x, pixel_axes(x), keepdims=True))


def _direction(x: jax.Array) -> jax.Array:
    """Scales each image to a length of 1, and leaves an image of zeros as it is."""
    # A confident model's gradient can be so small that its squares underflow: rescale it first.
    largest = jnp.max(jnp.abs(x), pixel_axes(x), keepdims=True)
    x /= jnp.where(largest == 0, 1.0, largest)
    return x / jnp.where(largest == 0, 1.0, _length(x))
