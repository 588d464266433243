"""Loads the dataset that `data.name` selects."""

import dataclasses

import numpy as np

from robust_vit_jax.data.dataset import ARRAYS, Dataset
from robust_vit_jax.data.folder import load_folder
from robust_vit_jax.data.in_memory import Arrays, load_arrays
from robust_vit_jax.errors import UserError
from robust_vit_jax.models.preprocessing import Colours


def load_dataset(
    name: str,
    directory: str,
    seed: int,
    *,
    training: bool = True,
    arrays: Arrays | None = None,
    colours: Colours = Colours(),
) -> Dataset:
    """Loads a dataset by name. If the source has no test set, `seed` samples one.

    Unless `training` is set, the training split may be left empty.
    """
    try:
        if name == ARRAYS:
            if arrays is None:
                raise UserError(
                    "data.name=arrays stands for images given in Python. Pass them to rv.train "
                    "again, or evaluate the model with rv.load and rv.evaluate."
                )
            dataset = load_arrays(arrays, seed, colours)
            if not len(dataset.test):
                raise UserError("There are too few images to sample a test set. Give test_images.")
            return dataset
        if name == "digits":
            return load_digits(seed)
        if name == "folder":
            return load_folder(directory, seed, training, colours=colours)
        from robust_vit_jax.data.tfds import load_tfds  # TFDS is slow to import.

        return load_tfds(name, directory, seed, training)
    except OSError as error:
        raise UserError(
            f"Cannot read the dataset ({error}). Repair or remove that path."
        ) from error


def load_digits(seed: int) -> Dataset:
    """Loads the 1,797 grey 8×8 digits that ship with scikit-learn (Alpaydin and Kaynak)."""
    from sklearn import datasets  # It is slow to import, and needed nowhere else.

    digits = datasets.load_digits()
    pixels = np.round(digits.images * 255 / 16).astype(np.uint8)
    dataset = load_arrays(Arrays(pixels, digits.target), seed)
    return dataclasses.replace(dataset, fingerprint="digits")
