"""`robust-vit harden`: builds a config from `photos.py`, and trains it as `--mode=train` does."""

import argparse
import os
import shlex
from typing import Any

from ml_collections import ConfigDict

from robust_vit_jax.cli.cluster import start_jax
from robust_vit_jax.cli.commands import choose_workdir, errors_in_flags
from robust_vit_jax.cli.process import tune_for_cpu
from robust_vit_jax.cli.requirements import judged, parse_requirements
from robust_vit_jax.config.derived import configured_network, uses_labels
from robust_vit_jax.config.keys import FREE, KEYS
from robust_vit_jax.config.resolve import resolve, shipped_config
from robust_vit_jax.errors import UserError
from robust_vit_jax.evaluation.answer import plain_answer
from robust_vit_jax.evaluation.attack_names import RADIUS_SEARCH
from robust_vit_jax.evaluation.report import REPORT_HTML
from robust_vit_jax.models.catalog import AUTO
from robust_vit_jax.runs.workdir import EXPORT, open_workdir

_MINUTES = 12


def run_harden(flags: argparse.Namespace) -> str:
    """Trains, evaluates and exports the model, and returns the text to print."""
    with errors_in_flags(flags.command):
        config = _config(flags)
        requirements = parse_requirements(flags.require, config)
        if requirements and not uses_labels(config):
            raise UserError("Without labels there are no figures. Leave out --require.")
        workdir = choose_workdir(flags, {k: v for k, v in flags.overrides.items() if _trains(k)})
        tune_for_cpu(config.batch_size // config.accumulation, configured_network(config))
        start_jax("none", None, None)
        from robust_vit_jax.experiment.export import export_run
        from robust_vit_jax.experiment.train import train_run

        report = train_run(config, workdir)
        with open_workdir(workdir) as folder:
            settled = folder.saved_config() or config
        export_run(resolve(settled), workdir, None, onnx=False)
    exported, run = os.path.join(workdir, EXPORT), shlex.quote(workdir)
    if report is None:
        return f"\nBackbone: {exported}\nTo go on: robust-vit harden IMAGES --from {run}"
    results = (
        f"\n{plain_answer(report)}\n\nReport: {os.path.join(workdir, REPORT_HTML)}\n"
        f"Export, for PyTorch: {exported}\n"
        f"To classify images: robust-vit --workdir={run} --mode=predict --images=FOLDER\n"
        f"To add ONNX: robust-vit --workdir={run} --mode=export --format=onnx"
    )
    return judged(results, report, requirements)


def _config(flags: argparse.Namespace) -> ConfigDict:
    values: dict[str, Any] = {"minutes": _MINUTES, "eval.attacks": RADIUS_SEARCH}
    if "model.pretrained" in flags.overrides:
        values |= {"model.name": AUTO, "model.own_classes": True}
    return resolve(shipped_config("photos.py"), values | flags.overrides, training=True)


def _trains(key: str) -> bool:
    """Returns whether another value of that key asks for another model."""
    changes_freely = key in KEYS and KEYS[key].change is FREE and not key.startswith("data.")
    return key == "minutes" or not changes_freely
