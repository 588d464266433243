"""From an image file to RGB pixels."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from robust_vit_jax.errors import UserError, first_line

SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm")


def decode(path: Path) -> Image.Image:
    try:
        with Image.open(path) as opened:
            image = ImageOps.exif_transpose(opened)
            if image.mode == "F" or (image.mode == "I" and opened.format == "TIFF"):
                raise ValueError("32-bit pixels have no fixed range; save it with 8 or 16 bits")
            if image.mode.startswith("I"):
                # Pillow would clip 16-bit values at 255 rather than scale them.
                image = Image.fromarray(np.round(np.asarray(image) / 257).astype(np.uint8))
            # Through RGBA, so that a palette with transparency converts without a warning.
            return (image.convert("RGBA") if image.mode == "P" else image).convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(
            f"Cannot read the image {path} ({first_line(error)}). Repair or remove it."
        ) from error
