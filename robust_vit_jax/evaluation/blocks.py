"""The parts from which a report's sections are made, whatever they are written as.

Their text is plain, except that users' names are in the code spans of `text.verbatim`.
"""

import re
from typing import NamedTuple

import numpy as np

from robust_vit_jax.data.imagenet import imagenet_words
from robust_vit_jax.text import verbatim


class Headline(NamedTuple):
    text: str


class Note(NamedTuple):
    """A paragraph in small print."""

    text: str


class Cautions(NamedTuple):
    heading: str
    items: list[str]


class Tile(NamedTuple):
    """A headline figure, with what it measures and its 95% interval."""

    value: str
    label: str
    interval: str


class Tiles(NamedTuple):
    items: list[Tile]


class Facts(NamedTuple):
    items: dict[str, str]


class Table(NamedTuple):
    """A table whose first `text_columns` are aligned left, and whose others hold numbers."""

    header: list[str]
    rows: list[list[str]]
    text_columns: int = 0
    caption: str = ""


class Chart(NamedTuple):
    """A figure as PNG, and the path of its copy in the work directory."""

    file: str
    png: bytes
    description: str


class Example(NamedTuple):
    """A row of uint8 images, each with a caption."""

    title: str
    images: list[np.ndarray]
    captions: list[str]


class Gallery(NamedTuple):
    """Examples, and the path of one figure in the work directory that has a column for each."""

    file: str
    examples: list[Example]


Block = str | Headline | Note | Cautions | Tiles | Facts | Table | Chart | Gallery


class Section(NamedTuple):
    """A heading and what follows it. That of the first section is the title."""

    heading: str
    blocks: list[Block]


def shown_class(name: str) -> str:
    """Returns a class's name as the text of a block. One of ImageNet's gets its word."""
    word = re.fullmatch(r"n\d{8}", name) and imagenet_words().get(name)
    return f"{word} ({verbatim(name)})" if word else verbatim(name)
