"""The threat model: a norm and a radius around [0, 1] images."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from robust_vit_jax.arrays import is_traced
from robust_vit_jax.errors import UserError, unknown

NORMS = ("linf", "l2")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Threat:
    """Perturbations δ with ‖δ‖ ≤ eps and x + δ in [0, 1]. Arrays have the batch on axis 0."""

    norm: str = dataclasses.field(metadata={"static": True})
    eps: float | jax.Array

    def sample(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        """Draws δ uniformly from the ball. The caller projects it into the box."""
        if self.norm == "linf":
            return self.eps * jax.random.uniform(key, shape, minval=-1.0, maxval=1.0)
        direction_key, radius_key = jax.random.split(key)
        direction = _unit(jax.random.normal(direction_key, shape))
        volume = jax.random.uniform(radius_key, shape[:1] + (1,) * (len(shape) - 1))
        return self.eps * volume ** (1 / math.prod(shape[1:])) * direction

    def sample_surface(self, keys: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        """For each key, a δ of that shape whose length is eps."""
        if self.norm == "linf":
            noise = jax.vmap(lambda key: jax.random.uniform(key, shape, minval=-1.0))(keys)
            largest = jnp.max(jnp.abs(noise), _pixel_axes(noise), keepdims=True)
            return self.eps * noise / jnp.maximum(largest, 1e-12)
        return self.eps * _unit(jax.vmap(lambda key: jax.random.normal(key, shape))(keys))

    def length(self, delta: jax.Array) -> jax.Array:
        """float[batch]."""
        if self.norm == "linf":
            return jnp.max(jnp.abs(delta), _pixel_axes(delta))
        return _length(delta).reshape(-1)

    def step(self, delta: jax.Array, gradient: jax.Array, size: float | jax.Array) -> jax.Array:
        """Moves δ by `size` in the direction of steepest ascent; a zero gradient stays put."""
        return delta + size * (jnp.sign(gradient) if self.norm == "linf" else _unit(gradient))

    def project(self, delta: jax.Array, images: jax.Array) -> jax.Array:
        """Brings δ into the ball, then images + δ into [0, 1]."""
        if self.norm == "linf":
            delta = jnp.clip(delta, -self.eps, self.eps)
        else:
            length = _length(delta)
            delta *= jnp.where(length > self.eps, self.eps / length, 1.0)
        return jnp.clip(delta, -images, 1 - images)

    def contains(self, adversarial: jax.Array, images: jax.Array) -> jax.Array:
        """bool[batch]: finite, inside [0, 1], and inside the ball up to float32 rounding."""
        delta = adversarial - images
        rounding = float(jnp.finfo(jnp.float32).eps)
        if self.norm == "linf":
            in_ball = jnp.abs(delta) <= self.eps + rounding
        else:
            in_ball = _length(delta) <= self.eps * (1 + 1e-5) + rounding * delta[0].size ** 0.5
        return jnp.all(in_ball & (adversarial >= 0) & (adversarial <= 1), _pixel_axes(delta))


def checked_threat(norm: str, eps: float, pixels: int, name: str = "eps") -> Threat:
    """A threat for images of `pixels` values, refusing a radius that covers every image."""
    if norm not in NORMS:
        raise unknown("norm", norm, NORMS)
    if is_traced(eps):
        return Threat(norm, eps)
    if isinstance(eps, str | None) or not 0 <= eps < math.inf:
        raise UserError(f"{name}={eps!r} is not a radius. Give a number from 0 up, such as 8/255.")
    if eps >= (1 if norm == "linf" else math.sqrt(pixels)):
        raise UserError(
            f"{name}={eps:g} lets the attack turn any image into any other, because pixels run "
            f"from 0 to 1. For {eps:g} levels out of 255, write {name}={eps:g}/255."
        )
    return Threat(norm, float(eps))


def _pixel_axes(x: jax.Array) -> tuple[int, ...]:
    return tuple(range(1, x.ndim))


def _length(x: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.sum(x * x, _pixel_axes(x), keepdims=True))


def _unit(x: jax.Array) -> jax.Array:
    # A confident model's gradient can be so small that its squares underflow: rescale it first.
    largest = jnp.max(jnp.abs(x), _pixel_axes(x), keepdims=True)
    x /= jnp.where(largest == 0, 1.0, largest)
    return x / jnp.where(largest == 0, 1.0, _length(x))
