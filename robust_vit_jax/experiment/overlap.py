"""Chooses the test set, and keeps the images that a model is trained on out of it.

A run's own data gives its stored split. Any other data is tested whole, or by its own test split.
"""

import dataclasses

import numpy as np
from ml_collections import ConfigDict

from robust_vit_jax.config.derived import uses_labels
from robust_vit_jax.data.dataset import USER_DATASETS, Split
from robust_vit_jax.errors import UserError
from robust_vit_jax.evaluation.overlap import is_a_handful, overlap_warning
from robust_vit_jax.experiment.build_data import RunData
from robust_vit_jax.experiment.select_model import SelectedModel
from robust_vit_jax.experiment.surveys import (
    content_fingerprint,
    has_record,
    on_record,
    survey_split,
    survey_training_images,
    with_training_images,
)
from robust_vit_jax.experiment.takes_images import TakesImages
from robust_vit_jax.models.provenance import TRAINING_IMAGES, Provenance
from robust_vit_jax.runs.run import Run
from robust_vit_jax.runs.workdir import is_workdir
from robust_vit_jax.runtime.console import log

_ALLOW = "eval.allow_training_images=true"
_RECORD_REBUILT = (
    f"The run has no {TRAINING_IMAGES}. No test image is among its training files as they are now, "
    "but only their names and sizes show that those are what it was trained on."
)
_NO_RECORD = (
    f"The run has no {TRAINING_IMAGES}, and its training images are not all at hand as they were, "
    "so it may have been trained on any of these test images."
)
_MAY_BE_KNOWN = (
    "The test images were drawn from the same folder as the training images. If the original model "
    "was trained on that folder, all figures are too high: move the images into train/, and put "
    "some that it has never seen in test/."
)


@dataclasses.dataclass(frozen=True)
class Tested:
    """The data with its final test set, and how many of those images were trained on, if known."""

    data: RunData
    overlap: int | None = None
    warnings: tuple[str, ...] = ()


def choose_test_set(run: Run, selected: SelectedModel, data: RunData) -> Tested:
    """Decides which images to test, and refuses them if the model was trained on some."""
    config, stored = run.config, selected.checkpoint.metadata if selected.checkpoint else {}
    own = data.dataset.fingerprint == stored.get("data_fingerprint")
    whole = data.dataset.sampled_test and not own
    if whole:
        data = dataclasses.replace(data, dataset=data.dataset.all_for_testing())
    record: Provenance | None = selected.provenance
    asked, certain = _asked_to_allow(run, bool(stored)), True
    if not has_record(selected.provenance):
        # A published dataset keeps its splits apart, and imported weights have nothing to go by.
        apart = not (whole or data.dataset.sampled_test or config.data.name in USER_DATASETS)
        if not stored or (apart and not stored["extra_fingerprint"]):
            return Tested(data)
        record = _rebuilt_record(selected, data) if own else None
        certain = bool(stored["content_fingerprint"]) or config.data.name != "folder"
    if record is None:
        return _without_a_record(data, asked if whole else config.eval.allow_training_images)
    trim, trained = whole and not asked, stored.get("training_images")
    tested = by_record(config, data, selected.model, record, trim, trained)
    found = tested.overlap or len(tested.data.dataset.test) < len(data.dataset.test)
    return tested if certain or found else Tested(data, None, (_RECORD_REBUILT,))


def drawn_test_warnings(trained: ConfigDict, data: RunData) -> list[str]:
    """Warns if the test set was drawn from images that a user's own model may have learned."""
    model = trained.model
    own = model.own_classes and uses_labels(trained) and not model.probe
    unknown = own and data.dataset.sampled_test and not is_workdir(model.pretrained)
    return [_MAY_BE_KNOWN] if unknown else []


def by_record(
    config: ConfigDict,
    data: RunData,
    model: TakesImages,
    record: Provenance,
    trim: bool,
    trained: int | None,
    key: str = _ALLOW,
) -> Tested:
    """Compares the test set with the record of the `trained` images. `key` is what allows those.

    With `trim`, data that turns out to be the model's own is tested without them.
    """

    def known(split: Split) -> np.ndarray:
        return on_record(record, survey_split(model, data, split, "test"))

    every = data.dataset.test
    found = known(examined := every if _may_leave_out(config, data) else data.test)
    # Data that has changed is still the model's own if either is mostly made of the other.
    size = min(len(every), trained or len(every))
    if trim and len(found) / len(examined) * len(every) > size / 2:
        trained_on = found if len(examined) == len(every) else known(every)
        if len(trained_on) < len(every):
            return Tested(_without(data, every, trained_on), 0)
    return separate(config, data, examined, found, key)


def separate(
    config: ConfigDict, data: RunData, test: Split, known: np.ndarray, key: str = _ALLOW
) -> Tested:
    """Leaves the `known` images out of a test set that we drew. Any other is refused or counted."""
    if _may_leave_out(config, data):
        return Tested(_without(data, test, known), 0)
    if not len(known):
        return Tested(data, 0)
    count, tested = len(known), len(data.test)
    published = config.data.name not in USER_DATASETS
    few = is_a_handful(count, tested, len(data.dataset.test), published)
    accepted = few or config.eval.allow_training_images
    example = data.test.display_name(int(known[0]))
    warning = overlap_warning(count, tested, example, accepted=accepted, key=key)
    return Tested(data, count, (warning,))


def _may_leave_out(config: ConfigDict, data: RunData) -> bool:
    as_it_is = config.data.split_by == "position" and config.eval.allow_training_images
    return data.dataset.sampled_test and not as_it_is


def _asked_to_allow(run: Run, trained: bool) -> bool:
    """Returns whether training images are allowed in this data, and not just in the run's split."""
    config, saved = run.config, run.saved
    kept = saved and saved.eval.allow_training_images and saved.data.dir == config.data.dir
    return bool(config.eval.allow_training_images and not (trained and kept))


def _rebuilt_record(selected: SelectedModel, data: RunData) -> Provenance | None:
    """Returns the record of a run that has lost it, if its training images are all at hand."""
    assert selected.checkpoint
    stored = selected.checkpoint.metadata
    if stored["extra_fingerprint"] != data.extra_fingerprint:
        return None
    surveys = survey_training_images(selected.model, data)
    if stored["content_fingerprint"] not in (None, content_fingerprint(surveys)):
        return None
    return with_training_images(selected.provenance, surveys)


def _without_a_record(data: RunData, allowed: bool) -> Tested:
    if not allowed:
        raise UserError(
            f"{_NO_RECORD} Restore that file or the images or, if these are all new to the model, "
            f"give them as another data.dir and set {_ALLOW}."
        )
    return Tested(data, None, (_NO_RECORD,))


def _without(data: RunData, split: Split, known: np.ndarray) -> RunData:
    """Returns the data whose test set is the split without the images that were trained on."""
    if len(known) == len(split):
        raise UserError(
            f"The model is trained on all {len(split):,} images that it could be tested on. Add "
            "new images, or give a test set."
        )
    if len(known):
        log.info("The test set leaves out %d images that the model is trained on.", len(known))
    test = split.only(np.setdiff1d(split.indices, known))
    return dataclasses.replace(data, dataset=dataclasses.replace(data.dataset, test=test))
