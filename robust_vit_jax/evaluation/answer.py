"""Says what an evaluation found, and what to beware of, in words that anyone can follow."""

import math
import textwrap
from collections.abc import Iterator

from robust_vit_jax.evaluation.blocks import Tile
from robust_vit_jax.evaluation.report import Budget, Report, is_attacked
from robust_vit_jax.evaluation.verdict import (
    Finding,
    class_mean,
    find,
    is_near_chance,
    ran_a_strong_attack,
)
from robust_vit_jax.text import counted, format_levels

_FEW_IMAGES = 100
_HEADLINES = {
    Finding.UNTESTED: "These figures are without an attack, so robustness is unknown.",
    Finding.INDIRECT: "These attacks cannot show whether the model is robust.",
    Finding.UPPER_BOUND: "Only a weak attack could run, so the model may be far less robust.",
    Finding.ONE_CLASS: "Images of a single class cannot show whether the model is robust.",
    Finding.NEAR_CHANCE: "The model is hardly better than guessing, even without an attack.",
    Finding.NOT_ROBUST: "The model is not robust: under attack, it does no better than guessing.",
    Finding.TINY_RADIUS: "The change that was tested is too small to show robustness.",
    Finding.UNCLEAR: "The model is not clearly robust: under attack, it may be no better than "
    "guessing.",
    Finding.DOUBTFUL: "The model seems robust, but there is reason to doubt that.",
    Finding.ROBUST: "Under attack, the model still does better than guessing.",
}
_CHANGES = {
    "linf": "changing each pixel by at most {} of its 255 brightness levels",
    "l2": "making a change with an overall length of at most {} brightness levels",
    "l1": "making changes that add up to at most {} brightness levels over the whole image",
}


def plain_answer(report: Report) -> str:
    """Returns the answer and its cautions as text for a terminal."""
    lines = [textwrap.fill(f"{headline(report)} {account(report)}", 100)]
    lines += [textwrap.fill(f"- {text}", 100, subsequent_indent="  ") for text in cautions(report)]
    return "\n".join(lines)


def headline(report: Report) -> str:
    finding = _finding(report)
    gain = report["before"]["changes"].get("median_radius") if "before" in report else None
    if finding is Finding.NOT_ROBUST and gain and gain["interval"][0] > 1:
        return (
            f"The model now withstands changes {gain['value']:.1f} times as large as before, but "
            "it is not robust at the size that was tested."
        )
    return _HEADLINES[finding] if finding else "This report is too old to have a verdict."


def account(report: Report) -> str:
    """Returns a paragraph with the main figures."""
    count, natural = report["examples"], report["accuracy"]["natural"]

    def correct(percent: float) -> str:
        hits = round(percent * count / 100)
        return f"{hits:,} correct ({percent:.1f}%)" if hits else "none correct"

    sentences = [f"Of {counted(count, 'test image')}, the model gets {correct(natural)}."]
    if not (is_attacked(report) and natural):
        return sentences[0]
    eps, left = report["threat"]["eps"], correct(report["worst_case"]["accuracy"])
    if median := _median(report):
        sentences += [
            f"An attacker can make it misread half of those by {_change(report, median)}.",
            f"An attack of {format_levels(eps, 'level')}, the size that was tested, leaves {left}.",
        ]
    else:
        sentences.append(f"An attacker who is limited to {_change(report, eps)} leaves {left}.")
        if "radii" in report:
            sentences.append("At least half of the correct images withstood every change tried.")
    if before := report.get("before"):
        sentences.append(
            f"Before it was hardened, the model got {correct(before['accuracy']['natural'])}, and "
            f"that attack left {correct(before['worst_case']['accuracy'])}."
        )
    if report["worst_case"]["accuracy"] and len(report["per_class"]) > 1:
        sentences.append(_guessing(report))
    sentences += _budget(report)
    if union := report.get("union"):
        others = counted(len(report["threats"]), "other kind of change", "other kinds of change")
        sentences.append(
            f"An attacker who may also use {others} leaves {correct(union['accuracy'])}."
        )
    if success := report.get("target_success"):
        rate = max(success.values())
        sentences.append(f"The attacker's chosen answer came out for {rate:.1f}% of images.")
    return " ".join(sentences)


def _budget(report: Report) -> Iterator[str]:
    """Says how `max_drop` chose the model, and at which radius it holds if not at ε."""
    if not (budget := _budget_of(report)):
        return
    yield (
        f"It may lose {budget['points']:g} points of accuracy, so it was chosen on "
        f"{counted(budget['images'], 'held-out image')}, of which it gets {budget['after']:.1f}% "
        f"correct in place of {budget['before']:.1f}%."
    )
    median = _median(report)
    if budget["share"] < 1 and median and median < report["threat"]["eps"]:
        yield (
            f"That allowed only {budget['share']:.0%} of the hardening. Half of the correct images "
            f"hold up to {format_levels(median, 'level')}, so rely on it for no more than that."
        )


def _budget_of(report: Report) -> Budget | None:
    return training.get("budget") if (training := report.get("training")) else None


def _guessing(report: Report) -> str:
    """Gives the two figures that the headline compares, since large classes can hide small ones."""
    (mean, _, _), guess = class_mean(report), 100 / len(report["per_class"])
    if abs(mean - report["worst_case"]["accuracy"]) < 5:
        return f"Guessing would give {guess:.1f}%."
    return f"With every class counted equally that is {mean:.1f}%, and guessing gives {guess:.1f}%."


def _median(report: Report) -> float | None:
    return report["radii"]["median"] if "radii" in report else None


def _change(report: Report, radius: float) -> str:
    norm = report["threat"]["norm"]
    words = _CHANGES.get(norm, "making a change of at most {} brightness levels")
    words = words.format(format_levels(radius))
    if norm == "l2" and (shape := report.get("image_shape")):
        each = format_levels(radius / math.sqrt(math.prod(shape)))
        words += f" (as much as {each} of 255 in every pixel)"
    return words


def tiles(report: Report) -> Iterator[Tile]:
    """Yields the headline figures."""

    def share(accuracy: float, interval: list[float], label: str) -> Tile:
        return Tile(f"{accuracy:.1f}%", label, "{:.1f}–{:.1f}%".format(*interval))

    yield share(
        report["accuracy"]["natural"], report["intervals"]["natural"], "correct without an attack"
    )
    if median := _median(report):
        low, high = report["radii"]["interval"]
        bounds = format_levels(low or 0) + (f"–{format_levels(high)}" if high else " or more")
        yield Tile(format_levels(median, "level"), "of change break half of those", bounds)
    if is_attacked(report):
        size = format_levels(report["threat"]["eps"], "level")
        yield share(**report["worst_case"], label=f"correct under an attack of {size}")
    if union := report.get("union"):
        yield share(**union, label="correct under all the kinds of change tested")


def cautions(report: Report) -> Iterator[str]:
    """Yields each reason to doubt the figures."""
    finding, flags = _finding(report), set(report["flags"])
    if finding and is_near_chance(report):
        yield (
            "So near to guessing, the model may be poorly trained, or may have been given the "
            "wrong labels or wrongly prepared images."
        )
    if (training := report.get("training")) and training["unfinished"]:
        yield "The model's training is unfinished."
    if (budget := _budget_of(report)) and not budget["met"]:
        yield (
            f"No hardened model was within {budget['points']:g} points on the held-out images. "
            "This is the one that came nearest."
        )
    if budget and budget["share"] < 1 and _knew_the_held_out_images(report, budget):
        yield (
            "The earlier model did far better on the held-out images than on the test images, so "
            "it was probably trained on them, and the limit on the loss was too strict. For more "
            "robustness, raise that limit, or add a validation split beside the test split, of "
            "images that are new to it."
        )
    if count := report.get("tested_training_images"):
        yield f"The model had seen {count:,} of the test images before, which flatters it."
    if "target_success" in report:
        yield "The attacks aimed at chosen answers. Causing any mistake at all is easier."
    if "source" in report:
        yield "The attacks were made on another model. An attacker who has this one can do better."
    if "no_gradient" in flags:
        yield (
            "The attack could see only the model's outputs, so its accuracy under attack is only "
            "an upper bound."
        )
    if flags - {"no_gradient", "unchecked"}:
        yield (
            "Something in the model hinders the usual attacks (a masked gradient). That can make "
            "it look more robust than it is."
        )
    if finding is Finding.TINY_RADIUS:
        yield "A change of that size hardly alters an image. Check the units in which it was given."
    resisted = finding in (Finding.UNCLEAR, Finding.DOUBTFUL, Finding.ROBUST)
    if resisted and not ran_a_strong_attack(report):
        yield "None of the strongest attacks was run, and weak attacks flatter a model."
    if finding is Finding.UNCLEAR:
        yield "Its lead over guessing could be luck. Test on more images of each class."
    elif report["examples"] < _FEW_IMAGES:
        yield f"With only {counted(report['examples'], 'test image')}, the figures are rough."
    if count := len(report["warnings"]):
        yield f"The evaluation gave {counted(count, 'warning')}, which an engineer should read."


def _knew_the_held_out_images(report: Report, budget: Budget) -> bool:
    probe = (training := report.get("training")) and training.get("probe")
    if probe or "before" not in report or budget["before"] < 97:
        return False
    return budget["before"] > report["before"]["accuracy"]["natural"] + 5


def _finding(report: Report) -> Finding | None:
    if not report["per_class"]:  # The first reports had none, and the verdict needs them.
        return None
    shape = report.get("image_shape")
    return find(report, math.prod(shape) if shape else None)
