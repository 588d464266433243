"""Runs an evaluation and writes its outputs: the report, its figures and the adversarial images."""

import collections
import contextlib
import itertools
import math
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import cast

import jax
import numpy as np

from robust_vit_jax.attacks.inputs import Model
from robust_vit_jax.attacks.pytorch import TorchModel
from robust_vit_jax.evaluation import failures, figures, image_rows
from robust_vit_jax.evaluation.evaluator import PICTURED, Evaluator
from robust_vit_jax.evaluation.examples import Examples
from robust_vit_jax.evaluation.journal import Journal, open_journal, stage_key
from robust_vit_jax.evaluation.markdown import (
    CAPTIONS,
    CURVE_FIGURE,
    EXAMPLES_FIGURE,
    FAILURES,
    TRAINING_FIGURE,
    to_markdown,
)
from robust_vit_jax.evaluation.report import REPORT_JSON, REPORT_MARKDOWN, Origins, Report
from robust_vit_jax.evaluation.results import Results
from robust_vit_jax.evaluation.summary import class_name, summarize
from robust_vit_jax.evaluation.verdict import verdict
from robust_vit_jax.runtime.hosts import is_leader, on_leader, together
from robust_vit_jax.runtime.signals import deferred_signals
from robust_vit_jax.storage.files import Folder, to_json
from robust_vit_jax.storage.replacing import replacing_files

_ADVERSARIAL = "adversarial.npz"
_FAILURES_IN_A_REPORT = 20
# This maps each output to the ending that follows its number in earlier_reports/. report.json comes
# last, so that it never exists without the others.
_OUTPUTS = {
    **{figure: f".{figure}" for figure in CAPTIONS},
    FAILURES: ".csv",
    image_rows.IMAGES: ".images.csv",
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
    training: figures.TrainingCurves | None = None,
) -> Report:
    """Evaluates the model, and returns the report with those origins and warnings added.

    Without a folder, it writes nothing and cannot resume.
    """
    # Only the leader keeps its journal in the folder. The others' are in memory, and never read.
    local = folder.local if folder and is_leader() else None

    def upload() -> None:
        if folder and local:
            folder.upload(only_if_due=True)

    with contextlib.ExitStack() as stack:
        journal = together(lambda: stack.enter_context(open_journal(local, upload)))
        # A signal must not stop one process alone, because the others would wait for it.
        with deferred_signals() if jax.process_count() > 1 else contextlib.nullcontext():
            results = evaluator.run(model, examples, journal)
        report = summarize(evaluator, results, examples.class_names)
        report["warnings"] += warnings
        if isinstance(model, TorchModel) and model.has_16_bit_weights:
            report["warnings"].append(
                "The module has 16-bit weights, and a float32 copy of it does not run. Its "
                "verdicts are therefore not in float32, and rounding can blunt the attacks."
            )
        report = cast(Report, {**report, **(origins or {})})
        report["verdict"] = verdict(report, math.prod(examples.image_shape))
        if folder:
            if examples.name_of:
                failed = failures.failures(results, examples.name_of, examples.class_names)
                report["failures"] = list(itertools.islice(failed, _FAILURES_IN_A_REPORT))
            contents = report, results, examples, journal, evaluator.save_adversarial, training
            on_leader(lambda: _write(folder.local, *contents))
    return report


def _write(
    folder: Path,
    report: Report,
    results: Results,
    examples: Examples,
    journal: Journal,
    save_adversarial: bool,
    training: figures.TrainingCurves | None,
) -> None:
    """Writes the outputs, and sets aside those of an earlier, different report."""
    archive = f"{folder}/earlier_reports/"
    with replacing_files(folder, _OUTPUTS, archive, REPORT_JSON, _relink) as new:
        if pictures := _pictures(results, examples, journal):
            figures.draw_examples(pictures, new / EXAMPLES_FIGURE)
        if report["curve"]:
            figures.draw_curve(report, new / CURVE_FIGURE)
        if save_adversarial:
            _save_adversarial(new / _ADVERSARIAL, results, examples, journal)
        if training:
            figures.draw_training(training, new / TRAINING_FIGURE)
        if examples.name_of:
            failed = failures.failures(results, examples.name_of, examples.class_names)
            # Without the byte-order mark, Excel would not read the names as UTF-8.
            (new / FAILURES).write_bytes(failures.to_csv(failed).encode("utf-8-sig"))
        name_of = examples.name_of or (lambda position: str(examples.indices[position]))
        (new / image_rows.IMAGES).write_bytes(
            image_rows.to_csv(results, name_of, examples.class_names)
        )
        shown = [name for name in CAPTIONS if (new / name).exists()]
        (new / REPORT_MARKDOWN).write_bytes(to_markdown(report, shown).encode())
        (new / REPORT_JSON).write_bytes(to_json(report).encode())


def _relink(stem: str) -> None:
    """Points the links of an earlier report at its figures, which were set aside with it."""
    if (page := Path(f"{stem}.md")).exists():
        link = f"]({page.stem}.figures/".encode()
        page.write_bytes(page.read_bytes().replace(b"](figures/", link))


def _stage_names(results: Results) -> dict[str, str]:
    """Returns the name of each stage that counts in the worst case, by its key in the journal."""
    return {
        stage_key(outcome.stage, radius): outcome.stage.name
        for radius, _, outcomes in results.within()
        for outcome in outcomes
    }


def _pictures(results: Results, examples: Examples, journal: Journal) -> list[figures.Picture]:
    """Chooses the adversarial images for the figure of examples."""
    clean, stages, names = results.clean, list(_stage_names(results)), examples.class_names
    broken = np.flatnonzero(clean.correct & ~results.worst_case())
    # The classes take turns, since a test set is often sorted by class.
    turns: collections.Counter[int] = collections.Counter()
    ranked = []
    for index in broken.tolist():
        label = int(clean.labels[index])
        if turns[label] < PICTURED and journal.adversarial(stages, index):
            turns[label] += 1
            ranked.append((turns[label], index))
    kept = ((index, journal.adversarial(stages, index)) for _, index in sorted(ranked)[:PICTURED])
    selected = {index: row for index, row in kept if row}
    if not (selected and figures.can_show(examples.image_shape)):
        return []
    pictures = []
    for index, image in zip(selected, examples.images(np.array(list(selected))), strict=True):
        _, prediction, pixels = selected[index]
        titles = class_name(names, clean.predictions[index]), class_name(names, prediction)
        pictures.append(figures.Picture(image, pixels.reshape(image.shape), *titles))
    return pictures


def _save_adversarial(file: Path, results: Results, examples: Examples, journal: Journal) -> None:
    """Writes `adversarial.npz` as `np.savez` would, but an image at a time to save memory."""
    clean, stages, count = results.clean, _stage_names(results), len(examples.indices)
    predictions, attacks = clean.predictions.copy(), [""] * count
    header = {"descr": "<f4", "fortran_order": False, "shape": (count, *examples.image_shape)}
    with zipfile.ZipFile(file, "w") as archive:
        with archive.open("images.npy", "w", force_zip64=True) as member:
            np.lib.format.write_array_header_1_0(member, header)
            for index, image in enumerate(examples.images(np.arange(count))):
                if found := journal.adversarial(list(stages), index):
                    attacks[index], predictions[index], image = stages[found[0]], *found[1:]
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
