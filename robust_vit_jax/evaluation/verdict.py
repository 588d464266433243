"""Says in plain words whether a report shows a robust model and, if not, any known cause."""

import statistics
from collections.abc import Iterator

from robust_vit_jax.evaluation.intervals import class_mean_interval
from robust_vit_jax.evaluation.report import Report
from robust_vit_jax.text import format_length
from robust_vit_jax.threat import NORMS

_STRONG_ATTACKS = {
    "autoattack",
    "autoattack_adaptive",
    "autoattack_plus",
    "autoattack_rand",
    "radius",
}
# A radius says little unless it can change each value of a 16×16 patch by half a grey level.
_PATCH_VALUES, _HALF_A_LEVEL = 16 * 16 * 3, 0.5 / 255


def verdict(report: Report, values: int) -> str:
    """Returns a short paragraph that compares the mean accuracy of the classes with guessing.

    No attack can lower the accuracy of a guess, so a robust model has to beat it. Over the classes,
    every guess has the same mean, however they differ in size. An image has that many `values`.
    """
    rows, (norm, eps) = report["per_class"], (report["threat"]["norm"], report["threat"]["eps"])
    natural, attacked = report["accuracy"]["natural"], len(report["accuracy"]) > 1
    counts, guess = [row["examples"] for row in rows], 100 / len(rows)
    mean = statistics.fmean(
        row["worst_case"] if attacked else row["accuracy"]["natural"] for row in rows
    )
    low, high = class_mean_interval(mean, counts)
    baseline = f"Guessing would give {guess:.1f}%."
    if len(set(counts)) > 1:
        baseline = (
            f"Averaged over the classes, which differ in size, it keeps {mean:.1f}% (95% interval "
            f"{low:.1f}–{high:.1f}), and guessing would give {guess:.1f}%."
        )
    images = f"of the {report['examples']:,} test images correctly"
    doubt = _near_chance(report)
    if not attacked:
        untested = f"Robustness was not tested. It classifies {natural:.1f}% {images}."
        return " ".join([untested, baseline, *doubt])
    figures = (
        f"Under attack at {norm} ε = {format_length(eps)} it classifies "
        f"{report['worst_case']['accuracy']:.1f}% {images}, and {natural:.1f}% without."
    )
    if union := report.get("union"):
        figures += f" Under all of the threat models together, it keeps {union['accuracy']:.1f}%."
    if "target_success" in report or "source" in report:
        return f"Aimed or transferred attacks cannot show that a model is robust. {figures}"
    if "no_gradient" in report["flags"] and mean > guess and not doubt:
        return f"Without a gradient, the attacks give only an upper bound on robustness. {figures}"
    if len(rows) == 1:
        return f"The test images are of one class, so guessing it cannot be beaten. {figures}"
    figures += f" {baseline}"
    if doubt or mean <= guess + 1e-9:
        return " ".join(["The model is not robust.", figures, *doubt, *_causes(report)])
    least = _HALF_A_LEVEL * NORMS[norm].diameter(min(values, _PATCH_VALUES))
    if eps < least * (1 - 1e-6):
        return (
            f"This radius is too small to show that a model is robust. {figures} Pixels run from 0 "
            f"to 1, so check the units of ε: under {norm}, less than {least:.2g} hardly changes an "
            "8-bit image."
        )
    if low <= guess:
        more = "The lead over guessing is within the noise, so test on more images of each class."
        return " ".join(["The model is not clearly robust.", figures, more, *_causes(report)])
    if report["flags"] or report.get("tested_training_images"):
        return f"The model seems robust, but see the warnings before you trust that. {figures}"
    if report["warnings"]:
        figures += " Read the warnings before you rely on that."
    if _STRONG_ATTACKS.isdisjoint(report["accuracy"]):
        confirm = "Weak attacks flatter a model, so also run autoattack or autoattack_adaptive."
        return f"Under these attacks, the model is more robust than guessing. {figures} {confirm}"
    return f"The model is more robust than guessing. {figures}"


def _near_chance(report: Report) -> list[str]:
    """Returns a sentence on what to check, if the clean images are hardly better than guessed."""
    rows = report["per_class"]
    mean, guess = statistics.fmean(row["accuracy"]["natural"] for row in rows), 100 / len(rows)
    low, _ = class_mean_interval(mean, [row["examples"] for row in rows])
    # On a few images, the interval of a good model reaches down to guessing too.
    within_noise = low <= guess and mean < guess + (100 - guess) / 4
    if len(rows) == 1 or not (within_noise or mean < guess + min(guess, 100 - guess) / 5):
        return []
    return [
        "It is near chance even without an attack, so check the labels and the preprocessing: the "
        "order of the classes, and the pixels' range, normalisation and channels."
    ]


def _causes(report: Report) -> Iterator[str]:
    """Yields each fact of the report that explains why the model does not beat guessing."""
    if not (training := report.get("training")):
        return
    if training["unfinished"]:
        yield "Its training is unfinished. Run the training command again to finish it."
    if _near_chance(report):
        yield "If the data is right, its training has failed or was too short."
        return
    trained, tested = training["threat"], report["threat"]
    if str(report["method"]).startswith("natural"):
        yield "It was trained without an attack. Train it with method=at."
    elif trained["norm"] != tested["norm"] or trained["eps"] < tested["eps"]:
        yield (
            f"It was trained against {trained['norm']} ε = {format_length(trained['eps'])}. Train "
            "it against the threat that you test."
        )
