"""Keeps the images that a model is trained on out of its test set, by their pixels."""

import dataclasses
import os
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from robust_vit_jax.data.dataset import USER_DATASETS, Split
from robust_vit_jax.data.loader import UNREADABLE_SHARE, too_many_unreadable
from robust_vit_jax.data.survey import Survey, survey
from robust_vit_jax.errors import UserError
from robust_vit_jax.evaluation.overlap import is_a_handful, overlap_warning
from robust_vit_jax.experiment.build_data import RunData, data_as_trained
from robust_vit_jax.experiment.select_model import SelectedModel
from robust_vit_jax.experiment.start import Start
from robust_vit_jax.models.classifier import Classifier
from robust_vit_jax.models.provenance import TRAINING_IMAGES, Provenance
from robust_vit_jax.runs.run import Run
from robust_vit_jax.runtime.console import log
from robust_vit_jax.runtime.hosts import on_each, on_leader, process_share

_PERMISSION = "eval.allow_training_images"
_ALLOW = f"{_PERMISSION}=true"
_RECORD_REBUILT = (
    f"The run has no {TRAINING_IMAGES}. No test image is among its training files as they are now, "
    "but only their names and sizes show that those are what it was trained on."
)
_NO_RECORD = (
    f"The run has no {TRAINING_IMAGES}, and its training images are not all at hand as they were, "
    "so it may have been trained on any of these test images."
)


@dataclasses.dataclass(frozen=True)
class Tested:
    """The data with its final test set, and how many of those images were trained on, if known."""

    data: RunData
    overlap: int | None = None
    warnings: tuple[str, ...] = ()


def survey_split(model: Classifier, data: RunData, split: Split, name: str) -> Survey:
    """Surveys a split's images, both as stored and as preprocessed. Each host reads a share."""
    side, title = model.input_shape[0], f"the {name} images"

    def read_a_share() -> Survey:
        share = split.only(process_share(split.indices))
        return survey(share, title, data.in_bucket, lambda x: model.preprocessing.apply(x, side))

    return Survey.joined(on_each(read_a_share))


def survey_training_images(model: Classifier, data: RunData) -> dict[str, Survey]:
    return {name: survey_split(model, data, split, name) for name, split in data.shaping.items()}


def _with_training_images(provenance: Provenance, surveys: dict[str, Survey]) -> Provenance:
    """Adds the surveyed digests to the record, which keeps those of pretrained weights."""
    known = provenance.training_images
    digests = [found.digests.ravel() for found in surveys.values()]
    joined = np.unique(np.concatenate(digests if known is None else [known, *digests]))
    return provenance._replace(training_images=joined)


def record_training_images(run: Run, start: Start) -> None:
    """Reads every image, refuses any that would spoil the run, and stores the digests."""
    data = start.data
    # Files are read again, since resuming may check only their names and sizes.
    may_have_changed = run.config.data.name == "folder" or data.extra
    if start.resumed and not may_have_changed and _has_record(start.provenance):
        return
    test = survey_split(start.model, data, data.test, "test")
    surveys = survey_training_images(start.model, data)
    run.save_training_images(check_images(run.config, start, surveys, test))


def check_images(
    config: ConfigDict, start: Start, surveys: dict[str, Survey], test: Survey
) -> np.ndarray:
    """Checks the images while mending them still costs nothing. Returns the new record."""
    data = start.data
    if not start.resumed and (found := surveys["held out"].unreadable + test.unreadable):
        raise UserError(f"{found[0]} An evaluation needs every one of its images.{_more(found)}")
    found = [error for name in surveys for error in surveys[name].unreadable]
    for name, split in data.shaping.items():
        if too_many_unreadable(len(surveys[name].unreadable), len(split)):
            raise UserError(
                f"More than {UNREADABLE_SHARE:.0%} of the training images are unreadable. "
                f"{found[0]}{_more(found)}"
            )
    if found and not (start.resumed or config.data.skip_files):
        raise UserError(f"{found[0]} To go on without it, set data.skip_files=true.{_more(found)}")
    dark = surveys["train"].dark
    if 2 * len(dark) > len(data.train) and not (start.resumed or config.data.bit_depth):
        raise UserError(
            f"{len(dark):,} of the {len(data.train):,} training images, such as "
            f"{data.train.display_name(dark[0])}, are nearly black. If they are transparent, set "
            "data.background=auto. Otherwise scale their values up, or set data.bit_depth=8 to "
            "take them as they are."
        )
    provenance = _with_training_images(start.provenance, surveys)
    known = _known(provenance, test)
    if _is_own_split(config, data):
        _without(data, data.test, known)
    else:
        _counted(config, data, known)
    assert provenance.training_images is not None
    return provenance.training_images


def choose_test_set(run: Run, selected: SelectedModel, data: RunData) -> Tested:
    """Decides which images to test, and refuses them if the model was trained on some.

    A dataset without a test split is tested whole, unless it is the model's own training data.
    Then the images that training left out are tested.
    """
    config, model, provenance = run.config, selected.model, selected.provenance
    stored = selected.checkpoint.metadata if selected.checkpoint else {}
    sampled, recorded = data.dataset.sampled_test, _has_record(provenance)
    # Only the user's images can overlap, since a published dataset keeps its splits apart.
    at_risk = stored and (
        sampled or stored["extra_fingerprint"] or config.data.name in USER_DATASETS
    )
    same = None
    if at_risk and (sampled or not recorded):
        same = data_as_trained(config, data, stored["data_fingerprint"])
    if same:
        data = same
    elif sampled:
        data = dataclasses.replace(data, dataset=data.dataset.all_for_testing())
    changed = bool(sampled and stored and not same and _names_own_folder(run))
    if not recorded:
        if not at_risk:
            return Tested(data)
        if not (same and stored["extra_fingerprint"] == same.extra_fingerprint):
            if changed or not config.eval.allow_training_images:
                raise UserError(
                    f"{_NO_RECORD} Restore that file or the images or, if these are all new to the "
                    f"model, give them as another data.dir and set {_ALLOW}."
                )
            return Tested(data, None, (_NO_RECORD,))
        provenance = _with_training_images(provenance, survey_training_images(model, same))

    def known(split: Split) -> np.ndarray:
        return _known(provenance, survey_split(model, data, split, "test"))

    whole = data.dataset.test
    if changed or _is_own_split(config, data):
        return Tested(_without(data, whole, known(whole)), 0)
    found = known(data.test)
    # Imported weights do not say where their images were. Four fifths of their own are known.
    asked_for = config.eval.allow_training_images and _PERMISSION not in config.derived
    imported = sampled and not (stored or asked_for)
    if imported and 2 * len(found) > len(data.test):
        return Tested(_without(data, whole, known(whole)), 0)
    if not (len(found) or recorded) and config.data.name == "folder":
        return Tested(data, None, (_RECORD_REBUILT,))
    return Tested(data, len(found), _counted(config, data, found))


def _is_own_split(config: ConfigDict, data: RunData) -> bool:
    """Returns whether we drew the test set, and so may leave images out of it."""
    as_it_is = config.data.split_by == "position" and config.eval.allow_training_images
    return data.dataset.sampled_test and not as_it_is


def _names_own_folder(run: Run) -> bool:
    """Returns whether `data.dir` leads to the folder that the run was trained on."""
    paths = run.config.data.dir, (run.saved or run.config).data.dir
    given, own = map(os.path.expanduser, paths)
    # The folder in which a run was started is not on record, so a relative path cannot be followed.
    normalised = os.path.realpath if os.path.isabs(own) else os.path.normpath
    return bool(normalised(given) == normalised(own))


def _known(provenance: Provenance, test: Survey) -> np.ndarray:
    """Returns the indices of the surveyed images that are on record, which only the leader has."""
    known = on_leader(lambda: provenance.trained_on(test.digests.ravel()).tolist())
    return np.asarray(test.indices[np.array(known, bool).reshape(-1, 2).any(axis=1)])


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


def _counted(config: ConfigDict, data: RunData, known: np.ndarray) -> tuple[str, ...]:
    """Returns the report's warning if there are such test images, or refuses them."""
    if not len(known):
        return ()
    count, tested = len(known), len(data.test)
    published = config.data.name not in USER_DATASETS
    few = is_a_handful(count, tested, len(data.dataset.test), published)
    example, accepted = (
        data.test.display_name(int(known[0])),
        few or config.eval.allow_training_images,
    )
    return (overlap_warning(count, tested, example, accepted=accepted, key=_ALLOW),)


def _more(found: list[Any]) -> str:
    return f" --mode=check lists {len(found) - 1} more." if found[1:] else ""


def _has_record(provenance: Provenance) -> bool:
    """The leader decides, since the other hosts may not have fetched the file from a bucket."""
    return on_leader(lambda: provenance.training_images is not None)
