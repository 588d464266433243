"""Tells whether two evaluations had the same images, and pairs their results image by image."""

import os

import numpy as np

from robust_vit_jax.comparison.runs import Run
from robust_vit_jax.data.dataset import ARRAYS


def same_images(first: Run, second: Run) -> bool:
    """Returns whether the runs are known to share their test images, whatever their settings."""
    named = all(run.images and run.images.named for run in (first, second))
    return _same_digest(first, second) or (named and _same_keys(first, second))


def differ_unexplained(first: Run, second: Run) -> bool:
    """Returns whether the models got other pixels or labels, with no preprocessing to blame."""
    one, two = first.report, second.report
    if "images_digest" not in one or "images_digest" not in two or _same_digest(first, second):
        return False
    preprocessing = {report["data"]["preprocessing"] for report in (one, two) if "data" in report}
    return first.image_shape == second.image_shape and len(preprocessing) < 2


def source_of(run: Run) -> str:
    """Returns the place of a run's images or the name of their dataset. Arrays have neither."""
    if run.image_folder:
        return os.path.realpath(os.path.expanduser(run.image_folder))
    name = run.report["data"]["name"] if "data" in run.report else ARRAYS
    return "" if name == ARRAYS else name


def paired_radii(first: Run, second: Run) -> np.ndarray | None:
    """Returns the second run's radii in the first's order of images, if the images can be paired.

    The runs must have passed `check_comparable`.
    """
    if not (first.images and second.images):
        return None
    if first is second or _same_digest(first, second):
        return second.images.radii
    if not _same_keys(first, second):
        return None
    ours, theirs = (
        sorted(range(len(keys)), key=keys.__getitem__)
        for keys in (first.images.keys, second.images.keys)
    )
    return second.images.radii[theirs][np.argsort(ours)]


def _same_digest(first: Run, second: Run) -> bool:
    digest = first.report.get("images_digest")
    return bool(digest) and digest == second.report.get("images_digest")


def _same_keys(first: Run, second: Run) -> bool:
    """Returns whether the runs list the same images, of the same classes, from the same place."""
    if not (first.images and second.images and source_of(first)):
        return False
    places = {
        os.path.normpath(os.path.join(source_of(run), images.subfolder))
        for run, images in ((first, first.images), (second, second.images))
    }
    return len(places) == 1 and sorted(first.images.keys) == sorted(second.images.keys)
