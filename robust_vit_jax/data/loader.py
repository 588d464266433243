"""Batches, through Grain: uint8 pixels[batch, size, size, channels] and int32 labels[batch]."""

import contextlib
from collections.abc import Generator

import grain
import numpy as np
from PIL import Image

from robust_vit_jax.data.dataset import Split
from robust_vit_jax.data.transforms import crop_and_flip
from robust_vit_jax.preprocessing import Preprocessing

Batch = tuple[np.ndarray, np.ndarray]
Batches = Generator[Batch, None, None]


def training_batches(
    split: Split,
    *,
    batch_size: int,
    image_size: int,
    preprocessing: Preprocessing,
    padding: int,
    flip: bool,
    seed: int,
    steps: range,
) -> Batches:
    """The batches of `steps`, from an endless stream that is shuffled anew on each pass.

    A batch depends on the seed and its step alone, so resuming needs no saved position.
    """

    def augment(example: tuple[Image.Image, int], random: np.random.Generator) -> Batch:
        pixels = preprocessing.apply(example[0], image_size)
        return crop_and_flip(pixels, random, padding, flip), np.array(example[1], np.int32)

    examples = grain.MapDataset.source(split).seed(seed).shuffle().repeat().random_map(augment)
    return _prefetched(examples.batch(batch_size)[steps.start : steps.stop])


def evaluation_batches(
    split: Split, *, batch_size: int, image_size: int, preprocessing: Preprocessing
) -> Batches:
    """Every example once, in order. The last batch may be short."""

    def prepare(example: tuple[Image.Image, int]) -> Batch:
        return preprocessing.apply(example[0], image_size), np.array(example[1], np.int32)

    return _prefetched(grain.MapDataset.source(split).map(prepare).batch(batch_size))


def _prefetched(batches: grain.MapDataset) -> Batches:
    options = grain.ReadOptions(num_threads=4, prefetch_buffer_size=8)
    with contextlib.closing(iter(batches.to_iter_dataset(options))) as iterator:
        yield from iterator
