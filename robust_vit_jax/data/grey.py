"""Makes colour images grey, for a model with one channel."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np

from robust_vit_jax.data.dataset import Dataset, Example, Split
from robust_vit_jax.models.preprocessing import to_pillow


def in_channels(dataset: Dataset, channels: int) -> Dataset:
    """Returns the dataset with grey test images, if the model takes those."""
    if channels != 1 or dataset.channels == 1:
        return dataset
    return dataclasses.replace(dataset, test=in_grey(dataset.test), file=None)


def in_grey(split: Split) -> Split:
    return dataclasses.replace(split, read=functools.partial(_read_grey, split.read))


def _read_grey(read: Callable[[int], Example], index: int) -> Example:
    pixels, label = read(index)
    return np.atleast_3d(np.asarray(to_pillow(pixels).convert("L"))), label
