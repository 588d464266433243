"""Chooses the source that a name stands for."""

from robust_vit_jax.data.dataset import Dataset
from robust_vit_jax.data.digits import load_digits
from robust_vit_jax.data.folder import load_folder
from robust_vit_jax.data.tfds import load_tfds
from robust_vit_jax.errors import UserError


def load_dataset(name: str, directory: str, seed: int) -> Dataset:
    """The seed divides a source that has no test set of its own."""
    try:
        if name == "digits":
            return load_digits(seed)
        if name == "folder":
            return load_folder(directory, seed)
        return load_tfds(name, directory)
    except OSError as error:
        raise UserError(
            f"Cannot read the dataset ({error}). Repair or remove that path."
        ) from error
