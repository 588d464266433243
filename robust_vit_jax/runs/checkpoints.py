"""Reads the checkpoints of a work directory, and writes them in the background.

docs/workdir.md describes the format.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint.experimental.v1 as ocp
from etils import epath

from robust_vit_jax.config.keys import CHECKPOINT_CHOICES
from robust_vit_jax.errors import UserError, first_line, is_transient, unknown
from robust_vit_jax.models.classifier import Classifier, variables, with_provenance, without_weights
from robust_vit_jax.models.network import variable_shapes
from robust_vit_jax.runs.checkpoint_paths import readable
from robust_vit_jax.runs.workdir import Workdir
from robust_vit_jax.runtime.console import log
from robust_vit_jax.runtime.hosts import is_leader, on_leader, together
from robust_vit_jax.storage.buckets import in_bucket
from robust_vit_jax.storage.files import wait_for_file, write_whole
from robust_vit_jax.training.state import TrainState, to_items

CHECKPOINT_VERSION = 3
LATE_SCORE = "score"  # A file, since a checkpoint is saved before it is measured.


class _Damaged(Exception):
    def __init__(self, path: epath.Path, reason: str) -> None:
        super().__init__(f"Cannot read the checkpoint {path} ({reason[:200]}).")
        self.path = path


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A complete checkpoint. `score` is its held-out PGD accuracy, if that was measured."""

    path: epath.Path
    step: int
    score: float | None
    metadata: dict[str, Any]

    def read_model(self, module: Any = None) -> Classifier:
        model = without_weights(self.metadata, module)
        shapes = variable_shapes(model.network)
        return model.replace(
            **{item: self.read(item, like) for item, like in shapes.items() if like}
        )

    def read_the_rest(self, model: Classifier) -> dict[str, Any]:
        """The items that only training needs. Each has the shape of one of the model's."""
        own = variables(model)
        items = self.metadata.get("checksums", ["momentum"])  # Older ones may list none.
        return {
            item: self.read(item, model.batch_stats if "batch_stats" in item else model.params)
            for item in items
            if item not in own
        }

    def read(self, item: str, like: Any) -> Any:
        """That item's arrays on the default device, whatever devices they were saved from."""
        return jax.device_put(self.read_to_host(item, like))

    def read_to_host(self, item: str, like: Any) -> Any:
        on_host = jax.tree.map(lambda x: np.empty(x.shape, x.dtype), like)
        try:
            with readable(self.path) as path:
                arrays = ocp.load_checkpointables(path, {item: on_host})[item]
        except Exception as error:  # Orbax raises plain Exception for unreadable arrays.
            raise _failure(self.path, error, first_line(error)) from error
        words = (np.asarray(leaf).view(np.uint32) for leaf in jax.tree.leaves(arrays))
        found = sum(int(x.sum(dtype=np.uint32)) for x in words) % 2**32  # As `checksum` has it.
        if self.metadata.get("checksums", {}).get(item, found) != found:
            raise _Damaged(self.path, f"the checksum of its {item} is wrong")
        return arrays


@dataclasses.dataclass(frozen=True)
class Restored:
    """A checkpoint that could be read, which `kind` it is, and all that have metadata."""

    kind: str
    checkpoint: Checkpoint
    model: Classifier
    rest: dict[str, Any]
    found: list[Checkpoint]
    damaged: list[epath.Path]


@jax.jit
def checksum(tree: Any) -> jax.Array:
    """The sum of float32 arrays' bits, modulo 2³². It is the same however they are sharded."""
    words = (jax.lax.bitcast_convert_type(leaf, jnp.uint32) for leaf in jax.tree.leaves(tree))
    return jnp.stack([x.sum(dtype=jnp.uint32) for x in words]).sum(dtype=jnp.uint32)


def restore(
    workdir: Workdir, which: str, *, whole: bool = False, module: Any = None
) -> Restored | None:
    """The `best` or `last` checkpoint that is intact; `auto` is the best if there are scores.

    `whole` reads what training needs too. `module` is the user's own, if the run has one.
    """
    if which not in CHECKPOINT_CHOICES:
        raise unknown("checkpoint", which, CHECKPOINT_CHOICES)
    found, damaged = [], []
    for path in workdir.checkpoint_paths():
        try:
            found.append(_open(path))
        except _Damaged as error:
            damaged.append(error)
    while found:
        kind, checkpoint = _choose(found, which, workdir)
        try:
            model = checkpoint.read_model(module)
            rest = checkpoint.read_the_rest(model) if whole else {}
        except _Damaged as error:
            damaged.append(error)
            found.remove(checkpoint)
            continue
        for problem in damaged:
            log.warning("%s Using that of step %d.", problem, checkpoint.step)
        model = with_provenance(model, training_images=workdir.training_images())
        return Restored(kind, checkpoint, model, rest, found, [d.path for d in damaged])
    if damaged:
        raise UserError(
            f"{damaged[0]} There is no other to go on from. Restore it from a copy, or choose "
            "another --workdir."
        ) from damaged[0]
    return None


def verify_checkpoint(path: epath.Path, items: Mapping[str, Any]) -> None:
    """Raises unless the checkpoint holds items of those shapes, with the right checksums."""
    if not is_leader():
        wait_for_file(path)
    try:
        checkpoint = _open(path)
        for item, like in items.items():
            checkpoint.read_to_host(item, like)
    except _Damaged as error:
        raise OSError(f"{error} It has only just been saved; the earlier ones are kept") from error


def best_step(scores: Mapping[int, float | None]) -> int | None:
    """The latest of those with the highest score, if any has one."""
    scored = [(score, step) for step, score in scores.items() if score is not None]
    return max(scored)[1] if scored else None


def _choose(found: list[Checkpoint], which: str, workdir: Workdir) -> tuple[str, Checkpoint]:
    best = best_step({c.step: c.score for c in found})
    if best is not None and which != "last":
        return "best", next(checkpoint for checkpoint in found if checkpoint.step == best)
    if which == "best":
        raise UserError(
            f"{workdir} has measured no held-out images, so it has no best checkpoint. Take the "
            "last."
        )
    return "last", found[-1]


def _open(path: epath.Path) -> Checkpoint:
    try:
        with readable(path) as opened:
            metadata: Any = ocp.checkpointables_metadata(opened).custom_metadata
        version, score = metadata["format_version"], metadata.get("score")
        if score is None and (path / LATE_SCORE).exists():
            score = float((path / LATE_SCORE).read_text())
    except Exception as error:
        raise _failure(path, error, "its metadata is damaged") from error
    if version > CHECKPOINT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this release reads up to "
            f"{CHECKPOINT_VERSION}. Upgrade robust_vit_jax."
        )
    return Checkpoint(path, int(path.name), score, metadata)


def _failure(path: epath.Path, error: Exception, reason: str) -> Exception:
    if is_transient(error):
        return OSError(f"Cannot read the checkpoint {path} just now ({first_line(error)[:200]})")
    return _Damaged(path, reason)


class _PreservationPolicy:
    """Orbax's preservation policy: the best, and the two latest, in case one gets damaged.

    Nothing goes that is not older than a checkpoint that has been read.
    """

    def __init__(self, earlier: Sequence[Checkpoint]) -> None:
        self.scores = {c.step: c.score for c in earlier if c.score is not None}
        self.last_read = earlier[-1].step if earlier else 0

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        steps = [checkpoint.step for checkpoint in checkpoints]
        best = best_step({step: self.scores.get(step) for step in steps})
        oldest = min(self.last_read, *sorted(steps)[-2:])
        return [step >= oldest or step == best for step in steps]


class CheckpointWriter:
    def __init__(
        self, workdir: Workdir, metadata: dict[str, Any], earlier: Sequence[Checkpoint]
    ) -> None:
        self._policy = _PreservationPolicy(earlier)
        self._metadata, self._folder = metadata, workdir.checkpoint_folder
        self._waiter = ThreadPoolExecutor(1)
        self._saving: Future[bool] | None = None
        self._unread: tuple[int, dict[str, Any]] | None = None
        with self._explained():
            self._checkpointer = ocp.training.Checkpointer(
                self._folder,
                preservation_policy=self._policy,
                cleanup_tmp_directories=True,
            )

    def save(self, step: int, epoch: int, state: TrainState) -> None:
        """Returns once the arrays are off the devices. `epoch` counts those that are complete."""
        self.wait()
        items = to_items(state)
        facts = {
            "format_version": CHECKPOINT_VERSION,
            "epoch": epoch,
            "score": None,  # See add_score.
            "skipped_steps": int(state.skipped),
            "checksums": {item: int(checksum(tree)) for item, tree in items.items()},
        }
        with self._explained():
            response = self._checkpointer.save_checkpointables_async(
                step,
                items,
                force=True,
                custom_metadata={**facts, **self._metadata},
            )
        assert response is not None
        self._saving = self._waiter.submit(response.result)
        self._unread = step, jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), items)

    def read_back(self) -> None:
        """Waits for the last save and reads it, after which the next may prune older ones."""
        self.wait()
        if self._unread:
            (step, items), self._unread = self._unread, None
            together(lambda: verify_checkpoint(self._folder / str(step), items))
            self._policy.last_read = step

    def add_score(self, step: int, score: float) -> None:
        """To a checkpoint that is stored. Saving it again would first delete it."""
        self._policy.scores[step], file = score, self._folder / str(step) / LATE_SCORE
        if in_bucket(file):
            on_leader(lambda: file.write_text(repr(score)))
        else:
            on_leader(lambda: write_whole(Path(file), repr(score)))

    def check(self) -> None:
        """Raises if the last save has failed, rather than train on with nowhere to save."""
        if self._saving and self._saving.done():
            self.wait()

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            with self._explained():
                saving.result()

    def close(self) -> None:
        """Waits until all is stored."""
        try:
            self.wait()
        finally:
            self._waiter.shutdown()
            with contextlib.suppress(Exception):  # It would raise a failed save's error again.
                self._checkpointer.close()

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # TensorStore reports a full disk as a ValueError.
            text = str(error)
            known = ("No space left on device", "Disk quota exceeded", "File too large")
            cause = next((cause for cause in known if cause in text), first_line(error)[:300])
            raise OSError(
                f"Cannot save a checkpoint in {self._folder} ({cause}); the earlier ones are intact"
            ) from error
