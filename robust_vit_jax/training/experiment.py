"""Turns a checked config into the data, the model and the recipe that it describes."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from ml_collections import ConfigDict

from robust_vit_jax.classifier import Classifier, with_provenance
from robust_vit_jax.config import (
    configured_colours,
    evaluation_batch_size,
    evaluation_step,
    held_out_count,
)
from robust_vit_jax.data.dataset import Dataset, Split
from robust_vit_jax.data.extra import Extra, load_extra
from robust_vit_jax.data.in_memory import Arrays
from robust_vit_jax.data.loader import Batches, Unreadable, evaluation_batches, training_batches
from robust_vit_jax.data.sources import load_dataset
from robust_vit_jax.data.subset import read_subset, select
from robust_vit_jax.data.transforms import Augmentation
from robust_vit_jax.data.workers import count_workers
from robust_vit_jax.devices import (
    from_local_rows,
    local_mesh,
    local_rows,
    make_mesh,
)
from robust_vit_jax.errors import UserError
from robust_vit_jax.evaluation.attack_names import parse_attacks
from robust_vit_jax.evaluation.evaluator import Evaluator, Examples
from robust_vit_jax.evaluation.outputs import evaluate_into
from robust_vit_jax.threat import Threat, checked_threat
from robust_vit_jax.training.combinations import check_countable, check_divides, extra_rows
from robust_vit_jax.training.initial import configured_model, own_model
from robust_vit_jax.training.own import NOTHING, Own

HOLDOUT_ATTACK = "pgd10"


@dataclasses.dataclass(frozen=True)
class Experiment:
    """`listed` holds the entries of `eval.subset`."""

    config: ConfigDict
    dataset: Dataset
    train: Split
    holdout: Split
    listed: dict[int, str] | None
    threat: Threat
    mesh: Mesh
    extra: Extra | None = None
    own: Own = NOTHING

    @functools.cached_property
    def test(self) -> Split:
        settings, test = self.config.eval, self.dataset.test
        test = select(test, self.listed, settings.subset) if self.listed else test
        return test.limit(settings.limit, self.config.data.split_seed)

    @property
    def steps_per_epoch(self) -> int:
        return len(self.train) // int(self.config.batch_size)

    def unreadable(self) -> Unreadable:
        return Unreadable(len(self.train), len(self.extra.split) if self.extra else 0)

    @property
    def extra_fingerprint(self) -> str | None:
        return self.extra.fingerprint if self.extra else None

    @property
    def total_steps(self) -> int:
        return self.steps_per_epoch * int(self.config.epochs)

    @property
    def chance(self) -> float:
        """The accuracy, in percent, of always answering the commonest class, if that is known."""
        if self.train.labels is None:
            return 100 / len(self.dataset.class_names)
        return float(
            100 * np.bincount(self.train.labels[self.train.indices]).max() / len(self.train)
        )

    def as_trained(self, fingerprint: str) -> "Experiment | None":
        """With the training images that a checkpoint names, if the source has just those."""
        dataset = self.dataset
        if dataset.fingerprint == fingerprint:
            return self
        with contextlib.suppress(UserError):
            if (
                dataset.by_extension
                and (earlier := dataset.by_extension()).fingerprint == fingerprint
            ):
                train, holdout = _hold_out(earlier, self.config)
                return dataclasses.replace(self, dataset=earlier, train=train, holdout=holdout)
        return None

    def check_trainable(self) -> None:
        batch_size = self.config.batch_size
        check_divides(self.config, self.mesh.size)
        if not self.steps_per_epoch:
            raise UserError(
                f"There are {len(self.train)} images to train on, and {len(self.holdout)} held "
                f"out: fewer than one batch of {batch_size}. Lower batch_size, or use more images."
            )
        check_countable(self.config, self.steps_per_epoch)

    def initial_model(self) -> Classifier:
        """The model before training."""
        config, dataset = self.config, self.dataset
        if self.own.module is None:
            model, _ = configured_model(config, dataset.channels, len(dataset.class_names))
        else:
            model = own_model(config, self.own, dataset.channels, len(dataset.class_names))
        model = model.replace(class_names=dataset.class_names)
        return with_provenance(model, departures=(), names_classes=True)

    def augmentation(self, model: Classifier) -> Augmentation:
        data = self.config.data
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

    def workers(self, model: Classifier) -> int:
        images = len(local_rows(self.mesh, self.config.batch_size))
        batch_bytes = images * math.prod(model.input_shape)
        medium = "memory" if self.extra and self.extra.in_memory else self.dataset.medium
        return count_workers(self.config.data.workers, medium, batch_bytes)

    def training_batches(
        self, model: Classifier, steps: range, unreadable: Unreadable | None = None
    ) -> Batches:
        """On the devices. Each host reads the rows that its own devices take."""
        batch_size = self.config.batch_size
        return training_batches(
            self.train,
            self.augmentation(model),
            batch_size=batch_size,
            seed=self.config.seed,
            steps=steps,
            rows=local_rows(self.mesh, batch_size),
            workers=self.workers(model),
            in_bucket=self.dataset.medium == "bucket",
            place=functools.partial(from_local_rows, self.mesh),
            unreadable=unreadable,
            extra=self.extra,
        )

    def examples(
        self, model: Classifier, split: Split, among: Split, labels: Sequence[int] | None = None
    ) -> Examples:
        """The images of `split`, a part of `among`, as that model takes them.

        `labels` gives the model's label for each of the dataset's classes, where they differ.
        """
        ours = np.array(labels or range(len(self.dataset.class_names)), np.int32)
        names = dict(enumerate(model.class_names))
        names.update(zip(ours.tolist(), self.dataset.class_names, strict=True))

        def read(places: np.ndarray, batch_size: int) -> Batches:
            batches = evaluation_batches(
                split.only(split.indices[places]),
                batch_size=batch_size,
                image_size=self.config.data.image_size,
                preprocessing=model.preprocessing,
                in_bucket=self.dataset.medium == "bucket",
            )
            with contextlib.closing(batches):
                for pixels, theirs in batches:
                    yield pixels / np.float32(255), ours[theirs]

        indices = np.searchsorted(among.indices, split.indices)
        return Examples(read, indices, model.input_shape, list(names.values()))

    def test_evaluator(self) -> Evaluator:
        config, settings = self.config, self.config.eval
        return Evaluator(
            self.threat,
            parse_attacks(settings.attacks),
            evaluation_step(config, config.threat.eps),
            config.seed,
            local_mesh(),
            -(-evaluation_batch_size(config) // jax.process_count()),
            settings.curve,
            settings.save_adversarial,
        )

    def measure_holdout(self, model: Classifier) -> dict[str, Any]:
        # Independent of eval.*, which may change between two parts of a run.
        evaluator = dataclasses.replace(
            self.test_evaluator(),
            attacks=[HOLDOUT_ATTACK],
            step_size=float(self.threat.eps) / 4,
            curve=(),
            save_adversarial=False,
            show_progress=False,
        )
        return evaluate_into(
            None, evaluator, model, self.examples(model, self.holdout, self.holdout)
        )


def prepare(
    config: ConfigDict, *, training: bool = True, arrays: Arrays | None = None, own: Own = NOTHING
) -> Experiment:
    data, seed = config.data, config.data.split_seed
    listed = read_subset(config.eval.subset) if config.eval.subset else None
    colours = configured_colours(config)
    dataset = load_dataset(
        data.name, data.dir, seed, training=training, arrays=arrays, colours=colours
    )
    pixels = dataset.channels * data.image_size**2
    threat = checked_threat(config.threat.norm, config.threat.eps, pixels, "threat.eps")
    extra = None
    if data.extra_images and training:
        extra = load_extra(data.extra_images, dataset, data.dir, extra_rows(config), colours)
    splits = _hold_out(dataset, config)
    return Experiment(config, dataset, *splits, listed, threat, make_mesh(), extra, own)


def _hold_out(dataset: Dataset, config: ConfigDict) -> tuple[Split, Split]:
    """The images to train on, and those that choose the best checkpoint."""
    data = config.data
    available = dataset.train.limit(data.train_limit, data.split_seed)
    return available.divide(held_out_count(config, len(available)), data.split_seed)[::-1]
