"""Chooses the source that a name stands for."""

from robust_vit_jax.colours import Colours
from robust_vit_jax.data.dataset import Dataset
from robust_vit_jax.data.digits import load_digits
from robust_vit_jax.data.folder import load_folder
from robust_vit_jax.data.in_memory import Arrays, load_arrays
from robust_vit_jax.data.tfds import load_tfds
from robust_vit_jax.errors import UserError

ARRAYS = "arrays"


def load_dataset(
    name: str,
    directory: str,
    seed: int,
    *,
    training: bool = True,
    arrays: Arrays | None = None,
    colours: Colours = Colours(),
) -> Dataset:
    """The seed divides a source that has no test set of its own.

    Unless it is for `training`, the training split may be left empty.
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
                raise UserError("There are too few images to test on a fifth. Give test_images.")
            return dataset
        if name == "digits":
            return load_digits(seed)
        if name == "folder":
            return load_folder(directory, seed, training, colours=colours)
        return load_tfds(name, directory, seed, training)
    except OSError as error:
        raise UserError(
            f"Cannot read the dataset ({error}). Repair or remove that path."
        ) from error
