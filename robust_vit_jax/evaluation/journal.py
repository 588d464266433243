"""Saves the verdict on each image in each stage as it comes, so that an evaluation can resume."""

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
from robust_vit_jax.attacks.losses import MASKED
from robust_vit_jax.attacks.protocol import Victim
from robust_vit_jax.attacks.stages import Stage
from robust_vit_jax.attacks.verdicts import Verdict
from robust_vit_jax.errors import InUse, UserError, first_line
from robust_vit_jax.evaluation.journal_upgrade import FORMAT_VERSION, upgrade
from robust_vit_jax.storage import JOURNAL

_SCHEMA = """
CREATE TABLE IF NOT EXISTS subject (identity TEXT);
CREATE TABLE IF NOT EXISTS unfinished (stage TEXT PRIMARY KEY);
CREATE TABLE IF NOT EXISTS verdicts (
    stage TEXT, place INTEGER, broken INTEGER, prediction INTEGER, not_finite INTEGER,
    zero_gradient INTEGER, image BLOB, misled INTEGER, forward INTEGER, backward INTEGER,
    rounded INTEGER, radius REAL, PRIMARY KEY (stage, place)
);
"""
_VERDICT = ", ".join(Verdict._fields[:-1])


@dataclasses.dataclass(frozen=True)
class Identity:
    """Everything that an evaluation's verdicts depend on, besides their stage.

    `weights` and `images` are digests. A plain function has no weights to digest, so `logits` holds
    the model's outputs for one probe image. In a transfer attack, both cover the source model too.
    `threat` holds the norm, the radius, a digest of any targets, and whether there is a source.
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
        """Returns the names of what differs between two evaluations, for use in a message."""
        logits, others = (np.maximum(side.logits, MASKED) for side in (self, other))
        rounding = 1e-4 * largest_logit(logits)
        same = {
            "test images": self.images == other.images,
            "threat": self.threat == other.threat,
            "seed": self.seed == other.seed,
        }
        same["model"] = self.weights == other.weights and (
            not same["test images"]
            or (logits.shape == others.shape and np.allclose(logits, others, 0, rounding, True))
        )
        return [what for what, equal in same.items() if not equal]


def digest_each(images: np.ndarray, labels: np.ndarray) -> bytes:
    """Digests each example separately, so that it does not matter how hosts divide the test set."""
    return b"".join(
        hashlib.sha256(np.ascontiguousarray(image, np.float32).data).digest() + b"%d " % label
        for image, label in zip(images, labels, strict=True)
    )


def stage_key(stage: Stage, eps: float, norm: str | None = None) -> str:
    """Returns the text that identifies a stage at that radius in the journal.

    `norm` is given only where it differs from that of the evaluation's `Identity`.
    """
    threat = {"eps": eps} | ({"norm": norm} if norm else {})
    return json.dumps(dataclasses.asdict(stage) | threat, sort_keys=True)


def bluntness(victim: Victim) -> float:
    """Ranks the attacks on that victim for the column `rounded`, with the strongest lowest."""
    return {"float32": 0, "bfloat16": 1}.get(victim.precision, 0.5) - 2 * bool(victim.repair)


class Journal:
    """The SQLite database of an evaluation's verdicts. It calls `committed` after each commit."""

    def __init__(
        self, database: sqlite3.Connection, file: Path | None, committed: Callable[[], None]
    ) -> None:
        self._database, self._file, self._committed = database, file, committed
        self._eps = 0.0
        # The lock lasts until the database closes, so no other evaluation can change the identity.
        database.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT")
        if self._first_row("PRAGMA user_version")[0] > FORMAT_VERSION:
            raise UserError(f"{file} is from a newer release. Upgrade robust_vit_jax.")
        database.executescript(_SCHEMA)

    def begin(
        self, identity: Identity, batches: Iterable[tuple[np.ndarray, np.ndarray]], *, certain: bool
    ) -> None:
        """Starts an evaluation, and discards the saved verdicts unless they belong to it.

        It never discards an unfinished evaluation, but refuses to start a different one. The
        verdicts of a finished one are reused only if the identity is `certain` to tell models
        apart. `batches` are the test set, which `upgrade` may have to read.
        """
        upgrade(self._database, identity.images, batches)
        self._eps = identity.threat["eps"]
        if row := self._first_row("SELECT identity FROM subject"):
            saved, unfinished = Identity(**json.loads(row[0])), self._is_unfinished()
            differences = identity.differences(saved)
            if differences and unfinished:
                raise self._refusal(f"which differs in its {' and '.join(differences)}")
            # Finished verdicts of another release are discarded, as an attack may have been fixed.
            if unfinished or (certain and not differences and saved.release == identity.release):
                return
        self._database.executescript("DELETE FROM verdicts; DELETE FROM subject; VACUUM")
        self._database.execute("INSERT INTO subject VALUES (?)", (identity.to_json(),))

    def check_finished(self) -> None:
        """Refuses further training if the journal holds an unfinished evaluation."""
        if self._is_unfinished():
            raise self._refusal("which training would invalidate")

    def verdicts(self, stage: str, blunt: float) -> Iterator[tuple[Verdict, bool]]:
        """Returns each saved verdict of a stage without its image, and whether one is stored.

        Of the verdicts of a greater `bluntness` than `blunt`, only real successes count.
        """
        rows = self._database.execute(
            f"SELECT {_VERDICT}, NULL, image IS NOT NULL FROM verdicts "
            "WHERE stage = ? AND (broken AND NOT not_finite OR rounded <= ?)",
            (stage, blunt),
        )
        return ((Verdict._make(row[:-1]), row[-1]) for row in rows)

    def add(self, stage: str, verdict: Verdict, blunt: float) -> None:
        """Saves a verdict. It replaces an earlier real success only if it says `broken` too."""
        if not verdict.broken and self._first_row(
            "SELECT 1 FROM verdicts WHERE stage = ? AND place = ? AND broken AND NOT not_finite",
            (stage, verdict.place),
        ):
            return
        image = None if verdict.image is None else verdict.image.astype("<f4").tobytes()
        counts: Any = verdict[:-2]
        values = (
            stage,
            *(None if x is None else int(x) for x in counts),
            verdict.radius,
            image,
            blunt,
        )
        self._database.execute("INSERT OR IGNORE INTO unfinished VALUES (?)", (stage,))
        self._database.execute(
            f"INSERT OR REPLACE INTO verdicts (stage, {_VERDICT}, image, rounded) "
            f"VALUES ({', '.join('?' * len(values))})",
            values,
        )

    def forget(self, stage: str) -> None:
        self._database.execute("DELETE FROM verdicts WHERE stage = ?", (stage,))
        self._database.execute("DELETE FROM unfinished WHERE stage = ?", (stage,))

    def adversarial(self, stages: Sequence[str], index: int) -> tuple[str, int, np.ndarray] | None:
        """Finds the first of these stages that stored an example within ε for that test image.

        Returns the stage's key, the predicted class and the flattened pixels, or else None.
        """
        for stage in stages:
            if row := self._first_row(
                "SELECT prediction, image FROM verdicts "
                "WHERE stage = ? AND place = ? AND image IS NOT NULL AND radius <= ?",
                (stage, index, self._eps),
            ):
                return stage, row[0], np.frombuffer(row[1], "<f4")
        return None

    def commit(self) -> None:
        self._database.commit()
        self._committed()

    def finish(self, stages: Sequence[str]) -> None:
        """Marks these stages as finished. Those of another evaluation may remain unfinished."""
        self._database.executemany("DELETE FROM unfinished WHERE stage = ?", zip(stages))
        self.commit()

    def _is_unfinished(self) -> bool:
        return self._first_row("SELECT 1 FROM unfinished") is not None

    def _first_row(self, query: str, values: tuple[Any, ...] = ()) -> Any:
        return self._database.execute(query, values).fetchone()

    def _refusal(self, reason: str) -> UserError:
        return UserError(
            f"{self._file} holds an unfinished evaluation, {reason}. Finish that evaluation with "
            "the settings that started it, or delete the file to discard it."
        )


@contextlib.contextmanager
def open_journal(
    folder: Path | None, committed: Callable[[], None] = lambda: None
) -> Iterator[Journal]:
    """Opens the journal in that folder, or else one in memory.

    Its verdicts are committed however the block ends, even by an exception.
    """
    file = folder / JOURNAL if folder else None
    try:
        with contextlib.closing(sqlite3.connect(file or ":memory:", timeout=0.5)) as database:
            try:
                yield Journal(database, file, committed)
            finally:
                database.commit()
    except sqlite3.Error as error:
        cause = f"Cannot use {file} ({first_line(error)})"
        kind = getattr(error, "sqlite_errorcode", 0) & 0xFF  # The higher bits only add detail.
        if kind in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
            raise InUse(f"{cause}. Wait for the other evaluation that is using it.") from error
        if kind in (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_ERROR):
            raise UserError(
                f"{cause}. Restore it, or delete it to start the evaluation again."
            ) from error
        raise OSError(f"{cause}; the verdicts that it holds are intact") from error


def check_none_unfinished(folder: Path) -> None:
    """Refuses further training if the folder holds an unfinished evaluation."""
    if (folder / JOURNAL).exists():
        with open_journal(folder) as journal:
            journal.check_finished()
