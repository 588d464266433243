"""From an image of any mode to 8-bit RGB."""

import dataclasses

import numpy as np
from PIL import ExifTags, Image, ImageOps


@dataclasses.dataclass(frozen=True)
class Colours:
    """How transparent pixels and 16-bit pixels are read.

    Attributes:
        background: the colour that shows through, such as `#ffffff`. Without one the alpha channel
            is dropped, as torchvision drops it.
        bit_depth: how many of the bits of a 16-bit grey file its data uses.
    """

    background: str = ""
    bit_depth: int = 16

    def upright_rgb(self, opened: Image.Image, rotate: bool = True) -> Image.Image:
        """If `rotate`, it is turned as its EXIF tag says."""
        opened.load()  # This turns a TIFF, and takes its tag away.
        turned = rotate and opened.getexif().get(ExifTags.Base.Orientation, 1) != 1
        image = ImageOps.exif_transpose(opened) if turned else opened
        if image.mode == "F" or (image.mode == "I" and opened.format == "TIFF"):
            raise ValueError("32-bit pixels have no fixed range; save it with 8 or 16 bits")
        if image.mode.startswith("I"):
            values, clear = np.asarray(image), image.info.get("transparency")
            image = self._in_8_bits(values)
            if clear is not None:
                image.putalpha(Image.fromarray(values != clear))
        if self.background and image.has_transparency_data:
            ground = Image.new("RGBA", image.size, self.background)
            image = Image.alpha_composite(ground, image.convert("RGBA"))
        if image.mode == "RGB":
            return image
        # Through RGBA, so that a palette with transparency converts without a warning.
        return (image.convert("RGBA") if image.mode == "P" else image).convert("RGB")

    def loses_transparency(self, image: Image.Image) -> bool:
        """Whether more than a fringe of the image is transparent, with nothing put behind it."""
        if self.background or not image.has_transparency_data:
            return False
        counts = image.convert("RGBA").getchannel("A").histogram()
        return sum(counts[:128]) > sum(counts) / 100

    def _in_8_bits(self, values: np.ndarray) -> Image.Image:
        """Pillow would clip the values at 255 rather than scale them."""
        white = 2**self.bit_depth - 1
        if self.bit_depth < 16 and values.max() > white:
            raise ValueError(f"it has values of more than data.bit_depth={self.bit_depth} bits")
        table = np.round(np.arange(white + 1) * 255 / white).astype(np.uint8)
        return Image.fromarray(table[values.clip(0, white)])
