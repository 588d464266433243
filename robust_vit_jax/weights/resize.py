"""Fits pretrained tensors to another patch, image or window size, or to grey images."""

import math

import jax
import numpy as np

from robust_vit_jax.errors import UserError


def fit_channels(kernel: np.ndarray, channels: int) -> np.ndarray:
    """Sums kernel[out, in, h, w] over its inputs: a grey then acts as that grey in each did."""
    if channels == kernel.shape[1]:
        return kernel
    if channels != 1:
        raise UserError(
            f"The weights are for {kernel.shape[1]} channels, not {channels}. Use others."
        )
    return np.asarray(kernel.sum(axis=1, keepdims=True))


def fit_patch_kernel(kernel: np.ndarray, patch_size: int) -> np.ndarray:
    """Sums blocks of kernel[width, channels, patch, patch].

    A small patch then gives what the old kernel gave for that patch with its pixels repeated.
    """
    width, channels, old_size, _ = kernel.shape
    if old_size % patch_size:
        raise UserError(
            f"Weights for patch size {old_size} cannot be fitted to patch size {patch_size}. "
            f"Choose a patch_size that divides {old_size}."
        )
    block = old_size // patch_size
    blocks = kernel.reshape(width, channels, patch_size, block, patch_size, block)
    return np.asarray(blocks.sum(axis=(3, 5)))


def fit_positions(positions: np.ndarray, grid: int, kept: int) -> np.ndarray:
    """Resizes the grid in positions[1, kept + patches, width], and keeps the entries before it."""
    old_grid, width = math.isqrt(positions.shape[1] - kept), positions.shape[2]
    patches = positions[0, kept:].reshape(old_grid, old_grid, width)
    resized = jax.image.resize(patches, (grid, grid, width), "bilinear", antialias=False)
    return np.concatenate([positions[:, :kept], np.asarray(resized).reshape(1, -1, width)], axis=1)


def fit_position_table(table: np.ndarray, span: int) -> np.ndarray:
    """From table[old_span², heads] to [span², heads].

    Each offset between two tokens keeps its bias, and a longer one takes that of the nearest.
    """
    old_span = math.isqrt(len(table))
    rows = np.clip(np.arange(span) + (old_span - span) // 2, 0, old_span - 1)
    return table.reshape(old_span, old_span, -1)[rows][:, rows].reshape(span**2, -1)
