"""The work directory: which experiment it holds, and the files that say so."""

import json
import shlex
from typing import Any

from ml_collections import ConfigDict

from robust_vit_jax.checkpoints import Checkpoint, has_checkpoint
from robust_vit_jax.config import flatten, loss_depends_on_parts, resolve
from robust_vit_jax.console import verbatim
from robust_vit_jax.errors import UserError
from robust_vit_jax.evaluation.journal import FILE as JOURNAL
from robust_vit_jax.files import read_json, to_json, write_whole
from robust_vit_jax.storage import CHECKPOINTS, DAMAGED, Workdir
from robust_vit_jax.training.metrics import METRICS_FILE

_RESULTS = (CHECKPOINTS, METRICS_FILE, "report.json", "report.md")
# These leave each step as it is. Fingerprints stand in for the paths of images.
_FREE_TO_RESUME = (
    "log_every",
    "eval.",
    "data.dir",
    "data.extra_images",
    "data.workers",
    "checkpoint_minutes",
    "layout",
    "remat",
    "shard_parameters",
)
_FREE_TO_EVALUATE = (*_FREE_TO_RESUME, "epochs", "accumulation", "threat.")


def saved_config(workdir: Workdir, cure: str = "Choose another --workdir.") -> ConfigDict | None:
    """The experiment that the work directory holds, if any."""
    file = workdir / "config.json"
    if not file.exists():
        for name in _RESULTS:
            if (workdir / name).exists():
                raise UserError(
                    f"{workdir} has {name} but no config.json, so it holds an unknown experiment. "
                    "Choose another --workdir."
                )
        return None
    try:
        saved = json.loads(file.read_bytes())
        if not {"method", "model", "threat"} <= set(saved):
            raise ValueError("it lacks the keys of a config")
        return resolve(saved)
    except (ValueError, TypeError) as error:
        raise UserError(
            f"{workdir}/config.json is not from a run of this release "
            f"({str(error).rstrip('.')}). {cure}"
        ) from error


def never_started(workdir: Workdir) -> bool:
    """Whether a run wrote its config.json here, and then neither took a step nor evaluated."""
    metrics = workdir / METRICS_FILE
    try:
        ours = {"method", "model", "threat"} <= read_json(workdir / "config.json").keys()
    except UserError:
        return False
    results = ("report.json", "report.md", JOURNAL, DAMAGED, "export")
    return (
        ours
        and not (metrics.exists() and metrics.stat().st_size)
        and not any((workdir / name).exists() for name in results)
        and not has_checkpoint(workdir)
    )


def saved_report(workdir: Workdir) -> dict[str, Any]:
    """Empty if there is none."""
    return read_json(workdir / "report.json")


def free_keys(config: ConfigDict, *, training: bool) -> tuple[str, ...]:
    """How the keys start that may change within one work directory."""
    free: tuple[str, ...] = _FREE_TO_RESUME if training else _FREE_TO_EVALUATE
    if not loss_depends_on_parts(config):
        free += ("accumulation",)
    if config.optimizer.schedule == "drops":  # A longer run then passes through a shorter one.
        free += ("epochs",)
    return free


def check_same_experiment(workdir: Workdir, config: ConfigDict, *, training: bool) -> None:
    if never_started(workdir) or (saved := saved_config(workdir)) is None:
        return
    changes = _changes(saved, config, training)
    if changes:
        if changes[0].startswith("epochs"):
            changes[0] += f", on which a {saved.optimizer.schedule} schedule depends"
        more = f"; and {len(changes) - 4} more" if len(changes) > 4 else ""
        raise UserError(
            f"{workdir} holds a different experiment: {'; '.join(changes[:4])}{more}. Choose "
            "another --workdir, or go on with that one: "
            f"robust-vit --workdir={shlex.quote(str(workdir))}"
        )


def _changes(saved: ConfigDict, config: ConfigDict, training: bool) -> list[str]:
    old, new = flatten(saved), flatten(config)
    free = free_keys(saved, training=training)
    return [
        f"{key} is {old[key]!r} there and {new[key]!r} here"
        for key in new
        if old[key] != new[key] and not key.startswith(free)
    ]


def trained_config(
    checkpoint: Checkpoint, workdir: Workdir
) -> tuple[ConfigDict | None, str | None]:
    """The config that made the checkpoint, and a sentence if config.json has since been edited."""
    saved, stored = saved_config(workdir), checkpoint.metadata.get("config")
    if stored is None:  # Early checkpoints know their threat model alone.
        stored = saved and saved.to_dict() | {"threat": checkpoint.metadata["threat"]}
    if stored is None:
        return None, None
    trained = resolve(stored)
    if not (changes := _changes(trained, saved or trained, training=True)):
        return trained, None
    listed = verbatim("; ".join(changes[:4]))
    return trained, f"config.json is not the config that the checkpoint was trained with: {listed}."


def check_never_trained(workdir: Workdir) -> None:
    """Refuses to start from step 0 over the results of a run whose checkpoints were taken away."""
    metrics = workdir / METRICS_FILE
    if not (metrics.exists() and metrics.stat().st_size):
        return
    # A run that was stopped before its first checkpoint has that folder, and no report of its own.
    report = saved_report(workdir)
    reported = report and report.get("checkpoint") != {"kind": "pretrained"}
    if reported or not (workdir / CHECKPOINTS).exists():
        raise UserError(
            f"{workdir} has the results of a run, but not its checkpoints. Put them back, or "
            "choose another --workdir."
        )


def write_config(workdir: Workdir, config: ConfigDict) -> None:
    workdir.local.mkdir(parents=True, exist_ok=True)
    write_whole(workdir / "config.json", to_json(config.to_dict()))
    workdir.upload()
