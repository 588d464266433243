"""From the bytes of an image file to its pixels."""

import io
from typing import BinaryIO

import numpy as np
import simplejpeg
from PIL import ExifTags, Image

from robust_vit_jax.data.dataset import UnreadableImage
from robust_vit_jax.errors import first_line
from robust_vit_jax.models.preprocessing import Colours

FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM")
SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm")
MAX_PIXELS = 500_000_000  # The largest camera sensors have 200 million.
_JPEG = b"\xff\xd8"
_TOO_LARGE = f"it has more than {MAX_PIXELS:,} pixels"


def is_image(path: str) -> bool:
    """By its content. A damaged file may pass."""
    try:
        with open(path, "rb") as file:
            Image.open(file, formats=FORMATS)
    except Image.DecompressionBombError:
        return True
    except Exception:
        return False
    return True


def loses_transparency(path: str, colours: Colours) -> bool:
    """Of a file that is known to be readable."""
    with open(path, "rb") as file:
        # A JPEG has none, and Pillow refuses some that simplejpeg reads.
        return not file.peek(2).startswith(_JPEG) and colours.loses_transparency(_open(file))


def read_image(path: str, colours: Colours = Colours()) -> np.ndarray:
    try:
        with open(path, "rb", buffering=0) as file:
            data = file.read()
    except OSError as error:
        raise UnreadableImage(path, error.strerror or first_line(error)) from error
    return decode(data, path, colours=colours)


def decode(
    data: bytes, name: str, *, grey: bool = False, rotate: bool = True, colours: Colours = Colours()
) -> np.ndarray:
    """uint8[height, width, 3], or 1 if `grey`. With `rotate`, as its EXIF tag says."""
    try:
        pixels = None if grey else _plain_jpeg(data, rotate)
        if pixels is None:
            image = colours.upright_rgb(_open(io.BytesIO(data)), rotate)
            pixels = np.atleast_3d(np.asarray(image.convert("L") if grey else image))
    except Image.UnidentifiedImageError as error:
        raise UnreadableImage(name, "it is in no known format") from error
    except Image.DecompressionBombError as error:
        raise UnreadableImage(name, _TOO_LARGE) from error
    except Exception as error:  # A damaged file can make Pillow raise nearly anything.
        raise UnreadableImage(name, first_line(error)) from error
    return pixels


def _open(file: BinaryIO) -> Image.Image:
    """Reads the header alone."""
    # Pillow refuses twice its limit, which by default is less than a real photo may have.
    if Image.MAX_IMAGE_PIXELS:
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS // 2)
    image = Image.open(file, formats=FORMATS)
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(_TOO_LARGE)
    return image


def _plain_jpeg(data: bytes, rotate: bool) -> np.ndarray | None:
    """Pillow's pixels from the same decoder, without its overhead. None leaves the file to it."""
    if not data.startswith(_JPEG):
        return None
    if (
        rotate
        and _may_have_exif(data)
        and _open(io.BytesIO(data)).getexif().get(ExifTags.Base.Orientation, 1) != 1
    ):
        return None
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
        plain = colours in ("YCbCr", "Gray") and height * width <= MAX_PIXELS
        return simplejpeg.decode_jpeg(data) if plain else None
    except (ValueError, KeyError):
        return None


def _may_have_exif(jpeg: bytes) -> bool:
    """Walks the segments of the header. EXIF and XMP stand in APP1."""
    at = 2
    while (marker := jpeg[at : at + 2]) != b"\xff\xda":  # The start of the pixels.
        if not b"\xff\xc0" <= marker < b"\xff\xff" or marker == b"\xff\xe1":
            return True
        at += 2 + int.from_bytes(jpeg[at + 2 : at + 4])
    return False
