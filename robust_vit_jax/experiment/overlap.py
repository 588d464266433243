"""Finds, by their pixels, the test images that a model has been trained on."""

import numpy as np
from ml_collections import ConfigDict

from robust_vit_jax.data.dataset import ARRAYS, Split
from robust_vit_jax.data.survey import Survey, decoding_warnings, survey
from robust_vit_jax.errors import UserError
from robust_vit_jax.experiment.build_data import RunData, data_as_trained
from robust_vit_jax.models.classifier import Classifier, with_provenance
from robust_vit_jax.models.provenance import TRAINING_IMAGES, overlap_warning
from robust_vit_jax.runs.checkpoints import Checkpoint
from robust_vit_jax.runs.workdir import Workdir
from robust_vit_jax.runtime.hosts import on_each, on_leader, process_share

_OWN = ("folder", ARRAYS)
_RECORD_REBUILT = (
    f"The run has no {TRAINING_IMAGES}. No test image is among its training files as they are now, "
    "but only their names and sizes show that those are what it was trained on."
)
_NO_RECORD = (
    f"The run has no {TRAINING_IMAGES}, and its training images are not all at hand as they were, "
    "so it may have been trained on any of these test images."
)


def survey_for(model: Classifier, data: RunData, split: Split, title: str) -> Survey:
    """Of the split's images, as they are and as the model takes them. Each host reads a share."""
    side = model.input_shape[0]

    def read_a_share() -> Survey:
        share = split.only(process_share(split.indices))
        return survey(share, title, data.in_bucket, lambda x: model.preprocessing.apply(x, side))

    return Survey.joined(on_each(read_a_share))


def survey_training_images(model: Classifier, data: RunData) -> dict[str, Survey]:
    """The held-out images count too, since they choose the checkpoint."""
    splits = {"training": data.train, "held-out": data.holdout}
    if data.extra:
        splits["extra"] = data.extra.split
    return {
        name: survey_for(model, data, split, f"the {name} images") for name, split in splits.items()
    }


def with_training_images(model: Classifier, surveys: dict[str, Survey]) -> Classifier:
    """Those of its pretrained weights stay on record."""
    known = model.provenance.training_images
    digests = [found.digests.ravel() for found in surveys.values()]
    joined = np.unique(np.concatenate(digests if known is None else [known, *digests]))
    return with_provenance(model, training_images=joined)


def record_training_images(
    config: ConfigDict, data: RunData, workdir: Workdir, model: Classifier, *, resuming: bool
) -> list[str]:
    """Reads every image, stores the training images' digests, and returns warnings of the images.

    It finds an unreadable test image before training, while removing it still costs nothing.
    """
    # A file's pixels can change under the same name and size, which is all that resuming checks.
    if resuming and not (config.data.name == "folder" or data.extra) and has_record(model):
        return []
    test = survey_for(model, data, data.test, "the test images")
    surveys = survey_training_images(model, data)
    if not resuming and (found := surveys["held-out"].unreadable + test.unreadable):
        more = f" --mode=check lists {len(found) - 1} more." if found[1:] else ""
        raise UserError(f"{found[0]} An evaluation needs every one of its images.{more}")
    model = with_training_images(model, surveys)
    on_leader(lambda: workdir.write_training_images(model.provenance.training_images))
    warnings = decoding_warnings(surveys["training"], data.train, "training")
    if data.extra:
        warnings += decoding_warnings(surveys["extra"], data.extra.split, "extra")
    return warnings + tested_training_images(model, test, data.test)[1]


def tested_training_images(model: Classifier, test: Survey, split: Split) -> tuple[int, list[str]]:
    """How many of the test images the model knows, and a warning if any."""
    known = model.provenance.trained_on(test.digests.ravel()).reshape(-1, 2).any(axis=1)
    if not known.any():
        return 0, []
    count, example = int(known.sum()), split.shown_name(int(test.indices[known][0]))
    return count, [overlap_warning(count, len(split), example)]


def examine_test_images(
    model: Classifier, checkpoint: Checkpoint | None, config: ConfigDict, data: RunData
) -> tuple[int | None, list[str]]:
    """How many of them the model was trained on, if that can be told, and warnings."""
    split = data.test
    test = survey_for(model, data, split, "the test images")
    warnings = decoding_warnings(test, split, "test")
    if not (recorded := has_record(model)):
        stored = checkpoint.metadata if checkpoint else {}
        # A published dataset keeps its test images apart.
        if not (stored.get("extra_fingerprint") or (stored and config.data.name in _OWN)):
            return None, warnings
        same = data_as_trained(config, data, stored["data_fingerprint"])
        if not same or stored.get("extra_fingerprint") != same.extra_fingerprint:
            return None, [*warnings, _NO_RECORD]
        model = with_training_images(model, survey_training_images(model, same))
    count, overlap = on_leader(lambda: tested_training_images(model, test, split))
    if not (count or recorded) and config.data.name == "folder":
        return None, [*warnings, _RECORD_REBUILT]
    return count, overlap + warnings


def has_record(model: Classifier) -> bool:
    """The leader's word counts: from a bucket, the others may not have the file."""
    return on_leader(lambda: model.provenance.training_images is not None)
