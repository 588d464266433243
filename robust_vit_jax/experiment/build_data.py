"""Builds a config's data: its splits, and the stream of augmented training batches."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable

import numpy as np
from ml_collections import ConfigDict

from robust_vit_jax.config.derived import (
    configured_colours,
    extra_rows,
    held_out_count,
    image_values,
    steps_per_epoch,
)
from robust_vit_jax.config.resolve import flatten
from robust_vit_jax.data.dataset import USER_DATASETS, Dataset, Split
from robust_vit_jax.data.extra import Extra, load_extra
from robust_vit_jax.data.in_memory import Arrays
from robust_vit_jax.data.loader import Batches, UnreadableLog, count_workers, training_batches
from robust_vit_jax.data.sources import load_dataset
from robust_vit_jax.data.splitting import hold_out_by_content, split_by_content
from robust_vit_jax.data.subset import read_subset, select
from robust_vit_jax.data.transforms import Augmentation
from robust_vit_jax.errors import UserError
from robust_vit_jax.models.classifier import Classifier
from robust_vit_jax.runtime.devices import from_local_rows, local_rows, make_mesh
from robust_vit_jax.runtime.hosts import gather, together
from robust_vit_jax.text import printable
from robust_vit_jax.threat import checked_threat


@dataclasses.dataclass(frozen=True)
class RunData:
    """The splits of a run's data. `test_subset` applies `eval.subset` and `eval.limit`."""

    dataset: Dataset
    train: Split
    holdout: Split
    extra: Extra | None
    steps_per_epoch: int
    test_subset: Callable[[Split], Split]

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


def open_data(config: ConfigDict, *, training: bool, arrays: Arrays | None = None) -> RunData:
    """Builds the data in every process, and checks that all have the same data and config."""
    data = together(lambda: build_data(config, training=training, arrays=arrays))
    images = {"data.dir": data.dataset.fingerprint, "test": len(data.dataset.test)}
    local = {"data.workers": None, "data.extra_images": data.extra_fingerprint}
    first, *others = gather(flatten(config) | images | local)
    for key in (key for other in others for key in first if other.get(key) != first[key]):
        what = "images" if key in images else key
        raise UserError(f"The hosts differ in their {what}. Give all the same command and data.")
    return data


def build_data(
    config: ConfigDict, *, training: bool = True, arrays: Arrays | None = None
) -> RunData:
    """Opens the dataset and splits it. Without `training`, the training split may be empty."""
    data, seed, colours = config.data, config.data.split_seed, configured_colours(config)
    listed = read_subset(config.eval.subset) if config.eval.subset else None
    dataset = load_dataset(
        data.name,
        data.dir,
        seed,
        training=training,
        arrays=arrays,
        colours=colours,
        label_column=data.label_column,
    )
    dimensions = image_values(config, dataset.channels)
    checked_threat(config.threat.norm, config.threat.eps, dimensions, "threat.eps")
    extra = None
    if data.extra_images and training:
        extra = load_extra(data.extra_images, dataset, data.dir, extra_rows(config), colours)
    ignored = [*dataset.ignored, *(extra.ignored if extra else ())]
    if ignored and not data.skip_files:
        raise UserError(
            f"Some files have no label, or are in a format that is not read: {len(ignored):,}, "
            f"such as {', '.join(map(printable, ignored[:3]))}. Label, convert or remove them, or "
            "set data.skip_files=true to go on without them."
        )
    if training:  # It reads every image, which an evaluation may not need.
        dataset = _with_own_split(config, dataset)

    def test_subset(test: Split) -> Split:
        test = select(test, listed, config.eval.subset) if listed else test
        return test.limit(config.eval.limit, seed)

    train, holdout = _hold_out(dataset, config, training)
    return RunData(dataset, train, holdout, extra, steps_per_epoch(config, len(train)), test_subset)


def data_as_trained(config: ConfigDict, data: RunData, fingerprint: str) -> RunData | None:
    """Returns the data whose training images have a checkpoint's fingerprint, or else None.

    Some stored runs listed their folder by file extension, so that listing is tried too.
    """
    if data.dataset.fingerprint == fingerprint:
        return data
    listings = [lambda: _with_own_split(config, data.dataset), data.dataset.by_extension]
    for listing in filter(None, listings):
        with contextlib.suppress(UserError):
            if (dataset := listing()).fingerprint == fingerprint:
                train, holdout = _hold_out(dataset, config, False)
                steps = steps_per_epoch(config, len(train))
                return RunData(dataset, train, holdout, data.extra, steps, data.test_subset)
    return None


def _with_own_split(config: ConfigDict, dataset: Dataset) -> Dataset:
    """Returns the dataset with the test set that a run draws from it, if it has none."""
    if dataset.sampled_test and config.data.split_by == "content" and dataset.test.digests is None:
        return split_by_content(dataset, config.data.split_seed)
    return dataset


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


def build_batches(
    config: ConfigDict, data: RunData, model: Classifier, steps: range, unreadable: UnreadableLog
) -> Batches:
    """Yields the batches of those steps, on the devices. Each host reads its devices' rows."""
    mesh = make_mesh()
    return training_batches(
        data.train,
        build_augmentation(config, model),
        batch_size=config.batch_size,
        seed=config.seed,
        steps=steps,
        rows=local_rows(mesh, config.batch_size),
        workers=data_workers(config, data, model),
        in_bucket=data.in_bucket,
        place=functools.partial(from_local_rows, mesh),
        unreadable=unreadable,
        extra=data.extra,
    )


def _hold_out(dataset: Dataset, config: ConfigDict, training: bool) -> tuple[Split, Split]:
    """Returns the images to train on, and the held-out images that choose the best checkpoint."""
    data = config.data
    available = dataset.train.limit(data.train_limit, data.split_seed)
    count = held_out_count(config, len(available))
    # A published training set is not read for this: it may have a million images.
    users_own = data.name in USER_DATASETS or dataset.sampled_test
    if training and count and users_own and data.split_by == "content":
        return hold_out_by_content(available, count, data.split_seed)
    return available.divide(count, data.split_seed)[::-1]
