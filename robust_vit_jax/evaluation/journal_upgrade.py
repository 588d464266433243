"""Brings an evaluation's journal from any earlier release to the present format."""

import hashlib
import json
import sqlite3
from collections.abc import Iterable

import numpy as np

FORMAT_VERSION = 4
# All attacks before format 2 ran in float32, and did not count their passes.
_LATER_COLUMNS = {
    "misled": "INTEGER DEFAULT 0",
    "forward": "INTEGER",
    "backward": "INTEGER",
    "rounded": "INTEGER DEFAULT 0",
    "radius": "REAL",
}


def upgrade(
    database: sqlite3.Connection, digest: str, batches: Iterable[tuple[np.ndarray, np.ndarray]]
) -> None:
    """Upgrades the journal in one transaction, so that an interruption leaves it as it was.

    `digest` is that of the test set that is about to be evaluated. Its `batches` are read only if
    the journal holds a digest of the first kind, which cannot be converted without the images.
    """
    with database:
        database.execute("BEGIN")
        (version,) = database.execute("PRAGMA user_version").fetchone()
        row = database.execute("SELECT identity FROM subject").fetchone()
        saved = json.loads(row[0]) if row else None
        if version < FORMAT_VERSION:
            _add_columns(database)
            _complete_stage_keys(database)
            _add_radii(database)
            if version < 3 and saved and saved["release"] == "0.1.0" and len(saved["logits"]) == 3:
                # With three classes, that release's targeted APGD missed a target, so it is rerun.
                database.execute("DELETE FROM verdicts WHERE NOT broken AND stage LIKE '%apgd_t%'")
            database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
        if saved and len(saved["images"]) > len(digest) and saved["images"] == _digest_all(batches):
            identity = json.dumps(saved | {"images": digest})
            database.execute("UPDATE subject SET identity = ?", (identity,))


def _add_columns(database: sqlite3.Connection) -> None:
    present = [row[1] for row in database.execute("PRAGMA table_info(verdicts)")]
    for name, kind in _LATER_COLUMNS.items():
        if name not in present:
            database.execute(f"ALTER TABLE verdicts ADD COLUMN {name} {kind}")


def _complete_stage_keys(database: sqlite3.Connection) -> None:
    """Adds `only_if_misled`, which the keys before format 3 left out if it was 0."""
    for table in ("verdicts", "unfinished"):
        for (key,) in database.execute(f"SELECT DISTINCT stage FROM {table}").fetchall():
            complete = json.dumps({"only_if_misled": 0} | json.loads(key), sort_keys=True)
            database.execute(f"UPDATE {table} SET stage = ? WHERE stage = ?", (complete, key))


def _add_radii(database: sqlite3.Connection) -> None:
    """Gives each verdict its stage's ε as the radius, which was not measured before format 4."""
    for (key,) in database.execute("SELECT DISTINCT stage FROM verdicts").fetchall():
        eps = json.loads(key)["eps"]
        database.execute("UPDATE verdicts SET radius = ? WHERE stage = ?", (eps, key))


def _digest_all(batches: Iterable[tuple[np.ndarray, np.ndarray]]) -> str:
    """Returns the first kind of digest: one of all the pixels, and then one of all the labels."""
    pixels, labels = hashlib.sha256(), hashlib.sha256()
    for x, y in batches:
        pixels.update(np.ascontiguousarray(x, np.float32).data)
        labels.update(np.ascontiguousarray(y, np.int32).data)
    return pixels.hexdigest() + labels.hexdigest()
