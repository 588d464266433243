"""Finds the config that the flags name, and runs the chosen mode with it."""

import argparse
import os
import shlex
import textwrap

from ml_collections import ConfigDict

from robust_vit_jax.cli.cluster import start_jax
from robust_vit_jax.cli.process import tune_for_cpu, tune_for_evaluation
from robust_vit_jax.config.derived import configured_network
from robust_vit_jax.config.keys import PERMISSIONS, parse_value
from robust_vit_jax.config.own_code import EVALUATION_KEYS, TRAINING_KEYS, references_in
from robust_vit_jax.config.resolve import default_workdir, load_config, resolve
from robust_vit_jax.errors import UserError
from robust_vit_jax.evaluation.details import describe_checkpoint
from robust_vit_jax.evaluation.markdown import accuracy_table
from robust_vit_jax.evaluation.report import REPORT_HTML, REPORT_MARKDOWN
from robust_vit_jax.planning.gpus import GPUS
from robust_vit_jax.runs.workdir import EXPORT, open_workdir
from robust_vit_jax.runtime.accelerator import keep_to_the_cpu
from robust_vit_jax.text import printable


def run_mode(flags: argparse.Namespace) -> str:
    """Runs the mode that the flags choose, and returns the text to print.

    Each mode is imported on demand, so that a mistake in the config does not wait for it.
    """
    if flags.mode in ("export", "plan"):
        keep_to_the_cpu()
    base, workdir = _config_and_workdir(flags)
    if flags.target:
        from robust_vit_jax.experiment.plan import plan_run

        return plan_run(base, flags.overrides, workdir, GPUS[flags.target], flags.devices or 1)
    config = resolve(base, flags.overrides, training=flags.mode in ("train", "check"))
    if flags.cluster == "none" and flags.mode not in ("export", "predict"):
        tune_for_cpu(config.batch_size // config.accumulation, configured_network(config))
    if flags.mode == "eval":
        tune_for_evaluation(config)
    start_jax(flags.cluster, flags.processes, flags.process)
    if flags.mode == "export":
        from robust_vit_jax.experiment.export import export_run

        onnx = flags.format == "onnx"
        export_run(config, workdir, None, onnx)
        return f"Export: {os.path.join(workdir, EXPORT)}{'/model.onnx' if onnx else ''}"
    if flags.mode == "predict":
        from robust_vit_jax.experiment.predict import predict_run

        predict_run(config, workdir, flags.images)
        return ""
    if flags.mode == "check":
        from robust_vit_jax.experiment.check import check_run

        return check_run(config, workdir)
    if flags.mode == "eval":
        from robust_vit_jax.experiment.evaluate import evaluate_run

        report = evaluate_run(config, workdir)
    else:
        from robust_vit_jax.experiment.train import train_run

        if (trained := train_run(config, workdir)) is None:
            return (
                "Without labels there is nothing to evaluate. To go on from this backbone, give "
                f"another run --config.model.pretrained={shlex.quote(workdir)}"
            )
        report = trained
    return (
        f"\nAccuracy (%) on {report['examples']:,} test images\n\n{accuracy_table(report)}\n\n"
        f"{textwrap.fill(report['verdict'], 100)}\n\n"
        f"Checkpoint: {describe_checkpoint(report['checkpoint'])}\n"
        f"Report: {os.path.join(workdir, REPORT_MARKDOWN)}, or {REPORT_HTML} beside it"
    )


def _config_and_workdir(flags: argparse.Namespace) -> tuple[ConfigDict, str]:
    if flags.config:
        return load_config(flags.config), flags.workdir or str(default_workdir(flags.config))
    if flags.workdir:
        with open_workdir(flags.workdir) as folder:
            if (saved := folder.saved_config()) is not None:
                if flags.overrides.get("data.dir", saved.data.dir) != saved.data.dir:
                    saved.update_from_flattened_dict(dict.fromkeys(PERMISSIONS, False))
                _check_code_is_named(saved, flags)
                return saved, flags.workdir
    raise UserError(
        "There is no config to run. Give --config=configs/quickstart.py, or the --workdir of an "
        "earlier run."
    )


def _check_code_is_named(saved: ConfigDict, flags: argparse.Namespace) -> None:
    """Refuses to run a file that only the stored config names, since anyone may have written it."""
    keys: list[str] = list(TRAINING_KEYS) if flags.mode in ("train", "check", "plan") else []
    if flags.mode in ("train", "check", "eval"):
        has_curve = parse_value("eval.curve", flags.overrides.get("eval.curve", saved.eval.curve))
        keys += EVALUATION_KEYS if has_curve else EVALUATION_KEYS[:1]
    keys += ["model.pretrained"] if flags.mode == "eval" else []
    unnamed = [key for key in keys if key not in flags.overrides and references_in(key, saved[key])]
    if unnamed:
        words = printable(shlex.join(f"--config.{key}={saved[key]}" for key in unnamed))
        optional = set(unnamed) <= set(EVALUATION_KEYS)
        other = "To do without it, name other attacks. " if optional else ""
        raise UserError(
            f"The config in {flags.workdir} names Python code, which runs only if your command "
            f"names it too. {other}If you trust it, add: {words}"
        )
