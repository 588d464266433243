"""Starts a run's new head from a linear probe, so that no random head distorts the features."""

import contextlib
import dataclasses
import math

import jax
import numpy as np
from ml_collections import ConfigDict

from robust_vit_jax.config.derived import evaluation_batch_size
from robust_vit_jax.data.loader import UnreadableLog, training_batches
from robust_vit_jax.data.transforms import Augmentation
from robust_vit_jax.experiment.build_data import labels_of
from robust_vit_jax.experiment.start import Start
from robust_vit_jax.models.features import backbone, with_head
from robust_vit_jax.runtime.console import Progress
from robust_vit_jax.runtime.hosts import on_leader
from robust_vit_jax.training.probe import fit_probe

_MOST_IMAGES, _FEWEST_OF_A_CLASS = 4000, 10


def with_probe(config: ConfigDict, start: Start) -> Start:
    """Returns the start with a head that was fitted to training images, without augmentation."""
    data, model = start.data, start.model
    indices = _sample(*labels_of(data.train, data.in_bucket), config.seed)
    size, features_of = evaluation_batch_size(config), backbone(model)

    def fit() -> tuple[np.ndarray, np.ndarray]:
        batches = training_batches(
            data.train.only(indices),
            Augmentation(model.input_shape[0], model.preprocessing),
            batch_size=size,
            seed=config.seed,
            steps=range(math.ceil(len(indices) / size)),
            in_bucket=data.in_bucket,
            unreadable=UnreadableLog(len(data.train)),
        )
        found: list[tuple[np.ndarray, np.ndarray]] = []
        with (
            contextlib.closing(batches),
            contextlib.closing(Progress("Linear probe", len(indices), "images")) as progress,
        ):
            for pixels, labels in batches:
                count = min(size, len(indices) - size * len(found))
                features = jax.device_get(features_of(pixels / np.float32(255)))
                found.append((features[:count], labels[:count]))
                progress.advance(count, count)
        features, labels = map(np.concatenate, zip(*found, strict=True))
        return fit_probe(features, labels, model.num_classes, config.data.balanced)

    return dataclasses.replace(start, model=with_head(model, *on_leader(fit)))


def _sample(indices: np.ndarray, labels: np.ndarray, seed: int) -> np.ndarray:
    """Returns enough of those images for a probe, with some of every class."""
    random, share = np.random.default_rng(seed), _MOST_IMAGES / len(indices)
    order = np.argsort(labels, kind="stable")
    classes = np.split(indices[order], np.flatnonzero(np.diff(labels[order])) + 1)
    counts = [max(math.ceil(share * len(each)), _FEWEST_OF_A_CLASS) for each in classes]
    return np.concatenate([random.permutation(c)[:n] for c, n in zip(classes, counts, strict=True)])
