"""Turns an image of any mode and size into the pixels that a model takes."""

import dataclasses
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from robust_vit_jax.errors import UserError

# A normalisation is each channel's mean and standard deviation, for pixels in [0, 1].
Normalization = tuple[tuple[float, ...], tuple[float, ...]]
RAW: Normalization = (0.0,), (1.0,)
HALVES: Normalization = (0.5,), (0.5,)
IMAGENET: Normalization = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CIFAR10: Normalization = (0.4914, 0.4822, 0.4465), (0.2471, 0.2435, 0.2616)
CLIP: Normalization = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
Resize = Callable[[np.ndarray, int, int, str], np.ndarray]
_WHITE_INK = 224  # An image of at least this mean grey would fade on a white background.
_SURELY_16_BITS = 2**14  # Below this, a 16-bit file may hold the 10, 12 or 14 bits of a sensor.
_STRIP = 100  # Beyond this aspect ratio, an image is resized in a way that needs less memory.


class UnknownDepth(UserError):
    """The error for a 16-bit image that would be read as nearly black."""


@dataclasses.dataclass(frozen=True)
class Colours:
    """How transparent pixels and 16-bit pixels are read.

    Attributes:
        background: the colour that shows through, such as `#ffffff`, or `auto` for white unless
            the image is white ink. `none` drops the alpha channel, as torchvision does, and so does
            the empty text of a model that states no background.
        bit_depth: the number of bits that the data in a 16-bit file uses, or 0 if nobody has said.
    """

    background: str = "auto"
    bit_depth: int = 0

    def to_rgb(self, opened: Image.Image, rotate: bool = True) -> Image.Image:
        """Converts an image to 8-bit RGB. If `rotate`, it also applies the EXIF orientation."""
        # Only the decoder's arguments show that a colour file has 16 bits, and loading clears them.
        deep = any(re.search(r"(RGB.?|LA);16[BLN]", str(t[3])) for t in getattr(opened, "tile", ()))
        opened.load()  # Loading rotates a TIFF, and removes its orientation tag.
        needs_rotation = rotate and opened.getexif().get(ExifTags.Base.Orientation, 1) != 1
        image = ImageOps.exif_transpose(opened) if needs_rotation else opened
        if image.mode == "F" or (image.mode == "I" and opened.format == "TIFF"):
            raise ValueError("32-bit pixels have no fixed range; save it with 8 or 16 bits")
        if deep:
            self._check_deep_colour(image)
        if image.mode.startswith("I"):
            values, transparent = np.asarray(image), image.info.get("transparency")
            image = self._in_8_bits(values)
            if transparent is not None:
                image.putalpha(Image.fromarray(values != transparent))
        if self.background not in ("", "none") and image.has_transparency_data:
            image = image.convert("RGBA")
            image = Image.alpha_composite(Image.new("RGBA", image.size, self._behind(image)), image)
        if image.mode == "RGB":
            return image
        # A palette with transparency converts without a warning only by way of RGBA.
        return (image.convert("RGBA") if image.mode == "P" else image).convert("RGB")

    def _behind(self, image: Image.Image) -> str:
        if self.background != "auto":
            return self.background
        alpha, grey = (np.asarray(x) for x in (image.getchannel("A"), image.convert("L")))
        white_ink = alpha.any() and np.average(grey, weights=alpha.astype(float)) >= _WHITE_INK
        return "black" if white_ink else "white"

    def _in_8_bits(self, values: np.ndarray) -> Image.Image:
        """Scales 16-bit values to 8 bits. Pillow would clip them at 255 instead."""
        white = 2 ** (self.bit_depth or 16) - 1
        brightest = int(values.max(where=values < 2**16 - 1, initial=0))  # Markers are pure white.
        if not self.bit_depth and 0 < brightest < _SURELY_16_BITS:
            raise UnknownDepth(
                f"A 16-bit image has no value above {brightest:,}, and would be read as nearly "
                "black. Set data.bit_depth to the bits that your files use, such as 10 or 12, or "
                "to 16 if the image is that dark."
            )
        if 0 < self.bit_depth < 16 and brightest > white:
            raise ValueError(f"it has values of more than data.bit_depth={self.bit_depth} bits")
        table = np.round(np.arange(white + 1) * 255 / white).astype(np.uint8)
        return Image.fromarray(table[values.clip(0, white)])

    def _check_deep_colour(self, image: Image.Image) -> None:
        """Refuses a 16-bit colour image whose data is mostly in the byte that Pillow drops."""
        if self.bit_depth != 16 and np.asarray(image)[..., :3].max() < _SURELY_16_BITS >> 8:
            raise UnknownDepth(
                "A 16-bit colour image uses only its lower bits, and would be read as nearly "
                "black. Scale such files to 8 bits or to the whole 16, or set data.bit_depth=16 if "
                "the image is that dark."
            )


def stated_colours(background: str, bit_depth: int) -> Colours:
    """Returns a stored model's colours. If it states none, nobody has chosen its 16 bits."""
    return Colours(background or "none", bit_depth if background or bit_depth < 16 else 0)


def to_pillow(pixels: np.ndarray) -> Image.Image:
    """Converts uint8[height, width, channels] to a Pillow image."""
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def pillow_resize(pixels: np.ndarray, height: int, width: int, interpolation: str) -> np.ndarray:
    resized = to_pillow(pixels).resize((width, height), Image.Resampling[interpolation.upper()])
    return np.atleast_3d(np.asarray(resized))


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """A resize and a centre crop. The defaults are the paper's: a bilinear resize to a square.

    Attributes:
        resize: `square`, or `shorter_side`, which keeps the proportions.
        interpolation: one of Pillow's filters, in lower case.
        resized_size: the side before the crop. 0 uses the model's image size.
        crop_rounding: how half an odd margin is rounded: `even` in torchvision, and `down` in
            transformers.
        background: see `Colours`.
        bit_depth: see `Colours`.
    """

    resize: str = "square"
    interpolation: str = "bilinear"
    resized_size: int = 0
    crop_rounding: str = "even"
    background: str = ""
    bit_depth: int = 16

    @property
    def colours(self) -> Colours:
        return Colours(self.background, self.bit_depth)

    def with_colours(self, colours: Colours) -> "Preprocessing":
        return dataclasses.replace(self, **dataclasses.asdict(colours))

    def to_dict(self) -> dict[str, Any]:
        """Returns the fields, without unset colour settings, which stored digests leave out."""
        unset = () if self.colours != Colours("", 16) else ("background", "bit_depth")
        return {key: value for key, value in vars(self).items() if key not in unset}

    def apply(self, pixels: np.ndarray, size: int, resize: Resize = pillow_resize) -> np.ndarray:
        """Resizes and crops uint8[height, width, channels] to uint8[size, size, channels]."""
        side = self.resized_size or size
        width = height = side
        if self.resize == "shorter_side":
            height, width = (side * length // min(pixels.shape[:2]) for length in pixels.shape[:2])
        rounded = round if self.crop_rounding == "even" else int
        top, left = (rounded((length - size) / 2) for length in (height, width))
        if max(height, width) > _STRIP * side:
            return self._resized_crop(pixels, (top, left), size, (height, width))
        if len(pixels) > _STRIP * max(pixels.shape[1], side) and pixels.shape[1] < width:
            # The height shrinks first, because both resizers would start by widening every row.
            pixels = resize(pixels, height, pixels.shape[1], self.interpolation)
        if pixels.shape[:2] != (height, width):
            pixels = resize(pixels, height, width, self.interpolation)
        return pixels if height == width == size else pixels[top : top + size, left : left + size]

    def describe(self, size: int) -> str:
        """Returns the preprocessing in words, for a model of that image size."""
        side = self.resized_size or size
        if self.resize == "square":
            text = f"{self.interpolation} resize to {side}×{side}"
        else:
            text = f"{self.interpolation} resize of the shorter side to {side}"
        whole = self.resize == "square" and side == size
        text += "" if whole else f", then the central {size}×{size}"
        text += f", on a background of {self.background}" if "#" in self.background else ""
        return text + (f", with {self.bit_depth}-bit data" if 0 < self.bit_depth < 16 else "")

    def _resized_crop(
        self, pixels: np.ndarray, corner: tuple[int, int], size: int, resized: tuple[int, int]
    ) -> np.ndarray:
        """Returns a square crop of the resized image, without computing the rest of that image."""
        spans, starts, ends = [], [], []
        for first, old, new in zip(corner, pixels.shape[:2], resized, strict=True):
            start, end = first * old / new, (first + size) * old / new
            reach = 4 * math.ceil(old / new)
            # Pillow holds the box in float32, which is too coarse far along a very long image.
            offset = max(0, int(start) - reach)
            spans.append(slice(offset, int(end) + 1 + reach))
            starts.append(start - offset)
            ends.append(end - offset)
        box = starts[1], starts[0], ends[1], ends[0]
        resampling = Image.Resampling[self.interpolation.upper()]
        crop = to_pillow(pixels[tuple(spans)]).resize((size, size), resampling, box)
        return np.atleast_3d(np.asarray(crop))
