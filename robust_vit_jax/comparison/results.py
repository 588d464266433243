"""A run's `report.json`: its accuracies, and the conditions under which they were measured."""

import dataclasses
import math
import os
from typing import Any

from ml_collections import ConfigDict

from robust_vit_jax.config_values import number
from robust_vit_jax.errors import UserError, first_line
from robust_vit_jax.evaluation.report import FORMAT_VERSION, format_length
from robust_vit_jax.preprocessing import Preprocessing
from robust_vit_jax.storage import Workdir
from robust_vit_jax.training.workdir import saved_report


@dataclasses.dataclass(frozen=True)
class Result:
    """These, and not `config.json`, tell of the evaluation: `--mode=eval` leaves that as it was.

    `checkpoint` is best, last or pretrained. Early reports give no `class_sizes`.
    """

    accuracy: dict[str, float]
    norm: str
    eps: float
    step_size: float
    dataset: str
    folder: str
    subset: str
    examples: int
    test_examples: int
    class_sizes: dict[str, int]
    preprocessing: str
    checkpoint: str
    step: int
    epoch: int
    release: str
    warnings: list[str]
    unfinished: bool


def read_result(workdir: Workdir, config: ConfigDict) -> Result | None:
    if not (workdir / "report.json").exists():
        return None
    try:
        return _parse(saved_report(workdir), config)
    except (KeyError, ValueError, TypeError, AttributeError) as error:
        cause = error.__cause__ or error
        reason = f"it lacks {cause}" if isinstance(cause, KeyError) else first_line(cause)
        raise UserError(
            f"{workdir}/report.json is not a report of this run and release ({reason}). Restore "
            "it, or evaluate the run again with --mode=eval."
        ) from error


def _parse(report: dict[str, Any], config: ConfigDict) -> Result:
    if report["format_version"] > FORMAT_VERSION:
        raise ValueError("its format is newer")
    if report["seed"] != config.seed:
        raise ValueError("its seed is not that of config.json")
    accuracy = {name: float(value) for name, value in report["accuracy"].items()}
    if "natural" not in accuracy or not all(0 <= value <= 100 for value in accuracy.values()):
        raise ValueError("an accuracy is missing, or not a percentage")
    data, checkpoint = report["data"], report["checkpoint"]
    return Result(
        accuracy=accuracy,
        norm=str(report["threat"]["norm"]),
        eps=number()(report["threat"]["eps"]),
        step_size=number()(report["step_size"]),
        dataset=str(data["name"]),
        folder=image_folder(data["name"], data["dir"]),
        subset=_tidy(data.get("subset", "")),
        examples=int(report["examples"]),
        test_examples=int(data["test_examples"]),
        class_sizes={row["class"]: int(row["examples"]) for row in report.get("per_class", ())},
        preprocessing=str(
            data.get("preprocessing", Preprocessing().describe(config.data.image_size))
        ),
        checkpoint=str(checkpoint["kind"]),
        step=int(checkpoint.get("step", 0)),
        epoch=int(checkpoint.get("epoch", 0)),
        release=str(report["versions"]["robust_vit_jax"]),
        warnings=list(map(str, report["warnings"])),
        unfinished=_is_unfinished(report),
    )


def _is_unfinished(report: dict[str, Any]) -> bool:
    if "training" in report:
        return bool(report["training"] and report["training"]["unfinished"])
    # Reports from before that field have it in these words alone.
    return any(str(text).startswith("Training is unfinished") for text in report["warnings"])


def image_folder(dataset: str, directory: str) -> str:
    """Empty for a dataset whose name says what it holds, wherever it is kept."""
    return _tidy(directory) if dataset == "folder" else ""


def _tidy(path: str) -> str:
    return os.path.normpath(path) if path else ""


def exact_length(length: float) -> str:
    """As `format_length`, but with every digit that an attack in float32 can tell."""
    short = format_length(length)
    return short if math.isclose(number()(short), length, rel_tol=1e-7) else f"{length:.7g}"
