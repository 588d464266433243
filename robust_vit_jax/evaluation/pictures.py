"""Chooses the adversarial examples that a report shows, and turns them into pictures."""

import collections
import io
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from robust_vit_jax.evaluation.blocks import Example, shown_class
from robust_vit_jax.evaluation.evaluator import PICTURED
from robust_vit_jax.evaluation.examples import Examples
from robust_vit_jax.evaluation.journal import Journal
from robust_vit_jax.evaluation.results import Results
from robust_vit_jax.evaluation.summary import class_name
from robust_vit_jax.text import format_levels, verbatim_path
from robust_vit_jax.threat import NORMS

# A picture's longer side is brought within these bounds. One that is enlarged shows its pixels.
_SMALL, _LARGE = 128, 256


class Picture(NamedTuple):
    """A clean image and its adversarial version, each with the name of its predicted class."""

    clean: np.ndarray
    adversarial: np.ndarray
    clean_class: str
    adversarial_class: str
    file: str = ""


def choose_pictures(
    results: Results, examples: Examples, journal: Journal, stages: Sequence[str]
) -> list[Picture]:
    """Returns a few of the adversarial images that those stages left in the journal."""
    clean, names, shape = results.clean, examples.class_names, examples.image_shape
    if not (len(shape) == 2 or (len(shape) == 3 and shape[2] in (1, 3))):
        return []
    # The classes take turns, since a test set is often sorted by class.
    turns: collections.Counter[int] = collections.Counter()
    ranked = []
    for index in np.flatnonzero(clean.correct & ~results.worst_case()).tolist():
        label = int(clean.labels[index])
        if turns[label] < PICTURED and journal.adversarial(stages, index):
            turns[label] += 1
            ranked.append((turns[label], index))
    kept = ((index, journal.adversarial(stages, index)) for _, index in sorted(ranked)[:PICTURED])
    if not (selected := {index: row for index, row in kept if row}):
        return []
    pictures = []
    for index, image in zip(selected, examples.images(np.array(list(selected))), strict=True):
        _, prediction, pixels = selected[index]
        titles = class_name(names, clean.predictions[index]), class_name(names, prediction)
        file = examples.name_of(index) if examples.name_of else ""
        pictures.append(Picture(image, pixels.reshape(image.shape), *titles, file))
    return pictures


def as_example(picture: Picture, norm: str) -> Example:
    """Returns the clean image, the magnified δ and the adversarial image, with their captions."""
    delta = picture.adversarial - picture.clean
    gain = 0.5 / max(float(np.abs(delta).max()), 1e-9)
    size = format_levels(float(NORMS[norm].length(delta[None])[0]), "grey level")
    subject = verbatim_path(picture.file) if picture.file else "A test image"
    images = picture.clean, 0.5 + gain * delta, picture.adversarial
    return Example(
        f"{subject}, changed by {size}",
        [np.round(255 * image.clip(0, 1)).astype(np.uint8) for image in images],
        [
            f"Read as {shown_class(picture.clean_class)}",
            f"Change ×{gain:,.0f}" if gain >= 10 else f"Change ×{gain:.2g}",
            f"Misread as {shown_class(picture.adversarial_class)}",
        ],
    )


def encode(pixels: np.ndarray) -> tuple[str, bytes]:
    """Returns a format and a file. A photo is JPEG, which keeps a report small enough to send."""
    image = _image(pixels)
    kind = "png" if max(pixels.shape[:2]) < _SMALL else "jpeg"
    image.save(file := io.BytesIO(), kind, quality=90)
    return kind, file.getvalue()


def contact_sheet(examples: Sequence[Example]) -> bytes:
    """Returns a PNG file with a column of images for each example."""
    columns = [
        np.vstack([np.asarray(ImageOps.expand(_image(x), 4, "white")) for x in each.images])
        for each in examples
    ]
    Image.fromarray(np.hstack(columns)).save(file := io.BytesIO(), "png", compress_level=1)
    return file.getvalue()


def _image(pixels: np.ndarray) -> Image.Image:
    height, width = pixels.shape[:2]
    image = Image.fromarray(np.broadcast_to(np.atleast_3d(pixels), (height, width, 3)))
    scale = -(-_SMALL // max(height, width))
    image = image.resize((scale * width, scale * height), Image.Resampling.NEAREST)
    image.thumbnail((_LARGE, _LARGE))
    return image
