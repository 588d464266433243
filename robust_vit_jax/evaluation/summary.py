"""Computes the numbers of a report from the results for each image."""

import functools
from collections.abc import Sequence

import flax
import jax
import numpy as np

from robust_vit_jax import __version__
from robust_vit_jax.attacks.inputs import Model
from robust_vit_jax.attacks.pytorch import TorchModel
from robust_vit_jax.attacks.verdicts import Outcome
from robust_vit_jax.evaluation.attack_names import ENSEMBLES
from robust_vit_jax.evaluation.diagnostics import (
    AIMED,
    masking_flags,
    repairs,
    weak_attack_warnings,
)
from robust_vit_jax.evaluation.evaluator import Evaluator
from robust_vit_jax.evaluation.intervals import wilson_interval
from robust_vit_jax.evaluation.radii import median_radius, summarize_radii
from robust_vit_jax.evaluation.report import (
    ClassResult,
    CurvePoint,
    Estimate,
    FurtherThreat,
    Passes,
    Report,
)
from robust_vit_jax.evaluation.report_upgrade import FORMAT_VERSION
from robust_vit_jax.evaluation.results import Results
from robust_vit_jax.models.classifier import Classifier
from robust_vit_jax.threat import Threat


def summarize(evaluator: Evaluator, results: Results, class_names: Sequence[str]) -> Report:
    """Returns the report of these results, without its verdict and the fields of `Origins`."""
    robust, labels, flags = results.robust, results.clean.labels, masking_flags(evaluator, results)
    worst = results.worst_case()
    curve: dict[float, dict[str, np.ndarray]] = {}
    for eps, outcomes in results.curve.items():
        curve.setdefault(0.0, dict.fromkeys(outcomes, robust["natural"]))
        curve[eps] = {name: stages[-1].robust for name, stages in outcomes.items()}

    def class_result(label: int) -> ClassResult:
        rows = labels == label
        return {
            "class": class_name(class_names, label),
            "examples": int(rows.sum()),
            "accuracy": {name: _percent(correct[rows]) for name, correct in robust.items()},
            "worst_case": _percent(worst[rows]),
        }

    report: Report = {
        "format_version": FORMAT_VERSION,
        "examples": len(labels),
        "images_digest": results.digest,
        "accuracy": {name: _percent(correct) for name, correct in robust.items()},
        "intervals": {name: _interval(correct) for name, correct in robust.items()},
        "worst_case": _estimate(worst),
        "stages": {
            name: {outcome.stage.name: _percent(outcome.robust) for outcome in outcomes}
            for name, outcomes in results.outcomes.items()
            if name in ENSEMBLES
        },
        "per_class": [class_result(label) for label in np.unique(labels).tolist()],
        "curve": [_curve_point(eps, results, each) for eps, each in curve.items()],
        "threat": {"norm": evaluator.threat.norm, "eps": float(evaluator.threat.eps)},
        "step_size": evaluator.step_size,
        "seed": evaluator.seed,
        "precision": evaluator.precision,
        "passes": {name: _passes(outcomes) for name, outcomes in results.outcomes.items()},
        "verdict": "",
        "flags": list(flags),
        "warnings": weak_attack_warnings(evaluator, results) + list(flags.values()),
        "versions": {
            "robust_vit_jax": __version__,
            "jax": jax.__version__,
            "flax": flax.__version__,
            "device": jax.devices()[0].device_kind,
        },
    }
    if "repaired" not in flags and (sentence := repairs(results)):
        report["warnings"].append(sentence)
    if results.searched:
        breaks, name_of = results.breaks(), functools.partial(class_name, class_names)
        report["radii"] = summarize_radii(breaks, labels, float(evaluator.threat.eps), name_of)
        for row, label in zip(report["per_class"], np.unique(labels), strict=True):
            row["median_radius"] = median_radius(breaks.radii[labels == label])
    if results.further:
        report["threats"] = [_further_threat(threat, results) for threat in results.further]
        survived = [worst, *map(results.worst_case, results.further)]
        report["union"] = _estimate(np.logical_and.reduce(survived))
    if evaluator.source is not None:
        report["source"] = _name_of(evaluator.source)
    if results.aimed:
        reached = {name: ~stages[-1].resisted for name, stages in results.outcomes.items()}
        report["target_success"] = {name: _percent(hits) for name, hits in reached.items()}
        report["warnings"].append(AIMED)
    return report


def _curve_point(eps: float, results: Results, by_attack: dict[str, np.ndarray]) -> CurvePoint:
    attacks = {name: _percent(robust) for name, robust in by_attack.items()}
    worst = results.worst_case(Threat(results.threat.norm, eps))
    return {"eps": eps, **_estimate(worst), "attacks": attacks}


def _further_threat(threat: Threat, results: Results) -> FurtherThreat:
    runs = results.further[threat]
    return {
        "norm": threat.norm,
        "eps": float(threat.eps),
        "accuracy": {name: _percent(stages[-1].robust) for name, stages in runs.items()},
        "worst_case": _estimate(results.worst_case(threat)),
    }


def _passes(outcomes: Sequence[Outcome]) -> Passes | None:
    """Adds up the passes of an attack's stages, unless some were never recorded."""
    counts = [outcome.passes for outcome in outcomes if outcome.passes]
    forward, backward = np.sum([(0, 0), *counts], axis=0).tolist()
    return {"forward": forward, "backward": backward} if len(counts) == len(outcomes) else None


def _name_of(model: Model) -> str:
    if isinstance(model, Classifier):
        return model.name
    model = model.module if isinstance(model, TorchModel) else model
    return str(getattr(model, "__name__", type(model).__name__))


def class_name(class_names: Sequence[str], label: int) -> str:
    """Returns the name of a class, or its index as text if the classes have no names."""
    return class_names[label] if class_names else str(label)


def _estimate(correct: np.ndarray) -> Estimate:
    return {"accuracy": _percent(correct), "interval": _interval(correct)}


def _interval(correct: np.ndarray) -> list[float]:
    return wilson_interval(int(correct.sum()), len(correct))


def _percent(correct: np.ndarray) -> float:
    return 100 * int(correct.sum()) / len(correct)
