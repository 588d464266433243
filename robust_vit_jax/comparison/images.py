"""The results of one evaluation for each image, as `images.csv` gives them."""

import posixpath
from typing import NamedTuple

import numpy as np

from robust_vit_jax.evaluation.image_rows import parse_csv
from robust_vit_jax.evaluation.report import REPORT_JSON, Report, is_attacked
from robust_vit_jax.text import spreadsheet_text


class Images(NamedTuple):
    """An evaluation's images, in its order.

    Attributes:
        subfolder: the folder within the data that holds them all, such as `test`.
        keys: each image's file within that folder, or else its index, and its class.
        named: whether those are files.
        radii: the radius at which each was broken; see `Breaks`.
    """

    subfolder: str
    keys: list[tuple[str, str]]
    named: bool
    radii: np.ndarray

    def described(self) -> list[str]:
        return [f"{posixpath.join(self.subfolder, file)} ({label})" for file, label in self.keys]


def read_images(contents: bytes, report: Report) -> Images:
    """Reads `images.csv`.

    Raises:
        ValueError: if it is not the table that was written with that report.
    """
    rows = parse_csv(contents)
    radii = np.array([row.radius for row in rows])
    stated = {0.0: report["accuracy"]["natural"]}
    if is_attacked(report):
        stated[report["threat"]["eps"]] = report["worst_case"]["accuracy"]
    if len(rows) != report["examples"] or not all(
        np.isclose(100 * np.mean(radii > eps), accuracy, rtol=0) for eps, accuracy in stated.items()
    ):
        raise ValueError(f"its rows do not add up to the figures of {REPORT_JSON}")
    # A run calls an image test/cat/1.jpg, and an audit of the folder test calls it cat/1.jpg.
    subfolder = posixpath.commonprefix([row.file for row in rows]).rpartition("/")[0]
    start = len(subfolder) + 1 if subfolder else 0
    keys = [(spreadsheet_text(row.file[start:]), row.label) for row in rows]
    return Images(subfolder, keys, not all(row.file.isdecimal() for row in rows), radii)
