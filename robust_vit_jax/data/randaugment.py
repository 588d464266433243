"""RandAugment (Cubuk et al., 2020, arXiv 1909.13719), on torchvision's scale of magnitudes.

An `Operation` takes an image and a strength in [-1, 1]. If it has no direction, it ignores the
sign.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from robust_vit_jax.models.preprocessing import to_pillow

MAX_MAGNITUDE = 30
_MAX_SHIFT = 150 / 331  # This is a fraction of the side.
Operation = Callable[[Image.Image, float], Image.Image]


def _affine(
    image: Image.Image, shear_x: float = 0, shear_y: float = 0, right: float = 0, down: float = 0
) -> Image.Image:
    matrix = (1, shear_x, -int(right * image.width), shear_y, 1, -int(down * image.height))
    return image.transform(image.size, Image.Transform.AFFINE, matrix)


def _enhance(kind: Any) -> Operation:
    return lambda image, strength: kind(image).enhance(1 + 0.9 * strength)


OPERATIONS: dict[str, Operation] = {
    "Identity": lambda image, _: image,
    "ShearX": lambda image, s: _affine(image, shear_x=0.3 * s),
    "ShearY": lambda image, s: _affine(image, shear_y=0.3 * s),
    "TranslateX": lambda image, s: _affine(image, right=_MAX_SHIFT * s),
    "TranslateY": lambda image, s: _affine(image, down=_MAX_SHIFT * s),
    "Rotate": lambda image, s: image.rotate(30 * s),
    "Brightness": _enhance(ImageEnhance.Brightness),
    "Color": _enhance(ImageEnhance.Color),
    "Contrast": _enhance(ImageEnhance.Contrast),
    "Sharpness": _enhance(ImageEnhance.Sharpness),
    "Posterize": lambda image, s: ImageOps.posterize(image, 8 - round(4 * abs(s))),
    "Solarize": lambda image, s: ImageOps.solarize(image, int(np.ceil(255 * (1 - abs(s)) - 1e-6))),
    "AutoContrast": lambda image, _: ImageOps.autocontrast(image),
    "Equalize": lambda image, _: ImageOps.equalize(image),
}


def randaugment(
    pixels: np.ndarray, count: int, magnitude: int, random: np.random.Generator
) -> np.ndarray:
    """Applies `count` operations, each sampled independently and with a random direction."""
    image, operations = to_pillow(pixels), list(OPERATIONS.values())
    for _ in range(count):
        choice, sign = random.integers([len(operations), 2]).tolist()
        image = operations[choice](image, (-1) ** sign * magnitude / MAX_MAGNITUDE)
    return np.atleast_3d(np.asarray(image))
