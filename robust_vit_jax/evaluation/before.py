"""Sets a hardened model beside the one that its training started from, on the same images."""

from collections.abc import Iterator

import numpy as np

from robust_vit_jax.evaluation import figures
from robust_vit_jax.evaluation.blocks import Block, Chart, Note, Table, shown_class
from robust_vit_jax.evaluation.curves import curve_of
from robust_vit_jax.evaluation.intervals import difference_interval, median_ratio
from robust_vit_jax.evaluation.report import Before, Change, Radii, Report
from robust_vit_jax.evaluation.results import Results
from robust_vit_jax.text import counted, format_levels

CURVE_FIGURE = "figures/accuracy_against_eps.png"
_MOST_CLASSES = 5


def summarize_before(report: Report, before: Results, after: Results) -> Before:
    """Returns the field `before`, given the earlier model's own report."""

    def gain(ours: np.ndarray, theirs: np.ndarray) -> Change:
        points = 100 * (int(ours.sum()) - int(theirs.sum())) / len(ours)
        return {"value": points, "interval": difference_interval(ours[None], theirs[None])}

    changes = {"natural": gain(after.clean.correct, before.clean.correct)}
    if after.outcomes:
        changes["worst_case"] = gain(after.worst_case(), before.worst_case())
    found: Before = {
        "accuracy": report["accuracy"],
        "worst_case": report["worst_case"],
        "per_class": report["per_class"],
        "curve": report["curve"],
        "changes": changes,
    }
    if "radii" in report:
        found["radii"] = report["radii"]
        if ratio := median_ratio(after.breaks().radii, before.breaks().radii):
            changes["median_radius"] = {"value": ratio[0], "interval": list(ratio[1:])}
    return found


def comparison(report: Report, illustrated: bool) -> Iterator[Block]:
    """Yields the figures of both models, their curves, and the classes that lost most."""
    before, after = report["before"], report["accuracy"]["natural"]
    changes, eps = before["changes"], format_levels(report["threat"]["eps"], "level")

    def row(title: str, old: float, new: float, change: Change) -> list[str]:
        points = "{:+.1f} points ({:+.1f} to {:+.1f})".format(change["value"], *change["interval"])
        return [title, f"{old:.1f}%", f"{new:.1f}%", points]

    rows = [row("Correct", before["accuracy"]["natural"], after, changes["natural"])]
    if "worst_case" in changes:
        old, new = before["worst_case"]["accuracy"], report["worst_case"]["accuracy"]
        rows.append(row(f"Under an attack of {eps}", old, new, changes["worst_case"]))
    if "radii" in before and "radii" in report:
        ratio, times = changes.get("median_radius"), "×{:.1f} ({:.1f} to {:.1f})"
        change = times.format(ratio["value"], *ratio["interval"]) if ratio else ""
        medians = _median(before["radii"]), _median(report["radii"])
        rows.append(["Median radius, in levels", *medians, change])
    yield f"“Before” is {_earlier_model(report)}. Both were tested on the same images."
    yield Table(["", "Before", "After", "Change (95% interval)"], rows, text_columns=1)
    if illustrated and (curve := curve_of(report)):
        chart = figures.draw_curve(report, curve, curve_of(_as_it_was(report)))
        yield Chart(CURVE_FIGURE, chart, "Accuracy against the radius, before and after")
        yield Note(
            "Each line is the share of the test images that stay correct when an attacker may make "
            "a change of that size. A grey level is one of the 255 steps from black to white."
        )
    yield from _losses(report)


def _earlier_model(report: Report) -> str:
    if (training := report.get("training")) and training.get("probe"):
        return "the pretrained backbone with a linear probe for these classes, and no defence"
    return "the model that training started from"


def _median(radii: Radii) -> str:
    return "unbroken" if radii["median"] is None else format_levels(radii["median"])


def _as_it_was(report: Report) -> Report:
    """Returns the report with the earlier model's curve."""
    before, earlier = report["before"], report.copy()
    earlier["curve"], earlier["worst_case"] = before["curve"], before["worst_case"]
    if "radii" in before:
        earlier["radii"] = before["radii"]
    return earlier


def _losses(report: Report) -> Iterator[Block]:
    pairs = zip(report["before"]["per_class"], report["per_class"], strict=True)
    natural = [(old["accuracy"]["natural"], new["accuracy"]["natural"], new) for old, new in pairs]
    losers = sorted((row for row in natural if row[1] < row[0]), key=lambda row: row[1] - row[0])
    if not losers:
        yield "No class lost accuracy on unchanged images."
        return
    count = counted(len(natural), "class", "classes")
    yield f"On unchanged images, {len(losers):,} of the {count} lost accuracy. These lost most."
    rows = [
        [shown_class(row["class"]), f"{row['examples']:,}", f"{old:.1f}%", f"{new:.1f}%"]
        for old, new, row in losers[:_MOST_CLASSES]
    ]
    yield Table(["Class", "Images", "Before", "After"], rows, text_columns=1)
