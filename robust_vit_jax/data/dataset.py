"""What every source of images gives."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image


@dataclasses.dataclass(frozen=True)
class Split:
    """Examples in a fixed order, read on demand: `read(i)` for each i in `indices`.

    `names()[i]` is the name of example i, where the source has names.
    """

    read: Callable[[int], tuple[Image.Image, int]]
    indices: np.ndarray
    names: Callable[[], Sequence[str]] | None = None

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, position: int) -> tuple[Image.Image, int]:
        return self.read(int(self.indices[position]))

    def divide(self, count: int, seed: int) -> tuple["Split", "Split"]:
        """A seeded sample of `count` examples, and the rest."""
        order = np.random.RandomState(seed).permutation(self.indices)
        return self.only(np.sort(order[:count])), self.only(np.sort(order[count:]))

    def only(self, indices: np.ndarray) -> "Split":
        return dataclasses.replace(self, indices=indices)

    def limit(self, count: int, seed: int) -> "Split":
        """A seeded sample of at most `count` examples; all of them for 0."""
        return self.divide(count, seed)[0] if count else self


@dataclasses.dataclass(frozen=True)
class Dataset:
    """A source's splits.

    `fingerprint` changes with the training data, not with its location. `drawn_test` says that the
    test set was drawn from the same pool, so that another pool gives another division. `checked`
    says that every image is known to decode.
    """

    train: Split
    test: Split
    class_names: tuple[str, ...]
    channels: int
    fingerprint: str
    drawn_test: bool = False
    checked: bool = True


def divide_by_class(split: Split, labels: np.ndarray, seed: int) -> tuple[Split, Split]:
    """Training and test parts for a source without them: a fifth of each class is for testing."""
    random = np.random.RandomState(seed)
    is_test = np.zeros(len(labels), bool)
    for label in np.unique(labels):
        members = random.permutation(np.flatnonzero(labels == label))
        is_test[members[: round(len(members) / 5)]] = True
    return split.only(split.indices[~is_test]), split.only(split.indices[is_test])
