"""Builds a config's data: its splits, and the stream of augmented training batches."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, cast

import numpy as np
from ml_collections import ConfigDict

from robust_vit_jax.config.derived import (
    has_budget,
    held_out_count,
    steps_per_epoch,
    uses_labels,
)
from robust_vit_jax.config.resolve import flatten
from robust_vit_jax.data.dataset import USER_DATASETS, Dataset, Split
from robust_vit_jax.data.extra import Extra
from robust_vit_jax.data.grey import in_channels, in_grey
from robust_vit_jax.data.labels import find_classes
from robust_vit_jax.data.loader import Batches, UnreadableLog, count_workers, training_batches
from robust_vit_jax.data.photos import ModelInput, keeping_photos
from robust_vit_jax.data.splitting import hold_out_by_content, with_every_class
from robust_vit_jax.data.subset import select
from robust_vit_jax.data.survey import survey
from robust_vit_jax.data.transforms import Augmentation
from robust_vit_jax.errors import UserError
from robust_vit_jax.experiment.build_source import Source, read_source, with_test_set
from robust_vit_jax.experiment.takes_images import TakesImages
from robust_vit_jax.models.classifier import Classifier
from robust_vit_jax.runs.run import Run
from robust_vit_jax.runtime.devices import from_local_rows, local_rows, make_mesh
from robust_vit_jax.runtime.hosts import gather, on_leader, together
from robust_vit_jax.text import printable


@dataclasses.dataclass(frozen=True)
class RunData:
    """The splits of a run's data. `test_subset` applies `eval.subset` and `eval.limit`.

    `scores_epochs` says whether the held-out images choose the best checkpoint.
    """

    dataset: Dataset
    train: Split
    holdout: Split
    extra: Extra | None
    steps_per_epoch: int
    test_subset: Callable[[Split], Split]
    scores_epochs: bool

    @functools.cached_property
    def test(self) -> Split:
        return self.test_subset(self.dataset.test)

    @property
    def shaping(self) -> dict[str, Split]:
        """The images that shape the model. Held-out images do, by choosing the checkpoint."""
        extra = {"extra": self.extra.split} if self.extra else {}
        return {"train": self.train, "held out": self.holdout, **extra}

    @property
    def in_bucket(self) -> bool:
        return self.dataset.medium == "bucket"

    @property
    def extra_fingerprint(self) -> str | None:
        return self.extra.fingerprint if self.extra else None

    @property
    def chance(self) -> float:
        """The accuracy, in percent, of always predicting the commonest training class.

        If the labels are not known in advance, the classes are taken to be balanced.
        """
        if self.train.labels is None:
            return 100 / len(self.dataset.class_names)
        counts = np.bincount(self.train.labels[self.train.indices])
        return float(100 * counts.max() / len(self.train))


def open_data(run: Run, source: Source, model: Classifier | None = None) -> RunData:
    """Splits the data in every process, and checks that all have the same data and config."""
    data = together(lambda: split_source(run.config, source, model))
    images = {"data.dir": data.dataset.fingerprint, "test": len(data.dataset.test)}
    local = {"data.workers": None, "data.extra_images": data.extra_fingerprint}
    first, *others = gather(flatten(run.config) | images | local)
    for key in (key for other in others for key in first if other.get(key) != first[key]):
        what = "images" if key in images else key
        raise UserError(f"The hosts differ in their {what}. Give all the same command and data.")
    return data


def build_data(config: ConfigDict, **options: Any) -> RunData:
    """Reads and splits a config's data in this process alone. The options are `read_source`'s."""
    return split_source(config, read_source(config, **options))


def split_source(config: ConfigDict, source: Source, model: Classifier | None = None) -> RunData:
    """Splits the images. Given the model to train, one decoding of a photo serves every use."""
    dataset, extra, listed = source.dataset, source.extra, source.listed
    channels = model.input_shape[2] if model else dataset.channels
    if model is not None and channels == dataset.channels:
        side = build_augmentation(config, model).source_side
        dataset = with_kept_photos(dataset, model, side)
        if extra and extra.file and dataset.channels == 3:
            kept = keeping_photos(extra.split, extra.file, _input_of(model), side)
            extra = dataclasses.replace(extra, split=kept)
    if source.training:
        dataset = with_test_set(config, dataset)

    def test_subset(test: Split) -> Split:
        test = select(test, listed, config.eval.subset) if listed else test
        return test.limit(config.eval.limit, config.data.split_seed)

    train, holdout = hold_out(dataset, config, source.training)
    if channels != dataset.channels:  # This comes last, since the split must not depend on a model.
        dataset, train, holdout = in_channels(dataset, channels), in_grey(train), in_grey(holdout)
        extra = extra and dataclasses.replace(extra, split=in_grey(extra.split))
    steps, scores = steps_per_epoch(config, len(train)), len(holdout) > 0 and not has_budget(config)
    return RunData(dataset, train, holdout, extra, steps, test_subset, scores)


def with_kept_photos(dataset: Dataset, model: TakesImages, side: int = 0) -> Dataset:
    """Returns the dataset that keeps what the model needs of its large photos."""
    if not dataset.file:
        return dataset
    train = keeping_photos(dataset.train, dataset.file, _input_of(model), side)
    test = dataclasses.replace(dataset.test, read=train.read)
    validation = dataset.validation and dataclasses.replace(dataset.validation, read=train.read)
    return dataclasses.replace(dataset, train=train, test=test, validation=validation)


def _input_of(model: TakesImages) -> ModelInput:
    return ModelInput(model.preprocessing, model.input_shape[0])


def describe_reading(config: ConfigDict, dataset: Dataset) -> str:
    """Returns what was decided by default in reading a dataset, or ""."""
    notes = list(dataset.notes)
    if dataset.validation:
        use = "held out" if config.data.holdout else "trained on, as data.holdout is 0"
        notes.append(f"the validation split of {len(dataset.validation):,} images is {use}")
    if dataset.ignored:
        notes.append(f"{len(dataset.ignored):,} files skipped")
    return printable("; ".join(notes))


def build_augmentation(config: ConfigDict, model: Classifier) -> Augmentation:
    data = config.data
    return Augmentation(
        data.image_size,
        model.preprocessing,
        data.random_crop,
        data.crop_padding,
        data.min_crop_area,
        data.flip,
        data.randaugment_ops,
        data.randaugment_magnitude,
        data.color_jitter,
        data.erase_prob,
    )


def data_workers(config: ConfigDict, data: RunData, model: Classifier) -> int:
    """Returns the number of processes that prepare this host's batches."""
    batch_bytes = len(local_rows(make_mesh(), config.batch_size)) * math.prod(model.input_shape)
    medium = "memory" if data.extra and data.extra.in_memory else data.dataset.medium
    return count_workers(config.data.workers, medium, batch_bytes)


def labels_of(split: Split, in_bucket: bool) -> tuple[np.ndarray, np.ndarray]:
    """Returns the indices of a split's images and their labels, which are read if need be."""
    if split.labels is not None:
        return split.indices, split.labels[split.indices]
    found = on_leader(lambda: survey(split, "the labels", in_bucket))
    return found.indices, found.labels


def class_prior(config: ConfigDict, data: RunData, model: Classifier) -> np.ndarray:
    """Returns how many images of each of the model's classes a batch holds, on average."""
    order = np.array(model_labels(config, data, model))

    def shares(split: Split) -> np.ndarray:
        counts = np.bincount(order[labels_of(split, data.in_bucket)[1]], minlength=len(order))
        return counts / len(split)

    extra = data.extra.rows * shares(data.extra.split) if data.extra else 0
    rows = config.batch_size - (data.extra.rows if data.extra else 0)
    # A class without images counts as one image, or its logit would get no gradient.
    return np.asarray(np.maximum(rows * shares(data.train) + extra, rows / len(data.train)))


def model_labels(config: ConfigDict, data: RunData, model: Classifier) -> list[int]:
    """Returns the label, in the model that is trained, of each of the dataset's classes."""
    names = data.dataset.class_names
    if not (config.model.own_classes and uses_labels(config)) or names == model.class_names:
        return list(range(len(names)))
    return cast(list[int], find_classes(data.dataset, model.class_names, True, ""))


def build_batches(
    config: ConfigDict, data: RunData, model: Classifier, steps: range, unreadable: UnreadableLog
) -> Batches:
    """Yields the batches of those steps, on the devices. Each host reads its devices' rows."""
    mesh, labels = make_mesh(), np.array(model_labels(config, data, model), np.int32)
    return training_batches(
        data.train,
        build_augmentation(config, model),
        batch_size=config.batch_size,
        seed=config.seed,
        steps=steps,
        rows=local_rows(mesh, config.batch_size),
        workers=data_workers(config, data, model),
        in_bucket=data.in_bucket,
        place=lambda batch: from_local_rows(mesh, (batch[0], labels[batch[1]])),
        unreadable=unreadable,
        extra=data.extra,
    )


def expected_split(config: ConfigDict, dataset: Dataset) -> tuple[int, int]:
    """Returns about how many images a run would train on and test, without reading any."""
    if not len(dataset.test):
        test, train = dataset.train.divide(round(len(dataset.train) / 5), config.data.split_seed)
        dataset = dataclasses.replace(dataset, train=train, test=test)
    return len(hold_out(dataset, config, by_content=False)[0]), len(dataset.test)


def hold_out(dataset: Dataset, config: ConfigDict, by_content: bool) -> tuple[Split, Split]:
    """Returns the images to train on, and the held-out images that choose the best checkpoint.

    Unless `by_content` is set no image is read, so only the two together are the run's.
    """
    data, available, validation = config.data, dataset.train, dataset.validation
    if validation and not data.holdout:
        available = available.only(np.union1d(available.indices, validation.indices))
    available = available.limit(data.train_limit, data.split_seed)
    if validation and data.holdout:
        return available, validation
    count = held_out_count(config, len(available))
    # A published training set is not read for this: it may have a million images.
    users_own = data.name in USER_DATASETS or dataset.sampled_test
    if by_content and count and users_own and data.split_by == "content":
        train, held = hold_out_by_content(available, count, data.split_seed)
    else:
        held, train = available.divide(count, data.split_seed)
    return with_every_class(train, held) if data.balanced else (train, held)
