"""The test set of an evaluation."""

import contextlib
import dataclasses
from collections.abc import Callable, Generator, Sequence

import numpy as np

Batches = Generator[tuple[np.ndarray, np.ndarray], None, None]


@dataclasses.dataclass(frozen=True)
class Examples:
    """A test set that is read on demand.

    Attributes:
        read: yields batches of float images and labels, given the examples' positions in this test
            set and a batch size.
        indices: each example's index in the dataset from which this test set was chosen.
        image_shape: the shape of one image.
        class_names: the name of each class, if they are known.
        targets: the class at which to aim each example's attacks, if the user chose them.
        name_of: returns the name of the file of the example at a position, if there are names.
    """

    read: Callable[[np.ndarray, int], Batches]
    indices: np.ndarray
    image_shape: tuple[int, ...]
    class_names: Sequence[str] = ()
    targets: np.ndarray | None = None
    name_of: Callable[[int], str] | None = None

    def images(self, positions: np.ndarray) -> Generator[np.ndarray, None, None]:
        """Yields the images at those positions, one at a time."""
        with contextlib.closing(self.read(positions, 16)) as batches:
            for batch, _ in batches:
                yield from map(np.copy, batch)  # A view would keep its whole batch in memory.
