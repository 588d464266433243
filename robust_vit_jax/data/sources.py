"""Loads the dataset that `data.name` selects."""

import dataclasses
import itertools
import re
from pathlib import Path

import numpy as np

from robust_vit_jax.data.dataset import ARRAYS, TEST_FOLDERS, Dataset
from robust_vit_jax.data.folder import load_folder
from robust_vit_jax.data.in_memory import Arrays, load_arrays
from robust_vit_jax.data.label_table import TABLE_SUFFIXES, load_table
from robust_vit_jax.data.listing import scan, subfolders
from robust_vit_jax.errors import UserError, explain_read_errors
from robust_vit_jax.models.preprocessing import Colours

_PICTURES_OF_A_DATASET_CARD = 10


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
    with explain_read_errors("the dataset", "Repair or remove that path."):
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

        return load_tfds(name, directory, seed, training, colours)


def _load_files(
    directory: str, seed: int, training: bool, colours: Colours, label_column: str
) -> Dataset:
    """Loads the user's own files: class folders, images with a CSV file, or parquet files."""
    path, settings = Path(directory).expanduser(), (seed, training, colours, label_column)
    if files := _find_parquet(path):
        from robust_vit_jax.data.parquet import load_parquet  # PyArrow is slow to import.

        return load_parquet(files, *settings)
    if table := _find_table(path):
        return load_table(table, *settings)
    return load_folder(directory, seed, training, colours=colours)


def _find_table(path: Path) -> Path | None:
    """Returns the CSV file that `path` is, or that lies in a folder with no class folders."""
    if not path.is_dir():
        return path if path.suffix.lower() in TABLE_SUFFIXES else None
    folders = {folder.name.lower(): folder for folder in subfolders(path)}
    if list(folders) not in ([], ["images"]):
        _check_not_splits(path, folders)
        return None
    tables = _tables(path)
    tables = [file for file in tables if file.stem.lower() in ("labels", "metadata")] or tables
    if len(tables) > 1:
        raise UserError(f"{path} has {tables[0].name} and {tables[1].name}. Set data.dir to one.")
    return tables[0] if tables else None


def _tables(folder: Path) -> list[Path]:
    files = (file for file in folder.glob("[!.~]*") if file.suffix.lower() in TABLE_SUFFIXES)
    return sorted(file for file in files if file.stem.lower() != "predictions")


def _check_not_splits(path: Path, folders: dict[str, Path]) -> None:
    """Refuses flat folders of splits that come with a table, which would be taken for classes."""
    splits = {re.split("[ _-]", name)[0]: folder for name, folder in folders.items()}
    if "train" not in splits or splits.keys() - {"train", *TEST_FOLDERS}:
        return
    if not subfolders(splits["train"]) and (tables := _tables(splits["train"]) + _tables(path)):
        table = next((file for file in tables if "train" in file.stem.lower()), tables[0])
        raise UserError(
            f"The folders in {path} look like splits, not classes. Set data.dir to the table of "
            f"the training labels, such as {table}."
        )


def _find_parquet(path: Path) -> list[Path]:
    """Returns the parquet file that `path` is, or those in a folder that is no set of images."""
    if not path.is_dir():
        return [path] * (path.suffix.lower() == ".parquet")
    images = (entry for entry, is_image in scan(path) if is_image)
    if next(itertools.islice(images, _PICTURES_OF_A_DATASET_CARD, None), None):
        return []
    return [Path(entry) for entry, _ in scan(path) if entry.name.lower().endswith(".parquet")]


def load_digits(seed: int) -> Dataset:
    """Loads the 1,797 grey 8×8 digits that ship with the package. digits.txt gives their source."""
    with np.load(Path(__file__).with_name("digits.npz")) as digits:
        pixels = np.round(digits["images"] / 16 * 255).astype(np.uint8)
        dataset = load_arrays(Arrays(pixels, digits["labels"]), seed)
    return dataclasses.replace(dataset, fingerprint="digits", sampled_test=False)
