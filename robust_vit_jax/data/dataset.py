"""What every source of images gives."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from robust_vit_jax.errors import UserError
from robust_vit_jax.text import verbatim

ARRAYS = "arrays"  # The `data.name` of images that are given in Python.
# uint8[height, width, 1 or 3] of any size, and a label.
Example = tuple[np.ndarray, int]


class UnreadableImage(UserError):
    def __init__(self, name: str, reason: str) -> None:
        super().__init__(name, reason)
        self.name, self.reason = name, reason

    def __str__(self) -> str:
        return f"Cannot read the image {self.name} ({self.reason}). Repair or remove it."


@dataclasses.dataclass(frozen=True)
class Split:
    """Examples in a fixed order, read on demand: `read(i)` for each i in `indices`.

    `read` is sent to worker processes, so it should hold little. `name(i)` is the name of
    example i, where the source has names, and `labels[i]` its label, where knowing that is free.
    `loses_transparency(i)` tells whether reading it dropped an alpha channel that mattered.
    """

    read: Callable[[int], Example]
    indices: np.ndarray
    name: Callable[[int], str] | None = None
    labels: np.ndarray | None = None
    loses_transparency: Callable[[int], bool] | None = None

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, position: int) -> Example:
        return self.read(int(self.indices[position]))

    def shown_name(self, index: int) -> str:
        """For a message or a report, in which it stays text."""
        return verbatim(self.name(index)) if self.name else f"image {index}"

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

    Attributes:
        fingerprint: changes with the training data, not with its location.
        drawn_test: the test set was drawn from the same pool, so another pool divides otherwise.
        medium: where the images are: in `memory`, on a `disk` or in a `bucket`.
        ignored: the files that are neither images nor known clutter.
        named_for_testing: the folder from which a test set was drawn has a test folder's name.
        by_extension: lists the folder again as some stored runs did; see `list_images`.
    """

    train: Split
    test: Split
    class_names: tuple[str, ...]
    channels: int
    fingerprint: str
    drawn_test: bool = False
    medium: str = "disk"
    ignored: Sequence[str] = ()
    named_for_testing: bool = False
    by_extension: Callable[[], "Dataset"] | None = None

    def all_for_testing(self) -> "Dataset":
        """Undoes the draw of a test set, for a model that has seen none of these images."""
        every = np.union1d(self.train.indices, self.test.indices)
        return dataclasses.replace(self, test=self.test.only(every), drawn_test=False)


def draw_test_set(split: Split, seed: int) -> tuple[Split, Split]:
    """Training and test parts for a source without them: a fifth, of each class if it can tell."""
    if split.labels is None:
        return split.divide(round(len(split) / 5), seed)[::-1]
    random, is_test = np.random.RandomState(seed), np.zeros(len(split), bool)
    by_label = np.argsort(split.labels, kind="stable")
    for members in np.split(by_label, np.cumsum(np.bincount(split.labels))[:-1]):
        is_test[random.permutation(members)[: round(len(members) / 5)]] = True
    return split.only(split.indices[~is_test]), split.only(split.indices[is_test])
