"""Reads a config's dataset and extra images, before a run has split them."""

import contextlib
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from robust_vit_jax.config.derived import configured_colours, extra_rows, image_values, uses_labels
from robust_vit_jax.data.dataset import RULES, Dataset, UnreadableImage
from robust_vit_jax.data.extra import Extra, load_extra
from robust_vit_jax.data.in_memory import Arrays
from robust_vit_jax.data.sources import load_dataset
from robust_vit_jax.data.splitting import TooFewImages, draw_test_set
from robust_vit_jax.data.subset import read_subset
from robust_vit_jax.data.table import Reading
from robust_vit_jax.data.upgrade import upgrade
from robust_vit_jax.errors import UserError
from robust_vit_jax.runs.run import Run
from robust_vit_jax.runtime.hosts import together
from robust_vit_jax.text import printable
from robust_vit_jax.threat import checked_threat


@dataclasses.dataclass(frozen=True)
class Source:
    """The images that a config names, and the entries of its `eval.subset`."""

    dataset: Dataset
    extra: Extra | None
    listed: dict[int, str] | None
    training: bool


def open_source(run: Run, *, training: bool, arrays: Arrays | None = None) -> Source:
    """Reads a run's source in every process."""
    trained, workdir = run.last_metadata(), str(run.folder)
    return together(lambda: read_source(run.config, training, arrays, trained, workdir))


def read_source(
    config: ConfigDict,
    training: bool = True,
    arrays: Arrays | None = None,
    trained: Mapping[str, Any] | None = None,
    workdir: str = "",
) -> Source:
    """Lists the images. `trained` is the metadata of any checkpoint in `workdir`.

    Without `training`, a dataset has its test set drawn only if that checkpoint was trained on it.
    """
    data = config.data
    listed = read_subset(config.eval.subset) if config.eval.subset else None
    reading = configured_reading(config)._replace(training=training, workdir=workdir)
    reading = reading._replace(labelled=uses_labels(config) or not training)
    dataset = None
    if trained and trained["data_rules"] < RULES:
        classes = tuple(trained["model"]["class_names"])
        dataset = _own(config, upgrade(data.name, data.dir, reading, classes), trained)
    if dataset is None:
        dataset = load_dataset(data.name, data.dir, data.split_seed, reading, arrays=arrays)
        _check_nothing_is_left_out(config, dataset.ignored)
    dimensions = image_values(config, dataset.channels)
    checked_threat(config.threat.norm, config.threat.eps, dimensions, "threat.eps")
    extra = None
    if data.extra_images and training:
        rows = extra_rows(config)
        extra = load_extra(data.extra_images, dataset, data.dir, rows, reading.colours)
        _check_nothing_is_left_out(config, extra.ignored)
    if trained and not training:
        dataset = _own(config, [dataset], trained) or dataset
    return Source(dataset, extra, listed, training)


def configured_reading(config: ConfigDict) -> Reading:
    data = config.data
    columns = data.label_column, data.split_column
    return Reading(data.layout, *columns, data.literal_labels, configured_colours(config))


def with_test_set(config: ConfigDict, dataset: Dataset) -> Dataset:
    if len(dataset.test):
        return dataset
    return draw_test_set(dataset, config.data.split_seed, config.data.split_by)


def _own(
    config: ConfigDict, datasets: Iterable[Dataset], trained: Mapping[str, Any]
) -> Dataset | None:
    """Returns the dataset that a checkpoint was trained on, if it is among these."""
    for dataset in datasets:
        with contextlib.suppress(TooFewImages, UnreadableImage):
            split = with_test_set(config, dataset)
            if split.fingerprint == trained["data_fingerprint"]:
                return split
    return None


def _check_nothing_is_left_out(config: ConfigDict, ignored: Sequence[str]) -> None:
    if ignored and not config.data.skip_files:
        raise UserError(
            f"Some files have no label, or cannot be used as images: {len(ignored):,}, such as "
            f"{', '.join(map(printable, ignored[:3]))}. Correct or remove them, or set "
            "data.skip_files=true to go on without them."
        )
