"""Loads the dataset that `data.name` selects."""

import dataclasses
from pathlib import Path

import numpy as np

from robust_vit_jax.data.dataset import ARRAYS, Dataset
from robust_vit_jax.data.folder import load_folder
from robust_vit_jax.data.in_memory import Arrays, load_arrays
from robust_vit_jax.data.label_table import TABLE_SUFFIXES, load_table
from robust_vit_jax.data.listing import scan, subfolders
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
    label_column: str = "",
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
            return _load_files(directory, seed, training, colours, label_column)
        from robust_vit_jax.data.tfds import load_tfds  # TFDS is slow to import.

        return load_tfds(name, directory, seed, training)
    except OSError as error:
        raise UserError(
            f"Cannot read the dataset ({error}). Repair or remove that path."
        ) from error


def _load_files(
    directory: str, seed: int, training: bool, colours: Colours, label_column: str
) -> Dataset:
    """Loads the user's own files: class folders, images with a CSV file, or parquet files."""
    path, settings = Path(directory).expanduser(), (seed, training, colours, label_column)
    if table := _find_table(path):
        return load_table(table, *settings)
    if files := _find_parquet(path):
        from robust_vit_jax.data.parquet import load_parquet  # PyArrow is slow to import.

        return load_parquet(files, *settings)
    if label_column:
        raise UserError(
            f"data.label_column is set, but {path} has no CSV or parquet file. Unset it."
        )
    return load_folder(directory, seed, training, colours=colours)


def _find_table(path: Path) -> Path | None:
    """Returns the CSV file that `path` is, or that lies in a folder with no class folders."""
    if not path.is_dir():
        return path if path.suffix.lower() in TABLE_SUFFIXES else None
    if [folder.name.lower() for folder in subfolders(path)] not in ([], ["images"]):
        return None
    tables = [file for file in sorted(path.glob("[!.~]*")) if file.suffix.lower() in TABLE_SUFFIXES]
    tables = [file for file in tables if file.stem.lower() in ("labels", "metadata")] or tables
    if len(tables) > 1:
        raise UserError(f"{path} has {tables[0].name} and {tables[1].name}. Set data.dir to one.")
    return tables[0] if tables else None


def _find_parquet(path: Path) -> list[Path]:
    """Returns the parquet file that `path` is, or those in a folder with no folders of images."""
    if not path.is_dir():
        return [path] * (path.suffix.lower() == ".parquet")
    if any(holds_image for folder in subfolders(path) for _, holds_image in scan(folder)):
        return []
    return [Path(entry) for entry, _ in scan(path) if entry.name.lower().endswith(".parquet")]


def load_digits(seed: int) -> Dataset:
    """Loads the 1,797 grey 8×8 digits that ship with scikit-learn (Alpaydin and Kaynak)."""
    from sklearn import datasets  # It is slow to import, and needed nowhere else.

    digits = datasets.load_digits()
    pixels = np.round(digits.images * 255 / 16).astype(np.uint8)
    dataset = load_arrays(Arrays(pixels, digits.target), seed)
    return dataclasses.replace(dataset, fingerprint="digits")
