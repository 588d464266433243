"""Exports a work directory's model, or one in memory."""

import copy
import os
from pathlib import Path

from ml_collections import ConfigDict

from robust_vit_jax.config.own_code import is_own_attack
from robust_vit_jax.config.resolve import resolve
from robust_vit_jax.errors import UserError, unknown
from robust_vit_jax.evaluation.details import describe_checkpoint
from robust_vit_jax.evaluation.report import Report
from robust_vit_jax.evaluation.report_upgrade import UNKNOWN_DIGEST
from robust_vit_jax.experiment.select_model import SelectedModel, select_model
from robust_vit_jax.exporting import FORMATS
from robust_vit_jax.exporting.card import History
from robust_vit_jax.exporting.folder import write_export
from robust_vit_jax.exporting.onnx_file import check_onnx_libraries
from robust_vit_jax.models.classifier import Classifier, model_digest
from robust_vit_jax.models.custom import CUSTOM
from robust_vit_jax.models.provenance import provenance_of
from robust_vit_jax.runs.run import Run, open_run
from robust_vit_jax.runs.workdir import open_workdir
from robust_vit_jax.runtime.console import log, warn
from robust_vit_jax.runtime.hosts import on_leader
from robust_vit_jax.runtime.memory import explain_out_of_memory
from robust_vit_jax.storage.buckets import in_bucket
from robust_vit_jax.weights.read import is_export


def export(
    source: Classifier | str | os.PathLike[str],
    destination: str | os.PathLike[str] | None = None,
    *,
    checkpoint: str | None = None,
    format: str = "pytorch",
) -> Path:
    """Writes a model as a folder that timm, PyTorch and `load` can open.

    Args:
        source: a model, or a work directory, whose settings and figures go into the model card.
        destination: the folder to write. For a work directory, it is `export/` there by default.
        checkpoint: a work directory's `best` or `last`; by default the one that it evaluates.
        format: `pytorch`, or `onnx` to write `model.onnx` as well.

    Returns:
        The folder that was written.

    Example:
        >>> import robust_vit_jax as rv
        >>> model = rv.create_model("vit", image_size=8, patch_size=4, num_classes=3)
        >>> sorted(file.name for file in rv.export(model, "exported").iterdir())
        ['README.md', 'config.json', 'model.safetensors', 'robust_model.py']
    """
    if format not in FORMATS:
        raise unknown("format", format, FORMATS)
    onnx = format == "onnx"
    if "://" in os.fspath(destination or ""):
        raise UserError(f"{destination} is not local. Export to a folder, and upload that.")
    folder = Path(destination).expanduser() if destination else None
    if isinstance(source, Classifier):
        if folder is None or checkpoint:
            raise UserError("To export a model, give a destination folder and no checkpoint.")
        _check_exportable(source.name, onnx)
        return write_export(source, provenance_of(source), None, folder, onnx)
    with open_workdir(source) as workdir:
        config = None if is_export(Path(source).expanduser()) else workdir.saved_config()
    if config is None:
        raise UserError(f"{source} is not a work directory. Give a run's folder, or a model.")
    if folder is None and in_bucket(source):
        raise UserError(f"{source} is in a bucket. Give a local folder as the destination.")
    config = resolve(config, {"eval.checkpoint": checkpoint} if checkpoint else {})
    return export_run(config, source, folder, onnx)


def export_run(
    config: ConfigDict, workdir: str | os.PathLike[str], folder: Path | None, onnx: bool
) -> Path:
    """Exports the work directory's model or, where it has none, `model.pretrained`."""
    _check_exportable(config.model.name, onnx)
    cure = "No key makes the weights smaller: export on a machine with more memory."
    with open_run(config, workdir, "export") as run, explain_out_of_memory("export", cure):
        selected = select_model(run)
        history = _history(run, selected)

        def write(destination: Path) -> Path:
            contents = selected.model, selected.provenance, history
            return write_export(*contents, destination, onnx, reserved=folder is None)

        return on_leader(lambda: write(folder)) if folder else run.save_export(write)


def _history(run: Run, selected: SelectedModel) -> History:
    """Returns what the model card says of the training, and of any evaluation of these weights."""
    if selected.checkpoint is None and selected.warnings:
        raise UserError(f"{run.folder} has no checkpoint to export. {selected.warnings[0]}")
    log.info("Checkpoint: %s.", describe_checkpoint(selected.origin))
    warn(selected.warnings)
    report = run.folder.saved_report()
    if not (report and _is_about(report, selected)):
        log.info("The model card has no figures. For those, run --mode=eval and export again.")
        report = None
    precisions = selected.checkpoint.metadata["precisions"] if selected.checkpoint else []
    config = selected.trained or run.config
    if is_own_attack(config.attack.name):  # The card shows this key, and a path is private.
        config = copy.deepcopy(config)
        config.attack.name = "own"
    return History(config, selected.origin, selected.unfinished, report, precisions)


def _is_about(report: Report, selected: SelectedModel) -> bool:
    """Returns whether the report is an evaluation of the selected model's weights."""
    if "checkpoint" not in report:  # `rv.evaluate` wrote it, and not a run.
        return False
    if report["checkpoint"].get("step") != selected.origin.get("step"):
        return False
    if report["model"]["digest"] != UNKNOWN_DIGEST:
        return bool(report["model"]["digest"] == model_digest(selected.model))
    return selected.checkpoint is not None  # A file of weights may have changed under its name.


def _check_exportable(name: str, onnx: bool) -> None:
    if onnx:
        check_onnx_libraries()
    if name == CUSTOM:
        raise UserError(
            "timm has no counterpart of a Flax module of your own, so it cannot be exported. Open "
            "it with rv.load(workdir, module=...), and take its weights from model.params."
        )
