"""`--mode=train` and `rv.train`: trains or resumes, then evaluates."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

from robust_vit_jax.config.checks import check_trainable
from robust_vit_jax.config.resolve import Config, flatten
from robust_vit_jax.data.dataset import ARRAYS
from robust_vit_jax.data.in_memory import Arrays
from robust_vit_jax.errors import UserError
from robust_vit_jax.evaluation.journal import check_none_unfinished
from robust_vit_jax.evaluation.notebook import ShownReport
from robust_vit_jax.experiment.build_model import initial_model
from robust_vit_jax.experiment.describe import config_warnings, describe_run
from robust_vit_jax.experiment.evaluate import evaluate_selected_model
from robust_vit_jax.experiment.loop import fit, lacks_score
from robust_vit_jax.experiment.out_of_memory import explain_evaluation_oom, explain_training_oom
from robust_vit_jax.experiment.overlap import record_training_images
from robust_vit_jax.experiment.resume import checked_config, find_resume_point, open_data
from robust_vit_jax.experiment.user_code import UserCode
from robust_vit_jax.runs.workdir import claim_workdir
from robust_vit_jax.runtime.console import log, warn
from robust_vit_jax.runtime.hosts import on_leader, together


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
        module: a Flax Linen module to train in place of `config.model`; see docs/extending.md.
        variables: that module's initial weights, as its `init` returns them; new ones by default.
        objective: a training loss in place of the method's. It takes (model, images, adversarial,
            targets), and returns each example's loss and the logits of the adversarial images.
        on_metrics: a function that gets each new line of `metrics.jsonl` as a dictionary, with its
            `step`. Only the first process calls it, and an error in it is only a warning.

    Returns:
        The report, as a dictionary with the contents of `report.json`.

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
    if arrays:
        config = flatten(config) | {"data.name": ARRAYS, "data.dir": ""}
    user_code = UserCode(module, variables, objective)
    config = checked_config(config, training=True, user_code=user_code)
    with claim_workdir(workdir) as folder, explain_training_oom(config):
        data = open_data(config, folder, training=True, arrays=arrays)
        data, resumed = find_resume_point(config, data, folder, module)
        step = resumed.checkpoint.step if resumed else 0
        if step == config.epochs * data.steps_per_epoch and not lacks_score(data, resumed):
            log.info("Training is complete already, at step %d.", step)
            on_leader(lambda: folder.write_config(config))
        else:
            on_leader(lambda: check_none_unfinished(folder.local))
            new_model = functools.partial(initial_model, config, data.dataset, user_code)
            model = resumed.model if resumed else together(new_model)
            check_trainable(config, model.network, data.steps_per_epoch)
            user_code.check_trainable(config, model)
            start = "scratch" if variables is None else "those variables"
            log.info("%s", describe_run(config, data, model, folder, step, start))
            warn(config_warnings(config, data, model))
            warn(record_training_images(config, data, folder, model, resuming=bool(resumed)))
            damaged = resumed.damaged if resumed else []
            on_leader(lambda: folder.set_aside_damaged(damaged))
            on_leader(lambda: folder.write_config(config))
            fit(config, data, folder, model, resumed, objective, on_metrics)
            del model, resumed  # Evaluation needs their memory.
        with explain_evaluation_oom(config):
            return ShownReport(evaluate_selected_model(config, data, folder, module))
