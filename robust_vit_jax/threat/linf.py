"""The L∞ norm, under which ε bounds the change of each pixel."""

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


class Linf(Norm):
    per_pixel = True
    sparse = False
    pgd_reach = 1
    dual_order = 1

    def diameter(self, values: int) -> float:
        return 1

    def length(self, delta: jax.Array) -> jax.Array:
        return jnp.max(jnp.abs(delta), pixel_axes(delta))

    def sample(self, key: jax.Array, shape: tuple[int, ...], eps: Radius) -> jax.Array:
        return eps * jax.random.uniform(key, shape, minval=-1.0, maxval=1.0)

    def sample_surface(self, keys: jax.Array, shape: tuple[int, ...], eps: Radius) -> jax.Array:
        noise = jax.vmap(lambda key: jax.random.uniform(key, shape, minval=-1.0))(keys)
        largest = jnp.max(jnp.abs(noise), pixel_axes(noise), keepdims=True)
        return eps * noise / jnp.maximum(largest, 1e-12)

    def ascent(self, gradient: jax.Array, x: jax.Array) -> jax.Array:
        return jnp.sign(gradient)

    def project(self, delta: jax.Array, images: jax.Array, eps: Radius) -> jax.Array:
        return jnp.clip(jnp.clip(delta, -eps, eps), -images, 1 - images)

    def contains(self, delta: jax.Array, eps: Radius) -> jax.Array:
        return jnp.all(jnp.abs(delta) <= eps + ROUNDING, pixel_axes(delta))

    def move_onto_plane(self, x: jax.Array, normal: jax.Array, gap: jax.Array) -> jax.Array:
        return newton_onto_plane(x, normal, gap, power=0)

    def square_start(self, key: jax.Array, shape: ImageShape) -> jax.Array:
        """Samples vertical stripes."""
        return jnp.broadcast_to(random_signs(jax.random.uniform(key, shape[1:])), shape)

    def square_sides(self, sides: np.ndarray) -> np.ndarray:
        return np.maximum(sides, 1)

    def square_change(
        self, delta: jax.Array, eps: Radius, side: jax.Array, uniform: jax.Array
    ) -> jax.Array:
        _, _, inside = random_square(delta.shape, side, uniform[:2])
        return delta + 2 * eps * inside * random_signs(uniform[5:])
