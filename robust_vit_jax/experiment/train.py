"""`--mode=train` and `rv.train`: trains or resumes, then evaluates."""

import os
from collections.abc import Callable, Sequence
from typing import Any, cast

from ml_collections import ConfigDict

from robust_vit_jax.config.derived import uses_labels
from robust_vit_jax.config.own_code import TRAINING_KEYS, evaluation_keys
from robust_vit_jax.config.resolve import Config, resolve
from robust_vit_jax.data.dataset import ARRAYS
from robust_vit_jax.data.in_memory import Arrays
from robust_vit_jax.errors import UserError
from robust_vit_jax.evaluation.report import Report
from robust_vit_jax.experiment.build_data import RunData
from robust_vit_jax.experiment.describe import describe_run
from robust_vit_jax.experiment.evaluate import evaluate_selected_model
from robust_vit_jax.experiment.image_checks import check_unchanged, record_training_images
from robust_vit_jax.experiment.loop import fit
from robust_vit_jax.experiment.out_of_memory import explain_evaluation_oom, explain_training_oom
from robust_vit_jax.experiment.overlap import drawn_test_warnings
from robust_vit_jax.experiment.probe import with_probe
from robust_vit_jax.experiment.start import find_start
from robust_vit_jax.experiment.user_code import NO_USER_CODE, UserCode
from robust_vit_jax.runs.metrics import OnMetrics
from robust_vit_jax.runs.run import Run, open_run
from robust_vit_jax.runtime.console import log, warn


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
    attack: Callable[..., Any] | None = None,
    on_metrics: Callable[[dict[str, Any]], object] | None = None,
) -> dict[str, Any]:
    """Trains a model, or resumes the run that `workdir` holds, and then evaluates it.

    Args:
        config: a config from `default_config`, `paper_config` or `load_config`.
        workdir: the folder or `gs://` path for the checkpoints, the metrics and the report.
        images: images to train on, in place of `data.name`: an NHWC or NHW array, or a list of
            arrays or Pillow images of any sizes. Arrays hold uint8 values, or floats in [0, 1].
        labels: a class index from 0, or a class name, for each image.
        test_images: images to evaluate on, like `images`. By default, a fifth of those.
        test_labels: their labels, like `labels`.
        class_names: the name of each class; by default the sorted labels.
        module: a Flax Linen module to train in place of `config.model`; see docs/python.md.
        variables: that module's initial weights, as its `init` returns them; new ones by default.
        objective: a training loss in place of the method's. It takes (model, images, adversarial,
            targets), and returns each example's loss and the logits of the adversarial images.
        attack: a training attack in place of `attack.name`. Like `attacks.pgd`, it takes (model,
            images, labels) and any of key, eps and norm, and returns the adversarial images. It
            gets ARD and PRM in the warm-up.
        on_metrics: a function that gets each new line of `metrics.jsonl` as a dictionary, with its
            `step`. Only the first process calls it, and an error in it is only a warning.

    Returns:
        The report, as a dictionary with the contents of `report.json`. It is empty after
        `method=fare`, which needs no labels and is not evaluated.

    Example:
        >>> import robust_vit_jax as rv
        >>> config = rv.load_config("configs/quickstart.py")
        >>> config.epochs, config.eval.attacks, config.eval.limit = 1, "pgd10", 50
        >>> report = rv.train(config, "runs/one_epoch")
        >>> report["examples"], list(report["accuracy"])
        (50, ['natural', 'pgd10'])
    """
    if not (on_metrics is None or callable(on_metrics)):
        raise UserError(f"on_metrics is {on_metrics!r}. Give a function, such as wandb.log.")
    given = Arrays(images, labels, test_images, test_labels, class_names)
    arrays = given if any(argument is not None for argument in given) else None
    user_code = UserCode(module, variables, objective, attack)
    keys = user_code.config_keys(config) | ({"data.name": ARRAYS, "data.dir": ""} if arrays else {})
    checked = resolve(config, keys, training=True)
    return cast(dict[str, Any], train_run(checked, workdir, arrays, user_code, on_metrics) or {})


def train_run(
    config: ConfigDict,
    workdir: str | os.PathLike[str],
    arrays: Arrays | None = None,
    user_code: UserCode = NO_USER_CODE,
    on_metrics: OnMetrics | None = None,
) -> Report | None:
    """Does the work of `train`, with a config that has been resolved for training."""
    user_code = user_code.with_files(config, [*TRAINING_KEYS, *evaluation_keys(config)])
    user_code.check_given(config)
    with open_run(config, workdir, "train") as run, explain_training_oom(config):
        data = _train_to_the_end(run, arrays, user_code, on_metrics)
        if not uses_labels(config):
            return None
        with explain_evaluation_oom(config):
            return evaluate_selected_model(run, data, user_code)


def _train_to_the_end(
    run: Run, arrays: Arrays | None, user_code: UserCode, on_metrics: OnMetrics | None
) -> RunData:
    """Returns the data that was trained on. Its return frees the model's memory for evaluation."""
    start = find_start(run, user_code, arrays)
    if start.step == run.config.epochs * start.data.steps_per_epoch and not start.unscored:
        check_unchanged(run, start)
        log.info("Training is complete already, at step %d.", start.step)
        run.save_config()
        return start.data
    run.check_no_evaluation_is_unfinished()
    origin = "scratch" if user_code.variables is None else "those variables"
    log.info("%s", describe_run(run, start, origin))
    warn(drawn_test_warnings(run.config, start.data))
    start = record_training_images(run, start)
    run.save_config()
    if run.config.model.probe and not start.resumed:
        start = with_probe(run.config, start)
    fit(run, start, user_code, on_metrics)
    return start.data
