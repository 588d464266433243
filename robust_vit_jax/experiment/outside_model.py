"""Fits a model that is none of our networks to a test set, or asks for all that this takes."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from robust_vit_jax.attacks.inputs import Model, as_victim, examined
from robust_vit_jax.attacks.pytorch import TorchModel
from robust_vit_jax.data.dataset import Dataset, Split
from robust_vit_jax.data.labels import ORDERS, read_class_names
from robust_vit_jax.data.loader import read_in_groups
from robust_vit_jax.errors import UserError
from robust_vit_jax.experiment.build_preprocessing import build_preprocessing
from robust_vit_jax.experiment.head_rows import head_rows
from robust_vit_jax.external.model import External
from robust_vit_jax.models.classifier import Classifier, model_digest, parameter_count
from robust_vit_jax.models.family import Untold
from robust_vit_jax.models.preprocessing import HALVES, RAW, Normalization, Preprocessing
from robust_vit_jax.models.provenance import Provenance, provenance_of
from robust_vit_jax.text import printable
from robust_vit_jax.weights.inputs import Inputs
from robust_vit_jax.weights.questions import (
    HOW_LARGE,
    HOW_TO_NORMALIZE,
    NORMALIZATION,
    how_to_resize,
    questions,
)

_USUAL_SIDE = 224
_LARGEST_TRIED = 512  # At the size of a photo, a CNN could run out of memory.


@dataclasses.dataclass(frozen=True)
class OutsideModel:
    """A function from images to logits, with what is known of it and how files are read for it.

    `labels` has its label for each class of the dataset.
    """

    function: Model
    external: External
    input_shape: tuple[int, int, int]
    preprocessing: Preprocessing
    normalization: Normalization
    class_names: tuple[str, ...]
    labels: Sequence[int]
    provenance: Provenance


class _AsTheyAre(Preprocessing):
    def apply(self, pixels: np.ndarray, *_: Any, **__: Any) -> np.ndarray:
        return pixels

    def describe(self, size: int) -> str:
        return "no resizing"


def fit_outside_model(
    source: str, external: External, config: ConfigDict, dataset: Dataset, test: Split
) -> OutsideModel:
    """Returns the model with the config's answers. `source` is what messages call it."""
    inputs, asked, departures = external.inputs, dict[str, Untold](), list[str]()
    normalization = _normalization(external, config, asked, departures)
    function = external.build(normalization)
    channels = [external.channels] if external.channels else sorted({dataset.channels, 1})[::-1]
    shape: tuple[int, int, int] | None
    preprocessing: Preprocessing
    if external.oblong:
        preprocessing = _AsTheyAre()
        _check_oblong(source, external.oblong, config, test)
        shape, count = _accepted(function, external.oblong, channels)
    elif size := config.data.image_size or inputs.image_size:
        preprocessing = _preprocessing(external, config, size, asked, departures)
        shape, count = _accepted(function, (size, size), channels)
    else:
        preprocessing = _AsTheyAre()
        shape, count = _at_own_size(external, function, test, channels, asked)

    count = count or len(inputs.class_names) or len(dataset.class_names)
    named = inputs.provenance.names_classes and len(inputs.class_names) == count
    names, order = inputs.class_names if named else numbered(count), config.data.classes
    rows = head_rows(dataset, order, False, names, named) if shape or not order else ()
    if isinstance(rows, Untold):
        asked["data.classes"] = rows
    if asked or isinstance(rows, Untold) or shape is None:
        raise questions(source, asked, by_config=True)
    if order and order not in ORDERS:
        names = read_class_names(order, count)
    labels = [row for row in rows if row is not None]
    provenance = inputs.provenance._replace(departures=(*inputs.provenance.departures, *departures))
    return OutsideModel(
        function, external, shape, preprocessing, normalization, names, labels, provenance
    )


def as_external(model: Model, name: str) -> External:
    """Returns the record of a model that a user made in Python, which takes pixels in [0, 1]."""

    def build(normalization: Normalization) -> Model:
        if normalization == RAW:
            return model
        if isinstance(model, Classifier | TorchModel) or as_victim(model).takes_key:
            raise UserError(
                f"{name} returns a model that takes pixels in [0, 1], and must normalise them "
                "itself. Give no normalisation or, for PyTorch, return the module unwrapped."
            )
        mean, std = (np.array(part, np.float32) for part in normalization)
        return lambda images: model((images - mean) / std)

    if not isinstance(model, Classifier):
        inputs = Inputs(normalization=RAW, provenance=Provenance(names_classes=False))
        return External(name, 0, "", inputs, None, build)
    (size, _, channels), names, origin = model.input_shape, model.class_names, provenance_of(model)
    origin = origin._replace(names_classes=origin.names_classes or names != numbered(len(names)))
    inputs = Inputs(size, model.preprocessing, RAW, "", names, origin)
    return External(
        model.name, parameter_count(model), model_digest(model), inputs, channels, build
    )


def numbered(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


def _normalization(
    external: External, config: ConfigDict, asked: dict[str, Untold], departures: list[str]
) -> Normalization:
    stated, mean, std = external.inputs.normalization, config.data.mean, config.data.std
    if stated is None or isinstance(stated, Untold):
        if mean and std:
            return mean, std
        asked[NORMALIZATION] = stated or HOW_TO_NORMALIZE
        return HALVES
    used = mean or stated[0], std or stated[1]
    if all(np.allclose(a, b, atol=1e-3) for a, b in zip(stated, used, strict=True)):
        return stated
    if external.digest:  # A user's function states nothing, and just takes pixels.
        departures.append(
            f"The model states the mean {stated[0]} and the standard deviation {stated[1]}, but "
            f"was given {used[0]} and {used[1]}."
        )
    return used


def _preprocessing(
    external: External,
    config: ConfigDict,
    size: int,
    asked: dict[str, Untold],
    departures: list[str],
) -> Preprocessing:
    """Returns the model's own preprocessing if it suits that size, with the config's changes."""
    inputs = external.inputs
    if inputs.image_size not in (None, size):
        departures.append(f"The model is for {inputs.image_size} pixels a side, and got {size}.")
        return build_preprocessing(config, Preprocessing(), size)
    if inputs.obstacle and config.data.resize == "auto" and not config.data.resized_size:
        asked["data.resize"] = how_to_resize(inputs.obstacle)
    used = build_preprocessing(config, inputs.preprocessing or Preprocessing(), size)
    if inputs.obstacle:
        departures.append(f"The model's own preprocessing {inputs.obstacle}, so it is not used.")
    elif inputs.preprocessing:
        own = inputs.preprocessing.with_colours(used.colours).describe(size)
        if own != used.describe(size):
            departures.append(
                f"The model's own preprocessing is a {own}, and this one a {used.describe(size)}."
            )
    return used


def _check_oblong(source: str, sides: tuple[int, int], config: ConfigDict, test: Split) -> None:
    if config.data.image_size or test[0][0].shape[:2] != sides or _differing_sizes(test):
        raise UserError(
            f"{source} takes images of {sides[1]}×{sides[0]}, and we resize only to squares. Give "
            "images of just that size, without data.image_size."
        )


def _at_own_size(
    external: External,
    function: Model,
    test: Split,
    channels: Sequence[int],
    asked: dict[str, Untold],
) -> tuple[tuple[int, int, int] | None, int]:
    """Returns the images' own shape if the model is for that, and its classes or else 0."""

    def classes_at(height: int, width: int) -> int:
        try:
            return _accepted(function, (height, width), channels)[1]
        except UserError:
            return 0

    height, width = test[0][0].shape[:2]
    small = max(height, width) <= _LARGEST_TRIED
    if differing := _differing_sizes(test):
        question = f"{HOW_LARGE.question} (yours differ in size: {differing})"
        asked["image_size"] = HOW_LARGE._replace(question=question)
    elif not external.digest:
        return _accepted(function, (height, width), channels)  # A function takes them as they are.
    # A CNN runs at any size, and is then less accurate with no sign of a fault.
    elif small and classes_at(height, width) and not classes_at(2 * height, 2 * width):
        return _accepted(function, (height, width), channels)
    else:
        asked["image_size"] = HOW_LARGE
    return None, classes_at(_USUAL_SIDE, _USUAL_SIDE) or (classes_at(height, width) if small else 0)


def _accepted(
    function: Model, sides: Sequence[int], channels: Sequence[int]
) -> tuple[tuple[int, int, int], int]:
    """Returns the first shape of image that the model takes, and its number of classes."""
    failures = []
    for shape in ((sides[0], sides[1], each) for each in channels):
        try:
            return shape, examined(function, np.zeros((2, *shape), np.float32))[1]
        except UserError as error:
            failures.append(error)
    raise UserError(f"{failures[0]} For another size, set data.image_size.") from failures[0]


def _differing_sizes(test: Split) -> str:
    """Describes two images of different sizes, or returns "" if there are none."""

    def sizes(indices: np.ndarray) -> list[tuple[int, tuple[int, ...]]]:
        return [(index, test.read(index)[0].shape) for index in indices.tolist()]

    seen: dict[tuple[int, ...], int] = {}
    with contextlib.closing(read_in_groups(test.indices, sizes)) as groups:
        for index, shape in (pair for group in groups for pair in group):
            seen.setdefault(shape, index)
            if len(seen) > 1:
                both = (f"{test.display_name(i)} is {w}×{h}" for (h, w, _), i in seen.items())
                return printable(", and ".join(both))
    return ""
