"""Images in a folder of class folders, with or without `train/` and a test folder above them."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from robust_vit_jax.data.dataset import Dataset, Split, divide_by_class
from robust_vit_jax.data.decode import SUFFIXES, decode
from robust_vit_jax.errors import UserError

_TEST_FOLDERS = ("test", "val", "valid", "validation")


def load_folder(directory: str, seed: int) -> Dataset:
    root = Path(directory).expanduser()
    if not root.is_dir():
        raise UserError(f"The folder {root} does not exist. Set data.dir to your class folders.")
    train_root, test_root = _layout(root)
    class_names = tuple(folder.name for folder in _subfolders(train_root))
    if len(class_names) < 2:
        raise UserError(
            f"{train_root} has {len(class_names)} class folders. Set data.dir to a folder that "
            "holds one folder of images for each class, two or more."
        )
    files, labels = _list(train_root, class_names)
    for label in set(range(len(class_names))) - set(labels.tolist()):
        raise UserError(
            f"The class folder {train_root / class_names[label]} has no images "
            f"({', '.join(SUFFIXES)}). Fill it or remove it."
        )
    train = _split(train_root, files, labels)
    if test_root:
        test = _split(test_root, *_list(test_root, class_names))
    else:
        train, test = divide_by_class(train, labels, seed)
    if not len(test):
        raise UserError(
            f"{test_root or root} gives no test images. Put some in test/<class>/ beside train/."
        )
    fingerprint = _fingerprint(train_root, [files[index] for index in train.indices])
    return Dataset(
        train,
        test,
        class_names,
        channels=3,
        fingerprint=fingerprint,
        drawn_test=not test_root,
        checked=False,
    )


def _layout(root: Path) -> tuple[Path, Path | None]:
    """The folder of training classes, and that of test classes if there is one."""
    # A folder without subfolders is a class, even if it is a class of trains.
    parts = {folder.name.lower(): folder for folder in _subfolders(root) if _subfolders(folder)}
    test_root = next((parts[name] for name in _TEST_FOLDERS if name in parts), None)
    if "train" not in parts:
        if test_root:
            raise UserError(
                f"{root} has {test_root.name}/ but no train/. Put the training classes in train/."
            )
        return root, None
    others = [folder.name for folder in _subfolders(root) if folder != parts["train"]]
    if others and not test_root:
        raise UserError(
            f"{root} has {others[0]}/ beside train/, but no test/ or val/ with class folders. Put "
            f"the test classes in test/, or set data.dir={parts['train']} to test on a fifth of it."
        )
    return parts["train"], test_root


def _is_clutter(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _subfolders(root: Path) -> list[Path]:
    return sorted(path for path in root.iterdir() if path.is_dir() and not _is_clutter(path.name))


def _image_files(folder: str) -> Iterator[str]:
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if _is_clutter(entry.name):
            continue
        if entry.is_dir():
            yield from _image_files(entry.path)
        elif entry.name.lower().endswith(SUFFIXES):
            yield entry.path


def _list(root: Path, class_names: tuple[str, ...]) -> tuple[list[str], np.ndarray]:
    """Paths relative to the root, and their labels."""
    files: list[str] = []
    labels: list[int] = []
    for folder in _subfolders(root):
        if folder.name not in class_names:
            raise UserError(f"{folder} is not a class of the training set. Rename or remove it.")
        found = [folder.name + path.removeprefix(str(folder)) for path in _image_files(str(folder))]
        files += found
        labels += [class_names.index(folder.name)] * len(found)
    return files, np.array(labels)


def _split(root: Path, files: list[str], labels: np.ndarray) -> Split:
    def read(index: int) -> tuple[Image.Image, int]:
        return decode(root / files[index]), int(labels[index])

    return Split(read, np.arange(len(files)), lambda: files)


def _fingerprint(root: Path, files: list[str]) -> str:
    digest = hashlib.sha256()
    for file in files:
        digest.update(os.fsencode(f"{file}\0{os.path.getsize(os.path.join(root, file))}\0"))
    return digest.hexdigest()
