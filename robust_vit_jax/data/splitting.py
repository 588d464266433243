"""Splits images by their pixels, so that an image keeps its side under any name, in any folder."""

import dataclasses
import hashlib

import numpy as np

from robust_vit_jax.data.dataset import Dataset, Split
from robust_vit_jax.data.survey import Survey, survey
from robust_vit_jax.errors import UserError

_TITLE = "the images to split"
_TEST_SHARE = 1 / 5
_UNREADABLE = 0  # The digest of an image that cannot be read. It is never tested or held out.


def split_by_content(dataset: Dataset, seed: int) -> Dataset:
    """Returns the dataset with about a fifth of its images, chosen by their pixels, as a test set.

    A class of two or more different images has at least one on each side.
    """
    every = dataset.all_for_testing().test
    found = survey(every, _TITLE, dataset.medium == "bucket")
    every = dataclasses.replace(every, digests=_by_index(every, found, found.digests[:, 0]))
    assert every.digests is not None
    labels = _by_index(every, found, found.labels)[every.indices]
    digests = every.digests[every.indices]
    lots = _lots(digests, f"test {seed}")
    is_test = lots < _TEST_SHARE
    readable = np.flatnonzero(digests != _UNREADABLE)
    ranked = readable[np.lexsort((lots[readable], labels[readable]))]
    for members in np.split(ranked, np.flatnonzero(np.diff(labels[ranked])) + 1):
        if len(members) and (is_test[members].all() or not is_test[members].any()):
            first, last = digests[members[[0, -1]]]
            is_test[digests == first] = True
            is_test[digests == last] = False
    if not is_test.any():
        for error in found.unreadable:
            raise error
        raise UserError(
            "No class has two different images, so none is left to test on. Add more images, or "
            "give a test set."
        )
    trained = digests[~is_test].astype("<u8").tobytes() + labels[~is_test].astype("<i8").tobytes()
    return dataclasses.replace(
        dataset,
        train=every.only(every.indices[~is_test]),
        test=every.only(every.indices[is_test]),
        fingerprint=hashlib.sha256(ascii(dataset.class_names).encode() + trained).hexdigest(),
    )


def hold_out_by_content(split: Split, count: int, seed: int) -> tuple[Split, Split]:
    """Returns the images to train on, and `count` held-out ones with every copy of those."""
    if (digests := split.digests) is None:
        found = survey(split, _TITLE)
        digests = _by_index(split, found, found.digests[:, 0])
    lots = _lots(digests[split.indices], f"held out {seed}")
    held = (lots <= np.sort(lots)[min(count, len(lots)) - 1]) & (lots < 1)
    return split.only(split.indices[~held]), split.only(split.indices[held])


def _by_index(split: Split, found: Survey, column: np.ndarray) -> np.ndarray:
    """Returns a column of the split's survey, at the indices of the examples in their source."""
    values = np.full(split.indices.max(initial=0) + 1, _UNREADABLE, column.dtype)
    values[found.indices] = column
    return values


def _lots(digests: np.ndarray, purpose: str) -> np.ndarray:
    """Returns a uniform number in [0, 1) for each digest, and 1 for an unreadable image."""
    hashes = (
        hashlib.sha256(f"{purpose} {digest}".encode()).digest() for digest in digests.tolist()
    )
    lots = np.array([int.from_bytes(total[:6]) / 2**48 for total in hashes])
    return np.where(digests == _UNREADABLE, 1.0, lots)
