"""Starts or resumes a run. All processes agree on these checks before any long work."""

from typing import Any

import jax
from ml_collections import ConfigDict

from robust_vit_jax.config.checks import check_combinations, check_divides
from robust_vit_jax.config.resolve import Config, flatten
from robust_vit_jax.data.in_memory import Arrays
from robust_vit_jax.errors import UserError
from robust_vit_jax.experiment.build_data import RunData, build_data, data_as_trained
from robust_vit_jax.experiment.build_step import chosen_precision
from robust_vit_jax.experiment.user_code import NO_USER_CODE, UserCode
from robust_vit_jax.models.classifier import Classifier, describe_model
from robust_vit_jax.runs.checkpoint_paths import check_can_save
from robust_vit_jax.runs.checkpoints import Restored, restore
from robust_vit_jax.runs.workdir import Workdir, check_same_experiment, trained_config
from robust_vit_jax.runtime.accelerator import warn_of_cpu_fallback
from robust_vit_jax.runtime.cache import enable_compilation_cache
from robust_vit_jax.runtime.devices import make_mesh
from robust_vit_jax.runtime.hosts import gather, on_leader, together
from robust_vit_jax.storage.buckets import in_bucket, use_buckets
from robust_vit_jax.training.state import TrainState, from_items
from robust_vit_jax.training.step import StepSettings


def checked_config(
    config: Config, *, training: bool, user_code: UserCode = NO_USER_CODE
) -> ConfigDict:
    """Returns the resolved config, with the user's code recorded in it, after checking it."""
    resolved = user_code.recorded_in(config)
    if training:
        user_code.check_given(resolved)
        check_combinations(resolved, user_code.module)
    if in_bucket(resolved.data.dir):
        use_buckets()
    return resolved


def open_data(
    config: ConfigDict, workdir: Workdir, *, training: bool, arrays: Arrays | None = None
) -> RunData:
    """Checks the work directory, opens the data, and checks that all hosts have the same."""
    if training:
        check_can_save(workdir.checkpoint_folder)
    on_leader(lambda: check_same_experiment(workdir, config, training=training))
    warn_of_cpu_fallback()
    enable_compilation_cache()
    data = together(lambda: build_data(config, training=training, arrays=arrays))
    images = {"data.dir": data.dataset.fingerprint, "test": len(data.dataset.test)}
    local = {"data.workers": None, "data.extra_images": data.extra_fingerprint}
    first, *others = gather(flatten(config) | images | local)
    for key in (key for other in others for key in first if other.get(key) != first[key]):
        what = "images" if key in images else key
        raise UserError(f"The hosts differ in their {what}. Give all the same command and data.")
    if training:
        check_divides(config, jax.device_count())
        if not data.steps_per_epoch:
            raise UserError(
                f"There are {len(data.train)} images to train on, and {len(data.holdout)} held "
                f"out: fewer than one batch of {config.batch_size}. Lower batch_size, or use more "
                "images."
            )
    return data


def checkpoint_metadata(
    config: ConfigDict, data: RunData, model: Classifier, resumed: Restored | None
) -> dict[str, Any]:
    """Returns the metadata that every checkpoint of this run stores."""
    # Under `auto`, a run that moves to another device may change its precision.
    earlier = resumed.checkpoint.metadata.get("precisions", ["not recorded"]) if resumed else []
    return {
        **describe_model(model),
        "threat": config.threat.to_dict(),
        "data_fingerprint": data.dataset.fingerprint,
        "extra_fingerprint": data.extra_fingerprint,
        "config": config.to_dict(),
        "training_images": len(data.train),
        "steps_per_epoch": data.steps_per_epoch,
        "precisions": sorted({*earlier, chosen_precision(config, make_mesh())}),
    }


def find_resume_point(
    config: ConfigDict, data: RunData, workdir: Workdir, module: Any = None
) -> tuple[RunData, Restored | None]:
    """Returns the data that the last checkpoint was trained on, and that checkpoint or None.

    It refuses a checkpoint that belongs to a different experiment.
    """
    resumed = restore(workdir, "last", whole=True, module=module)
    if len(set(gather(resumed and resumed.checkpoint.step))) > 1:
        raise OSError(f"The hosts cannot all read the newest checkpoint in {workdir}")
    if not resumed:
        on_leader(workdir.check_never_trained)
        return data, None
    last, different = resumed.checkpoint, f"{workdir} holds a different experiment"
    if edited := on_leader(lambda: trained_config(last.metadata, workdir)[1]):
        raise UserError(f"{edited} Undo the edit in {workdir}, or choose another --workdir.")
    if not (same := data_as_trained(config, data, last.metadata["data_fingerprint"])):
        raise UserError(
            f"{different}: it was trained on other images than these. Choose another --workdir, "
            "or set data.dir to the images that it was trained on."
        )
    if last.metadata.get("extra_fingerprint") != data.extra_fingerprint:
        raise UserError(
            f"{different}: data.extra_images is not what it was trained with. Set it as it was "
            "then, or choose another --workdir."
        )
    if last.step > config.epochs * same.steps_per_epoch:
        raise UserError(
            f"{different}: it has trained for {last.step / same.steps_per_epoch:g} epochs, and "
            f"epochs is {config.epochs} here. Choose another --workdir, or raise epochs."
        )
    return same, resumed


def resumed_state(model: Classifier, settings: StepSettings, resumed: Restored) -> TrainState:
    """Returns the training state that the restored checkpoint holds."""
    skipped = resumed.checkpoint.metadata.get("skipped_steps", 0)
    opt_state = settings.optimizer.init(model.params)
    return from_items(model, opt_state, resumed.checkpoint.step, skipped, resumed.rest)
