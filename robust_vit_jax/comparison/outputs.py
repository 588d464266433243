"""Writes a comparison's files, and keeps those that they replace."""

import filecmp
import itertools
import os
from collections.abc import Sequence
from pathlib import Path

from robust_vit_jax.comparison.curves import draw_curves
from robust_vit_jax.comparison.formats import to_csv, to_latex, to_markdown
from robust_vit_jax.comparison.rows import Row
from robust_vit_jax.comparison.table import Table
from robust_vit_jax.console import log
from robust_vit_jax.files import staging_folder

_TABLES = {"table.md": to_markdown, "table.csv": to_csv, "table.tex": to_latex}
_FIGURE = "curves.png"


def write_outputs(table: Table, rows: Sequence[Row], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    names = [*_TABLES, _FIGURE]
    with staging_folder(folder, names) as new:
        for name, render in _TABLES.items():
            (new / name).write_bytes(render(table).encode())
        draw_curves(rows, new / _FIGURE)
        same, _, _ = filecmp.cmpfiles(new, folder, names, shallow=False)
        changed = [name for name in names if name not in same]
        if earlier := [name for name in changed if os.path.lexists(folder / name)]:
            _set_aside(folder, earlier)
        for name in changed:
            (new / name).replace(folder / name)


def _set_aside(folder: Path, names: list[str]) -> None:
    places = (folder / f"earlier.{number}" for number in itertools.count(1))
    place = next(place for place in places if not os.path.lexists(place))
    place.mkdir()
    for name in names:
        (folder / name).rename(place / name)
    log.info("Moved the earlier %s to %s.", ", ".join(names), place)
