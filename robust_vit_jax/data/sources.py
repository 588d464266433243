"""Loads the dataset that `data.name` selects."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from robust_vit_jax.data.assemble import assemble
from robust_vit_jax.data.dataset import ARRAYS, Dataset
from robust_vit_jax.data.in_memory import Arrays, load_arrays
from robust_vit_jax.data.layouts import read_files
from robust_vit_jax.data.splitting import draw_test_set
from robust_vit_jax.data.table import Reading, Table
from robust_vit_jax.errors import UserError, explain_read_errors

_AS_BY_DEFAULT = Reading()


def load_dataset(
    name: str,
    directory: str,
    seed: int,
    reading: Reading = _AS_BY_DEFAULT,
    *,
    arrays: Arrays | None = None,
) -> Dataset:
    """Loads a dataset by name, with the splits that it has. `seed` divides the built-in digits."""
    if name == "digits":
        return load_digits(seed)
    if name != ARRAYS:
        with open_table(name, directory, reading) as table:
            return assemble(table, reading)
    if arrays is None:
        raise UserError(
            "data.name=arrays stands for images given in Python. Pass them to rv.train again, or "
            "evaluate the model with rv.load and rv.evaluate."
        )
    return load_arrays(arrays, reading.colours, reading.labelled)


@contextlib.contextmanager
def open_table(name: str, directory: str, reading: Reading) -> Iterator[Table]:
    """Gives the rows of the user's files or of a TFDS dataset, and explains a failure to read."""
    with explain_read_errors("the dataset", "Repair or remove that path."):
        if name == "folder":
            yield read_files(directory, reading)
            return
        from robust_vit_jax.data.tfds import open_tfds  # TFDS is slow to import.

        with open_tfds(name, directory, reading) as table:
            yield table


def load_digits(seed: int) -> Dataset:
    """Loads the 1,797 grey 8×8 digits that ship with the package. digits.txt gives their source."""
    with np.load(Path(__file__).with_name("digits.npz")) as digits:
        pixels = np.round(digits["images"] / 16 * 255).astype(np.uint8)
        dataset = draw_test_set(load_arrays(Arrays(pixels, digits["labels"])), seed, "position")
    return dataclasses.replace(dataset, fingerprint="digits", sampled_test=False)
