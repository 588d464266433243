"""Finds, by their pixels, the test images that a model has been trained on."""

import io

import numpy as np

from robust_vit_jax.checkpoints import Checkpoint
from robust_vit_jax.classifier import Classifier, with_provenance
from robust_vit_jax.data.dataset import Split
from robust_vit_jax.data.sources import ARRAYS
from robust_vit_jax.data.survey import Survey, decoding_warnings, survey
from robust_vit_jax.files import write_whole
from robust_vit_jax.hosts import on_each, on_leader, own_share
from robust_vit_jax.provenance import TRAINING_IMAGES, overlap_warning
from robust_vit_jax.storage import Workdir
from robust_vit_jax.training.experiment import Experiment

_OWN = ("folder", ARRAYS)
_RECORD_REBUILT = (
    f"The run has no {TRAINING_IMAGES}. No test image is among its training files as they are now, "
    "but only their names and sizes show that those are what it was trained on."
)
_NO_RECORD = (
    f"The run has no {TRAINING_IMAGES}, and its training images are not all at hand as they were, "
    "so it may have been trained on any of these test images."
)


def survey_for(model: Classifier, experiment: Experiment, split: Split, title: str) -> Survey:
    """Of the split's images, as they are and as the model takes them. Each host reads a share."""
    in_bucket, side = experiment.dataset.medium == "bucket", model.input_shape[0]

    def read_a_share() -> Survey:
        share = split.only(own_share(split.indices))
        return survey(share, title, in_bucket, lambda x: model.preprocessing.apply(x, side))

    return Survey.joined(on_each(read_a_share))


def survey_training_images(model: Classifier, experiment: Experiment) -> dict[str, Survey]:
    """The held-out images count too, since they choose the checkpoint."""
    splits = {"training": experiment.train, "held-out": experiment.holdout}
    if experiment.extra:
        splits["extra"] = experiment.extra.split
    return {
        name: survey_for(model, experiment, split, f"the {name} images")
        for name, split in splits.items()
    }


def with_training_images(model: Classifier, surveys: dict[str, Survey]) -> Classifier:
    """Those of its pretrained weights stay on record."""
    known = model.provenance.training_images
    digests = [found.digests.ravel() for found in surveys.values()]
    joined = np.unique(np.concatenate(digests if known is None else [known, *digests]))
    return with_provenance(model, training_images=joined)


def write_training_images(workdir: Workdir, model: Classifier) -> None:
    contents = io.BytesIO()
    np.save(contents, np.asarray(model.provenance.training_images))
    workdir.local.mkdir(parents=True, exist_ok=True)
    write_whole(workdir / TRAINING_IMAGES, contents.getvalue())


def tested_training_images(model: Classifier, test: Survey, split: Split) -> tuple[int, list[str]]:
    """How many of the test images the model knows, and a warning if any."""
    known = model.provenance.trained_on(test.digests.ravel()).reshape(-1, 2).any(axis=1)
    if not known.any():
        return 0, []
    count, example = int(known.sum()), split.shown_name(int(test.indices[known][0]))
    return count, [overlap_warning(count, len(split), example)]


def examine_test_images(
    model: Classifier, checkpoint: Checkpoint | None, experiment: Experiment
) -> tuple[int | None, list[str]]:
    """How many of them the model was trained on, if that can be told, and warnings."""
    split = experiment.test
    test = survey_for(model, experiment, split, "the test images")
    warnings = decoding_warnings(test, split, "test")
    if not (recorded := has_record(model)):
        stored = checkpoint.metadata if checkpoint else {}
        # A published dataset keeps its test images apart.
        if not (
            stored.get("extra_fingerprint") or (stored and experiment.config.data.name in _OWN)
        ):
            return None, warnings
        same = experiment.as_trained(stored["data_fingerprint"])
        if not same or stored.get("extra_fingerprint") != same.extra_fingerprint:
            return None, [*warnings, _NO_RECORD]
        model = with_training_images(model, survey_training_images(model, same))
    count, overlap = on_leader(lambda: tested_training_images(model, test, split))
    if not (count or recorded) and experiment.config.data.name == "folder":
        return None, [*warnings, _RECORD_REBUILT]
    return count, overlap + warnings


def has_record(model: Classifier) -> bool:
    """The leader's word counts: from a bucket, the others may not have the file."""
    return on_leader(lambda: model.provenance.training_images is not None)
