"""Loads a dataset from images and labels that the user passes in Python."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from robust_vit_jax.arrays import PIXEL_ROUNDING
from robust_vit_jax.data.dataset import Dataset, Example, Split
from robust_vit_jax.data.labels import match_names
from robust_vit_jax.errors import UserError
from robust_vit_jax.models.preprocessing import Colours


class Arrays(NamedTuple):
    """The data arguments of `rv.train`, as the user gave them."""

    images: Any
    labels: Any
    test_images: Any = None
    test_labels: Any = None
    class_names: Sequence[str] | None = None


def load_arrays(arrays: Arrays, colours: Colours = Colours(), labelled: bool = True) -> Dataset:
    """Checks the arrays and returns their dataset. Only if it is `labelled` does it need labels."""
    images, labels, test_images, test_labels, class_names = arrays
    if not labelled and labels is None and images is not None:
        labels = np.zeros(len(images), int)
    images, labels = _checked(images, labels, "", colours)
    names = _class_names(labels, class_names)
    channels = max(image.shape[-1] for image in images)
    numbers = _label_numbers(labels, names, "labels")
    empty = np.flatnonzero(np.bincount(numbers, minlength=len(names)) == 0)
    if labelled and len(names) < 2:
        raise UserError("The labels have only one class. Give images of two or more classes.")
    if len(empty) and class_names is None:
        raise UserError(
            f"No image has the label {empty[0]}. Number the classes from 0 without gaps, or give "
            "class_names if that class is meant to be empty."
        )
    train = _split(images, numbers, channels)
    sampled = test_images is None and test_labels is None
    if sampled:
        test = train.only(train.indices[:0])
    else:
        test_images, test_labels = _checked(test_images, test_labels, "test_", colours)
        if max(image.shape[-1] for image in test_images) > channels:
            raise UserError("test_images are in colour but images are grey. Convert one of them.")
        test_numbers = _label_numbers(test_labels, names, "test_labels")
        test = _split(test_images, test_numbers, channels)

    def identify(split: Split) -> str:
        digest = hashlib.sha256(repr((names, numbers[split.indices].tolist())).encode())
        for index in split.indices:
            digest.update(repr(images[index].shape).encode() + images[index].tobytes())
        return digest.hexdigest()

    numbered = class_names is not None or labels.dtype.kind != "U"
    # Drawing a test set gives the fingerprint, so hashing every image now would be wasted.
    facts = channels, "" if sampled else identify(train), sampled, "memory"
    return Dataset(train, test, names, *facts, numbered=numbered, identify=identify)


def _checked(
    images: Any, labels: Any, prefix: str, colours: Colours
) -> tuple[list[np.ndarray], np.ndarray]:
    """Returns the pixels and the labels, whose arguments' names start with `prefix`."""
    if images is None or labels is None:
        raise UserError(f"Give both {prefix}images and {prefix}labels.")
    labels = np.asarray(labels)
    if labels.shape[1:] == (1,):  # Keras returns CIFAR's labels in this shape.
        labels = labels[:, 0]
    if labels.dtype.kind == "O" and all(isinstance(label, str) for label in labels.flat):
        labels = labels.astype(str)
    if labels.ndim != 1 or labels.dtype.kind not in "iubU":
        raise UserError(
            f"{prefix}labels is {labels.dtype}{list(labels.shape)}. Give one whole number or one "
            "class name for each image."
        )
    images = np.asarray(images) if hasattr(images, "shape") else list(images)
    if len(images) != len(labels) or not len(labels):
        raise UserError(
            f"There are {len(images)} {prefix}images and {len(labels)} {prefix}labels. Give one "
            "label for each image."
        )
    pixels = [_pixels(image, f"{prefix}images[{i}]", colours) for i, image in enumerate(images)]
    return pixels, labels


def _pixels(image: Any, name: str, colours: Colours) -> np.ndarray:
    """Converts a Pillow image or an array to uint8[height, width, 1 or 3]."""
    if isinstance(image, Image.Image):
        image = colours.to_rgb(image).convert("L" if image.mode == "L" else "RGB")
    pixels = np.asarray(image)
    if pixels.ndim not in (2, 3) or pixels.shape[2:] not in ((), (1,), (3,)) or not pixels.size:
        raise UserError(
            f"{name} has the shape {pixels.shape}. Give Pillow images, or arrays of (height, "
            "width) or (height, width, 3), with the channels last."
        )
    if pixels.dtype == np.uint8:
        return np.atleast_3d(pixels)
    if pixels.dtype.kind != "f" or not np.abs(pixels - 0.5).max() <= 0.5 + PIXEL_ROUNDING:
        raise UserError(
            f"{name} is {pixels.dtype}, and its values are not all floats in [0, 1]. Give uint8 "
            "pixels, or floats in that range, without normalisation."
        )
    return np.atleast_3d(np.round(pixels * np.float32(255)).astype(np.uint8))


def _class_names(labels: np.ndarray, given: Sequence[str] | None) -> tuple[str, ...]:
    if given is not None:
        names = tuple(map(str, given))
        if isinstance(given, str) or len(set(names)) < len(names):
            raise UserError("class_names must be a list that names each class once.")
        return names
    if labels.dtype.kind == "U":
        return tuple(np.unique(labels).tolist())
    # The cap lets a stray huge label be refused later, instead of creating that many names.
    return tuple(map(str, range(min(int(labels.max()), len(labels)) + 1)))


def _label_numbers(labels: np.ndarray, names: tuple[str, ...], argument: str) -> np.ndarray:
    """Converts labels, which are numbers or class names, to indices into `names`."""
    number: dict[Any, int] = {index: index for index in range(len(names))}
    if labels.dtype.kind == "U":
        given = np.unique(labels).tolist()
        found = zip(given, match_names(given, names), strict=True)
        number = {name: index for name, index in found if index is not None}
    try:
        return np.array([number[label] for label in labels.tolist()])
    except KeyError as error:
        raise UserError(
            f"{argument} has {error}, which is not a class of the training set. Number the "
            "classes from 0, or use the same names throughout."
        ) from error


def _split(images: list[np.ndarray], labels: np.ndarray, channels: int) -> Split:
    def read(index: int) -> Example:
        image = images[index]
        return image if image.shape[-1] == channels else image.repeat(3, -1), int(labels[index])

    return Split(read, np.arange(len(labels)), labels=labels)
