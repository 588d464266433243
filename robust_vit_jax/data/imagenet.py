"""ImageNet-1K's classes in label order. They come from TFDS's files, without its slow import."""

import functools
import importlib.util
import runpy
from pathlib import Path


def imagenet_wnids() -> list[str]:
    return _file("imagenet2012/labels.txt").read_text().split()


@functools.cache
def imagenet_words() -> dict[str, str]:
    """Returns the first of the words for each wnid, such as `tench` for `n01440764`."""
    synonyms = runpy.run_path(str(_file("siscore/labels.py")))["IMAGENET_LABELS_LIST"]
    pairs = zip(imagenet_wnids(), synonyms, strict=True)
    return {wnid: words.split(",")[0] for wnid, words in pairs}


def _file(name: str) -> Path:
    spec = importlib.util.find_spec("tensorflow_datasets")
    assert spec is not None
    assert spec.origin is not None
    return Path(spec.origin).parent / "datasets" / name
