"""`robust-vit audit`: builds a config from a few flags, and evaluates it as `--mode=eval` does."""

import argparse
import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any

from robust_vit_jax.cli.audit_flags import FLAG_OF_KEY, NORMALIZATIONS
from robust_vit_jax.cli.cluster import start_jax
from robust_vit_jax.cli.exit_status import Unmet
from robust_vit_jax.cli.requirements import parse_requirements
from robust_vit_jax.config.code_files import as_reference
from robust_vit_jax.config.keys import KEYS, parse_value
from robust_vit_jax.config.resolve import resolve
from robust_vit_jax.errors import InUse, Outage, UserError
from robust_vit_jax.evaluation.answer import plain_answer
from robust_vit_jax.evaluation.attack_names import RADIUS_SEARCH
from robust_vit_jax.evaluation.image_rows import IMAGES
from robust_vit_jax.evaluation.report import REPORT_HTML
from robust_vit_jax.models.catalog import AUTO
from robust_vit_jax.models.family import Untold
from robust_vit_jax.runs.workdir import is_workdir, open_workdir
from robust_vit_jax.weights.questions import HOW_TO_NORMALIZE, NORMALIZATION, Questions, config_key

_KEY = re.compile(r"(?<![\w./-])[a-z]+\.[a-z_]+(?![\w/]|\.\w)")
_SPELLINGS = FLAG_OF_KEY | {
    "model.pretrained": "MODEL",
    "data.dir": "IMAGES",
    "data.mean": "the mean of --normalize",
    "data.std": "the standard deviation of --normalize",
}


def run_audit(flags: argparse.Namespace) -> str:
    """Runs the audit, and returns the text to print. Its errors name flags in place of keys."""
    try:
        return _audit(flags)
    except Questions as error:
        raise _in_flags(error.source, error.asked) from error
    except UserError as error:
        kind = type(error) if isinstance(error, InUse | Outage) else UserError  # For its status.
        raise kind(_KEY.sub(lambda key: _flag(key[0]), str(error))) from error


def _audit(flags: argparse.Namespace) -> str:
    values: dict[str, Any] = {"model.name": AUTO, "data.name": "folder", "data.image_size": 0}
    values |= {"eval.attacks": RADIUS_SEARCH, "threat.norm": "linf", **flags.overrides}
    norm = parse_value("threat.norm", values["threat.norm"])
    eps = values.get("threat.eps", _usual_radius(flags.model, norm))
    config = resolve(values | {"threat.eps": eps or 0})
    requirements = parse_requirements(flags.require, config)
    workdir = flags.workdir or _default_workdir(flags)
    if _resolved(workdir) == _resolved(flags.images):  # Its figures would become a class.
        raise UserError("--workdir is the folder of the images. Give the report one of its own.")
    start_jax("none", None, None)
    from robust_vit_jax.experiment.evaluate import evaluate_run, open_questions

    if eps is None:
        usual = "such as 0.5 under l2 or 12 under l1 for 32×32 images, and 3 or 60 for 224×224"
        radius = Untold(f"the {norm} radius at which to quote its accuracy", f"a number, {usual}")
        raise _in_flags(flags.model, {**open_questions(config, workdir), "threat.eps": radius})
    report = evaluate_run(config, workdir)
    results = (
        f"\n{plain_answer(report)}\n\nReport: {os.path.join(workdir, REPORT_HTML)}\n"
        f"Each image: {os.path.join(workdir, IMAGES)}"
    )
    if shortfalls := [text for each in requirements if (text := each.shortfall(report))]:
        raise Unmet(results, "\n".join(shortfalls))
    met = ", ".join(each.written for each in requirements)
    return f"{results}\nMet: {met}" if met else results


def _usual_radius(model: str, norm: str) -> float | None:
    """Returns the radius that a run was trained against, or else RobustBench's for photos."""
    if is_workdir(model):
        with open_workdir(model) as folder:
            saved = folder.saved_config("As MODEL, give a run that has trained.")
        if saved and saved.threat.norm == norm and saved.threat.eps:
            return float(saved.threat.eps)
    return 4 / 255 if norm == "linf" else None


def _default_workdir(flags: argparse.Namespace) -> str:
    """Returns a folder in which the same command resumes, unless the model's files are new."""
    reference = as_reference(flags.model)
    path = reference.path if reference else Path(flags.model).expanduser()
    files = [file for file in (path, *sorted(path.glob("[!.]*"))) if os.path.isfile(file)]
    identity = sorted(flags.overrides.items()), [file.stat().st_mtime_ns for file in files]
    digest = hashlib.sha256(json.dumps(identity).encode()).hexdigest()
    name = re.sub(r"[^\w.-]+", "_", path.name)[:60]
    return os.path.join("runs", f"audit_{name}_{digest[:6]}")


def _resolved(path: str) -> Path:
    return Path(path).expanduser().resolve()


def _flag(key: str) -> str:
    return _SPELLINGS.get(key, f"--config.{key}") if key in KEYS else key


def _in_flags(source: str, asked: dict[str, Untold]) -> UserError:
    """Returns the error that asks for all that is missing, with a flag on each line."""
    lines = [f"{source} does not say all that an audit needs. Add:"]
    for name, untold in asked.items():
        flag, answers = _flag(config_key(name)), untold.answers
        if name == NORMALIZATION:
            plain = untold == HOW_TO_NORMALIZE
            flag, answers = "--normalize", NORMALIZATIONS if plain else answers
        lines.append(f"  {flag}, for {untold.question}. Give {answers}.")
    return UserError("\n".join(lines))
