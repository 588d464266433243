"""The three things to do with a config and a work directory: train, evaluate, check."""

import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from robust_vit_jax.classifier import model_digest, parameter_count
from robust_vit_jax.config import flatten
from robust_vit_jax.console import log, show
from robust_vit_jax.data.in_memory import Arrays
from robust_vit_jax.data.sources import ARRAYS
from robust_vit_jax.evaluation.journal import check_none_unfinished
from robust_vit_jax.evaluation.outputs import evaluate_into
from robust_vit_jax.hosts import on_leader, together
from robust_vit_jax.models.custom import computes_in_16_bits
from robust_vit_jax.storage import Workdir, claim_workdir, open_workdir
from robust_vit_jax.training.check import BATCH_FIGURE, inspect_data, save_batch_figure
from robust_vit_jax.training.choice import choose_model, choose_test_set, find_labels
from robust_vit_jax.training.experiment import Experiment
from robust_vit_jax.training.loop import fit, lacks_score
from robust_vit_jax.training.overlap import (
    examine_test_images,
)
from robust_vit_jax.training.own import Own
from robust_vit_jax.training.plan import describe_plan, ignored_files, plan_warnings
from robust_vit_jax.training.shortage import evaluation_shortage, training_shortage
from robust_vit_jax.training.start import (
    Config,
    begin_training,
    checked_config,
    find_resume_point,
    open_experiment,
)
from robust_vit_jax.training.workdir import (
    never_started,
    saved_config,
    write_config,
)


def train(
    config: Config,
    workdir: str | os.PathLike[str],
    *,
    images: Any = None,
    labels: Any = None,
    test_images: Any = None,
    test_labels: Any = None,
    class_names: Sequence[str] | None = None,
    module: Any = None,
    variables: Any = None,
    objective: Callable[..., Any] | None = None,
) -> dict[str, Any]:
    """Trains, or resumes what `workdir` holds, then evaluates. Returns what `report.json` holds.

    Args:
        config: from `default_config`, `paper_config` or `load_config`.
        workdir: the folder or `gs://` path for checkpoints, metrics and the report.
        images: to train on, in place of `data.name`: an NHWC or NHW array, or a list of arrays or
            Pillow images of any sizes. Arrays are uint8, or floats in [0, 1].
        labels: a number from 0, or a class name, for each image.
        test_images: like `images`; a fifth of those by default.
        test_labels: like `labels`.
        class_names: in the order of the labels; by default the sorted names, or the numbers.
        module: a Flax Linen module to train in place of `config.model`; see docs/extending.md.
        variables: that module's initial weights, as its `init` returns them; new ones by default.
        objective: takes the place of the method's training loss. From (model, images, adversarial,
            targets), it returns the loss of each example and the logits of the adversarial images.
    """
    given = Arrays(images, labels, test_images, test_labels, class_names)
    arrays = given if any(part is not None for part in given) else None
    if arrays:
        config = flatten(config) | {"data.name": ARRAYS, "data.dir": ""}
    own = Own(module, variables, objective)
    config = checked_config(config, training=True, own=own)
    with claim_workdir(workdir) as folder, training_shortage(config):
        experiment, resumed = find_resume_point(
            open_experiment(config, folder, training=True, arrays=arrays, own=own), folder
        )
        step = resumed.checkpoint.step if resumed else 0
        if step == experiment.total_steps and not lacks_score(experiment, resumed):
            log.info("Training is complete already, at step %d.", step)
            on_leader(lambda: write_config(folder, config))
        else:
            on_leader(lambda: check_none_unfinished(folder.local))
            model = resumed.model if resumed else together(experiment.initial_model)
            own.check_fit(config, model)
            log.info("%s", describe_plan(experiment, model, folder, step))
            _warn(plan_warnings(experiment, model))
            _warn(begin_training(experiment, folder, model, resumed))
            fit(experiment, folder, model, resumed)
            del model, resumed  # Evaluation needs their memory.
        with evaluation_shortage(config):
            return _evaluate(experiment, folder)


def evaluate_run(config: Config, workdir: str | os.PathLike[str]) -> dict[str, Any]:
    """Evaluates the work directory's model or, where it has none, `model.pretrained`."""
    config = checked_config(config, training=False)
    with claim_workdir(workdir) as folder, evaluation_shortage(config):
        return _evaluate(open_experiment(config, folder, training=False), folder)


def check(config: Config, workdir: str | os.PathLike[str]) -> str:
    """The plan of `train`, after all its checks. It reads every image, and writes one figure."""
    config = checked_config(config, training=True)
    with open_workdir(workdir) as folder, training_shortage(config):
        experiment, resumed = find_resume_point(
            open_experiment(config, folder, training=True), folder
        )
        model = resumed.model if resumed else experiment.initial_model()
        plan = describe_plan(experiment, model, folder, resumed.checkpoint.step if resumed else 0)
        _warn(plan_warnings(experiment, model))

        def inspect() -> str:
            data, problem = inspect_data(experiment)
            if problem:
                show(f"{plan}\n\n{data}", sys.stdout)
                raise problem
            save_batch_figure(experiment, model, folder)
            return f"{plan}\n\n{data}\n\nThe first batch: {folder}/{BATCH_FIGURE}"

        return on_leader(inspect)


def _evaluate(experiment: Experiment, workdir: Workdir) -> dict[str, Any]:
    config, dataset = experiment.config, experiment.dataset
    chosen = choose_model(config, workdir, dataset.channels, experiment.own.module)
    labels = find_labels(chosen, config, workdir, dataset)
    experiment = choose_test_set(chosen, experiment, workdir)
    examples = experiment.examples(chosen.model, experiment.test, experiment.dataset.test, labels)
    model = chosen.model.replace(network=chosen.model.network.clone(remat=config.remat))
    trained = chosen.checkpoint
    if computes_in_16_bits(model.network):
        chosen.warnings.append(
            "The module computes in 16 bits, whose rounding can blunt an attack. To be sure, "
            "evaluate its weights in a float32 module, with rv.evaluate."
        )
    known, doubts = examine_test_images(chosen.model, chosen.checkpoint, experiment)
    if on_leader(lambda: never_started(workdir) or not saved_config(workdir)):
        on_leader(lambda: write_config(workdir, config))
    facts = {
        "checkpoint": chosen.origin,
        "method": _method(chosen.trained or config) if trained else None,
        "training": trained
        and {
            "unfinished": chosen.unfinished,
            "precisions": trained.metadata.get("precisions", []),
        },
        "tested_training_images": known,
        "model": {
            "name": model.name,
            "parameters": parameter_count(model),
            "pretrained": (chosen.trained or config).model.pretrained,
            "digest": model_digest(model),
        },
        "data": {
            "name": config.data.name,
            "dir": config.data.dir,
            "subset": config.eval.subset,
            "extra_images": bool(trained and trained.metadata.get("extra_fingerprint")),
            "test_examples": len(experiment.dataset.test),
            "preprocessing": model.preprocessing.describe(config.data.image_size),
        },
        "warnings": chosen.warnings + doubts + ignored_files(experiment.dataset),
    }
    report = evaluate_into(workdir, experiment.test_evaluator(), model, examples, facts)
    _warn(report["warnings"])
    return report


def _method(config: Any) -> str:
    return f"{config.method}, with an own objective" if config.objective else str(config.method)


def _warn(warnings: list[str]) -> None:
    for warning in warnings:
        log.warning("%s", warning)
