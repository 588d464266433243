"""Lays out a report as one list of sections: the answer first, and the field's own terms last."""

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from robust_vit_jax.evaluation import answer, details, figures
from robust_vit_jax.evaluation.before import CURVE_FIGURE, comparison
from robust_vit_jax.evaluation.blocks import (
    Block,
    Cautions,
    Chart,
    Gallery,
    Headline,
    Note,
    Section,
    Table,
    Tiles,
    shown_class,
)
from robust_vit_jax.evaluation.curves import curve_of
from robust_vit_jax.evaluation.pictures import Picture, as_example
from robust_vit_jax.evaluation.report import ClassResult, Report, is_attacked
from robust_vit_jax.text import (
    LEVELS,
    counted,
    format_levels,
    verbatim_path,
    without_folders,
)

EXAMPLES_FIGURE = "figures/examples.png"
TRAINING_FIGURE = "figures/training.png"
_MOST_CLASSES, _MOST_NAMES, _FEW_IN_A_CLASS = 100, 10, 10


class Illustrations(NamedTuple):
    """What a report's figures show that `report.json` does not hold."""

    pictures: Sequence[Picture] = ()
    training: figures.TrainingCurves | None = None


def sections(report: Report, shown: Illustrations | None = None) -> list[Section]:
    """Returns the sections that have anything to say. Without `shown`, they have no figures."""
    pictures, training = shown or Illustrations()
    warnings = [without_folders(warning) for warning in report["warnings"]]
    compared = "before" in report
    parts = {
        "Robustness report": _answer(report, pictures),
        "Warnings": [Cautions("", warnings)] if warnings else [],
        "Before and after": comparison(report, bool(shown)) if compared else [],
        "How accuracy falls as the change grows": _curve(report) if shown and not compared else [],
        "Classes, weakest first": _classes(report),
        "What the attack turns images into": _confusions(report),
        "Examples": _examples(report, pictures),
        "Training": _training(training),
        "Technical details": details.results(report),
        "Settings": [details.settings(report)],
        "Images that failed": details.failed_files(report),
    }
    return [Section(heading, found) for heading, part in parts.items() if (found := list(part))]


def _answer(report: Report, pictures: Sequence[Picture]) -> Iterator[Block]:
    if about := " ".join(_about(report, pictures)):
        yield Note(about)
    yield Headline(answer.headline(report))
    yield answer.account(report)
    if cautions := list(answer.cautions(report)):
        yield Cautions("Before you rely on these figures", cautions)
    yield Tiles(list(answer.tiles(report)))
    if is_attacked(report) or report["curve"]:
        yield Note(" ".join(_limits(report)))


def _about(report: Report, pictures: Sequence[Picture]) -> Iterator[str]:
    if "model" in report:
        model, data = report["model"], report["data"]
        images = verbatim_path(data["dir"] or data["name"])
        yield f"The model {verbatim_path(model['name'])} was tested on {images}."
    held = [f"{len(pictures)} of the test images"] if pictures else []
    if report.get("failures") or any(picture.file for picture in pictures):
        held.append("the names of test files")
    if held:
        yield f"This report holds {' and '.join(held)}, so mind whom you share it with."


def _limits(report: Report) -> Iterator[str]:
    yield "The figures under attack are upper bounds: a stronger attack could only lower them."
    shape = report.get("image_shape", [])
    size = f" of {shape[1]}×{shape[0]} pixels" if len(shape) == 3 else ""
    yield f"Changes are measured on the model's input{size}, after any resizing."
    if "radii" in report or report["threat"]["eps"] < 1 / LEVELS:
        yield "A change of less than one level to a pixel cannot be saved in an 8-bit image file."


def _curve(report: Report) -> Iterator[Block]:
    if curve := curve_of(report):
        yield (
            "The line is the share of the test images that stay correct when an attacker may make "
            "a change of that size. A grey level is one of the 255 steps of brightness from black "
            "to white."
        )
        yield Chart(CURVE_FIGURE, figures.draw_curve(report, curve), "Accuracy against the radius")


def _classes(report: Report) -> Iterator[Block]:
    rows, searched = report["per_class"], "radii" in report
    if lost := [row for row in rows if not row["accuracy"]["natural"]]:
        lost.sort(key=lambda row: -row["examples"])
        names = ", ".join(shown_class(row["class"]) for row in lost[:_MOST_NAMES])
        more = f" and {len(lost) - _MOST_NAMES:,} more" if len(lost) > _MOST_NAMES else ""
        yield (
            f"In {len(lost):,} of the {counted(len(rows), 'class', 'classes')}, no image is "
            f"correct even without an attack: {names}{more}."
        )
    kept = sorted((row for row in rows if row["accuracy"]["natural"]), key=_strength)
    if not kept:
        return
    columns = {
        "Images": [f"{row['examples']:,}" for row in kept],
        "Correct": [f"{row['accuracy']['natural']:.1f}%" for row in kept],
    }
    if is_attacked(report):
        columns["Under attack"] = [f"{row['worst_case']:.1f}%" for row in kept]
    # A column that is the same in every row takes fewer words as a sentence.
    same = {name: cells[0] for name, cells in columns.items() if len(set(cells)) == 1 < len(cells)}
    columns = {name: cells for name, cells in columns.items() if name not in same}
    sentences = [_in_every_class(same, bool(lost))] if same else []
    if searched:
        medians = (row["median_radius"] for row in kept)
        columns["Median radius"] = ["unbroken" if x is None else format_levels(x) for x in medians]
        sentences.append(
            "The median radius is the change, in grey levels, that breaks half of the images that "
            "were correct."
        )
    informative = columns.keys() - {"Images"}
    if informative and statistics.median(row["examples"] for row in kept) < _FEW_IN_A_CLASS:
        sentences.append("With so few images in a class, this order is largely chance.")
    if sentences:
        yield " ".join(sentences)
    if informative:
        cells = zip((shown_class(row["class"]) for row in kept), *columns.values(), strict=True)
        yield Table(["Class", *columns], list(map(list, cells))[:_MOST_CLASSES], text_columns=1)
        if len(kept) > _MOST_CLASSES:
            yield Note(f"These are {_MOST_CLASSES} of {len(kept):,}. `report.json` has them all.")


def _strength(row: ClassResult) -> tuple[float, ...]:
    return row.get("median_radius") or math.inf, row["worst_case"], row["accuracy"]["natural"]


def _in_every_class(same: dict[str, str], others: bool) -> str:
    phrases = {
        "Images": "the number of images is {}",
        "Correct": "accuracy without an attack is {}",
        "Under attack": "accuracy under attack is {}",
    }
    *first, last = (phrases[name].format(value) for name, value in same.items())
    facts = f"{', '.join(first)} and {last}" if first else last
    return f"In every {'other ' if others else ''}class, {facts}."


def _confusions(report: Report) -> Iterator[Block]:
    if not ((radii := report.get("radii")) and (confusions := radii["confusions"])):
        return
    rows = [
        [shown_class(row["class"]), shown_class(row["adversarial_class"])] for row in confusions
    ]
    if confusions[0]["count"] == 1:
        yield "No mistake occurred twice. These are the ones that took the smallest changes."
        yield Table(["True class", "Taken for"], rows, text_columns=2)
    else:
        yield "These are the commonest mistakes, after the smallest change that broke each image."
        rows = [[*names, f"{row['count']:,}"] for names, row in zip(rows, confusions, strict=True)]
        yield Table(["True class", "Taken for", "Images"], rows, text_columns=2)


def _examples(report: Report, pictures: Sequence[Picture]) -> Iterator[Block]:
    if pictures:
        yield "Each shows a test image, the attacker's change magnified, and the changed image."
        norm = report["threat"]["norm"]
        yield Gallery(EXAMPLES_FIGURE, [as_example(picture, norm) for picture in pictures])
        yield Note("These pictures are rounded for display, so they may not fool the model.")


def _training(curves: figures.TrainingCurves | None) -> Iterator[Block]:
    if curves:
        yield Chart(TRAINING_FIGURE, figures.draw_training(curves), "Accuracy during training")
