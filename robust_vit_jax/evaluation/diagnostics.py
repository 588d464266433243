"""The warnings of a report: attacks that are too weak, and signs of gradient masking."""

from collections.abc import Sequence

import numpy as np

from robust_vit_jax.attacks import gradient_masking
from robust_vit_jax.evaluation.attack_names import (
    ENSEMBLES,
    RADIUS_SEARCH,
    markdown_title,
    steps_of,
    title,
)
from robust_vit_jax.evaluation.evaluator import Evaluator
from robust_vit_jax.evaluation.results import Results
from robust_vit_jax.threat import Threat

AIMED = (
    "These attacks aimed at chosen classes, which is harder than causing any mistake. Their "
    "accuracies are therefore no measure of robustness: read the rate at which they succeeded."
)


def required_reach(reach: float, threat: Threat) -> str | None:
    """Returns the distance that PGD's steps must add up to, such as `2ε`, if `reach` is less."""
    radii = threat.geometry.pgd_reach
    if reach >= radii * threat.eps * (1 - 1e-6):
        return None
    return "ε" if radii == 1 else f"{radii}ε"


def weak_attack_warnings(evaluator: Evaluator, results: Results) -> list[str]:
    """Returns a warning for each attack whose settings overstate the robustness of any model."""
    threat, warnings = evaluator.threat, []
    for name in dict.fromkeys(name for name, _ in results.every_attack):
        if not (steps := steps_of(name)):
            continue
        reach = steps * evaluator.step_size
        if steps > 1 and evaluator.step_size > threat.eps > 0:
            warnings.append(
                f"{title(name)} takes steps of {evaluator.step_size:.3g}, longer than "
                f"ε = {threat.eps:.3g}, so it cannot settle and its accuracy may be too high. "
                "Lower the step size."
            )
        elif needed := required_reach(reach, threat):
            warnings.append(
                f"{title(name)} moves at most {reach:.3g}, less than {needed} for "
                f"ε = {threat.eps:.3g}, so its accuracy is too high. Raise the step size."
            )
    if "autoattack_fast" in results.outcomes:
        warnings.append(
            "AutoAttack (fast) is a short version for use during research. Its accuracy is not "
            "comparable with published numbers."
        )
    if RADIUS_SEARCH in evaluator.attacks and not results.searched:
        cause = "is randomised" if results.differentiable else "has no gradient"
        warnings.append(
            f"The model {cause}, so there was no search for the smallest radius that breaks each "
            "image. The radii are those of the attacks at ε."
        )
    if evaluator.source is not None:
        warnings.append(
            "These attacks were made on another model and transferred. An attacker who knows this "
            "model's weights can do far better, so these figures are no measure of its robustness."
        )
    return warnings


def masking_flags(evaluator: Evaluator, results: Results) -> dict[str, str]:
    """Returns the signs of gradient masking in the results, as a warning for each flag's name."""
    # In these cases the attacks differ in strength however good the gradient is.
    indirect = results.aimed or evaluator.source is not None
    compared = not (indirect or results.randomized or evaluator.threat.geometry.sparse)
    accuracy = {name: 100 * robust.mean() for name, robust in results.robust.items() if compared}
    # An average needs new randomness at each call, which under jit only a key can give.
    averaged = [stages[0].stage.averages for stages in results.outcomes.values()]
    handled = results.takes_key and (any(averaged) or not averaged)
    squashed = results.clean.probabilities and not results.repair.restores_logits
    flags = {
        "not_finite": _not_finite(results),
        "randomized": gradient_masking.RANDOMIZED if results.randomized and not handled else None,
        "batch_dependent": gradient_masking.BATCH_DEPENDENT if results.batch_dependent else None,
        "probabilities": gradient_masking.PROBABILITIES if squashed else None,
        "repaired": repairs(results) if results.repair else None,
        "no_gradient": None if results.differentiable else gradient_masking.NO_GRADIENT,
        "zero_gradients": _zero_gradients(results),
        "square": _square(results),
        "more_steps_are_weaker": _more_steps_are_weaker(accuracy),
        "pgd_is_far_weaker": _pgd_is_far_weaker(accuracy),
    }
    return {name: sentence for name, sentence in flags.items() if sentence}


def repairs(results: Results) -> str | None:
    """Returns the sentence on what masked the gradient and what was done, if anything was."""
    findings = results.repair.findings()
    if results.takes_key and any(stages[0].stage.averages for _, stages in results.every_attack):
        findings.append(("randomness", "averaged over samples"))
    return gradient_masking.repair_sentence(findings) if findings else None


def _not_finite(results: Results) -> str | None:
    counts = {"natural": int(np.sum(~results.clean.finite))}
    for name, stages in results.every_attack:
        counts[name] = counts.get(name) or sum(stage.not_finite for stage in stages)
    warnings = [
        f"{markdown_title(name)}: the logits or gradients of {count} images were NaN or infinite."
        for name, count in counts.items()
        if count
    ]
    return " ".join([*warnings, "Those images count as misclassified."]) if warnings else None


def _zero_gradients(results: Results) -> str | None:
    for outcome in (outcome for _, stages in results.every_attack for outcome in stages):
        name, count = title(outcome.stage.name), outcome.zero_gradients
        if warning := gradient_masking.zero_gradients(name, count, outcome.attacked):
            return warning
    return None


def _square(results: Results) -> str | None:
    """Warns if Square broke over 0.2% of the images after the gradient attacks failed on them."""
    count = len(results.clean.labels)
    for _, outcomes in results.every_attack:
        broken = sum(o.broken for o in outcomes[1:] if o.stage.name.endswith("square"))
        if broken > 0.002 * count:
            return (
                f"Square, which uses no gradient, broke {broken} of the {count} images after the "
                "gradient attacks had failed on them. The gradients may mislead, and an attack "
                "made for this model may do better still."
            )
    return None


def _pgd_names(names: Sequence[str]) -> list[str]:
    """Returns the PGD attacks among the names, from the fewest steps to the most."""
    pgds = [name for name in names if name.startswith("pgd") and steps_of(name)]
    return sorted(pgds, key=lambda name: steps_of(name) or 0)


def _more_steps_are_weaker(accuracy: dict[str, float]) -> str | None:
    names = _pgd_names(list(accuracy))
    if not names or accuracy[names[-1]] <= accuracy[names[0]] + 0.5:
        return None
    return (
        f"{title(names[-1])} is weaker than {title(names[0])} ({accuracy[names[-1]]:.1f}% against "
        f"{accuracy[names[0]]:.1f}%). More steps should never be, unless the gradients mislead."
    )


def _pgd_is_far_weaker(accuracy: dict[str, float]) -> str | None:
    names, ensembles = _pgd_names(list(accuracy)), [name for name in accuracy if name in ENSEMBLES]
    if not (names and ensembles):
        return None
    pgd, strongest = names[-1], min(ensembles, key=accuracy.__getitem__)
    if accuracy[pgd] <= accuracy[strongest] + 10:
        return None
    return (
        f"{title(pgd)} leaves {accuracy[pgd]:.1f}%, and {title(strongest)} only "
        f"{accuracy[strongest]:.1f}%. A gap of over 10 points suggests that the gradient of the "
        "cross-entropy is masked: quote the worst case, and not the PGD figures."
    )
