"""Evaluates into a folder: the report, its figures and the adversarial images."""

import collections
import contextlib
import functools
import itertools
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from robust_vit_jax.attacks.inputs import Model
from robust_vit_jax.classifier import Classifier
from robust_vit_jax.evaluation import figures
from robust_vit_jax.evaluation.evaluator import PICTURED, Evaluator, Examples, Results
from robust_vit_jax.evaluation.journal import Journal, open_journal
from robust_vit_jax.evaluation.report import CURVE_FIGURE, EXAMPLES_FIGURE, to_markdown
from robust_vit_jax.evaluation.summary import class_name, summarize
from robust_vit_jax.files import staging_folder, to_json
from robust_vit_jax.hosts import on_leader
from robust_vit_jax.interruption import deferred_signals
from robust_vit_jax.storage import Workdir

_ADVERSARIAL = "adversarial.npz"
# Each file, and what follows its number in earlier_reports/. report.json is last, so that it never
# stands without the rest.
_OUTPUTS = {
    CURVE_FIGURE: CURVE_FIGURE,
    EXAMPLES_FIGURE: EXAMPLES_FIGURE,
    _ADVERSARIAL: "npz",
    "report.md": "md",
    "report.json": "json",
}


def evaluate_into(
    folder: Workdir | None,
    evaluator: Evaluator,
    model: Model,
    examples: Examples,
    facts: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """The report, with `facts` added. Without a folder, it writes nothing and cannot resume."""
    with contextlib.ExitStack() as stack:
        journals = [stack.enter_context(open_journal(None))]

        def open_the_folders() -> None:
            if folder:
                upload = functools.partial(folder.upload, only_if_due=True)
                journals.append(stack.enter_context(open_journal(folder.local, upload)))

        on_leader(open_the_folders)
        journal = journals[-1]  # That of any other process is in memory, and never read.
        # One process cannot stop by itself, with the others waiting for it.
        with deferred_signals() if jax.process_count() > 1 else contextlib.nullcontext():
            results = evaluator.run(model, examples, journal)
        report = summarize(evaluator, results, examples.class_names)
        warnings = report["warnings"] + list((facts or {}).get("warnings", ()))
        warnings += model.provenance.warnings if isinstance(model, Classifier) else []
        report |= {**(facts or {}), "warnings": warnings}
        if folder:
            save = evaluator.save_adversarial
            on_leader(lambda: _write(folder.local, report, results, examples, journal, save))
    return report


def _write(
    folder: Path,
    report: dict[str, Any],
    results: Results,
    examples: Examples,
    journal: Journal,
    save_adversarial: bool,
) -> None:
    with staging_folder(folder, _OUTPUTS) as new:
        if pictures := _pictures(results, examples, journal):
            figures.draw_examples(pictures, new / EXAMPLES_FIGURE)
        if report["curve"]:
            figures.draw_curve(report, new / CURVE_FIGURE)
        if save_adversarial:
            _save_adversarial(new / _ADVERSARIAL, results, examples, journal)
        shown = [name for name in (CURVE_FIGURE, EXAMPLES_FIGURE) if (new / name).exists()]
        (new / "report.md").write_bytes(to_markdown(report, shown).encode())
        (new / "report.json").write_bytes(to_json(report).encode())
        _replace_outputs(new, folder)


def _stage_names(results: Results) -> dict[str, str]:
    return {stage.key: stage.name for stages in results.outcomes.values() for stage in stages}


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
    chosen = {place: row for place, row in kept if row}
    if not (chosen and figures.can_show(examples.image_shape)):
        return []
    return [
        figures.Picture(
            image,
            pixels.reshape(image.shape),
            class_name(names, clean.predictions[place]),
            class_name(names, prediction),
        )
        for (place, (_, prediction, pixels)), image in zip(
            chosen.items(), examples.images(np.array(list(chosen))), strict=True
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


def _replace_outputs(new: Path, folder: Path) -> None:
    """Moves an earlier report that differs, and all that belongs to it, to `earlier_reports/`."""
    old_report = folder / "report.json"
    old = [name for name in _OUTPUTS if (folder / name).exists()]
    same = old_report.exists() and old_report.read_bytes() == (new / "report.json").read_bytes()
    if old and not same:
        earlier = folder / "earlier_reports"
        number = next(n for n in itertools.count(1) if not any(earlier.glob(f"{n}.*")))
        for name in old:
            moved = _move(folder / name, earlier / f"{number}.{_OUTPUTS[name]}")
            if name == "report.md":
                text = moved.read_bytes().replace(b"](figures/", b"](%d.figures/" % number)
                moved.write_bytes(text)
    for name in _OUTPUTS:
        if (new / name).exists():
            _move(new / name, folder / name)


def _move(file: Path, target: Path) -> Path:
    target.parent.mkdir(parents=True, exist_ok=True)
    return file.replace(target)
