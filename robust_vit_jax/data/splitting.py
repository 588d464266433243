"""Draws test and held-out images. Chosen by its pixels, an image keeps its side under any name."""

import dataclasses
import hashlib

import numpy as np

from robust_vit_jax.data.dataset import Dataset, Split
from robust_vit_jax.data.survey import Survey, survey
from robust_vit_jax.errors import UserError

_TITLE = "the images to split"
_TEST_SHARE = 1 / 5
_UNREADABLE = 0  # The digest of an image that cannot be read. It is never tested or held out.


class TooFewImages(UserError):
    """No test set can be drawn from a source."""


def draw_test_set(dataset: Dataset, seed: int, split_by: str) -> Dataset:
    """Returns a dataset that has no test split, with about a fifth of its images as a test set."""
    every, identify = dataset.train, dataset.identify
    if split_by == "position" and identify:
        is_test, unreadable = sample_by_position(every, seed), []
    else:
        found = survey(every, _TITLE, dataset.medium == "bucket")
        digests, labels = (_by_index(every, found, x) for x in (found.digests[:, 0], found.labels))
        every, unreadable = dataclasses.replace(every, digests=digests), found.unreadable

        def identify(split: Split) -> str:
            return content_digest(
                dataset.class_names, digests[split.indices], labels[split.indices]
            )

        if split_by == "position":
            is_test = sample_by_position(every, seed)
        else:
            is_test = _sample_by_content(digests[every.indices], labels[every.indices], seed)
    if not is_test.any():
        for error in unreadable:
            raise error
        raise TooFewImages(
            "Each class has too few images, or only copies of one, so no test images are left. Add "
            "more images, or give a test set."
        )
    train, test = (every.only(every.indices[side]) for side in (~is_test, is_test))
    return dataclasses.replace(dataset, train=train, test=test, fingerprint=identify(train))


def content_digest(class_names: tuple[str, ...], digests: np.ndarray, labels: np.ndarray) -> str:
    """Returns one digest of a sequence of labelled images."""
    examples = digests.astype("<u8").tobytes() + labels.astype("<i8").tobytes()
    return hashlib.sha256(ascii(class_names).encode() + examples).hexdigest()


def sample_by_position(split: Split, seed: int) -> np.ndarray:
    """Returns which examples are in a random fifth: of each class, if the labels are known."""
    labels = np.zeros(len(split), int) if split.labels is None else split.labels[split.indices]
    random, is_test = np.random.RandomState(seed), np.zeros(len(split), bool)
    for members in np.split(np.argsort(labels, kind="stable"), np.cumsum(np.bincount(labels))[:-1]):
        is_test[random.permutation(members)[: round(len(members) / 5)]] = True
    return is_test


def _sample_by_content(digests: np.ndarray, labels: np.ndarray, seed: int) -> np.ndarray:
    """Returns which images are tested. A class of two different images has one on each side."""
    lots = _lots(digests, f"test {seed}")
    is_test = lots < _TEST_SHARE
    readable = np.flatnonzero(digests != _UNREADABLE)
    ranked = readable[np.lexsort((lots[readable], labels[readable]))]
    for members in np.split(ranked, np.flatnonzero(np.diff(labels[ranked])) + 1):
        if len(members) and (is_test[members].all() or not is_test[members].any()):
            first, last = digests[members[[0, -1]]]
            is_test[digests == first] = True
            is_test[digests == last] = False
    return is_test


def hold_out_by_content(split: Split, count: int, seed: int) -> tuple[Split, Split]:
    """Returns the images to train on, and `count` held-out ones with every copy of those."""
    if (digests := split.digests) is None:
        found = survey(split, _TITLE)
        digests = _by_index(split, found, found.digests[:, 0])
    lots = _lots(digests[split.indices], f"held out {seed}")
    held = (lots <= np.sort(lots)[min(count, len(lots)) - 1]) & (lots < 1)
    return split.only(split.indices[~held]), split.only(split.indices[held])


def with_every_class(train: Split, held: Split) -> tuple[Split, Split]:
    """Gives back to training each class of which all images were held out."""
    if train.labels is None:
        return train, held
    lost = ~np.isin(train.labels[held.indices], train.labels[train.indices])
    return train.only(np.union1d(train.indices, held.indices[lost])), held.only(held.indices[~lost])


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
