"""Augmentation of one image, on the host. Pixels stay uint8."""

import numpy as np


def crop_and_flip(
    pixels: np.ndarray, random: np.random.Generator, padding: int, flip: bool
) -> np.ndarray:
    """A random crop of the same size after zero padding, mirrored half the time if `flip`."""
    if padding:
        height, width, _ = pixels.shape
        top, left = random.integers(0, 2 * padding + 1, size=2)
        padded = np.pad(pixels, ((padding, padding), (padding, padding), (0, 0)))
        pixels = padded[top : top + height, left : left + width]
    return pixels[:, ::-1] if flip and random.random() < 0.5 else pixels
