"""The L1 norm, under which ε bounds the sum of the changes of all pixels.

The strongest perturbations change a few pixels as far as [0, 1] allows, so every operation here
heeds that box (Croce and Hein, 2021, "Mind the Box", arXiv 2103.01208).
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from robust_vit_jax.threat import squares
from robust_vit_jax.threat.norm import ROUNDING, ImageShape, Norm, Radius, pixel_axes

_PGD_FRACTION = 0.01


class L1(Norm):
    per_pixel = False
    sparse = True
    # Each projection shrinks the random start by only a part of a step's length.
    pgd_reach = 4
    dual_order = math.inf

    def diameter(self, values: int) -> float:
        return values

    def length(self, delta: jax.Array) -> jax.Array:
        return _sum(jnp.abs(delta)).reshape(-1)

    def sample(self, key: jax.Array, shape: tuple[int, ...], eps: Radius) -> jax.Array:
        direction_key, radius_key = jax.random.split(key)
        volume = jax.random.uniform(radius_key, shape[:1] + (1,) * (len(shape) - 1))
        direction = _unit(jax.random.laplace(direction_key, shape))
        return eps * volume ** (1 / math.prod(shape[1:])) * direction

    def sample_surface(self, keys: jax.Array, shape: tuple[int, ...], eps: Radius) -> jax.Array:
        return eps * _unit(jax.vmap(lambda key: jax.random.normal(key, shape))(keys))

    def ascent(self, gradient: jax.Array, x: jax.Array) -> jax.Array:
        """Spreads the step over the steepest 1% of the values, among those that can still move.

        The steepest ascent would move one value alone, which is soon stopped by [0, 1]. This is the
        step of Tramèr and Boneh, 2019, arXiv 1904.13000.
        """
        movable = jnp.where(gradient > 0, x < 1, x > 0)
        return sparse_sign(gradient * movable, math.ceil(_PGD_FRACTION * x[0].size))

    def project(self, delta: jax.Array, images: jax.Array, eps: Radius) -> jax.Array:
        """Returns the nearest point of the ball within the box. `eps` may differ between images.

        Each value shrinks by the same λ, and is then clipped. Clipping after a projection onto the
        ball alone would leave much of ε unused.
        """

        def shrunk(lam: jax.Array) -> jax.Array:
            return jnp.clip(delta - jnp.clip(delta, -lam, lam), -images, 1 - images)

        lam = _largest(lambda lam: _sum(jnp.abs(shrunk(lam))) > eps, delta)
        return shrunk(jnp.nextafter(lam, jnp.inf))

    def contains(self, delta: jax.Array, eps: Radius) -> jax.Array:
        changed = jnp.sum(delta != 0, pixel_axes(delta))
        return self.length(delta) <= eps * (1 + 1e-5) + ROUNDING * changed

    def move_onto_plane(self, x: jax.Array, normal: jax.Array, gap: jax.Array) -> jax.Array:
        """Moves the steepest values as far as they go, and the next one just far enough."""
        gap = jnp.expand_dims(gap, pixel_axes(x))
        weight, direction = jnp.abs(normal), -jnp.sign(gap) * jnp.sign(normal)
        room = jnp.where(direction > 0, 1 - x, x)

        def closed_by(chosen: jax.Array) -> jax.Array:
            return _sum(jnp.where(chosen, weight * room, 0))

        last = _largest(lambda least: closed_by(weight >= least) >= jnp.abs(gap), x)
        left, available = jnp.abs(gap) - closed_by(weight > last), closed_by(weight == last)
        share = jnp.clip(left / jnp.where(available > 0, available, 1), 0, 1)
        return direction * room * jnp.where(weight == last, share, weight > last)

    def square_start(self, key: jax.Array, shape: ImageShape) -> jax.Array:
        return squares.tiles(key, shape, order=1)

    def square_sides(self, sides: np.ndarray) -> np.ndarray:
        return squares.odd_sides(sides)

    def square_change(
        self, delta: jax.Array, eps: Radius, side: jax.Array, uniform: jax.Array
    ) -> jax.Array:
        # The new square overshoots ε, so that the projection makes δ sparser.
        return squares.move_mass(delta, eps, side, uniform, order=1, gain=delta.shape[2])


def sparse_sign(gradient: jax.Array, count: jax.Array | int) -> jax.Array:
    """Returns the signs of the `count` largest values of each gradient, scaled to a length of 1."""
    size = jnp.abs(gradient)
    least = _largest(lambda least: _sum(size >= least) >= count, gradient)
    return _unit(jnp.sign(gradient) * (size >= least))


def _largest(holds: Callable[[jax.Array], jax.Array], like: jax.Array) -> jax.Array:
    """Returns, for each image, the largest float32 for which `holds` is true, or else 0.

    `holds` must be true up to some number and false beyond it. Positive floats are ordered as their
    bits are, so 31 halvings find that number exactly. The paper sorts instead, which XLA does
    slowly.
    """

    def try_bit(index: jax.Array, bits: jax.Array) -> jax.Array:
        trial = bits | (1 << (30 - index)).astype(jnp.int32)
        return jnp.where(holds(trial.view(jnp.float32)), trial, bits)

    zeros = jnp.zeros(like.shape[:1] + (1,) * (like.ndim - 1), jnp.int32)
    return jnp.asarray(jax.lax.fori_loop(0, 31, try_bit, zeros).view(jnp.float32))


def _sum(x: jax.Array) -> jax.Array:
    return jnp.sum(x, pixel_axes(x), jnp.float32, keepdims=True)


def _unit(x: jax.Array) -> jax.Array:
    return x / jnp.maximum(_sum(jnp.abs(x)), 1e-30)
