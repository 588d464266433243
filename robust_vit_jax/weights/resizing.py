"""Resizes the tensors that depend on the channels, the patch size, the grid or the window."""

import math

import jax
import numpy as np

from robust_vit_jax.errors import UserError
from robust_vit_jax.models.family import Pretrained

# Without registers, DINOv2's authors scale the grid as if it were to have 0.1 patches more.
_OFFSET = 0.1
_WITH_OFFSET = f"bicubic with an offset of {_OFFSET}"


def fit_channels(kernel: np.ndarray, channels: int) -> np.ndarray:
    """Fits kernel[out, in, h, w] to one channel by summing over its input channels.

    A greyscale image then gives what its copy in every channel gave.
    """
    if channels == kernel.shape[1]:
        return kernel
    if channels != 1:
        raise UserError(
            f"The weights are for {kernel.shape[1]} channels, not {channels}. Choose weights made "
            "for such images."
        )
    return np.asarray(kernel.sum(axis=1, keepdims=True))


def fit_patch_kernel(kernel: np.ndarray, patch_size: int) -> np.ndarray:
    """Resizes kernel[width, channels, patch, patch] to `patch_size`.

    A patch then gives what the old kernel gave for that patch resized by area. If the new size
    divides the old one, this sums square blocks of the kernel.
    """
    old_size = kernel.shape[-1]
    # On a grid that both sizes divide, this is the share of each old pixel within each new one.
    cells = np.eye(patch_size, dtype=np.float32).repeat(old_size, axis=0)
    shares = cells.reshape(old_size, patch_size, patch_size).mean(axis=1)
    return np.asarray(shares.T @ kernel @ shares)


def position_filter(pretrained: Pretrained) -> str:
    """Returns how position embeddings are resized: as by their library, or in the paper."""
    if pretrained.resizes_positions and "reg_token" not in pretrained.tensors:
        return _WITH_OFFSET if pretrained.layout == "dinov2" else "bicubic"
    if pretrained.layout == "transformers_clip":
        return "bicubic"
    later = {"blocks.0.ls1.gamma", "norm_pre.weight"} & pretrained.tensors.keys()
    smooth = later or pretrained.resizes_positions or pretrained.layout == "open_clip"
    return "bicubic with antialiasing" if smooth else "bilinear"


def fit_positions(positions: np.ndarray, grid: int, kept: int, method: str) -> np.ndarray:
    """Resizes the grid in positions[1, kept + patches, width], and keeps the entries before it."""
    old_grid, width = math.isqrt(positions.shape[1] - kept), positions.shape[2]
    patches, shape = positions[0, kept:].reshape(old_grid, old_grid, width), (grid, grid, width)
    if method in ("bicubic", _WITH_OFFSET):
        matrix = _bicubic_matrix(old_grid, grid, _OFFSET if method == _WITH_OFFSET else 0)
        resized = np.einsum("yi,xj,ijw->yxw", matrix, matrix, patches, optimize=True)
    elif method == "bilinear":
        resized = np.asarray(jax.image.resize(patches, shape, "bilinear", antialias=False))
    else:
        resized = np.asarray(jax.image.resize(patches, shape, "bicubic", antialias=True))
    return np.concatenate([positions[:, :kept], resized.reshape(1, -1, width)], axis=1)


def _bicubic_matrix(old: int, new: int, offset: float) -> np.ndarray:
    """Returns float[new, old] for PyTorch's bicubic resize: Keys's kernel with a = −0.75.

    JAX's has a = −0.5, and weighs the edges differently.
    """
    centres = (np.arange(new) + 0.5) * old / (new + offset) - 0.5
    taps = np.floor(centres).astype(int)[:, None] + np.arange(-1, 3)
    d = np.abs(taps - centres[:, None])
    weights = np.where(d <= 1, (1.25 * d - 2.25) * d**2 + 1, -0.75 * (d - 1) * (d - 2) ** 2)
    return np.einsum("nt,nto->no", weights, np.eye(old)[taps.clip(0, old - 1)]).astype(np.float32)


def fit_position_table(table: np.ndarray, span: int) -> np.ndarray:
    """Resizes Swin's relative-position table from [old_span², heads] to [span², heads].

    Each offset between two tokens keeps its bias. A new, longer offset takes the bias of the
    nearest old one.
    """
    old_span = math.isqrt(len(table))
    rows = np.clip(np.arange(span) + (old_span - span) // 2, 0, old_span - 1)
    return table.reshape(old_span, old_span, -1)[rows][:, rows].reshape(span**2, -1)
