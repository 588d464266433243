"""Builds a config's evaluator, and measures the held-out images with it."""

import dataclasses
from collections.abc import Mapping

import jax
from ml_collections import ConfigDict

from robust_vit_jax.attacks.own_signature import OwnAttack
from robust_vit_jax.attacks.precision import chosen_precision
from robust_vit_jax.config.derived import eval_step_size, evaluation_batch_size, further_threats
from robust_vit_jax.config.own_code import attack_columns
from robust_vit_jax.evaluation.evaluator import Evaluator
from robust_vit_jax.evaluation.outputs import evaluate_into
from robust_vit_jax.evaluation.report import Report
from robust_vit_jax.experiment.build_data import RunData, model_labels
from robust_vit_jax.experiment.build_examples import build_examples
from robust_vit_jax.experiment.out_of_memory import explain_evaluation_oom
from robust_vit_jax.models.classifier import Classifier
from robust_vit_jax.runs.metrics import HOLDOUT_ATTACK, HOLDOUT_NATURAL, HOLDOUT_ROBUST
from robust_vit_jax.runtime.console import log
from robust_vit_jax.runtime.devices import local_mesh, make_mesh, on_this_host
from robust_vit_jax.threat import NORMS, Threat


def build_evaluator(config: ConfigDict, own: Mapping[str, OwnAttack]) -> Evaluator:
    """Returns the evaluator of the test set, with this process's share of the batch size.

    `own` has the functions that the config names among its attacks.
    """
    return Evaluator(
        Threat(config.threat.norm, config.threat.eps),
        attack_columns(config.eval.attacks),
        eval_step_size(config, config.threat.eps),
        config.seed,
        local_mesh(),
        -(-evaluation_batch_size(config) // jax.process_count()),
        config.eval.curve,
        config.eval.save_adversarial,
        precision=chosen_precision(config.eval.precision, None, local_mesh()),
        curve_attacks=attack_columns(config.eval.curve_attacks) if config.eval.curve else (),
        threats=further_threats(config),
        own=own,
    )


def measure_holdout(
    config: ConfigDict, data: RunData, model: Classifier, step: int
) -> dict[str, float]:
    """Returns the natural and PGD accuracy on the held-out images, as a line of the metrics.

    The attack does not follow `eval.attacks`, `eval.threats` or `eval.step_size`, which a resumed
    run may change. It does follow `eval.precision`.
    """
    report = _on_holdout(config, data, model, [HOLDOUT_ATTACK])
    for warning in report["warnings"]:
        log.warning("On the held-out images at step %d, %s", step, warning)
    accuracy = report["accuracy"]
    return {HOLDOUT_NATURAL: accuracy["natural"], HOLDOUT_ROBUST: accuracy[HOLDOUT_ATTACK]}


def holdout_accuracy(config: ConfigDict, data: RunData, model: Classifier) -> float:
    """Returns the natural accuracy on the held-out images."""
    return _on_holdout(config, data, model, [])["accuracy"]["natural"]


def _on_holdout(config: ConfigDict, data: RunData, model: Classifier, attacks: list[str]) -> Report:
    evaluator = dataclasses.replace(
        build_evaluator(config, {}),
        attacks=attacks,
        step_size=config.threat.eps * max(1 / 4, NORMS[config.threat.norm].pgd_reach / 10),
        curve=(),
        curve_attacks=(),
        threats=(),
        save_adversarial=False,
        show_progress=False,
    )
    labels = model_labels(config, data, model)
    examples = build_examples(data, model, data.holdout, data.holdout, labels)
    with explain_evaluation_oom(config):
        local = on_this_host(model, make_mesh())
        return evaluate_into(None, evaluator, local, examples, illustrated=False)
