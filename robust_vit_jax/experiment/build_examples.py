"""Builds the examples that the evaluator reads, from a split of a dataset."""

import contextlib
from collections.abc import Sequence

import numpy as np

from robust_vit_jax.data.dataset import Split
from robust_vit_jax.data.imagenet import imagenet_wnids
from robust_vit_jax.data.loader import Batches, evaluation_batches
from robust_vit_jax.evaluation.examples import Examples
from robust_vit_jax.experiment.build_data import RunData
from robust_vit_jax.experiment.takes_images import TakesImages


def build_examples(
    data: RunData, model: TakesImages, split: Split, among: Split, labels: Sequence[int] = ()
) -> Examples:
    """Returns the images of `split`, a subset of `among`, preprocessed for the model.

    `labels` gives the model's label for each of the dataset's classes, where they differ.
    """
    model_labels = np.array(labels or range(len(data.dataset.class_names)), np.int32)
    names = dict(enumerate(model.class_names))
    own = dict(zip(model_labels.tolist(), data.dataset.class_names, strict=True))
    if len(names) in (1000, 1001):  # A mistake is named as the user's own classes are.
        wnids = dict(enumerate(imagenet_wnids(), len(names) - 1000))
        names |= wnids if own.items() <= wnids.items() else {}
    names |= own

    def read(positions: np.ndarray, batch_size: int) -> Batches:
        batches = evaluation_batches(
            split.only(split.indices[positions]),
            batch_size=batch_size,
            image_size=model.input_shape[0],
            preprocessing=model.preprocessing,
            in_bucket=data.in_bucket,
        )
        with contextlib.closing(batches):
            for pixels, dataset_labels in batches:
                yield pixels / np.float32(255), model_labels[dataset_labels]

    indices = np.searchsorted(among.indices, split.indices)
    name = split.name
    name_of = (lambda position: name(int(split.indices[position]))) if name else None
    return Examples(read, indices, model.input_shape, list(names.values()), name_of=name_of)
