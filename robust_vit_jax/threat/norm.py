"""What the attacks need of a norm, and the helpers that several norms share."""

import abc
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

Radius: TypeAlias = float | jax.Array
ImageShape: TypeAlias = tuple[int, int, int]
ROUNDING = float(np.finfo(np.float32).eps)
_NEWTON_STEPS = 12


class Norm(abc.ABC):
    """The operations that depend on a threat model's norm. Arrays are batches unless stated."""

    @property
    @abc.abstractmethod
    def per_pixel(self) -> bool:
        """Whether ε bounds each pixel by itself, so that it means the same at any image size."""

    @property
    @abc.abstractmethod
    def sparse(self) -> bool:
        """Whether the strongest perturbations change few pixels. APGD then takes sparse steps."""

    @property
    @abc.abstractmethod
    def pgd_reach(self) -> int:
        """The multiple of ε that the steps of PGD must add up to, or else it is too weak."""

    @property
    @abc.abstractmethod
    def dual_order(self) -> float:
        """The q of the dual norm Lq, with which FAB estimates the distance to a boundary."""

    @abc.abstractmethod
    def diameter(self, values: int) -> float:
        """Returns the distance from a black image to a white one, each of that many values."""

    @abc.abstractmethod
    def length(self, delta: jax.Array) -> jax.Array:
        """Returns ‖δ‖ for each image, as float[batch]."""

    @abc.abstractmethod
    def sample(self, key: jax.Array, shape: tuple[int, ...], eps: Radius) -> jax.Array:
        """Samples a batch of that shape uniformly from the ε-ball, for PGD's random start."""

    @abc.abstractmethod
    def sample_surface(self, keys: jax.Array, shape: tuple[int, ...], eps: Radius) -> jax.Array:
        """Samples, for each key, one δ of that shape with ‖δ‖ = ε. APGD and FAB start there."""

    @abc.abstractmethod
    def ascent(self, gradient: jax.Array, x: jax.Array) -> jax.Array:
        """Returns the direction of PGD's step from x, of length 1, or 0 for a zero gradient.

        It must hold for gradients as small as 1e-30 and as large as 1e30.
        """

    @abc.abstractmethod
    def project(self, delta: jax.Array, images: jax.Array, eps: Radius) -> jax.Array:
        """Brings δ into the ε-ball, and images + δ into [0, 1]."""

    @abc.abstractmethod
    def contains(self, delta: jax.Array, eps: Radius) -> jax.Array:
        """Returns bool[batch]: whether ‖δ‖ ≤ ε, up to float32 rounding. A NaN gives False."""

    @abc.abstractmethod
    def move_onto_plane(self, x: jax.Array, normal: jax.Array, gap: jax.Array) -> jax.Array:
        """Returns FAB's projection: the shortest d with gap + normal·d = 0 and x + d in [0, 1].

        `gap` is float[batch]. If the plane misses [0, 1], d leads to the point that is nearest it.
        """

    @abc.abstractmethod
    def square_start(self, key: jax.Array, shape: ImageShape) -> jax.Array:
        """Samples the Square Attack's first δ for one image, with a length of 1."""

    @abc.abstractmethod
    def square_sides(self, sides: np.ndarray) -> np.ndarray:
        """Rounds the scheduled sides of the squares, which may be 0, to sides that can be used."""

    @abc.abstractmethod
    def square_change(
        self, delta: jax.Array, eps: Radius, side: jax.Array, uniform: jax.Array
    ) -> jax.Array:
        """Proposes the Square Attack's next δ for one image. The caller projects it.

        `uniform` holds 5 + channels random samples from [0, 1).
        """


def pixel_axes(x: jax.Array) -> tuple[int, ...]:
    """Returns all axes of a batch but the first."""
    return tuple(range(1, x.ndim))


def random_signs(uniform: jax.Array) -> jax.Array:
    """Turns uniform samples from [0, 1) into −1 and 1, with equal probability."""
    return jnp.where(uniform < 0.5, -1.0, 1.0)


def random_square(
    shape: tuple[int, ...], side: jax.Array, uniform: jax.Array
) -> tuple[jax.Array, ...]:
    """Places a square in an image, given two samples from [0, 1).

    Returns the rows [h, 1, 1] and columns [1, w, 1] counted from its corner, and its mask.
    """
    rows, columns = (
        jnp.arange(length) - jnp.minimum((u * (length - side + 1)).astype(int), length - side)
        for length, u in zip(shape[:2], uniform, strict=True)
    )
    rows, columns = rows[:, None, None], columns[None, :, None]
    return rows, columns, (rows >= 0) & (rows < side) & (columns >= 0) & (columns < side)


def newton_onto_plane(x: jax.Array, normal: jax.Array, gap: jax.Array, power: float) -> jax.Array:
    """Solves `Norm.move_onto_plane` for an Lp norm with p > 1. `power` is its dual order minus 1.

    Each pixel moves by min(λ·|normal|^power, its room in [0, 1]). The gap that this closes is
    concave and piecewise linear in λ, so Newton's method reaches the root from below, without the
    sort of the paper's method.
    """
    shape, x, normal = x.shape, x.reshape(len(x), -1), normal.reshape(len(x), -1)
    scale = jnp.abs(normal).max(axis=1, keepdims=True)
    scale = jnp.where(scale > 0, scale, 1)  # The squares of a small gradient would underflow.
    weight, needed = jnp.abs(normal) / scale, jnp.abs(gap)[:, None] / scale
    direction = -jnp.sign(gap)[:, None] * jnp.sign(normal)
    room = jnp.where(direction > 0, 1 - x, x)
    speed = weight**power

    def newton(_: int, lam: jax.Array) -> jax.Array:
        closed = jnp.sum(weight * jnp.minimum(lam * speed, room), axis=1, keepdims=True)
        slope = jnp.sum(jnp.where(lam * speed < room, weight * speed, 0), axis=1, keepdims=True)
        return jnp.minimum(lam + jnp.where(slope > 0, (needed - closed) / slope, 0), 1e30)

    lam = jax.lax.fori_loop(0, _NEWTON_STEPS, newton, jnp.zeros_like(needed))
    return (direction * jnp.minimum(lam * speed, room)).reshape(shape)
