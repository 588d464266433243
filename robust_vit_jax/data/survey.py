"""Reads every image of a split, to find unreadable, duplicated and black images."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from robust_vit_jax.data.dataset import Split, UnreadableImage
from robust_vit_jax.data.loader import read_ahead, reading_threads
from robust_vit_jax.models.provenance import image_digest
from robust_vit_jax.runtime.console import Progress

_GROUP_SIZE = 32
_NEARLY_BLACK = 16
_ROW = np.dtype([("index", "i8"), ("label", "i4"), ("digests", "u8", 2), ("dark", "?")])


@dataclasses.dataclass(frozen=True)
class Survey:
    """The facts about each readable image of a split, and the error of each unreadable one."""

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
        """The digests of each image before and after preprocessing, as uint64[images, 2]."""
        return self.rows["digests"]

    @property
    def dark(self) -> np.ndarray:
        """The indices of the images that are nearly black."""
        return self.indices[self.rows["dark"]]

    @staticmethod
    def joined(parts: "Sequence[Survey]") -> "Survey":
        """Merges surveys of parts of a split into one, in the order of the indices."""
        rows = np.concatenate([np.empty(0, _ROW), *(part.rows for part in parts)])
        failures = [error for part in parts for error in part.unreadable]
        return Survey(rows[np.argsort(rows["index"])], failures)


def survey(
    split: Split,
    title: str,
    in_bucket: bool = False,
    preprocess: Callable[[np.ndarray], np.ndarray] | None = None,
) -> Survey:
    """Reads every image of a split on threads, and shows the progress for a large split."""

    def read_group(indices: np.ndarray) -> Survey:
        rows, failures = [], []
        for index in indices.tolist():
            try:
                pixels, label = split.read(index)
            except UnreadableImage as error:
                failures.append(UnreadableImage(error.name, error.reason))  # Drop the traceback.
                continue
            digest, resized = image_digest(pixels), preprocess(pixels) if preprocess else pixels
            digests = digest, digest if resized is pixels else image_digest(resized)
            rows.append((index, label, digests, pixels.max() <= _NEARLY_BLACK))
        return Survey(np.array(rows, _ROW), failures)

    groups = [split.indices[i : i + _GROUP_SIZE] for i in range(0, len(split), _GROUP_SIZE)]
    progress = Progress(f"Reading {title}", len(split), "images", shown=len(split) > 1000)
    parts = []
    with contextlib.closing(progress):
        for part in read_ahead(groups, read_group, reading_threads(in_bucket)) if groups else ():
            parts.append(part)
            count = len(part.rows) + len(part.unreadable)
            progress.advance(count, count)
    return Survey.joined(parts)


def shared_images(first: Survey, second: Survey) -> list[tuple[int, int]]:
    """Returns a pair of indices, (in second, in first), for each image that both surveys have."""
    known = dict(zip(first.digests[:, 0].tolist(), first.indices.tolist(), strict=True))
    pairs = zip(second.digests[:, 0].tolist(), second.indices.tolist(), strict=True)
    return [(index, known[digest]) for digest, index in pairs if digest in known]
