"""From an image file to RGB pixels."""

from pathlib import Path

from PIL import Image

from robust_vit_jax.errors import UserError, first_line
from robust_vit_jax.preprocessing import upright_rgb

SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm")


def decode(path: Path) -> Image.Image:
    try:
        with Image.open(path) as opened:
            return upright_rgb(opened)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(
            f"Cannot read the image {path} ({first_line(error)}). Repair or remove it."
        ) from error
