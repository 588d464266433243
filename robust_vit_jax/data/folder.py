"""Loads images from class folders, with or without `train/` and a test folder above them."""

import functools
from pathlib import Path

import numpy as np

from robust_vit_jax.data.dataset import TEST_FOLDERS, Dataset, Split, sample_test_set
from robust_vit_jax.data.decode import FORMATS
from robust_vit_jax.data.labels import match_names
from robust_vit_jax.data.listing import as_split, fingerprint, list_images, subfolders
from robust_vit_jax.errors import UserError
from robust_vit_jax.models.preprocessing import Colours


def load_folder(
    directory: str,
    seed: int,
    training: bool = True,
    by_extension: bool = False,
    colours: Colours = Colours(),
) -> Dataset:
    """Loads a dataset from class folders. If it has no test folder, `seed` samples a test set.

    Unless `training` is set, a test folder alone is enough, and so is a single class.
    """
    if "://" in directory:
        raise UserError(
            f"An image folder must be local, and {directory} is not. Copy it to a disk, or mount "
            "the bucket with gcsfuse."
        )
    root = Path(directory).expanduser()
    if root.exists() and not root.is_dir():
        raise UserError(
            f"{root} is not a folder. Set data.dir to your class folders; unpack an archive first."
        )
    if not root.is_dir():
        raise UserError(f"The folder {root} does not exist. Set data.dir to your class folders.")
    train_root, test_root = _find_split_folders(root, training)
    folders = subfolders(train_root)
    class_names = tuple(folder.name for folder in folders)
    if len(class_names) < (2 if training else 1):
        raise UserError(
            f"{train_root} has {len(class_names)} class folders. Set data.dir to a folder that "
            "holds one folder of images for each class, and at least two classes; or to a CSV "
            "file that gives each image's label."
        )
    labels = {folder: label for label, folder in enumerate(folders)}
    listing = list_images(train_root, labels, by_extension)
    for label in np.flatnonzero(np.bincount(listing.labels, minlength=len(folders)) == 0):
        raise UserError(
            f"The class folder {folders[label]} has no images ({', '.join(FORMATS)}). Fill it or "
            "remove it."
        )
    train, ignored = as_split(train_root, listing, colours), listing.ignored
    if test_root:
        test_listing = list_images(test_root, _known_labels(test_root, class_names), by_extension)
        test, ignored = as_split(test_root, test_listing, colours), ignored + test_listing.ignored
    else:
        train, test = sample_test_set(train, seed)
    if not len(test) and (training or test_root):
        raise UserError(
            f"{test_root or root} gives no test images. Put some in test/<class>/ beside train/."
        )
    return Dataset(
        train,
        test,
        class_names,
        channels=3,
        fingerprint=fingerprint(listing, train),
        sampled_test=not test_root,
        ignored=ignored,
        by_extension=functools.partial(load_folder, directory, seed, training, True, colours),
    )


def load_classes(
    root: Path, class_names: tuple[str, ...], colours: Colours
) -> tuple[Split, str, list[str]]:
    """Returns the images in folders of known classes, their fingerprint and the ignored files."""
    listing = list_images(root, _known_labels(root, class_names))
    split = as_split(root, listing, colours)
    return split, fingerprint(listing, split), listing.ignored


def _find_split_folders(root: Path, training: bool) -> tuple[Path, Path | None]:
    """Returns the folder whose subfolders name the classes, and any separate test folder.

    A folder without subfolders is a class, even if it is called `train`.
    """
    folders = subfolders(root)
    named = (folder for folder in folders if folder.name.lower() in ("train", *TEST_FOLDERS))
    splits = {folder.name.lower(): folder for folder in named if subfolders(folder)}
    train_root = splits.get("train")
    test_root = next((splits[name] for name in TEST_FOLDERS if name in splits), None)
    if not train_root:
        if test_root and training:
            raise UserError(
                f"{root} has {test_root.name}/ but no train/. Put the training classes in train/."
            )
        return test_root or root, None
    others = [folder.name for folder in folders if folder != train_root]
    if others and not test_root:
        raise UserError(
            f"{root} has {others[0]}/ beside train/, but no test/ or val/ with class folders. Put "
            f"the test classes in test/, or set data.dir={train_root} to test on a fifth of it."
        )
    return train_root, test_root


def _known_labels(root: Path, class_names: tuple[str, ...]) -> dict[Path, int]:
    """Maps each subfolder of `root` to the label of the training class of that name."""
    folders, labels = subfolders(root), {}
    found = match_names([folder.name for folder in folders], class_names)
    for folder, label in zip(folders, found, strict=True):
        if label is None:
            raise UserError(f"{folder} is not a class of the training set. Rename or remove it.")
        labels[folder] = label
    return labels
