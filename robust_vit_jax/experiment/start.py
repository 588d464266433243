"""Finds where training starts: from a new model, or from the run's last checkpoint."""

import dataclasses
import functools
from typing import Any

import jax
from ml_collections import ConfigDict

from robust_vit_jax.config.checks import check_divides, check_new_run, check_trainable
from robust_vit_jax.config.derived import configured_network, has_budget
from robust_vit_jax.data.dataset import Dataset
from robust_vit_jax.data.in_memory import Arrays
from robust_vit_jax.errors import UserError
from robust_vit_jax.experiment.build_data import RunData, expected_split, open_data
from robust_vit_jax.experiment.build_model import initial_model, settle_config, settle_learning_rate
from robust_vit_jax.experiment.build_source import open_source
from robust_vit_jax.experiment.build_step import chosen_precision
from robust_vit_jax.experiment.sizing import affordable_size, choose_epoch_length, step_seconds
from robust_vit_jax.experiment.user_code import NO_USER_CODE, UserCode
from robust_vit_jax.models.classifier import Classifier, describe_model
from robust_vit_jax.models.provenance import Provenance
from robust_vit_jax.runs.checkpoints import Checkpoint, Restored
from robust_vit_jax.runs.run import Run
from robust_vit_jax.runtime.devices import make_mesh
from robust_vit_jax.runtime.hosts import together
from robust_vit_jax.threat import Threat


@dataclasses.dataclass(frozen=True)
class Start:
    """The data and the model that training starts with. `resumed` is None in a new run.

    `content` is the fingerprint of the training images' pixels, once those have been read.
    `step_seconds` is the expected time of a step, if the hardware was timed.
    """

    data: RunData
    model: Classifier
    provenance: Provenance
    resumed: Restored | None
    user_code: dict[str, Any]
    content: str | None = None
    step_seconds: float | None = None

    @property
    def step(self) -> int:
        return self.resumed.checkpoint.step if self.resumed else 0

    @property
    def unscored(self) -> bool:
        """Whether the run stopped between saving an epoch and scoring it on held-out images."""
        if not (self.resumed and self.data.scores_epochs):
            return False
        return self.step % self.data.steps_per_epoch == 0 and self.resumed.checkpoint.score is None


def find_start(run: Run, user_code: UserCode = NO_USER_CODE, arrays: Arrays | None = None) -> Start:
    """Returns the start, after the checks that need the devices, the data or the model."""
    config = run.config
    check_divides(config, jax.device_count())
    source = open_source(run, training=True, arrays=arrays)
    sized, seconds = bool(config.minutes) and not run.saved, None
    if resumed := run.resume(user_code.module):
        model, provenance = resumed.model, resumed.provenance
    else:
        if not run.saved:
            check_new_run(config)
        model, provenance = _new_model(config, source.dataset, user_code, sized)
        settle_learning_rate(config, model)
        settle_config(config, model)
        user_code.check_frozen(config, model)
        if sized:
            seconds = step_seconds(config, model.network)
            choose_epoch_length(config, seconds)
    data = open_data(run, source, model)
    if not data.steps_per_epoch:
        raise UserError(
            f"There are {len(data.train)} images to train on, and {len(data.holdout)} held out: "
            f"fewer than one batch of {config.batch_size}. Lower batch_size, or use more images."
        )
    if has_budget(config) and not len(data.holdout):
        raise UserError("There are too few images to hold any out for max_drop. Add more.")
    if resumed:
        _check_can_resume(run, data, resumed.checkpoint)
    check_trainable(config, model.network, data.steps_per_epoch)
    user_code.check_trainable(config, model)
    last = resumed.checkpoint if resumed else None
    code = user_code.identify(model, last, Threat(**config.threat))
    content = resumed.checkpoint.metadata["content_fingerprint"] if resumed else None
    return Start(data, model, provenance, resumed, code, content, seconds)


def _new_model(
    config: ConfigDict, dataset: Dataset, user_code: UserCode, sized: bool
) -> tuple[Classifier, Provenance]:
    """Returns the initial model. If it is to be `sized`, its input suits the time that there is."""
    build = functools.partial(together, lambda: initial_model(config, dataset, user_code))
    if not sized or config.model.module or "data.image_size" not in config.derived:
        return build()
    images = expected_split(config, dataset)[0]
    if network := configured_network(config):
        config.data.image_size = affordable_size(config, network, images)
        return build()
    # Only the weights show their architecture, and whether they are a backbone, which may shrink.
    model, provenance = build()
    own = model.network.image_size
    if config.model.probe and (size := affordable_size(config, model.network, images)) != own:
        config.data.image_size = size
        return build()
    return model, provenance


def other_images(run: Run) -> UserError:
    return UserError(
        f"{run.folder} holds a different experiment: it was trained on other images than these. "
        "Choose another --workdir, or set data.dir to the images that it was trained on."
    )


def _check_can_resume(run: Run, data: RunData, last: Checkpoint) -> None:
    config, different = run.config, f"{run.folder} holds a different experiment"
    if last.metadata["data_fingerprint"] != data.dataset.fingerprint:
        raise other_images(run)
    if last.metadata["extra_fingerprint"] != data.extra_fingerprint:
        raise UserError(
            f"{different}: data.extra_images is not what it was trained with. Set it as it was "
            "then, or choose another --workdir."
        )
    if last.step > config.epochs * data.steps_per_epoch:
        raise UserError(
            f"{different}: it has trained for {last.step / data.steps_per_epoch:g} epochs, and "
            f"epochs is {config.epochs} here. Choose another --workdir, or raise epochs."
        )


def checkpoint_metadata(config: ConfigDict, start: Start) -> dict[str, Any]:
    """Returns the metadata that every checkpoint from this start on stores."""
    # Under `auto`, a run that moves to another device may change its precision.
    earlier = start.resumed.checkpoint.metadata["precisions"] if start.resumed else []
    return {
        **describe_model(start.model),
        "provenance": start.provenance.to_dict(),
        "user_code": start.user_code,
        "threat": config.threat.to_dict(),
        "data_fingerprint": start.data.dataset.fingerprint,
        "content_fingerprint": start.content,
        "data_rules": start.data.dataset.rules,
        "extra_fingerprint": start.data.extra_fingerprint,
        "config": config.to_dict(),
        "training_images": len(start.data.train),
        "steps_per_epoch": start.data.steps_per_epoch,
        "precisions": sorted({*earlier, chosen_precision(config, make_mesh())}),
    }
