"""Detects a failing run from its metrics: accuracy at chance, or a collapse of robust accuracy."""

import math
from typing import Any

from ml_collections import ConfigDict

from robust_vit_jax.runs.metrics import HOLDOUT_ROBUST
from robust_vit_jax.training.attacks import TRAINING_ATTACKS

_ENOUGH_IMAGES = 256
Line = dict[str, Any]


def health_warnings(
    lines: list[Line], config: ConfigDict, steps_per_epoch: int, warmup_steps: int, chance: float
) -> dict[str, str]:
    """Returns a warning for each kind of failure that the lines of `metrics.jsonl` show.

    `chance` is the accuracy of the best constant prediction, in percent. The warm-up is left out,
    since accuracy is meant to fall as its attack grows stronger.
    """
    lines = [line for line in lines if line["step"] >= warmup_steps]
    training = _windows(lines, config.batch_size, steps_per_epoch)
    if not training:
        return {}
    (accuracy, images), warnings = training[-1], {}
    step = lines[-1]["step"]
    if accuracy <= chance + 300 * math.sqrt(chance / 100 * (1 - chance / 100) / images):
        warnings["chance"] = (
            f"At step {step}, training accuracy is {accuracy:.1f}%, no better than the "
            f"{chance:.1f}% of always giving one answer. {_why_stuck(config)}"
        )
    holdout = [line for line in lines if HOLDOUT_ROBUST in line]
    robust = [line[HOLDOUT_ROBUST] for line in holdout] or [mean for mean, _ in training]
    if config.method != "natural" and robust[-1] < max(robust) / 2 and max(robust) > chance + 10:
        # If training accuracy stays high, the model has overfitted to the training attack.
        overfitted = holdout and accuracy > 2 * max(robust[-1], chance)
        cause = _why_overfitted(config) if overfitted else _why_stuck(config)
        warnings["collapse"] = (
            f"By step {step}, robust accuracy on the {'held-out' if holdout else 'training'} "
            f"images has collapsed from {max(robust):.1f}% to {robust[-1]:.1f}%. {cause}"
        )
    return warnings


def _windows(lines: list[Line], batch_size: int, steps_per_epoch: int) -> list[tuple[float, int]]:
    """Returns the mean training accuracy and the number of images of consecutive windows.

    Each window covers at least an epoch and `_ENOUGH_IMAGES`. The last ends at the last line.
    """
    windows: list[tuple[float, int]] = []
    span: list[Line] = []
    for line in reversed([line for line in lines if line.get("loss") is not None]):
        span.append(line)
        images = len(span) * batch_size
        if images >= _ENOUGH_IMAGES and span[0]["step"] - line["step"] >= steps_per_epoch - 1:
            windows.insert(0, (sum(line["accuracy"] for line in span) / len(span), images))
            span = []
    return windows


def _why_overfitted(config: ConfigDict) -> str:
    cause = "It still withstands the training attack, so it has probably overfitted to that."
    return f"{cause} {TRAINING_ATTACKS[config.attack.name].cure_for_overfitting}"


def _why_stuck(config: ConfigDict) -> str:
    if not config.optimizer.clip_norm:
        return "The likely cause is that clipping is off. Set optimizer.clip_norm=1."
    if config.method == "natural":
        return "The likely cause is the learning rate. Divide optimizer.lr by 5."
    if not config.model.pretrained:
        return (
            "The likely cause is an attack too strong for weights that start from scratch. Set "
            "model.pretrained, lengthen warmup.epochs, or lower threat.eps."
        )
    return (
        "The likely cause is a learning rate that has undone the pretrained weights. Divide "
        "optimizer.lr by 5, or else lower threat.eps."
    )
