"""Images in a folder of class folders, with or without `train/` and a test folder above them."""

import functools
import hashlib
import os
from pathlib import Path

import numpy as np

from robust_vit_jax.colours import Colours
from robust_vit_jax.console import log
from robust_vit_jax.data.dataset import Dataset, Example, Split, draw_test_set
from robust_vit_jax.data.decode import FORMATS, loses_transparency, read_image
from robust_vit_jax.data.labels import match_names
from robust_vit_jax.data.listing import Listing, list_images, subfolders
from robust_vit_jax.errors import UserError

TEST_FOLDERS = ("test", "val", "valid", "validation")


def load_folder(
    directory: str,
    seed: int,
    training: bool = True,
    by_extension: bool = False,
    colours: Colours = Colours(),
) -> Dataset:
    """Unless it is for `training`, a test folder alone will do, and so will a single class."""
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
    train_root, test_root = _layout(root, training)
    folders = subfolders(train_root)
    class_names = tuple(folder.name for folder in folders)
    if len(class_names) < (2 if training else 1):
        raise UserError(
            f"{train_root} has {len(class_names)} class folders. Set data.dir to a folder that "
            "holds one folder of images for each class, two or more."
        )
    listing = list_images(
        train_root, {folder: label for label, folder in enumerate(folders)}, by_extension
    )
    for label in np.flatnonzero(np.bincount(listing.labels, minlength=len(folders)) == 0):
        raise UserError(
            f"The class folder {folders[label]} has no images ({', '.join(FORMATS)}). Fill it or "
            "remove it."
        )
    train, ignored = _split(train_root, listing, colours), listing.ignored
    if test_root:
        test_listing = list_images(test_root, _known_labels(test_root, class_names), by_extension)
        test, ignored = _split(test_root, test_listing, colours), ignored + test_listing.ignored
    else:
        train, test = draw_test_set(train, seed)
    if not len(test) and (training or test_root):
        raise UserError(
            f"{test_root or root} gives no test images. Put some in test/<class>/ beside train/."
        )
    return Dataset(
        train,
        test,
        class_names,
        channels=3,
        fingerprint=_fingerprint(listing, train),
        drawn_test=not test_root,
        ignored=ignored,
        named_for_testing=train_root.absolute().name.lower() in TEST_FOLDERS,
        by_extension=functools.partial(load_folder, directory, seed, training, True, colours),
    )


def load_classes(root: Path, class_names: tuple[str, ...], colours: Colours) -> tuple[Split, str]:
    """The images in folders of known classes, and their fingerprint."""
    listing = list_images(root, _known_labels(root, class_names))
    if listing.ignored:
        log.warning("%d files are ignored, such as %r.", len(listing.ignored), listing.ignored[0])
    split = _split(root, listing, colours)
    return split, _fingerprint(listing, split)


def _fingerprint(listing: Listing, split: Split) -> str:
    digest = hashlib.sha256()
    for index in split.indices:
        digest.update(os.fsencode(f"{listing.names[index]}\0{listing.sizes[index]}\0"))
    return digest.hexdigest()


def _layout(root: Path, training: bool) -> tuple[Path, Path | None]:
    """The folder that names the classes, and that of test classes if it is another."""
    # A folder without subfolders is a class, even if it is a class of trains.
    folders = subfolders(root)
    named = (folder for folder in folders if folder.name.lower() in ("train", *TEST_FOLDERS))
    parts = {folder.name.lower(): folder for folder in named if subfolders(folder)}
    test_root = next((parts[name] for name in TEST_FOLDERS if name in parts), None)
    if "train" not in parts:
        if test_root and training:
            raise UserError(
                f"{root} has {test_root.name}/ but no train/. Put the training classes in train/."
            )
        return test_root or root, None
    others = [folder.name for folder in folders if folder != parts["train"]]
    if others and not test_root:
        raise UserError(
            f"{root} has {others[0]}/ beside train/, but no test/ or val/ with class folders. Put "
            f"the test classes in test/, or set data.dir={parts['train']} to test on a fifth of it."
        )
    return parts["train"], test_root


def _known_labels(root: Path, class_names: tuple[str, ...]) -> dict[Path, int]:
    folders, labels = subfolders(root), {}
    found = match_names([folder.name for folder in folders], class_names)
    for folder, label in zip(folders, found, strict=True):
        if label is None:
            raise UserError(f"{folder} is not a class of the training set. Rename or remove it.")
        labels[folder] = label
    return labels


def _split(root: Path, listing: Listing, colours: Colours) -> Split:
    prefix, names, labels = os.path.join(root, ""), listing.names, listing.labels

    def read(index: int) -> Example:
        return read_image(prefix + names[index], colours), int(labels[index])

    def transparent(index: int) -> bool:
        return loses_transparency(prefix + names[index], colours)

    return Split(read, np.arange(len(labels)), names.__getitem__, labels, transparent)
