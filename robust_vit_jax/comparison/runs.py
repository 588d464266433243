"""Reads the work directories of a comparison: training runs, audits and `rv.evaluate`'s."""

import contextlib
import dataclasses
import math
import os
import shlex
from collections.abc import Iterable

from ml_collections import ConfigDict

from robust_vit_jax.comparison.images import Images, read_images
from robust_vit_jax.config.derived import has_budget, uses_labels
from robust_vit_jax.errors import UserError, first_line
from robust_vit_jax.evaluation.image_rows import IMAGES
from robust_vit_jax.evaluation.journal import JOURNAL
from robust_vit_jax.evaluation.report import REPORT_JSON, FurtherThreat, Report
from robust_vit_jax.runs.metrics import HOLDOUT_ROBUST, Curves, read_curves
from robust_vit_jax.runs.workdir import CONFIG, METRICS, Workdir, open_workdir
from robust_vit_jax.storage.buckets import in_bucket
from robust_vit_jax.text import exact_length
from robust_vit_jax.threat import format_threat


@dataclasses.dataclass(frozen=True)
class Run:
    """What a comparison reads from one work directory.

    `name` is the one that the user gave, or empty. `saved_config` is None if `rv.evaluate` wrote
    the directory. `trains` is false there, and in an audit. `final_report` is None unless the run
    has a report from after the end of training. The settings of the evaluation come from the
    report, since `--mode=eval` leaves the saved config as it was.
    """

    path: str
    name: str
    saved_config: ConfigDict | None
    trains: bool
    curves: Curves
    notes: list[str]
    final_report: Report | None = None
    images: Images | None = None

    @property
    def config(self) -> ConfigDict:
        """The saved config, of a run that is known to have one."""
        assert self.saved_config is not None
        return self.saved_config

    @property
    def report(self) -> Report:
        """The final report, of a run that is known to have one."""
        assert self.final_report is not None
        return self.final_report

    @property
    def accuracy(self) -> dict[str, float]:
        return self.report["accuracy"] if self.final_report else {}

    @property
    def threats(self) -> dict[str, FurtherThreat]:
        """The results under further threat models, by their names in `eval.threats`."""
        further = self.report.get("threats", []) if len(self.accuracy) > 1 else []
        return {format_threat(threat["norm"], threat["eps"]): threat for threat in further}

    @property
    def image_folder(self) -> str:
        """The folder of the evaluated images, or empty if they are arrays or a named dataset."""
        if "data" not in self.report:
            return normalised(self.report.get("images_path", ""))
        return _image_folder(self.report["data"]["name"], self.report["data"]["dir"])

    @property
    def image_shape(self) -> tuple[int, ...]:
        """The shape of the evaluated images. Earlier releases recorded less of it, or nothing."""
        square = [self.config.data.image_size] * 2 if self.saved_config else []
        return tuple(self.report.get("image_shape", square))

    @property
    def training_folder(self) -> str:
        """The saved config's folder of images, or empty if the dataset's name suffices."""
        return _image_folder(self.config.data.name, self.config.data.dir)

    @property
    def planned_checkpoint(self) -> str:
        """The kind of checkpoint that the saved config evaluates."""
        if self.config.eval.checkpoint != "auto":
            return str(self.config.eval.checkpoint)
        return "best" if self.config.data.holdout and not has_budget(self.config) else "last"


def read_run(path: str, name: str = "") -> Run:
    """Reads a work directory. It takes no lock and writes nothing, so the run may be active.

    It opens no model, and so runs none of the code that a config may name.
    """
    with open_workdir(path) as workdir:
        config, report = _config_and_report(workdir)
        curves, unreadable = read_curves(workdir)
        evaluating = JOURNAL in workdir.fetch(IMAGES.__eq__) or (workdir / JOURNAL).exists()
        if not config:
            trains = False
        elif report:
            trains = bool(curves) or report["checkpoint"]["kind"] != "pretrained"
        else:
            trains = bool(curves) or not (config.model.pretrained and evaluating)
        run = Run(str(workdir), name, config, trains, curves, [])
        if unreadable:
            run.notes.append(f"The curves of {workdir} leave out unreadable lines: {unreadable}.")
        if trains and report and not curves:
            run.notes.append(f"{workdir} has no curves: nothing could be read from {METRICS}.")
        if report and not (trains and _is_outdated(report, run.config, curves)):
            images = _images(workdir, report, run.notes)
            return dataclasses.replace(run, final_report=report, images=images)
    if config and not uses_labels(config):
        run.notes.append(f"{workdir} was trained without labels, so its row shows no results.")
        return run
    reason = "has a report from before the end of training" if report else "has no report"
    command = ["robust-vit", f"--workdir={workdir}", *([] if trains else ["--mode=eval"])]
    run.notes.append(
        f"{workdir} {reason}, so its row shows no results. Leave it out, or finish it: "
        f"{shlex.join(command)}"
    )
    return run


def _config_and_report(workdir: Workdir) -> tuple[ConfigDict | None, Report | None]:
    cure = "Restore it, upgrade, or leave that run out."
    config = workdir.saved_config(cure) if (workdir / CONFIG).is_file() else None
    if config is None:
        with contextlib.suppress(UserError):
            if (report := workdir.saved_report()) and not {"checkpoint", "data"} & report.keys():
                return None, report
        raise UserError(
            f"{workdir} has no {CONFIG}, so it is not the work directory of a run or an audit, and "
            f"no {REPORT_JSON} of rv.evaluate that this release can read. Give the folders that "
            "those wrote, each by itself."
        )
    report = workdir.saved_report()
    if report and not ({"checkpoint", "data"} <= report.keys() and report["seed"] == config.seed):
        raise workdir.report_error(f"it is of no run, or its seed is not that of {CONFIG}")
    return config, report


def _images(workdir: Workdir, report: Report, notes: list[str]) -> Images | None:
    """Returns the results for each image, if they are on record and belong to the report."""
    if not (workdir / IMAGES).is_file():
        return None
    try:
        return read_images((workdir / IMAGES).read_bytes(), report)
    except ValueError as error:
        notes.append(f"{workdir}/{IMAGES} is not used, since {first_line(error)}.")
        return None


def _is_outdated(report: Report, config: ConfigDict, curves: Curves) -> bool:
    """Returns whether the report predates the end of training. Resuming leaves it in place."""
    checkpoint = report["checkpoint"]
    step, epoch = checkpoint.get("step", 0), checkpoint.get("epoch", 0)
    if checkpoint["kind"] == "pretrained":
        return bool(curves)
    if checkpoint["kind"] == "last":
        return bool(epoch < config.epochs)
    if report["training"] and report["training"]["unfinished"]:
        return True
    if not curves:
        return False
    # The best checkpoint ends an epoch, which tells how long an epoch is.
    last_step = max(max(curve) for curve in curves.values())
    scores = curves.get(HOLDOUT_ROBUST, {})
    overtaken = any(s > step and score >= scores.get(step, math.inf) for s, score in scores.items())
    return last_step * epoch < step * config.epochs or overtaken


def most_attacked_first(runs: Iterable[Run]) -> list[Run]:
    """Returns the runs that have a final report, sorted by their number of attacks, most first.

    The first would cost the most to evaluate again, so the others are asked to match it.
    """
    return sorted((run for run in runs if run.final_report), key=lambda run: -len(run.accuracy))


def describe_threat(norm: str, eps: float) -> str:
    return f"{norm} at ε = {exact_length(eps)}"


def _image_folder(dataset: str, directory: str) -> str:
    """Returns the folder that identifies the images, or nothing if the dataset's name does."""
    return normalised(directory) if dataset == "folder" else ""


def normalised(path: str) -> str:
    return path.rstrip("/") if in_bucket(path) or not path else os.path.normpath(path)
