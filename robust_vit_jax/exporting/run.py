"""Exports a work directory's model, or one in memory."""

import os
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from robust_vit_jax.buckets import in_bucket
from robust_vit_jax.classifier import Classifier, model_digest
from robust_vit_jax.config import resolve
from robust_vit_jax.console import log
from robust_vit_jax.errors import UserError
from robust_vit_jax.evaluation.report import describe_checkpoint
from robust_vit_jax.exporting.card import History
from robust_vit_jax.exporting.folder import write_export
from robust_vit_jax.hosts import on_leader
from robust_vit_jax.models.custom import CUSTOM
from robust_vit_jax.storage import Workdir, open_workdir
from robust_vit_jax.training.choice import Choice, choose_model
from robust_vit_jax.training.workdir import check_same_experiment, saved_config, saved_report
from robust_vit_jax.weights.read import is_export


def export(
    source: Classifier | str | os.PathLike[str],
    destination: str | os.PathLike[str] | None = None,
    *,
    checkpoint: str | None = None,
) -> Path:
    """Writes a folder that timm and `load` open, and returns it.

    Args:
        source: a model, or a work directory, whose recipe and report go into the model card.
        destination: the folder; for a work directory, its `export/` by default.
        checkpoint: a work directory's `best` or `last`; by default the one that it evaluates.
    """
    if "://" in os.fspath(destination or ""):
        raise UserError(f"{destination} is not local. Export to a folder, and upload that.")
    folder = Path(destination).expanduser() if destination else None
    if isinstance(source, Classifier):
        if folder is None or checkpoint:
            raise UserError("To export a model, give a destination folder and no checkpoint.")
        _check_has_counterpart(source.name)
        return write_export(source, None, folder)
    with open_workdir(source) as workdir:
        config = None if is_export(Path(source).expanduser()) else saved_config(workdir)
        if config is None:
            raise UserError(f"{source} is not a work directory. Give that of a run, or a model.")
        if folder is None and in_bucket(source):
            raise UserError(f"{source} is in a bucket. Give a local folder as the destination.")
        config = resolve(config, {"eval.checkpoint": checkpoint} if checkpoint else {})
        return export_run(config, workdir, folder)


def export_run(config: ConfigDict, workdir: Workdir, folder: Path | None = None) -> Path:
    """Exports the work directory's model or, where it has none, `model.pretrained`."""
    check_same_experiment(workdir, config, training=False)
    _check_has_counterpart(config.model.name)
    chosen = choose_model(config, workdir)
    if chosen.checkpoint is None and chosen.warnings:
        raise UserError(f"{workdir} has no checkpoint to export. {chosen.warnings[0]}")
    log.info("Checkpoint: %s.", describe_checkpoint(chosen.origin))
    for warning in chosen.warnings:
        log.warning("%s", warning)
    report, warnings = saved_report(workdir), list(chosen.warnings)
    if not _is_about(report, chosen, config):
        log.warning("The model card has no figures. For those, run --mode=eval and export again.")
        report = {}
    elif "digest" not in report["model"]:
        warnings.append(
            "The report does not identify its weights, and was only matched with these by its "
            "checkpoint. To be sure, evaluate and export again."
        )
    precisions = chosen.checkpoint.metadata.get("precisions", []) if chosen.checkpoint else []
    history = History(chosen.trained or config, chosen.origin, warnings, report, precisions)

    def write() -> Path:
        if folder is None:  # An earlier export is set aside, so it has to be at hand.
            workdir.fetch(lambda name: name.startswith("export"))
        written = write_export(chosen.model, history, folder or workdir / "export")
        workdir.upload()
        return written

    return on_leader(write)


def _is_about(report: dict[str, Any], chosen: Choice, config: ConfigDict) -> bool:
    if "checkpoint" not in report:  # It is of a function, if there is one at all.
        return False
    if report["checkpoint"].get("step") != chosen.origin.get("step"):
        return False
    if "digest" in report["model"]:
        return bool(report["model"]["digest"] == model_digest(chosen.model))
    return bool(report["model"]["pretrained"] == config.model.pretrained)


def _check_has_counterpart(name: str) -> None:
    if name == CUSTOM:
        raise UserError(
            "timm has no counterpart of a Flax module of your own, so it cannot be exported. Open "
            "it with rv.load(workdir, module=...), and take its weights from model.params."
        )
