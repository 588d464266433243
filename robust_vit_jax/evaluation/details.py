"""The parts of a report that are for an expert: each attack's figures, and the settings."""

from collections.abc import Iterator

from robust_vit_jax.evaluation.attack_names import RADIUS_SEARCH, markdown_title, steps_of
from robust_vit_jax.evaluation.blocks import Block, Facts, Note, Table, shown_class
from robust_vit_jax.evaluation.failures import FAILURES
from robust_vit_jax.evaluation.report import (
    CheckpointFacts,
    Estimate,
    Report,
    ThreatFacts,
    is_attacked,
)
from robust_vit_jax.text import format_length, verbatim_path, without_folders


def results(report: Report) -> Iterator[Block]:
    """Yields the verdict, and the accuracy under each attack."""
    attacked, accuracy = is_attacked(report), report["accuracy"]
    yield report["verdict"]
    yield from accuracy_tables(report)
    meaning = (
        "An image is robust only if it is classified correctly both clean and attacked; in the "
        "worst case, under every attack."
        if attacked
        else "No attack was run for this table, so it says nothing of robustness."
    )
    if {"autoattack_adaptive", RADIUS_SEARCH} & set(accuracy) and "autoattack" not in accuracy:
        meaning += " Published figures are for the standard AutoAttack, which is `autoattack`."
    if attacked and report["threat"]["eps"] and not report["flags"]:
        meaning += " These attacks showed no sign of a masked gradient."
    yield Note(meaning)
    if success := report.get("target_success"):
        yield _one_row(success, "Images classified as their target, in percent")
    for name, stages in report["stages"].items():
        yield _one_row(stages, f"{markdown_title(name)}, after each stage")
    if report["curve"]:
        yield _by_radius(report)
    if passes := report["passes"]:
        rows = [
            [
                markdown_title(name),
                *([f"{n:,}" for n in counts.values()] if counts else ["unknown"] * 2),
            ]
            for name, counts in passes.items()
        ]
        header = ["Attack", "Forward", "Backward"]
        yield Table(header, rows, 1, "Passes of one image through the model")


def accuracy_tables(report: Report) -> list[Table]:
    """Returns a table of the accuracies, above their intervals, and one of any further threats."""
    accuracy, intervals = report["accuracy"], report["intervals"]
    if is_attacked(report):
        accuracy = {"worst_case": report["worst_case"]["accuracy"], **accuracy}
        intervals = {"worst_case": report["worst_case"]["interval"], **intervals}
    first = _one_row(accuracy, "Accuracy in percent, over its 95% interval")
    first.rows.append([f"{low:.1f}–{high:.1f}" for low, high in intervals.values()])
    return [first, _by_threat(report)] if "union" in report else [first]


def _one_row(percentages: dict[str, float], caption: str) -> Table:
    cells = [f"{value:.2f}" for value in percentages.values()]
    return Table(list(map(markdown_title, percentages)), [cells], caption=caption)


def _by_threat(report: Report) -> Table:
    names = [name for name in report["accuracy"] if name != "natural"]

    def row(heading: str, worst: Estimate, accuracy: dict[str, float]) -> list[str]:
        by_attack = (f"{accuracy[name]:.2f}" if name in accuracy else "" for name in names)
        interval = "{:.1f}–{:.1f}".format(*worst["interval"])
        return [heading, f"{worst['accuracy']:.2f}", interval, *by_attack]

    rows = [
        row(_threat(report["threat"]), report["worst_case"], report["accuracy"]),
        *(row(_threat(each), each["worst_case"], each["accuracy"]) for each in report["threats"]),
        row("Union", report["union"], {}),
    ]
    header = ["Threat", "Worst case", "95% interval", *map(markdown_title, names)]
    return Table(header, rows, 1, "Under each threat model")


def _by_radius(report: Report) -> Table:
    curve = report["curve"]
    points = [{"worst_case": point["accuracy"], **point["attacks"]} for point in curve]
    rows = [
        [markdown_title(name), *(f"{point[name]:.2f}" for point in points)] for name in points[0]
    ]
    caption = "Accuracy against ε"
    if "autoattack_fast" in points[0]:
        caption += " (the fast version is not comparable with published numbers)"
    return Table(["ε", *(format_length(point["eps"]) for point in curve)], rows, 1, caption)


def _threat(threat: ThreatFacts) -> str:
    return f"{threat['norm']}, ε = {format_length(threat['eps'])}"


def describe_checkpoint(checkpoint: CheckpointFacts) -> str:
    """Returns a phrase that says which weights were evaluated."""
    if checkpoint["kind"] == "pretrained":
        return "the pretrained weights, without training"
    text = f"{checkpoint['kind']}, after epoch {checkpoint['epoch']} (step {checkpoint['step']})"
    if checkpoint["kind"] == "best":
        text += ", chosen by PGD-10 accuracy on held-out training images"
    return text


def settings(report: Report) -> Facts:
    """Returns the model, the data and the attacks' settings, as far as they are known."""
    facts = _origins(report) if "checkpoint" in report else {}
    facts.setdefault("Test images", f"{report['examples']:,}")
    if is_attacked(report):
        facts["Threat"] = _threat(report["threat"])
        facts["Precision of the attacks"] = report["precision"]
    if "source" in report:
        facts["Attacks made on"] = verbatim_path(report["source"])
    if any(map(steps_of, report["accuracy"])):
        facts["Step of PGD and CW"] = format_length(report["step_size"])
    facts["Seed"] = str(report["seed"])
    facts["Versions"] = ", ".join(f"{name} {value}" for name, value in report["versions"].items())
    return Facts({label: fact for label, fact in facts.items() if fact})


def _origins(report: Report) -> dict[str, str]:
    model, data, training = report["model"], report["data"], report.get("training")
    size = f", {model['parameters']:,} parameters" if model["parameters"] else ""
    place = " in ".join(verbatim_path(text) for text in (data["name"], data["dir"]) if text)
    listed = f", listed in {verbatim_path(data['subset'])}" if data["subset"] else ""
    normalization = "; ".join(
        f"{name} {', '.join(f'{value:.4g}' for value in values)}"
        for name, values in model.get("normalization", {}).items()
    )
    return {
        "Model": verbatim_path(model["name"]) + size,
        "Digest of the model": model["digest"],
        "Checkpoint": describe_checkpoint(report["checkpoint"]),
        "Pretrained weights": model["pretrained"] and verbatim_path(model["pretrained"]),
        "Training method": report.get("method") or "",
        "Training precision": ", ".join(training["precisions"]) if training else "",
        "Data": place + (", with extra training images" if data["extra_images"] else ""),
        "Preprocessing": without_folders(data["preprocessing"]),
        "Normalisation": normalization,
        "Test images": f"{report['examples']:,} of {data['test_examples']:,}{listed}",
    }


def failed_files(report: Report) -> Iterator[Block]:
    """Yields the table of the first images that are not robust."""
    if not (failures := report.get("failures")):
        return
    rows = [
        [
            verbatim_path(row["file"]),
            f"{shown_class(row['class'])}, "
            + (
                f"broken by {markdown_title(row['attack'])}"
                if row["attack"]
                else f"taken for {shown_class(row['prediction'])} unattacked"
            ),
        ]
        for row in failures
    ]
    yield f"`{FAILURES}` lists them all. If many are wrong without any attack, check their labels."
    yield Table(["File", "Class and failure"], rows, text_columns=2)
