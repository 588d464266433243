"""The masks of PRM, Perturbation Random Masking."""

import jax
import jax.numpy as jnp


def draw_patch_mask(
    key: jax.Array, leading: tuple[int, ...], grid: int, masked: int | jax.Array
) -> jax.Array:
    """bool[*leading, grid, grid], each False on exactly `masked` patches chosen uniformly."""
    ranks = jnp.broadcast_to(jnp.arange(grid**2), (*leading, grid**2))
    ranks = jax.random.permutation(key, ranks, axis=-1, independent=True)
    return (ranks >= masked).reshape(*leading, grid, grid)


def apply_patch_mask(mask: jax.Array, delta: jax.Array) -> jax.Array:
    """M ⊙ δ, for mask[batch or 1, grid, grid] and delta[batch, height, width, channels]."""
    for axis in (1, 2):
        mask = jnp.repeat(mask, delta.shape[axis] // mask.shape[axis], axis=axis)
    return jnp.where(mask[..., None], delta, 0.0)
