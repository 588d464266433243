"""What a comparison reads from one work directory."""

import dataclasses
import json
import math
import os
import shlex
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from robust_vit_jax.comparison.results import Result, read_result
from robust_vit_jax.errors import UserError
from robust_vit_jax.storage import Workdir, open_workdir
from robust_vit_jax.training.experiment import HOLDOUT_ATTACK
from robust_vit_jax.training.metrics import METRICS_FILE
from robust_vit_jax.training.workdir import saved_config

HOLDOUT_ROBUST = f"holdout_{HOLDOUT_ATTACK}"
# For each field of metrics.jsonl, its value by step. What was not finite is NaN.
Curves = dict[str, dict[int, float]]


@dataclasses.dataclass(frozen=True)
class Run:
    """`name` is the user's, or empty. Only the report of the finished run gives a `result`."""

    path: str
    name: str
    config: ConfigDict
    result: Result | None
    curves: Curves
    notes: list[str]

    @property
    def accuracy(self) -> dict[str, float]:
        return self.result.accuracy if self.result else {}


def read_run(path: str, name: str = "") -> Run:
    """It takes no lock and writes nothing, so the run may be going on."""
    with open_workdir(path) as workdir:
        config = _read_config(workdir)
        result = read_result(workdir, config)
        workdir.fetch(METRICS_FILE.__eq__)
        curves, unreadable = _read_curves(workdir / METRICS_FILE)
    path, notes = str(workdir), []
    if unreadable:
        notes.append(f"The curves of {path} leave out unreadable lines: {unreadable}.")
    if not curves and result and result.checkpoint != "pretrained":
        notes.append(f"{path} has no curves: nothing could be read from {METRICS_FILE}.")
    if result and not _is_outdated(result, config, curves):
        return Run(path, name, config, result, curves, notes)
    reason = "has a report from before the end of training" if result else "has no report"
    notes.append(
        f"{path} {reason}, so its row shows no results. Leave it out, or finish it: "
        f"{shlex.join(['robust-vit', f'--workdir={path}'])}"
    )
    return Run(path, name, config, None, curves, notes)


def _read_config(workdir: Workdir) -> ConfigDict:
    if not os.path.isfile(workdir / "config.json"):
        raise UserError(
            f"{workdir} has no config.json, so it is not the work directory of a run. Give the "
            "folders that robust-vit wrote, each by itself."
        )
    config = saved_config(workdir, "Restore it, upgrade, or leave that run out.")
    assert config is not None
    return config


def _read_curves(file: Path) -> tuple[Curves, int]:
    """With the number of lines that could not be read."""
    curves: Curves = {}
    unreadable = 0
    for text in file.read_bytes().splitlines(keepends=True) if file.exists() else ():
        try:
            line = json.loads(text)
            step = int(line["step"])
        except (ValueError, KeyError, TypeError, OverflowError):
            # A last line without its end is still being written, or was when the run was killed.
            unreadable += bool(text.strip()) and text.endswith(b"\n")
            continue
        for field in line.keys() - {"step"}:
            curves.setdefault(field, {})[step] = _finite(line[field])
    return curves, unreadable


def _finite(value: Any) -> float:
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else math.nan


def _is_outdated(result: Result, config: ConfigDict, curves: Curves) -> bool:
    """A report may be of unfinished training, and it stays in place when training goes on."""
    if result.checkpoint == "pretrained":
        return bool(curves)
    if result.checkpoint == "last":
        return bool(result.epoch < config.epochs)
    if result.unfinished:
        return True
    if not curves:
        return False
    # The best checkpoint ends an epoch, which tells how long one is.
    last_step = max(max(curve) for curve in curves.values())
    scores = curves.get(HOLDOUT_ROBUST, {})
    reported = scores.get(result.step, math.inf)
    return last_step * result.epoch < result.step * config.epochs or any(
        step > result.step and score >= reported for step, score in scores.items()
    )
