"""The three things to do with a config and a work directory: train, evaluate, check."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from ml_collections import ConfigDict

from robust_vit_jax.checkpoints import FOLDER, Checkpoint, list_checkpoints
from robust_vit_jax.classifier import Classifier, parameter_count
from robust_vit_jax.config import check_warmup, resolve
from robust_vit_jax.console import log
from robust_vit_jax.errors import UserError
from robust_vit_jax.evaluation.journal import check_none_unfinished
from robust_vit_jax.evaluation.outputs import evaluate_into
from robust_vit_jax.files import as_workdir
from robust_vit_jax.runtime import enable_compilation_cache
from robust_vit_jax.training.choice import check_fits_dataset, choose_model
from robust_vit_jax.training.experiment import Experiment, prepare
from robust_vit_jax.training.loop import fit
from robust_vit_jax.training.plan import describe_plan, plan_warnings
from robust_vit_jax.training.workdir import (
    check_never_trained,
    check_same_experiment,
    saved_config,
    write_config,
)

Config: TypeAlias = ConfigDict | Mapping[str, Any]


def train(config: Config, workdir: str | os.PathLike[str]) -> dict[str, Any]:
    """Trains, or resumes what `workdir` holds, then evaluates. Returns what `report.json` holds."""
    experiment, folder = _open(config, workdir, training=True)
    resumed = _resume_point(experiment, folder)
    if resumed and resumed.step >= experiment.total_steps:
        log.info("Training is complete already, at step %d.", resumed.step)
        write_config(folder, experiment.config)
    else:
        check_none_unfinished(folder)
        model = resumed.read_model() if resumed else experiment.initial_model()
        log.info("%s", describe_plan(experiment, model, folder, resumed))
        _warn(plan_warnings(experiment))
        if not resumed:
            _read_test_images(experiment, model)
        write_config(folder, experiment.config)
        fit(experiment, folder, model, resumed)
    return _evaluate(experiment, folder)


def evaluate_run(config: Config, workdir: str | os.PathLike[str]) -> dict[str, Any]:
    """Evaluates the work directory's model or, where it has none, `model.pretrained`."""
    return _evaluate(*_open(config, workdir, training=False))


def check(config: Config, workdir: str | os.PathLike[str]) -> str:
    """The plan of `train`, after all its checks and one batch. Writes nothing."""
    experiment, folder = _open(config, workdir, training=True)
    resumed = _resume_point(experiment, folder)
    model = resumed.read_model() if resumed else experiment.initial_model()
    list(experiment.training_batches(model, range(1)))
    _read_test_images(experiment, model)
    _warn(plan_warnings(experiment))
    return describe_plan(experiment, model, folder, resumed)


def _open(
    config: Config, workdir: str | os.PathLike[str], *, training: bool
) -> tuple[Experiment, Path]:
    resolved, folder = resolve(config), as_workdir(workdir)
    if training:
        check_warmup(resolved)
    check_same_experiment(folder, resolved, training=training)
    enable_compilation_cache()
    return prepare(resolved, untrained=not (training or (folder / FOLDER).exists())), folder


def _resume_point(experiment: Experiment, workdir: Path) -> Checkpoint | None:
    experiment.check_trainable()
    found = list_checkpoints(workdir)
    if not found:
        check_never_trained(workdir)
        return None
    last, epochs = found[-1], experiment.config.epochs
    if last.metadata["data_fingerprint"] != experiment.dataset.fingerprint:
        raise UserError(
            f"{workdir} holds a different experiment: it was trained on other images than these. "
            "Choose another --workdir, or set data.dir to the images that it was trained on."
        )
    if last.metadata["epoch"] > epochs:
        raise UserError(
            f"{workdir} holds a different experiment: it has trained for {last.metadata['epoch']} "
            f"epochs, and epochs is {epochs} here. Choose another --workdir, or raise epochs."
        )
    return last


def _read_test_images(experiment: Experiment, model: Classifier) -> None:
    """Finds an unreadable file before training, while removing it still costs nothing."""
    if not experiment.dataset.checked:
        for _ in experiment.test_examples(model).images(np.arange(len(experiment.test))):
            pass


def _evaluate(experiment: Experiment, workdir: Path) -> dict[str, Any]:
    config, dataset = experiment.config, experiment.dataset
    chosen = choose_model(config, workdir, dataset.channels)
    check_fits_dataset(chosen, config, workdir, dataset)
    model = chosen.model
    if saved_config(workdir) is None:
        write_config(workdir, config)
    facts = {
        "checkpoint": chosen.origin,
        "method": config.method if chosen.checkpoint else None,
        "model": {
            "name": model.name,
            "parameters": parameter_count(model),
            "pretrained": config.model.pretrained,
        },
        "data": {
            "name": config.data.name,
            "dir": config.data.dir,
            "subset": config.eval.subset,
            "test_examples": len(dataset.test),
            "preprocessing": model.preprocessing.describe(config.data.image_size),
        },
        "warnings": chosen.warnings,
    }
    examples = experiment.test_examples(model)
    report = evaluate_into(workdir, experiment.test_evaluator(), model, examples, facts)
    _warn(report["warnings"])
    return report


def _warn(warnings: list[str]) -> None:
    for warning in warnings:
        log.warning("%s", warning)
