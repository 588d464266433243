"""The three things to do with a config and a work directory: train, evaluate, check."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import jax
from ml_collections import ConfigDict

from robust_vit_jax.checkpoints import Checkpoint, find_checkpoint
from robust_vit_jax.classifier import Classifier
from robust_vit_jax.config import resolve
from robust_vit_jax.console import Progress, log
from robust_vit_jax.errors import UserError
from robust_vit_jax.runtime import enable_compilation_cache
from robust_vit_jax.training.experiment import Experiment, prepare
from robust_vit_jax.training.loop import fit
from robust_vit_jax.training.plan import describe_plan, plan_warnings
from robust_vit_jax.training.workdir import (
    as_workdir,
    check_never_trained,
    check_same_experiment,
    saved_config,
    write_config,
    write_report,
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
        model = resumed.read_model() if resumed else experiment.initial_model()
        log.info("%s", describe_plan(experiment, model, folder, resumed))
        _warn(plan_warnings(experiment))
        if not resumed:
            _read_test_images(experiment)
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
    list(experiment.training_batches(range(1)))
    _read_test_images(experiment)
    _warn(plan_warnings(experiment))
    return describe_plan(experiment, model, folder, resumed)


def _open(
    config: Config, workdir: str | os.PathLike[str], *, training: bool
) -> tuple[Experiment, Path]:
    resolved, folder = resolve(config), as_workdir(workdir)
    check_same_experiment(folder, resolved, training=training)
    enable_compilation_cache()
    return prepare(resolved), folder


def _resume_point(experiment: Experiment, workdir: Path) -> Checkpoint | None:
    experiment.check_trainable()
    found = find_checkpoint(workdir, "last")
    if found is None:
        check_never_trained(workdir)
        return None
    last, epochs = found[1], experiment.config.epochs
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


def _read_test_images(experiment: Experiment) -> None:
    """Finds an unreadable file before training, while removing it still costs nothing."""
    if experiment.config.data.name == "folder":
        for position in range(len(experiment.test)):
            experiment.test[position]


def _evaluate(experiment: Experiment, workdir: Path) -> dict[str, Any]:
    config = experiment.config
    model, checkpoint = _model_to_evaluate(experiment, workdir)
    if saved_config(workdir) is None:
        write_config(workdir, config)
    with contextlib.closing(Progress("Evaluating", len(experiment.test), "images")) as progress:
        report = experiment.measure(experiment.test_evaluator(), model, experiment.test, progress)
    report |= {
        "checkpoint": checkpoint,
        "method": None if checkpoint["kind"] == "pretrained" else config.method,
        "model": {
            "name": model.name,
            "parameters": sum(leaf.size for leaf in jax.tree.leaves(model)),
            "pretrained": config.model.pretrained,
        },
        "data": {
            "name": config.data.name,
            "dir": config.data.dir,
            "test_examples": len(experiment.dataset.test),
        },
    }
    report["warnings"] += _unfinished(workdir)
    _warn(report["warnings"])
    write_report(workdir, report)
    return report


def _unfinished(workdir: Path) -> list[str]:
    saved, last = saved_config(workdir), find_checkpoint(workdir, "last")
    if saved and last and (epoch := last[1].metadata["epoch"]) < saved.epochs:
        return [f"Training is unfinished: {epoch} of {saved.epochs} epochs are complete."]
    return []


def _model_to_evaluate(experiment: Experiment, workdir: Path) -> tuple[Classifier, dict[str, Any]]:
    config, class_names = experiment.config, experiment.dataset.class_names
    if found := find_checkpoint(workdir, config.eval.checkpoint):
        kind, checkpoint = found
        model = checkpoint.read_model()
        if model.class_names != class_names:
            raise UserError(
                f"The model in {workdir} was trained on other classes than this dataset has. Set "
                "data.dir to images in class folders of the same names."
            )
        dataset = experiment.dataset
        if dataset.drawn_test and dataset.fingerprint != checkpoint.metadata["data_fingerprint"]:
            raise UserError(
                f"These are not the files that {workdir} was trained on, so a test set drawn from "
                "them may hold training images. Restore the files, or give a data.dir with train/ "
                "and test/."
            )
        return model, {"kind": kind, "step": checkpoint.step, "epoch": checkpoint.metadata["epoch"]}
    if not config.model.pretrained:
        raise UserError(
            f"{workdir} has no checkpoint to evaluate. Train first, choose another --workdir, or "
            "set model.pretrained."
        )
    model = experiment.initial_model(keep_head=True)
    if model.num_classes != len(class_names):
        raise UserError(
            f"{workdir} has no checkpoint, and {config.model.pretrained} tells {model.num_classes} "
            f"classes apart where the dataset has {len(class_names)}. Train first."
        )
    if model.class_names != class_names and set(model.class_names) == set(class_names):
        raise UserError(
            f"{config.model.pretrained} has the dataset's classes in another order. Rename the "
            "class folders so that they sort as the model's classes do."
        )
    return model, {"kind": "pretrained"}


def _warn(warnings: list[str]) -> None:
    for warning in warnings:
        log.warning("%s", warning)
