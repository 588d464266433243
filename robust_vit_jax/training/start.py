"""The checks before any long work, on which all processes agree."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from ml_collections import ConfigDict

from robust_vit_jax.buckets import in_bucket, use_buckets
from robust_vit_jax.checkpoint_paths import check_can_save
from robust_vit_jax.checkpoints import Restored, checkpoint_folder, restore, set_aside
from robust_vit_jax.classifier import Classifier
from robust_vit_jax.config import flatten
from robust_vit_jax.data.in_memory import Arrays
from robust_vit_jax.data.survey import decoding_warnings
from robust_vit_jax.errors import UserError
from robust_vit_jax.hosts import gather, on_leader, together
from robust_vit_jax.runtime import enable_compilation_cache
from robust_vit_jax.storage import Workdir
from robust_vit_jax.training.combinations import check_combinations
from robust_vit_jax.training.experiment import Experiment, prepare
from robust_vit_jax.training.overlap import (
    has_record,
    survey_for,
    survey_training_images,
    tested_training_images,
    with_training_images,
    write_training_images,
)
from robust_vit_jax.training.own import NOTHING, Own
from robust_vit_jax.training.workdir import (
    check_never_trained,
    check_same_experiment,
    trained_config,
    write_config,
)

Config: TypeAlias = ConfigDict | Mapping[str, Any]


def checked_config(config: Config, *, training: bool, own: Own = NOTHING) -> ConfigDict:
    resolved = own.recorded_in(config)
    if training:
        own.check_given(resolved)
        check_combinations(resolved, own.module)
    if in_bucket(resolved.data.dir):
        use_buckets()
    return resolved


def open_experiment(
    config: ConfigDict,
    workdir: Workdir,
    *,
    training: bool,
    arrays: Arrays | None = None,
    own: Own = NOTHING,
) -> Experiment:
    if training:
        check_can_save(checkpoint_folder(workdir))
    on_leader(lambda: check_same_experiment(workdir, config, training=training))
    enable_compilation_cache()
    experiment = together(lambda: prepare(config, training=training, arrays=arrays, own=own))
    dataset, keys = experiment.dataset, flatten(config)
    keys.update({"data.dir": dataset.fingerprint, "data.workers": None, "test": len(dataset.test)})
    keys["data.extra_images"] = experiment.extra_fingerprint
    first, *others = gather(keys)
    for key in (key for other in others for key in first if other.get(key) != first[key]):
        what = "images" if key in ("data.dir", "test") else key
        raise UserError(f"The hosts differ in their {what}. Give all the same command and data.")
    return experiment


def find_resume_point(
    experiment: Experiment, workdir: Workdir
) -> tuple[Experiment, Restored | None]:
    experiment.check_trainable()
    resumed = restore(workdir, "last", whole=True, module=experiment.own.module)
    if len(set(gather(resumed and resumed.checkpoint.step))) > 1:
        raise OSError(f"The hosts cannot all read the newest checkpoint in {workdir}")
    if not resumed:
        on_leader(lambda: check_never_trained(workdir))
        return experiment, None
    last, epochs = resumed.checkpoint, experiment.config.epochs
    if edited := on_leader(lambda: trained_config(last, workdir)[1]):
        raise UserError(f"{edited} Undo the edit in {workdir}, or choose another --workdir.")
    if not (same := experiment.as_trained(last.metadata["data_fingerprint"])):
        raise UserError(
            f"{workdir} holds a different experiment: it was trained on other images than these. "
            "Choose another --workdir, or set data.dir to the images that it was trained on."
        )
    if last.metadata.get("extra_fingerprint") != experiment.extra_fingerprint:
        raise UserError(
            f"{workdir} holds a different experiment: data.extra_images is not what it was "
            "trained with. Set it as it was then, or choose another --workdir."
        )
    if last.step > same.total_steps:
        done = last.step / same.steps_per_epoch
        raise UserError(
            f"{workdir} holds a different experiment: it has trained for {done:g} epochs, and "
            f"epochs is {epochs} here. Choose another --workdir, or raise epochs."
        )
    return same, resumed


def begin_training(
    experiment: Experiment, workdir: Workdir, model: Classifier, resumed: Restored | None
) -> list[str]:
    """Writes the config and the record of the training images. Returns warnings of the images."""
    warnings: list[str] = []
    # A file's pixels can change under the same name and size, which is all that resuming checks.
    from_files = experiment.config.data.name == "folder" or experiment.extra
    if not resumed or from_files or not has_record(model):
        warnings, model = _read_images(experiment, model, must_read_all=not resumed)
        on_leader(lambda: write_training_images(workdir, model))
    on_leader(lambda: set_aside(resumed.damaged if resumed else []))
    on_leader(lambda: write_config(workdir, experiment.config))
    return warnings


def _read_images(
    experiment: Experiment, model: Classifier, must_read_all: bool
) -> tuple[list[str], Classifier]:
    """Finds an unreadable test image before training, while removing it still costs nothing."""
    test = survey_for(model, experiment, experiment.test, "the test images")
    surveys = survey_training_images(model, experiment)
    if must_read_all and (found := surveys["held-out"].unreadable + test.unreadable):
        more = f" --mode=check lists {len(found) - 1} more." if found[1:] else ""
        raise UserError(f"{found[0]} An evaluation needs every one of its images.{more}")
    model = with_training_images(model, surveys)
    warnings = decoding_warnings(surveys["training"], experiment.train, "training")
    if experiment.extra:
        warnings += decoding_warnings(surveys["extra"], experiment.extra.split, "extra")
    return warnings + tested_training_images(model, test, experiment.test)[1], model
