"""Finds a dataset's classes among a model's."""

import collections
import importlib.util
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

_USUAL_ORDER = "the model's 1,000 classes are taken to be ImageNet-1K's, in the usual order"
_BY_NUMBER = "each class folder's name is taken to be the number of the model's logit for it"


def same_spelling(name: str) -> str:
    """macOS spells accents in file names its own way."""
    return unicodedata.normalize("NFC", name)


class Match(NamedTuple):
    """The model's label for each name, or None, and what had to be assumed to find them."""

    labels: list[int | None]
    guess: str | None = None


def match_names(names: Sequence[str], known: Sequence[str]) -> list[int | None]:
    """The place of each name among the known ones. Where two would do, it has none.

    Case and Unicode forms count only where they alone tell two known names apart.
    """
    found: list[int | None] = [None] * len(names)
    for spell in (_caseless, same_spelling, str):
        places = collections.defaultdict(list)
        for place, name in enumerate(known):
            places[spell(name)].append(place)
        for index, name in enumerate(names):
            if len(places[spell(name)]) == 1:
                found[index] = places[spell(name)][0]
    return found


def _caseless(name: str) -> str:
    return unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", name).casefold()).strip()


def find_classes(names: Sequence[str], model_names: Sequence[str], *, named: bool) -> Match:
    """Unless the model's classes are `named`, its names are only the numbers of its logits.

    A name is one of the model's, or else an ImageNet-1K wnid for a model with its 1,000 classes,
    or else a label's number if there is one for every class.
    """
    names, model_names = list(names), list(model_names)
    if named and names == model_names:  # Even if a name stands twice, as "crane" does.
        return Match(list(range(len(names))))
    numbers = [str(label) for label in range(len(model_names))]
    candidates: list[tuple[list[str], str | None]] = [(model_names, None)] if named else []
    # Sorted names come from folders, and so stand in an order of their own.
    if len(numbers) == 1000 and (model_names == numbers or model_names != sorted(model_names)):
        ends = (_caseless(model_names[0]), _caseless(model_names[-1]))
        certain = ends[0].startswith("tench") and ends[1].startswith("toilet")
        candidates.append((imagenet_wnids(), None if certain else _USUAL_ORDER))
    if len(names) == len(numbers):  # Otherwise the digit 3 might be taken for ImageNet's class 3.
        candidates.append((numbers, _BY_NUMBER))
    for known, guess in candidates:
        found = match_names(names, known)
        if found.count(None) < len(found):
            return Match(found, guess)
    return Match([None] * len(names))


def imagenet_wnids() -> list[str]:
    """In the order of the labels. TFDS ships the list, and is slow to import."""
    spec = importlib.util.find_spec("tensorflow_datasets")
    assert spec is not None
    assert spec.origin is not None
    return (Path(spec.origin).parent / "datasets/imagenet2012/labels.txt").read_text().split()
