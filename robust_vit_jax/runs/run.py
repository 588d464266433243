"""A `Run`: a checked config, the work directory that it belongs to, and the writes to that.

Every process of a cluster calls the same methods in the same order, and only the leader writes.
"""

import contextlib
import copy
import dataclasses
import os
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from robust_vit_jax.config.code_files import as_reference
from robust_vit_jax.config.keys import PERMISSIONS, changeable_keys, format_value
from robust_vit_jax.config.own_code import is_own_attack, references_in
from robust_vit_jax.config.resolve import flatten, parse
from robust_vit_jax.errors import UserError
from robust_vit_jax.evaluation.journal import check_none_unfinished
from robust_vit_jax.models.provenance import TRAINING_IMAGES, write_training_images
from robust_vit_jax.runs.checkpoint_paths import check_can_save
from robust_vit_jax.runs.checkpoints import (
    Checkpoint,
    CheckpointWriter,
    Restored,
    last_metadata,
    restore,
)
from robust_vit_jax.runs.inheritance import inherited_settings
from robust_vit_jax.runs.metrics import Curves, MetricsWriter, OnMetrics, read_local_curves
from robust_vit_jax.runs.workdir import EXPORT, Workdir, claim_workdir, open_workdir
from robust_vit_jax.runtime import signals
from robust_vit_jax.runtime.accelerator import require_accelerator
from robust_vit_jax.runtime.cache import enable_compilation_cache
from robust_vit_jax.runtime.console import announcing_compilations, log
from robust_vit_jax.runtime.hosts import gather, on_leader
from robust_vit_jax.storage.buckets import in_bucket, use_buckets
from robust_vit_jax.text import verbatim

_CHANGES_SHOWN = 4
_ANSWERS = ("data.mean", "data.std", "model.heads")


@dataclasses.dataclass
class Run:
    """One use of a work directory. Get it from `open_run`.

    Attributes:
        config: the settings in force. They differ from `saved` only in keys that may change.
        folder: the work directory.
        saved: the config in config.json, or None if no experiment has started there.
    """

    config: ConfigDict
    folder: Workdir
    saved: ConfigDict | None

    def resume(self, module: Any = None) -> Restored | None:
        """Reads all of the last checkpoint, or returns None if training has yet to save one."""
        resumed = restore(self.folder, "last", whole=True, module=module)
        if len(set(gather(resumed and resumed.checkpoint.step))) > 1:
            raise OSError(f"The hosts cannot all read the newest checkpoint in {self.folder}")
        if not resumed:
            on_leader(self.folder.check_never_trained)
        elif edited := self.trained_config(resumed.checkpoint)[1]:
            raise UserError(
                f"{edited} Undo the edit in {self.folder}, or choose another --workdir."
            )
        return resumed

    def last_metadata(self) -> dict[str, Any] | None:
        return on_leader(lambda: last_metadata(self.folder))

    def trained_config(self, checkpoint: Checkpoint) -> tuple[ConfigDict, str | None]:
        """Returns the config that made a checkpoint, and a warning if config.json was edited."""
        saved = self.saved or self.config
        trained = parse(flatten(saved) | checkpoint.metadata["config"])
        if not (changes := _changes(trained, saved, training=True)):
            return trained, None
        edited = "config.json is not the config that the checkpoint was trained with"
        return trained, f"{edited}: {verbatim(changes)}."

    def curves(self) -> Curves:
        return on_leader(lambda: read_local_curves(self.folder)[0])

    def check_no_evaluation_is_unfinished(self) -> None:
        on_leader(lambda: check_none_unfinished(self.folder.local))

    def save_config(self) -> None:
        on_leader(lambda: self.folder.write_config(self.config))
        self.saved = self.config

    def save_training_images(self, digests: np.ndarray) -> None:
        on_leader(lambda: write_training_images(self.folder / TRAINING_IMAGES, digests))

    def save_export(self, write: Callable[[Path], Path]) -> Path:
        """Calls `write` with the folder of the run's export, and returns its result."""
        # An earlier export in a bucket must be fetched to be set aside.
        on_leader(lambda: self.folder.fetch(lambda name: name.startswith(EXPORT)))
        written = on_leader(lambda: write(self.folder / EXPORT))
        on_leader(self.folder.upload)
        return written

    @contextlib.contextmanager
    def writers(
        self,
        metadata: dict[str, Any],
        resumed: Restored | None,
        unscored: bool,
        on_metrics: OnMetrics | None,
    ) -> Iterator[tuple[MetricsWriter, CheckpointWriter]]:
        """Opens the metrics and the checkpoints, for training that goes on after `resumed`."""
        step, earlier = (resumed.checkpoint.step, resumed.found) if resumed else (0, [])
        if resumed:
            on_leader(lambda: self.folder.set_aside_damaged(resumed.damaged))
        with contextlib.closing(MetricsWriter(self.folder, step, unscored, on_metrics)) as metrics:
            checkpoints = CheckpointWriter(self.folder, metadata, earlier, metrics.store)
            try:
                yield metrics, checkpoints
            except (KeyboardInterrupt, signals.Terminated):
                checkpoints.wait()
                log.info("Stopping. The last checkpoint is of step %d.", checkpoints.last_step)
                raise
            finally:
                checkpoints.close()


@contextlib.contextmanager
def open_run(config: ConfigDict, path: str | os.PathLike[str], mode: str) -> Iterator[Run]:
    """Opens a work directory for a `--mode`, and refuses one that holds a different experiment.

    `config` is the result of `resolve`. Training and evaluation lock the directory.
    """
    training = mode in ("train", "check")
    if mode != "export":
        require_accelerator()
    if in_bucket(config.data.dir):
        use_buckets()
    with (claim_workdir if mode in ("train", "eval") else open_workdir)(path) as folder:
        if training:
            check_can_save(folder.checkpoint_folder)
        saved = on_leader(lambda: None if folder.never_started() else folder.saved_config())
        config = _continued(config, saved) if saved else _started(config)
        on_leader(lambda: _check_same_experiment(saved, config, folder, training))
        if mode != "export":
            enable_compilation_cache()
        with announcing_compilations():
            yield Run(config, folder, saved)


def _started(config: ConfigDict) -> ConfigDict:
    """Returns the config of a new run, which reads images as its pretrained weights did."""
    config, source = copy.deepcopy(config), config.model.pretrained
    if source and not as_reference(source):
        for name, value in on_leader(lambda: inherited_settings(source)).items():
            if f"data.{name}" in config.derived:
                config.data[name] = value
    return config


def _continued(config: ConfigDict, saved: ConfigDict) -> ConfigDict:
    """Returns the config with the stored value of each key that was derived, then and now."""
    values, stored = flatten(config), flatten(saved)
    same_images = config.data.dir == saved.data.dir
    for key in config.derived:
        if references_in(key, stored[key]) or (key == "attack.name" and is_own_attack(stored[key])):
            continue  # A stored config never chooses code to run.
        if key in saved.derived and (same_images or key not in PERMISSIONS):
            kept = format_value(key, stored[key])
            if values[key] and kept not in ("", format_value(key, values[key])):
                log.info("The run keeps its %s=%s.", key, kept)
            values[key] = stored[key]
    return parse(values | {"derived": [key for key in saved.derived if values[key] == stored[key]]})


def _check_same_experiment(
    saved: ConfigDict | None, config: ConfigDict, folder: Workdir, training: bool
) -> None:
    if saved is None:
        return
    if not (training or folder.checkpoint_paths()):  # The weights' questions may yet be answered.
        saved = parse(flatten(saved) | {key: config[key] for key in _ANSWERS if not saved[key]})
    if changes := _changes(saved, config, training):
        mode = "" if training or folder.checkpoint_paths() else " --mode=eval"
        raise UserError(
            f"{folder} holds a different experiment: {changes}. Choose another --workdir, or go "
            f"on with that one: robust-vit --workdir={shlex.quote(str(folder))}{mode}"
        )


def _changes(saved: ConfigDict, config: ConfigDict, training: bool) -> str:
    """Describes the keys that differ between the configs although they may not change."""
    old, new = flatten(saved), flatten(config)
    changeable = changeable_keys(saved, training=training)
    why = {"epochs": f", on which a {saved.optimizer.schedule} schedule depends"}
    changes = [
        f"{key} is {old[key]!r} there and {new[key]!r} here{why.get(key, '')}"
        for key in new
        if key not in changeable and _identity(key, old[key]) != _identity(key, new[key])
    ]
    if len(changes) > _CHANGES_SHOWN:
        changes[_CHANGES_SHOWN:] = [f"and {len(changes) - _CHANGES_SHOWN} more"]
    return "; ".join(changes)


def _identity(key: str, value: Any) -> Any:
    """Leaves out the path of a function's file, which may move. A checkpoint knows its code."""
    references = [] if key == "model.pretrained" else references_in(key, value)
    return [reference.name for reference in references] or value
