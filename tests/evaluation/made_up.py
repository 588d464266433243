"""Reports from made-up radii, which need no attack."""

import numpy as np

from robust_vit_jax.attacks.verdicts import Breaks, Clean, Outcome
from robust_vit_jax.evaluation.attack_names import stages_of
from robust_vit_jax.evaluation.evaluator import Evaluator
from robust_vit_jax.evaluation.results import Results
from robust_vit_jax.evaluation.summary import summarize
from robust_vit_jax.evaluation.verdict import verdict
from robust_vit_jax.threat import Threat


def searched(radii, labels, wrong=None, names=(), eps=4 / 255, norm="linf"):
    """The report of a search that broke each image at that radius, into the class `wrong`."""
    radii, labels = np.asarray(radii, float), np.asarray(labels)
    wrong = (labels + 1) % (labels.max() + 1) if wrong is None else np.asarray(wrong)
    predictions = np.where(radii > 0, labels, -1 - labels)
    clean = Clean(labels, predictions, np.ones(len(labels), bool), None, None, np.zeros(2), False)
    stage, threat = stages_of("radius", norm, 0.1, False)[0], Threat(norm, eps)
    breaks = Breaks(radii, np.where(radii < np.inf, wrong, -1))
    outcomes = {"radius": [Outcome(stage, radii > eps, radii > eps, breaks=breaks)]}
    evaluator = Evaluator(threat, ["radius"], eps / 4, 0, None, 4)
    report = summarize(evaluator, Results(clean, threat, outcomes), names)
    return report | {"image_shape": [32, 32, 3], "verdict": verdict(report, 32 * 32 * 3)}
