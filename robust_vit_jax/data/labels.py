"""Matches a dataset's class names to a model's labels."""

import collections
import importlib.util
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

LABEL_COLUMNS = ("label", "labels", "class", "category", "target")
_USUAL_ORDER = "the model's 1,000 classes are taken to be ImageNet-1K's, in the usual order"
_BY_NUMBER = "each class folder's name is taken to be the number of the model's logit for it"


def unicode_nfc(name: str) -> str:
    """Returns a name with composed accents, since macOS decomposes them in file names."""
    return unicodedata.normalize("NFC", name)


class Match(NamedTuple):
    """The model's label, or None, for each name, and any assumption that the match rests on."""

    labels: list[int | None]
    guess: str | None = None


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


def find_classes(names: Sequence[str], model_names: Sequence[str], *, named: bool) -> Match:
    """Returns the model's label for each of a dataset's class names.

    The names are tried as the model's class names, then as ImageNet-1K wnids if the model has those
    1,000 classes, and then as label numbers if there is one for every class. If `named` is false,
    the model has no class names, and `model_names` only numbers its logits.
    """
    names, model_names = list(names), list(model_names)
    if named and names == model_names:  # This allows duplicates, such as ImageNet's "crane".
        return Match(list(range(len(names))))
    numbers = [str(label) for label in range(len(model_names))]
    candidates: list[tuple[list[str], str | None]] = [(model_names, None)] if named else []
    # Sorted names come from class folders, so they need not be in ImageNet's order.
    if len(numbers) == 1000 and (model_names == numbers or model_names != sorted(model_names)):
        first, last = caseless(model_names[0]), caseless(model_names[-1])
        certain = first.startswith("tench") and last.startswith("toilet")
        candidates.append((imagenet_wnids(), None if certain else _USUAL_ORDER))
    if len(names) == len(numbers):  # Otherwise the digit 3 might be taken for ImageNet's class 3.
        candidates.append((numbers, _BY_NUMBER))
    for known, guess in candidates:
        found = match_names(names, known)
        if found.count(None) < len(found):
            return Match(found, guess)
    return Match([None] * len(names))


def imagenet_wnids() -> list[str]:
    """Returns ImageNet-1K's wnids in label order, from TFDS's file, without its slow import."""
    spec = importlib.util.find_spec("tensorflow_datasets")
    assert spec is not None
    assert spec.origin is not None
    return (Path(spec.origin).parent / "datasets/imagenet2012/labels.txt").read_text().split()
