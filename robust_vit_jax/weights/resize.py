"""Fits pretrained tensors to another patch size, image size or number of channels."""

import math

import jax
import numpy as np

from robust_vit_jax.errors import UserError


def fit_patch_kernel(kernel: np.ndarray, patch_size: int, channels: int) -> np.ndarray:
    """Sums blocks of kernel[width, channels, patch, patch].

    A small patch then gives what the old kernel gave for that patch with its pixels repeated, and
    a grey one what it gave for the same grey in every channel.
    """
    width, old_channels, old_size, _ = kernel.shape
    if old_size % patch_size:
        raise UserError(
            f"Weights for patch size {old_size} cannot be fitted to patch size {patch_size}. "
            f"Choose a patch_size that divides {old_size}."
        )
    if channels not in (1, old_channels):
        raise UserError(f"The weights are for {old_channels} channels, not {channels}. Use others.")
    block = old_size // patch_size
    blocks = kernel.reshape(width, channels, -1, patch_size, block, patch_size, block)
    return np.asarray(blocks.sum(axis=(2, 4, 6)))


def fit_positions(positions: np.ndarray, grid: int) -> np.ndarray:
    """Resizes the grid in positions[1, 1 + patches, width], and keeps the class token's entry."""
    old_grid, width = math.isqrt(positions.shape[1] - 1), positions.shape[2]
    patches = positions[0, 1:].reshape(old_grid, old_grid, width)
    resized = jax.image.resize(patches, (grid, grid, width), "bilinear", antialias=False)
    return np.concatenate([positions[:, :1], np.asarray(resized).reshape(1, -1, width)], axis=1)
