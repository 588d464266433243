"""Says in plain words whether a report shows a robust model and, if not, any known cause."""

import enum
import statistics
from collections.abc import Iterator

from robust_vit_jax.evaluation.attack_names import ENSEMBLES
from robust_vit_jax.evaluation.intervals import class_mean_interval
from robust_vit_jax.evaluation.report import Report, is_attacked
from robust_vit_jax.text import format_length
from robust_vit_jax.threat import NORMS

_STRONG_ATTACKS = set(ENSEMBLES) - {"autoattack_fast"}
# A radius says little unless it can change each value of a 16×16 patch by half a grey level.
_PATCH_VALUES, _HALF_A_LEVEL = 16 * 16 * 3, 0.5 / 255
_NEAR_CHANCE = (
    "It is near chance even without an attack, so check the labels and the preprocessing: the "
    "order of the classes, and the pixels' range, normalisation and channels."
)


class Finding(enum.Enum):
    """What a report shows. `verdict` words it for an expert, and answer.py for anyone."""

    UNTESTED = enum.auto()
    INDIRECT = enum.auto()
    UPPER_BOUND = enum.auto()
    ONE_CLASS = enum.auto()
    NEAR_CHANCE = enum.auto()
    NOT_ROBUST = enum.auto()
    TINY_RADIUS = enum.auto()
    UNCLEAR = enum.auto()
    DOUBTFUL = enum.auto()
    ROBUST = enum.auto()


def find(report: Report, values: int | None) -> Finding:
    """Compares the mean accuracy of the classes with guessing.

    No attack can lower the accuracy of a guess, so a robust model has to beat it. Over the classes,
    every guess has the same mean, however they differ in size. An image has that many `values`.
    """
    (mean, low, _), guess = class_mean(report), 100 / len(report["per_class"])
    near_chance, threat = is_near_chance(report), report["threat"]
    findings = {
        Finding.UNTESTED: not is_attacked(report),
        Finding.INDIRECT: "target_success" in report or "source" in report,
        Finding.UPPER_BOUND: "no_gradient" in report["flags"] and mean > guess and not near_chance,
        Finding.ONE_CLASS: len(report["per_class"]) == 1,
        Finding.NEAR_CHANCE: near_chance,
        Finding.NOT_ROBUST: mean <= guess + 1e-9,
        Finding.TINY_RADIUS: threat["eps"] < _least_radius(threat["norm"], values) * (1 - 1e-6),
        Finding.UNCLEAR: low <= guess,
        Finding.DOUBTFUL: report["flags"] or report.get("tested_training_images"),
    }
    return next((finding for finding, holds in findings.items() if holds), Finding.ROBUST)


def verdict(report: Report, values: int) -> str:
    """Returns a short paragraph on what `find` finds."""
    rows, (norm, eps) = report["per_class"], (report["threat"]["norm"], report["threat"]["eps"])
    natural, guess = report["accuracy"]["natural"], 100 / len(rows)
    baseline = f"Guessing would give {guess:.1f}%."
    if len({row["examples"] for row in rows}) > 1:
        mean, low, high = class_mean(report)
        baseline = (
            f"Averaged over the classes, which differ in size, it keeps {mean:.1f}% (95% interval "
            f"{low:.1f}–{high:.1f}), and guessing would give {guess:.1f}%."
        )
    images = f"of the {report['examples']:,} test images correctly"
    finding, doubt = find(report, values), [_NEAR_CHANCE] if is_near_chance(report) else []
    if finding is Finding.UNTESTED:
        untested = f"Robustness was not tested. It classifies {natural:.1f}% {images}."
        return " ".join([untested, baseline, *doubt])
    figures = (
        f"Under attack at {norm} ε = {format_length(eps)} it classifies "
        f"{report['worst_case']['accuracy']:.1f}% {images}, and {natural:.1f}% without."
    )
    if union := report.get("union"):
        figures += f" Under all of the threat models together, it keeps {union['accuracy']:.1f}%."
    if finding is Finding.INDIRECT:
        return f"Aimed or transferred attacks cannot show that a model is robust. {figures}"
    if finding is Finding.UPPER_BOUND:
        return f"Without a gradient, the attacks give only an upper bound on robustness. {figures}"
    if finding is Finding.ONE_CLASS:
        return f"The test images are of one class, so guessing it cannot be beaten. {figures}"
    figures += f" {baseline}"
    if finding in (Finding.NEAR_CHANCE, Finding.NOT_ROBUST):
        return " ".join(["The model is not robust.", figures, *doubt, *_causes(report)])
    if finding is Finding.TINY_RADIUS:
        return (
            f"This radius is too small to show that a model is robust. {figures} Pixels run from 0 "
            f"to 1, so check the units of ε: under {norm}, less than "
            f"{_least_radius(norm, values):.2g} hardly changes an 8-bit image."
        )
    if finding is Finding.UNCLEAR:
        more = "The lead over guessing is within the noise, so test on more images of each class."
        return " ".join(["The model is not clearly robust.", figures, more, *_causes(report)])
    if finding is Finding.DOUBTFUL:
        return f"The model seems robust, but see the warnings before you trust that. {figures}"
    if report["warnings"]:
        figures += " Read the warnings before you rely on that."
    if not ran_a_strong_attack(report):
        confirm = "Weak attacks flatter a model, so also run autoattack or autoattack_adaptive."
        return f"Under these attacks, the model is more robust than guessing. {figures} {confirm}"
    return f"The model is more robust than guessing. {figures}"


def ran_a_strong_attack(report: Report) -> bool:
    return not _STRONG_ATTACKS.isdisjoint(report["accuracy"])


def is_near_chance(report: Report) -> bool:
    """Checks whether the clean images are hardly better than guessed."""
    rows = report["per_class"]
    mean, guess = statistics.fmean(row["accuracy"]["natural"] for row in rows), 100 / len(rows)
    low, _ = class_mean_interval(mean, [row["examples"] for row in rows])
    # On a few images, the interval of a good model reaches down to guessing too.
    within_noise = low <= guess and mean < guess + (100 - guess) / 4
    return len(rows) > 1 and (within_noise or mean < guess + min(guess, 100 - guess) / 5)


def class_mean(report: Report) -> list[float]:
    """Returns the mean of the classes' worst cases, and the bounds of its interval."""
    rows, attacked = report["per_class"], is_attacked(report)
    mean = statistics.fmean(
        row["worst_case"] if attacked else row["accuracy"]["natural"] for row in rows
    )
    return [mean, *class_mean_interval(mean, [row["examples"] for row in rows])]


def _least_radius(norm: str, values: int | None) -> float:
    return _HALF_A_LEVEL * NORMS[norm].diameter(min(values or _PATCH_VALUES, _PATCH_VALUES))


def _causes(report: Report) -> Iterator[str]:
    """Yields each fact of the report that explains why the model does not beat guessing."""
    if not (training := report.get("training")):
        return
    if training["unfinished"]:
        yield "Its training is unfinished. Run the training command again to finish it."
    if is_near_chance(report):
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
