"""`robust-vit audit`: builds a config from a few flags, and evaluates it as `--mode=eval` does."""

import argparse
import os
from typing import Any

from robust_vit_jax.cli.cluster import start_jax
from robust_vit_jax.cli.commands import choose_workdir, errors_in_flags, missing_flags
from robust_vit_jax.cli.process import tune_for_evaluation
from robust_vit_jax.cli.requirements import judged, parse_requirements
from robust_vit_jax.config.keys import parse_value
from robust_vit_jax.config.resolve import resolve
from robust_vit_jax.evaluation.answer import plain_answer
from robust_vit_jax.evaluation.attack_names import RADIUS_SEARCH
from robust_vit_jax.evaluation.image_rows import IMAGES
from robust_vit_jax.evaluation.report import REPORT_HTML
from robust_vit_jax.models.catalog import AUTO
from robust_vit_jax.models.family import Untold
from robust_vit_jax.runs.workdir import is_workdir, open_workdir


def run_audit(flags: argparse.Namespace) -> str:
    """Runs the audit, and returns the text to print. Its errors name flags in place of keys."""
    with errors_in_flags(flags.command):
        return _audit(flags)


def _audit(flags: argparse.Namespace) -> str:
    values: dict[str, Any] = {"model.name": AUTO, "data.name": "folder", "data.image_size": 0}
    values |= {"eval.attacks": RADIUS_SEARCH, "threat.norm": "linf", **flags.overrides}
    norm = parse_value("threat.norm", values["threat.norm"])
    eps = values.get("threat.eps", _usual_radius(flags.model, norm))
    config = resolve(values | {"threat.eps": eps or 0})
    requirements = parse_requirements(flags.require, config)
    workdir = choose_workdir(flags, flags.overrides)
    tune_for_evaluation(config)
    start_jax("none", None, None)
    from robust_vit_jax.experiment.evaluate import evaluate_run, open_questions

    if eps is None:
        usual = "such as 0.5 under l2 or 12 under l1 for 32×32 images, and 3 or 60 for 224×224"
        radius = Untold(f"the {norm} radius at which to quote its accuracy", f"a number, {usual}")
        asked = {**open_questions(config, workdir), "threat.eps": radius}
        raise missing_flags(flags.command, flags.model, asked)
    report = evaluate_run(config, workdir)
    results = (
        f"\n{plain_answer(report)}\n\nReport: {os.path.join(workdir, REPORT_HTML)}\n"
        f"Each image: {os.path.join(workdir, IMAGES)}"
    )
    return judged(results, report, requirements)


def _usual_radius(model: str, norm: str) -> float | None:
    """Returns the radius that a run was trained against, or else RobustBench's for photos."""
    if is_workdir(model):
        with open_workdir(model) as folder:
            saved = folder.saved_config("As MODEL, give a run that has trained.")
        if saved and saved.threat.norm == norm and saved.threat.eps:
            return float(saved.threat.eps)
    return 4 / 255 if norm == "linf" else None
