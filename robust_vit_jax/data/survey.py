"""Reads every image of a split, to find what would spoil a run."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from robust_vit_jax.data.dataset import Split, UnreadableImage
from robust_vit_jax.data.loader import read_ahead, reading_threads
from robust_vit_jax.models.provenance import image_digest
from robust_vit_jax.runtime.console import Progress

_AT_A_TIME = 32
_NEARLY_BLACK = 16  # The brightest that 12-bit data can be, when it is taken for 16-bit.
_ROW = np.dtype(
    [("index", "i8"), ("label", "i4"), ("digests", "u8", 2), ("transparent", "?"), ("dark", "?")]
)


@dataclasses.dataclass(frozen=True)
class Survey:
    """A row for each readable image, and the failures."""

    rows: np.ndarray
    unreadable: list[UnreadableImage]

    @property
    def indices(self) -> np.ndarray:
        return self.rows["index"]

    @property
    def labels(self) -> np.ndarray:
        return self.rows["label"]

    @property
    def digests(self) -> np.ndarray:
        """uint64[images, 2]: of each image as it is, and as a model takes it."""
        return self.rows["digests"]

    @property
    def transparent(self) -> np.ndarray:
        """The indices of the images whose transparency was dropped."""
        return self.indices[self.rows["transparent"]]

    @property
    def dark(self) -> np.ndarray:
        """The indices of the other images that are nearly black."""
        return self.indices[self.rows["dark"] & ~self.rows["transparent"]]

    @staticmethod
    def joined(parts: "Sequence[Survey]") -> "Survey":
        rows = np.concatenate([np.empty(0, _ROW), *(part.rows for part in parts)])
        failures = [error for part in parts for error in part.unreadable]
        return Survey(rows[np.argsort(rows["index"])], failures)


def survey(
    split: Split,
    title: str,
    in_bucket: bool = False,
    preprocess: Callable[[np.ndarray], np.ndarray] | None = None,
) -> Survey:
    def look(indices: np.ndarray) -> Survey:
        rows, failures = [], []
        for index in indices.tolist():
            try:
                pixels, label = split.read(index)
            except UnreadableImage as error:
                failures.append(UnreadableImage(error.name, error.reason))  # Without its frames.
                continue
            own, taken = image_digest(pixels), preprocess(pixels) if preprocess else pixels
            digests = own, own if taken is pixels else image_digest(taken)
            transparent = bool(split.loses_transparency and split.loses_transparency(index))
            rows.append((index, label, digests, transparent, pixels.max() <= _NEARLY_BLACK))
        return Survey(np.array(rows, _ROW), failures)

    groups = [split.indices[i : i + _AT_A_TIME] for i in range(0, len(split), _AT_A_TIME)]
    parts, shown = [], len(split) > 1000
    with contextlib.closing(
        Progress(f"Reading {title}", len(split), "images", 0, shown)
    ) as progress:
        for part in read_ahead(groups, look, reading_threads(in_bucket)) if groups else ():
            parts.append(part)
            count = len(part.rows) + len(part.unreadable)
            progress.advance(count, count)
    return Survey.joined(parts)


def in_both(first: Survey, second: Survey) -> list[tuple[int, int]]:
    """The index of each image of the second that has the pixels of one in the first, and that's."""
    known = dict(zip(first.digests[:, 0].tolist(), first.indices.tolist(), strict=True))
    pairs = zip(second.digests[:, 0].tolist(), second.indices.tolist(), strict=True)
    return [(index, known[digest]) for digest, index in pairs if digest in known]


def decoding_warnings(found: Survey, split: Split, title: str) -> list[str]:
    """Of images that probably do not reach the model as they look."""

    def some(indices: np.ndarray) -> str:
        return f"{len(indices):,} of the {title} images, such as {split.shown_name(indices[0])},"

    warnings = []
    if len(found.transparent):
        warnings.append(
            f"{some(found.transparent)} are partly transparent. The model sees the colour that is "
            "stored under the transparency, which is often black. Set data.background=white, or "
            "another colour, in a new run."
        )
    # A large set may have a few photos of the night.
    if len(found.dark) > len(found.rows) / 1000:
        warnings.append(
            f"{some(found.dark)} are nearly black. If they are 16-bit grey files that hold fewer "
            "bits, set data.bit_depth=12, or their own depth, in a new run. Otherwise scale their "
            "values to the whole range."
        )
    return warnings
