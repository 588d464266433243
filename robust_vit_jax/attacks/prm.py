"""The patch masks of Perturbation Random Masking (PRM)."""

import math
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from robust_vit_jax.arrays import is_traced
from robust_vit_jax.errors import UserError


def prm_mask(images: ArrayLike, *, key: jax.Array, p: float, patch_size: int) -> jax.Array:
    """Samples the mask M of Perturbation Random Masking (PRM).

    M is False on ⌊J·p⌋ of each image's J patches. Before each step of the training attack, the
    perturbation δ becomes M ⊙ δ.

    Args:
        images: a batch of square NHWC images. Only their shape is used.
        key: the random key that chooses the patches.
        p: the fraction of the patches to mask, from 0 to 1.
        patch_size: the side of a patch, in pixels.

    Returns:
        The mask, as bool[batch, size, size, 1].

    Example:
        >>> import jax, numpy as np, robust_vit_jax as rv
        >>> images = np.zeros((2, 32, 32, 3))
        >>> mask = rv.attacks.prm_mask(images, key=jax.random.key(0), p=0.25, patch_size=4)
        >>> mask.shape, float(mask.mean())
        ((2, 32, 32, 1), 0.75)
    """
    shape = np.shape(images)
    if len(shape) != 4 or shape[1] != shape[2] or patch_size < 1 or shape[1] % patch_size:
        raise UserError(
            f"Patches of {patch_size} do not tile images of shape {shape}. Give a batch of square "
            "NHWC images, and a patch_size that divides their side."
        )
    if not is_traced(p) and not 0 <= p <= 1:
        raise UserError(f"p is {p}. Give the fraction of the patches to mask, from 0 to 1.")
    grid = shape[1] // patch_size
    # In floating point, a J·p that is a whole number can be rounded down to the one below.
    masked: Any
    if is_traced(p):
        masked = jnp.floor(grid**2 * jnp.float32(p) * (1 + 2**-22))
    else:
        masked = math.floor(grid**2 * Fraction(float(p)).limit_denominator())
    mask = sample_patch_mask(key, shape[:1], grid, masked)
    return apply_patch_mask(mask, jnp.ones((*shape[:3], 1))) > 0


def sample_patch_mask(
    key: jax.Array, leading: tuple[int, ...], grid: int, masked: int | jax.Array
) -> jax.Array:
    """Samples bool[*leading, grid, grid]: masks that are False on exactly `masked` patches.

    The patches are chosen uniformly, and independently for each mask.
    """
    ranks = jnp.broadcast_to(jnp.arange(grid**2), (*leading, grid**2))
    ranks = jax.random.permutation(key, ranks, axis=-1, independent=True)
    return (ranks >= masked).reshape(*leading, grid, grid)


def apply_patch_mask(mask: jax.Array, delta: jax.Array) -> jax.Array:
    """Returns M ⊙ δ, for mask[batch or 1, grid, grid] and delta[batch, height, width, channels]."""
    for axis in (1, 2):
        mask = jnp.repeat(mask, delta.shape[axis] // mask.shape[axis], axis=axis)
    return jnp.where(mask[..., None], delta, 0.0)
