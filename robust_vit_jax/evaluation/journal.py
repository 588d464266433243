"""The verdict on each image in each stage, saved as it comes, so that an evaluation can resume."""

import contextlib
import dataclasses
import hashlib
import json
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from robust_vit_jax.attacks.gradient_masking import largest_logit
from robust_vit_jax.attacks.pool import Verdict
from robust_vit_jax.attacks.protocol import MASKED
from robust_vit_jax.attacks.stages import Stage
from robust_vit_jax.errors import InUse, UserError, first_line

JOURNAL = "evaluation.sqlite"
FORMAT_VERSION = 1
_SCHEMA = """
CREATE TABLE IF NOT EXISTS subject (identity TEXT);
CREATE TABLE IF NOT EXISTS unfinished (stage TEXT PRIMARY KEY);
CREATE TABLE IF NOT EXISTS verdicts (
    stage TEXT, place INTEGER, broken INTEGER, prediction INTEGER, not_finite INTEGER,
    zero_gradient INTEGER, image BLOB, PRIMARY KEY (stage, place)
);
"""


@dataclasses.dataclass(frozen=True)
class Identity:
    """What verdicts depend on, besides their stage.

    A plain function has no weights to digest, so `logits` holds its outputs at one point.
    """

    weights: str
    logits: list[float]
    images: str
    threat: dict[str, Any]
    seed: int
    release: str

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    def differences(self, other: "Identity") -> list[str]:
        ours, theirs = (np.maximum(side.logits, MASKED) for side in (self, other))
        rounding = 1e-4 * largest_logit(ours)
        same = {
            "test images": self.images == other.images,
            "threat": self.threat == other.threat,
            "seed": self.seed == other.seed,
        }
        same["model"] = self.weights == other.weights and (
            not same["test images"]
            or (ours.shape == theirs.shape and np.allclose(ours, theirs, 0, rounding, True))
        )
        return [what for what, alike in same.items() if not alike]


def digest_each(images: np.ndarray, labels: np.ndarray) -> bytes:
    """An image at a time, so that it does not matter how a set is divided among hosts."""
    return b"".join(
        hashlib.sha256(np.ascontiguousarray(image, np.float32).data).digest() + b"%d " % label
        for image, label in zip(images, labels, strict=True)
    )


def digest_in_sequence(batches: Iterable[tuple[np.ndarray, np.ndarray]]) -> str:
    """The other digest that a stored identity may have, twice as long. One host must read all."""
    pixels, labels = hashlib.sha256(), hashlib.sha256()
    for x, y in batches:
        pixels.update(np.ascontiguousarray(x, np.float32).data)
        labels.update(np.ascontiguousarray(y, np.int32).data)
    return pixels.hexdigest() + labels.hexdigest()


def stage_key(stage: Stage, eps: float) -> str:
    return json.dumps({**dataclasses.asdict(stage), "eps": eps}, sort_keys=True)


class Journal:
    def __init__(
        self, database: sqlite3.Connection, file: Path | None, committed: Callable[[], None]
    ) -> None:
        self._database, self._file, self._committed = database, file, committed
        # Held until it closes, so that a second evaluation cannot change the subject meanwhile.
        database.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT")
        if self._one("PRAGMA user_version")[0] > FORMAT_VERSION:
            raise UserError(f"{file} is from a newer release. Upgrade robust_vit_jax.")
        database.executescript(_SCHEMA)

    def begin(self, identity: Identity, *, certain: bool) -> None:
        """Keeps the verdicts if they are of this evaluation. Never drops unfinished work.

        Unless the identity is `certain` to tell models apart, it only serves to resume.
        """
        if saved := self.saved_identity():
            unfinished = self._is_unfinished()
            differences = identity.differences(saved)
            if differences and unfinished:
                raise self._refusal(f"which differs in its {' and '.join(differences)}")
            if unfinished and saved.release == "0.1.0" and len(saved.logits) == 3:
                # That release's targeted APGD missed one of three classes, so it runs again.
                self._database.execute(
                    "DELETE FROM verdicts WHERE NOT broken AND stage LIKE '%apgd_t%'"
                )
                self._database.execute("UPDATE subject SET identity = ?", (identity.to_json(),))
            # A later release may have mended an attack.
            if unfinished or (certain and not differences and saved.release == identity.release):
                return
        self._database.executescript(
            "DELETE FROM verdicts; DELETE FROM subject; VACUUM; "
            f"PRAGMA user_version={FORMAT_VERSION}"
        )
        self._database.execute("INSERT INTO subject VALUES (?)", (identity.to_json(),))

    def saved_identity(self) -> Identity | None:
        row = self._one("SELECT identity FROM subject")
        return Identity(**json.loads(row[0])) if row else None

    def check_finished(self) -> None:
        if self._is_unfinished():
            raise self._refusal("which training would make void")

    def verdicts(self, stage: str) -> Iterator[tuple[Verdict, bool]]:
        """Each without its image, and whether it has one."""
        rows = self._database.execute(
            "SELECT place, broken, prediction, not_finite, zero_gradient, NULL, image IS NOT NULL "
            "FROM verdicts WHERE stage = ?",
            (stage,),
        )
        return ((Verdict._make(row[:-1]), row[-1]) for row in rows)

    def add(self, stage: str, verdict: Verdict) -> None:
        """A second verdict on an image counts only if it is that the image broke."""
        image = None if verdict.image is None else verdict.image.astype("<f4").tobytes()
        self._database.execute("INSERT OR IGNORE INTO unfinished VALUES (?)", (stage,))
        self._database.execute(
            f"INSERT OR {'REPLACE' if verdict.broken else 'IGNORE'} INTO verdicts "
            "VALUES (?, ?, ?, ?, ?, ?, ?)",
            (stage, *map(int, verdict[:-1]), image),
        )

    def adversarial(self, stages: Sequence[str], place: int) -> tuple[str, int, np.ndarray] | None:
        """The first of these stages that kept an image for that place: it, its class and pixels."""
        for stage in stages:
            if row := self._one(
                "SELECT prediction, image FROM verdicts "
                "WHERE stage = ? AND place = ? AND image IS NOT NULL",
                (stage, place),
            ):
                return stage, row[0], np.frombuffer(row[1], "<f4")
        return None

    def commit(self) -> None:
        self._database.commit()
        self._committed()

    def finish(self, stages: Sequence[str]) -> None:
        """Ends the evaluation that ran these stages. Another's may still be unfinished."""
        self._database.executemany("DELETE FROM unfinished WHERE stage = ?", zip(stages))
        self.commit()

    def _is_unfinished(self) -> bool:
        return self._one("SELECT 1 FROM unfinished") is not None

    def _one(self, query: str, values: tuple[Any, ...] = ()) -> Any:
        return self._database.execute(query, values).fetchone()

    def _refusal(self, reason: str) -> UserError:
        return UserError(
            f"{self._file} holds an unfinished evaluation, {reason}. Finish that one with the "
            "settings that started it, or delete the file to give it up."
        )


@contextlib.contextmanager
def open_journal(
    folder: Path | None, committed: Callable[[], None] = lambda: None
) -> Iterator[Journal]:
    """The journal in that folder, or one in memory. Whatever ends the block, its verdicts stay."""
    file = folder / JOURNAL if folder else None
    try:
        with contextlib.closing(sqlite3.connect(file or ":memory:", timeout=0.5)) as database:
            try:
                yield Journal(database, file, committed)
            finally:
                database.commit()
    except sqlite3.Error as error:
        cause, kind = f"Cannot use {file} ({first_line(error)})", _error_kind(error)
        if kind in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
            raise InUse(f"{cause}. Wait for the other evaluation that is using it.") from error
        if kind in (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_ERROR):
            raise UserError(
                f"{cause}. Restore it, or delete it to start the evaluation again."
            ) from error
        raise OSError(f"{cause}; the verdicts that it holds are intact") from error


def _error_kind(error: sqlite3.Error) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF  # The rest is the extended code.


def check_none_unfinished(folder: Path) -> None:
    if (folder / JOURNAL).exists():
        with open_journal(folder) as journal:
            journal.check_finished()
