"""Evaluates into a folder: the report, its figures and the adversarial images."""

import collections
import contextlib
import functools
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import cast

import jax
import numpy as np

from robust_vit_jax.attacks.inputs import Model
from robust_vit_jax.evaluation import figures
from robust_vit_jax.evaluation.evaluator import PICTURED, Evaluator, Examples, Results
from robust_vit_jax.evaluation.journal import Journal, open_journal, stage_key
from robust_vit_jax.evaluation.markdown import CURVE_FIGURE, EXAMPLES_FIGURE, to_markdown
from robust_vit_jax.evaluation.report import REPORT_JSON, REPORT_MARKDOWN, Origins, Report
from robust_vit_jax.evaluation.summary import class_name, summarize
from robust_vit_jax.models.classifier import Classifier
from robust_vit_jax.runtime.hosts import is_leader, on_leader, together
from robust_vit_jax.runtime.signals import deferred_signals
from robust_vit_jax.storage.files import Folder, to_json
from robust_vit_jax.storage.replacing import replacing_files

_ADVERSARIAL = "adversarial.npz"
# Each file, and what follows its number in earlier_reports/. report.json is last, so that it never
# stands without the rest.
_OUTPUTS = {
    CURVE_FIGURE: f".{CURVE_FIGURE}",
    EXAMPLES_FIGURE: f".{EXAMPLES_FIGURE}",
    _ADVERSARIAL: ".npz",
    REPORT_MARKDOWN: ".md",
    REPORT_JSON: ".json",
}


def evaluate_into(
    folder: Folder | None,
    evaluator: Evaluator,
    model: Model,
    examples: Examples,
    origins: Origins | None = None,
    warnings: Sequence[str] = (),
) -> Report:
    """Evaluates the model, and returns the report with those origins and warnings added.

    Without a folder, it writes nothing and cannot resume.
    """
    with contextlib.ExitStack() as stack:
        # The leader keeps the journal in the folder. Any other is in memory, and is never read.
        place = folder.local if folder and is_leader() else None
        upload = (
            functools.partial(folder.upload, only_if_due=True) if folder and place else lambda: None
        )
        journal = together(lambda: stack.enter_context(open_journal(place, upload)))
        # One process cannot stop by itself, with the others waiting for it.
        with deferred_signals() if jax.process_count() > 1 else contextlib.nullcontext():
            results = evaluator.run(model, examples, journal)
        report = summarize(evaluator, results, examples.class_names)
        report["warnings"] += warnings
        report["warnings"] += model.provenance.warnings if isinstance(model, Classifier) else []
        report = cast(Report, {**report, **(origins or {})})
        if folder:
            save = evaluator.save_adversarial
            on_leader(lambda: _write(folder.local, report, results, examples, journal, save))
    return report


def _write(
    folder: Path,
    report: Report,
    results: Results,
    examples: Examples,
    journal: Journal,
    save_adversarial: bool,
) -> None:
    with replacing_files(
        folder, _OUTPUTS, f"{folder}/earlier_reports/", REPORT_JSON, _relink
    ) as new:
        if pictures := _pictures(results, examples, journal):
            figures.draw_examples(pictures, new / EXAMPLES_FIGURE)
        if report["curve"]:
            figures.draw_curve(report, new / CURVE_FIGURE)
        if save_adversarial:
            _save_adversarial(new / _ADVERSARIAL, results, examples, journal)
        shown = [name for name in (CURVE_FIGURE, EXAMPLES_FIGURE) if (new / name).exists()]
        (new / REPORT_MARKDOWN).write_bytes(to_markdown(report, shown).encode())
        (new / REPORT_JSON).write_bytes(to_json(report).encode())


def _relink(place: str) -> None:
    """Points an earlier report at its own figures, which were set aside with it."""
    if (page := Path(f"{place}.md")).exists():
        page.write_bytes(
            page.read_bytes().replace(b"](figures/", f"]({page.stem}.figures/".encode())
        )


def _stage_names(results: Results) -> dict[str, str]:
    stages = (outcome.stage for outcomes in results.outcomes.values() for outcome in outcomes)
    return {stage_key(stage, results.eps): stage.name for stage in stages}


def _pictures(results: Results, examples: Examples, journal: Journal) -> list[figures.Picture]:
    clean, stages, names = results.clean, list(_stage_names(results)), examples.class_names
    broken = np.flatnonzero(clean.correct & ~np.logical_and.reduce(list(results.robust.values())))
    # The classes take turns, since a test set is often sorted by class.
    turns: collections.Counter[int] = collections.Counter()
    ranked = []
    for place in broken.tolist():
        if turns[label := int(clean.labels[place])] < PICTURED and journal.adversarial(
            stages, place
        ):
            turns[label] += 1
            ranked.append((turns[label], place))
    kept = ((place, journal.adversarial(stages, place)) for _, place in sorted(ranked)[:PICTURED])
    selected = {place: row for place, row in kept if row}
    if not (selected and figures.can_show(examples.image_shape)):
        return []
    return [
        figures.Picture(
            image,
            pixels.reshape(image.shape),
            class_name(names, clean.predictions[place]),
            class_name(names, prediction),
        )
        for (place, (_, prediction, pixels)), image in zip(
            selected.items(), examples.images(np.array(list(selected))), strict=True
        )
    ]


def _save_adversarial(file: Path, results: Results, examples: Examples, journal: Journal) -> None:
    """As np.savez would, but an image at a time."""
    clean, stages, count = results.clean, _stage_names(results), len(examples.indices)
    predictions, attacks = clean.predictions.copy(), [""] * count
    header = {"descr": "<f4", "fortran_order": False, "shape": (count, *examples.image_shape)}
    with zipfile.ZipFile(file, "w") as archive:
        with archive.open("images.npy", "w", force_zip64=True) as member:
            np.lib.format.write_array_header_1_0(member, header)
            for place, image in enumerate(examples.images(np.arange(count))):
                if found := clean.correct[place] and journal.adversarial(list(stages), place):
                    attacks[place], predictions[place], image = stages[found[0]], *found[1:]
                member.write(image.astype("<f4").tobytes())
        columns = {
            "labels": clean.labels,
            "predictions": predictions,
            "attacks": np.array(attacks),
            "indices": examples.indices,
        }
        for name, column in columns.items():
            with archive.open(f"{name}.npy", "w") as member:
                np.save(member, column)
