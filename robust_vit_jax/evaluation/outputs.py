"""Runs an evaluation and writes its outputs: the report, its figures and the adversarial images."""

import contextlib
import dataclasses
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
from robust_vit_jax.evaluation import failures, image_rows
from robust_vit_jax.evaluation.before import CURVE_FIGURE, summarize_before
from robust_vit_jax.evaluation.evaluator import Evaluator
from robust_vit_jax.evaluation.examples import Examples
from robust_vit_jax.evaluation.figures import TrainingCurves
from robust_vit_jax.evaluation.journal import Journal, open_journal, stage_key
from robust_vit_jax.evaluation.markdown import linked_figures, to_markdown
from robust_vit_jax.evaluation.notebook import ShownReport
from robust_vit_jax.evaluation.pictures import choose_pictures
from robust_vit_jax.evaluation.report import (
    REPORT_HTML,
    REPORT_JSON,
    REPORT_MARKDOWN,
    Origins,
    Report,
)
from robust_vit_jax.evaluation.results import Results
from robust_vit_jax.evaluation.sections import (
    EXAMPLES_FIGURE,
    TRAINING_FIGURE,
    Illustrations,
    sections,
)
from robust_vit_jax.evaluation.summary import summarize
from robust_vit_jax.evaluation.verdict import verdict
from robust_vit_jax.evaluation.webpage import to_page
from robust_vit_jax.runtime.console import log
from robust_vit_jax.runtime.hosts import is_leader, on_leader, together
from robust_vit_jax.runtime.signals import deferred_signals
from robust_vit_jax.storage.files import Folder, to_json
from robust_vit_jax.storage.replacing import replacing_files

_ADVERSARIAL, _BEFORE = "adversarial.npz", "before"
_FAILURES_IN_A_REPORT = 20
# This maps each output to the ending that follows its number in earlier_reports/. report.json comes
# last, so that it never exists without the others.
_OUTPUTS = {
    **{figure: f".{figure}" for figure in (TRAINING_FIGURE, CURVE_FIGURE, EXAMPLES_FIGURE)},
    failures.FAILURES: ".csv",
    image_rows.IMAGES: ".images.csv",
    _ADVERSARIAL: ".npz",
    REPORT_HTML: ".html",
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
    training: TrainingCurves | None = None,
    illustrated: bool = True,
    before: Model | None = None,
) -> Report:
    """Evaluates the model, and returns the report with those origins and warnings added.

    Without a folder, it writes nothing and cannot resume. The report is a `ShownReport`, which
    keeps some of the images if it is `illustrated`. The model `before` is evaluated for comparison.
    """
    # Only the leader keeps its journal in the folder. The others' are in memory, and never read.
    local = folder.local if folder and is_leader() else None

    def upload() -> None:
        if folder and local:
            folder.upload(only_if_due=True)

    def run(evaluator: Evaluator, model: Model, place: Path | None) -> tuple[Results, Journal]:
        journal = together(lambda: stack.enter_context(open_journal(place, upload)))
        # A signal must not stop one process alone, because the others would wait for it.
        with deferred_signals() if jax.process_count() > 1 else contextlib.nullcontext():
            return evaluator.run(model, examples, journal), journal

    with contextlib.ExitStack() as stack:
        results, journal = run(evaluator, model, local)
        report = summarize(evaluator, results, examples.class_names)
        if before is not None:
            log.info("Evaluating the model that training started from.")
            if folder:
                on_leader(lambda: (folder / _BEFORE).mkdir(exist_ok=True))
            plain = dataclasses.replace(evaluator, threats=(), save_adversarial=False)
            earlier, _ = run(plain, before, local and local / _BEFORE)
            its_own = summarize(plain, earlier, examples.class_names)
            report["before"] = summarize_before(its_own, earlier, results)
            report["warnings"] += [f"In the earlier model: {text}" for text in its_own["warnings"]]
        report["warnings"] += warnings
        if isinstance(model, TorchModel) and model.has_16_bit_weights:
            report["warnings"].append(
                "The module has 16-bit weights, and a float32 copy of it does not run. Its "
                "verdicts are therefore not in float32, and rounding can blunt the attacks."
            )
        report["image_shape"] = list(examples.image_shape)
        shown = ShownReport({**report, **(origins or {})})
        report = cast(Report, shown)
        report["verdict"] = verdict(report, math.prod(examples.image_shape))
        if illustrated:
            stages = list(_stage_names(results))
            pictures = together(lambda: choose_pictures(results, examples, journal, stages))
            shown.illustrations = Illustrations(pictures, training)
        if folder:
            if examples.name_of:
                failed = failures.failures(results, examples.name_of, examples.class_names)
                report["failures"] = list(itertools.islice(failed, _FAILURES_IN_A_REPORT))
            save = evaluator.save_adversarial
            contents = report, shown.illustrations, results, examples, journal, save
            on_leader(lambda: _write(folder.local, *contents))
    return report


def _write(
    folder: Path,
    report: Report,
    illustrations: Illustrations,
    results: Results,
    examples: Examples,
    journal: Journal,
    save_adversarial: bool,
) -> None:
    """Writes the outputs, and sets aside those of an earlier, different report."""
    archive = f"{folder}/earlier_reports/"
    with replacing_files(folder, _OUTPUTS, archive, REPORT_JSON, _relink) as new:
        if save_adversarial:
            _save_adversarial(new / _ADVERSARIAL, results, examples, journal)
        if examples.name_of:
            failed = failures.failures(results, examples.name_of, examples.class_names)
            # Without the byte-order mark, Excel would not read the names as UTF-8.
            (new / failures.FAILURES).write_bytes(failures.to_csv(failed).encode("utf-8-sig"))
        name_of = examples.name_of or (lambda position: str(examples.indices[position]))
        (new / image_rows.IMAGES).write_bytes(
            image_rows.to_csv(results, name_of, examples.class_names)
        )
        parts = sections(report, illustrations)
        for name, png in linked_figures(parts):
            (new / name).parent.mkdir(exist_ok=True)
            (new / name).write_bytes(png)
        (new / REPORT_HTML).write_bytes(to_page(parts).encode())
        (new / REPORT_MARKDOWN).write_bytes(to_markdown(parts).encode())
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
