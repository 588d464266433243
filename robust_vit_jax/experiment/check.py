"""`--mode=check`: describes a run and its images, and draws one training batch."""

import os
import sys
from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict
from tabulate import tabulate

from robust_vit_jax.config.own_code import TRAINING_KEYS, evaluation_keys
from robust_vit_jax.data.loader import training_batches
from robust_vit_jax.data.survey import Survey, shared_images
from robust_vit_jax.errors import UserError
from robust_vit_jax.evaluation.figures import draw_batch
from robust_vit_jax.experiment.build_data import RunData, build_augmentation
from robust_vit_jax.experiment.describe import describe_run
from robust_vit_jax.experiment.image_checks import check_images
from robust_vit_jax.experiment.out_of_memory import explain_training_oom
from robust_vit_jax.experiment.start import find_start
from robust_vit_jax.experiment.surveys import survey_split, survey_training_images
from robust_vit_jax.experiment.user_code import NO_USER_CODE
from robust_vit_jax.models.classifier import Classifier
from robust_vit_jax.runs.run import open_run
from robust_vit_jax.runs.workdir import BATCH_FIGURE, Workdir
from robust_vit_jax.runtime.console import show
from robust_vit_jax.runtime.hosts import is_leader, on_leader
from robust_vit_jax.text import printable

_CLASSES_SHOWN = 30


def check_run(config: ConfigDict, workdir: str | os.PathLike[str]) -> str:
    """Runs all the checks of `train`, reads every image, and returns a description of the run."""
    user_code = NO_USER_CODE.with_files(config, [*TRAINING_KEYS, *evaluation_keys(config)])
    user_code.check_given(config)
    with open_run(config, workdir, "check") as run, explain_training_oom(config):
        config = run.config
        start = find_start(run, user_code)
        data, model = start.data, start.model
        surveys = survey_training_images(model, data)
        test = survey_split(model, data, data.test, "test")
        images = _describe_images(data, surveys | {"test": test})
        description = f"{describe_run(run, start, 'scratch')}\n\n{images}"
        try:
            check_images(run, start, surveys, test)
        except UserError:
            if is_leader():
                show(description, sys.stdout)
            raise
        on_leader(lambda: _save_batch_figure(config, data, model, run.folder))
        return f"{description}\n\nThe first batch: {run.folder}/{BATCH_FIGURE}"


def _describe_images(data: RunData, surveys: dict[str, Survey]) -> str:
    """Returns the size of each class, and lists of the images that the user should look at."""
    dataset, splits = data.dataset, data.shaping | {"test": data.test}
    surveys = {name: found for name, found in surveys.items() if len(splits[name])}
    counts = {
        name: np.bincount(found.labels, minlength=len(dataset.class_names))
        for name, found in surveys.items()
    }
    unreadable = [f"{e.name} ({e.reason})" for found in surveys.values() for e in found.unreadable]

    def name_of(split: str, index: int) -> str:
        name = splits[split].name
        return name(index) if name else f"image {index}"

    def duplicates(first: str, second: str) -> list[str]:
        pairs = shared_images(surveys[first], surveys[second])
        return [f"{name_of(second, copy)} = {name_of(first, original)}" for copy, original in pairs]

    training_splits = [name for name in surveys if name != "test"]
    leaked = [pair for name in training_splits for pair in duplicates(name, "test")]
    sections = [
        _class_table(dataset.class_names, counts),
        _imbalance(dataset.class_names, counts["train"]),
        _listed("Unreadable images", unreadable),
        _listed("Test images that are training images too", leaked),
        _listed("Ignored files", dataset.ignored, limit=20),
    ]
    for name, title in ("train", "training"), ("extra", "extra"):
        if name in surveys and "held out" in surveys and (twice := duplicates(name, "held out")):
            sections.insert(-1, _listed(f"Held-out images that are {title} images too", twice))
    if dark := [name_of(split, i) for split in surveys for i in surveys[split].dark.tolist()]:
        sections.append(_listed("Nearly black images", dark, limit=20))
    return "\n\n".join(sections)


def _save_batch_figure(
    config: ConfigDict, data: RunData, model: Classifier, workdir: Workdir
) -> None:
    ((pixels, labels),) = training_batches(
        data.train,
        build_augmentation(config, model),
        batch_size=config.batch_size,
        seed=config.seed,
        steps=range(1),
        extra=data.extra,
    )
    workdir.local.mkdir(parents=True, exist_ok=True)
    names = [data.dataset.class_names[label] for label in labels]
    draw_batch(pixels, names, workdir / BATCH_FIGURE)


def _class_table(names: Sequence[str], counts: dict[str, np.ndarray]) -> str:
    """Tabulates each split's images by class. Of many classes, only the extremes are shown."""
    shown = np.arange(len(names))
    if len(names) > _CLASSES_SHOWN:
        by_size = np.argsort(-counts["train"], kind="stable")
        shown = np.concatenate([by_size[: _CLASSES_SHOWN // 2], by_size[-_CLASSES_SHOWN // 2 :]])
    rows = [
        [str(label), *(f"{count[label]:,}" for count in counts.values()), printable(names[label])]
        for label in shown.tolist()
    ]
    if between := len(names) - len(shown):
        rows.insert(len(shown) // 2, ["…", *[""] * len(counts), f"{between:,} classes between"])
    totals = [f"{count.sum():,}" for count in counts.values()]
    return tabulate(
        [*rows, ["All", *totals, f"{len(names):,} classes"]],
        ["Label", *map(str.capitalize, counts), "Class"],
        "plain",
        disable_numparse=True,
        colalign=[*["right"] * (1 + len(counts)), "left"],
    )


def _imbalance(names: Sequence[str], counts: np.ndarray) -> str:
    largest = printable(names[int(counts.argmax())])
    smallest = printable(names[int(counts.argmin())])
    if not counts.min():
        return f"Imbalance: {smallest} has no image to train on."
    if counts.min() == counts.max():
        return "Imbalance: none."
    return (
        f"Imbalance: {largest} has {counts.max() / counts.min():.2f} times the training images of "
        f"{smallest}, and {counts.max() / counts.sum():.1%} of all."
    )


def _listed(title: str, items: Sequence[str], limit: int | None = None) -> str:
    lines = [f"{title}: {len(items):,}", *(f"  {printable(item)}" for item in items[:limit])]
    return "\n".join([*lines, "  …"] if len(lines) <= len(items) else lines)
