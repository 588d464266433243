"""Matches a dataset's class names to a model's labels."""

import collections
import json
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from robust_vit_jax.data.dataset import Dataset
from robust_vit_jax.data.imagenet import imagenet_wnids
from robust_vit_jax.errors import UserError, explain_read_errors
from robust_vit_jax.text import printable

ORDERS = ("sorted", "natural", "dataset")


def unicode_nfc(name: str) -> str:
    """Returns a name with composed accents, since macOS decomposes them in file names."""
    return unicodedata.normalize("NFC", name)


def match_names(names: Sequence[str], known: Sequence[str]) -> list[int | None]:
    """Returns the index of each name in `known`, or None if it is missing or ambiguous.

    Case and Unicode form are ignored, unless they are all that tells two known names apart.
    """
    found: list[int | None] = [None] * len(names)
    for normalise in (caseless, unicode_nfc, str):
        labels = collections.defaultdict(list)
        for label, name in enumerate(known):
            labels[normalise(name)].append(label)
        for index, name in enumerate(names):
            if len(labels[normalise(name)]) == 1:
                found[index] = labels[normalise(name)][0]
    return found


def caseless(name: str) -> str:
    """Returns a name without its letter case, its Unicode form or the space around it."""
    return unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", name).casefold()).strip()


def in_order(names: Sequence[str], order: str) -> list[str]:
    """Returns class names as torchvision numbers them (`sorted`), as timm does, or as they are."""

    def natural(name: str) -> list[int | str]:
        parts = re.split(r"(\d+)", name.lower())
        return [int(part) if index % 2 else part for index, part in enumerate(parts)]

    if order == "dataset":
        return list(names)
    return sorted(names, key=natural if order == "natural" else None)


def read_class_names(file: str, count: int) -> tuple[str, ...]:
    """Reads the file of `data.classes`, which has a line for each of `count` logits."""
    cure = f"Set data.classes to {', '.join(ORDERS)}, or a file with one name on each line."
    with explain_read_errors("data.classes", cure):
        text = read_text(file)
    names = tuple(filter(None, map(str.strip, text.splitlines())))
    if len(names) != count:
        raise UserError(
            f"{file} names {len(names)} classes, and the weights have {count}. Give one name on "
            "each line, in the order of the logits."
        )
    return names


def read_text(file: str | Path) -> str:
    """Returns the text of a user's file, in any form of Unicode.

    Nothing tells one of the older code pages from another, so those are refused.
    """
    data = Path(file).expanduser().read_bytes()
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(
            f"{printable(str(file))} is not UTF-8 text in line {line}. Save it with that encoding, "
            "which a spreadsheet calls CSV UTF-8."
        ) from error


def find_classes(
    dataset: Dataset, model_names: Sequence[str], named: bool, order: str = ""
) -> list[int | None] | None:
    """Returns the model's label for each of a dataset's classes, or None for one that it lacks.

    `order` is `data.classes`. If `named` is false, `model_names` only numbers the logits, and the
    result is None if the usual ways to number these classes disagree.
    """
    names, count = list(dataset.class_names), len(model_names)
    if order and order not in ORDERS:
        return match_names(names, read_class_names(order, count))
    if order:
        if len(names) != count:
            raise UserError(
                f"data.classes={order} orders the dataset's {len(names)} classes, and the weights "
                f"have {count}. Set it to a file that names all of theirs, one on each line."
            )
        return match_names(names, in_order(names, order))
    if named and names == list(model_names):  # This allows duplicates, such as ImageNet's "crane".
        return list(range(count))
    found = match_names(names, model_names if named else ())
    # Models from TensorFlow have a class for the background before ImageNet's.
    if count in (1000, 1001 if named else 1000) and found.count(None) == len(found):
        first, last = caseless(model_names[-1000]), caseless(model_names[-1])
        if not named or (first.startswith("tench") and last.startswith("toilet")):
            found = match_names(names, [*model_names[:-1000], *imagenet_wnids()])
    if named or len(names) != count or found.count(None) < len(found):
        return found
    if dataset.numbered or names == in_order(names, "sorted") == in_order(names, "natural"):
        return list(range(count))
    return None
