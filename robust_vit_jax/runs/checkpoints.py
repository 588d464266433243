"""Reads the checkpoints of a work directory, and writes them in the background.

docs/workdir.md describes the format.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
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
from robust_vit_jax.evaluation.report import Budget
from robust_vit_jax.models.classifier import (
    Classifier,
    model_from_description,
    variables,
)
from robust_vit_jax.models.custom import Custom
from robust_vit_jax.models.network import variable_shapes
from robust_vit_jax.models.provenance import Provenance
from robust_vit_jax.models.traces import check_same_module
from robust_vit_jax.runs.checkpoint_format import CHECKPOINT_VERSION, upgrade
from robust_vit_jax.runs.checkpoint_paths import readable
from robust_vit_jax.runs.workdir import Workdir
from robust_vit_jax.runtime.console import log
from robust_vit_jax.runtime.hosts import is_leader, on_leader, together
from robust_vit_jax.storage.buckets import in_bucket
from robust_vit_jax.storage.files import wait_for_file, write_atomically
from robust_vit_jax.training.state import INITIAL, TrainState, to_items

_SCORE_FILE = "score"  # The score has a file, since a checkpoint is saved before it is scored.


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

    @property
    def user_code(self) -> dict[str, Any]:
        """What identifies the user's `module`, `objective` and `attack`, if that was recorded."""
        return dict(self.metadata["user_code"])

    def read_model(self, module: Any = None) -> Classifier:
        """Reads the model. `module` is the user's Flax module, if the run has one."""
        model = model_from_description(self.metadata, module)
        if isinstance(model.network, Custom) and "module" in self.user_code:
            check_same_module(model.network, self.user_code["module"])
        shapes = variable_shapes(model.network)
        weights = {item: self.read(item, like) for item, like in shapes.items() if like}
        return model.replace(**weights)

    def read_initial_model(self, like: Classifier) -> Classifier:
        """Reads the model that training started from, given the trained one."""
        if INITIAL + "params" not in self.metadata["checksums"]:
            raise UserError(
                "The run has not kept the model that it started from. Set eval.before=false."
            )
        try:
            items = {k: self.read(INITIAL + k, tree) for k, tree in variables(like).items() if tree}
        except _Damaged as error:
            raise UserError(f"{error} Restore it, or set eval.before=false.") from error
        return like.replace(**items)

    def read_training_items(self, model: Classifier) -> dict[str, Any]:
        """Reads the items that only training needs, such as the optimiser's moments.

        Each has the shapes of the model's parameters or of its batch statistics.
        """
        model_items = variables(model)
        return {
            item: self.read(item, model.batch_stats if "batch_stats" in item else model.params)
            for item in self.metadata["checksums"]
            if item not in model_items
        }

    def read(self, item: str, like: Any) -> Any:
        """Reads an item's arrays to the default device, whichever devices saved them."""
        return jax.device_put(self.read_to_host(item, like))

    def read_to_host(self, item: str, like: Any) -> Any:
        """Reads an item with the shapes of `like` as NumPy arrays, and verifies its checksum."""
        on_host = jax.tree.map(lambda x: np.empty(x.shape, x.dtype), like)
        try:
            with readable(self.path) as path:
                arrays = ocp.load_checkpointables(path, {item: on_host})[item]
        except Exception as error:  # Orbax raises plain Exception for unreadable arrays.
            raise _failure(self.path, error, first_line(error)) from error
        words = (np.asarray(leaf).view(np.uint32) for leaf in jax.tree.leaves(arrays))
        found = sum(int(x.sum(dtype=np.uint32)) for x in words) % 2**32  # This equals `checksum`.
        if self.metadata["checksums"][item] not in (None, found):
            raise _Damaged(self.path, f"the checksum of its {item} is wrong")
        return arrays


@dataclasses.dataclass(frozen=True)
class Restored:
    """An intact checkpoint, with its contents.

    `kind` is `best` or `last`. `rest` holds the items that only training needs, if they were read.
    `found` lists the checkpoints that are not known to be damaged, the oldest first, and `damaged`
    lists the paths of the others.
    """

    kind: str
    checkpoint: Checkpoint
    model: Classifier
    provenance: Provenance
    rest: dict[str, Any]
    found: list[Checkpoint]
    damaged: list[epath.Path]


@jax.jit
def checksum(tree: Any) -> jax.Array:
    """Returns the sum of the bits of float32 arrays, modulo 2³², however they are sharded."""
    words = (jax.lax.bitcast_convert_type(leaf, jnp.uint32) for leaf in jax.tree.leaves(tree))
    return jnp.stack([x.sum(dtype=jnp.uint32) for x in words]).sum(dtype=jnp.uint32)


def restore(
    workdir: Workdir, which: str, *, whole: bool = False, module: Any = None
) -> Restored | None:
    """Reads the `best` or `last` intact checkpoint, or returns None if there is no checkpoint.

    `auto` means the best if any has a score, and otherwise the last. With `whole`, it also reads
    the items that only training needs. `module` is the user's Flax module, if the run has one.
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
            rest = checkpoint.read_training_items(model) if whole else {}
        except _Damaged as error:
            damaged.append(error)
            found.remove(checkpoint)
            continue
        for problem in damaged:
            log.warning("%s Using that of step %d.", problem, checkpoint.step)
        provenance = Provenance.from_dict(
            checkpoint.metadata["provenance"], workdir.training_images()
        )
        return Restored(kind, checkpoint, model, provenance, rest, found, [d.path for d in damaged])
    if damaged:
        raise UserError(
            f"{damaged[0]} There is no other checkpoint to use. Restore it from a copy, or choose "
            "another --workdir."
        ) from damaged[0]
    return None


def last_metadata(workdir: Workdir) -> dict[str, Any] | None:
    """Returns the metadata of the last checkpoint that has any intact, without reading weights."""
    for path in reversed(workdir.checkpoint_paths()):
        with contextlib.suppress(_Damaged):
            return _open(path).metadata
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
    """Returns the latest step with the highest score, or None if no step has a score."""
    scored = [(score, step) for step, score in scores.items() if score is not None]
    return max(scored)[1] if scored else None


def _choose(found: list[Checkpoint], which: str, workdir: Workdir) -> tuple[str, Checkpoint]:
    best = best_step({c.step: c.score for c in found})
    if best is not None and which != "last":
        return "best", next(checkpoint for checkpoint in found if checkpoint.step == best)
    if which == "best":
        raise UserError(
            f"{workdir} has measured no held-out images, so it has no best checkpoint. Use the "
            "last checkpoint."
        )
    return "last", found[-1]


def _open(path: epath.Path) -> Checkpoint:
    try:
        with readable(path) as opened:
            stored: Any = ocp.checkpointables_metadata(opened).custom_metadata
        metadata = upgrade(stored, int(path.name), str(path))
        score = metadata["score"]
        if score is None and (path / _SCORE_FILE).exists():
            score = float((path / _SCORE_FILE).read_text())
    except UserError:
        raise
    except Exception as error:
        raise _failure(path, error, "its metadata is damaged") from error
    return Checkpoint(path, int(path.name), score, metadata)


def _failure(path: epath.Path, error: Exception, reason: str) -> Exception:
    """Returns an OSError if the failure to read may be transient, and otherwise `_Damaged`."""
    if is_transient(error):
        return OSError(f"Cannot read the checkpoint {path} just now ({first_line(error)[:200]})")
    return _Damaged(path, reason)


class _PreservationPolicy:
    """Tells Orbax to keep the best checkpoint, and the two latest in case one gets damaged.

    A checkpoint is deleted only once a later one has been read successfully.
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
    """Saves checkpoints in the background, and prunes the old ones.

    `metadata` goes into every checkpoint. `earlier` lists those that the run already has.
    `store_metrics` is called before each write, so that no checkpoint is ahead of the metrics.
    """

    def __init__(
        self,
        workdir: Workdir,
        metadata: dict[str, Any],
        earlier: Sequence[Checkpoint],
        store_metrics: Callable[[], None],
    ) -> None:
        self.last_step, self._store_metrics = earlier[-1].step if earlier else 0, store_metrics
        self._policy = _PreservationPolicy(earlier)
        self._metadata, self._folder = metadata, workdir.checkpoint_folder
        self._waiter = ThreadPoolExecutor(1)
        self._saving: Future[bool] | None = None
        self._unread: tuple[int, dict[str, Any]] | None = None
        with self._explain_errors():
            self._checkpointer = ocp.training.Checkpointer(
                self._folder, preservation_policy=self._policy, cleanup_tmp_directories=True
            )

    def save(self, state: TrainState, *, final: bool = False, budget: Budget | None = None) -> None:
        """Starts a save, and returns once the arrays have been copied from the devices.

        After a skipped step it saves only the `final` state, because weights that give NaN must not
        cause the last good checkpoints to be pruned.
        """
        step = int(state.step)
        if step == self.last_step or (int(state.skips_in_a_row) and not final):
            return
        self._store_metrics()
        self.wait()
        items = to_items(state)
        facts = {
            "format_version": CHECKPOINT_VERSION,
            "epoch": step // self._metadata["steps_per_epoch"],
            "score": None,  # `add_score` stores it later.
            "skipped_steps": int(state.skipped),
            "budget": budget,
            "checksums": {item: int(checksum(tree)) for item, tree in items.items()},
        }
        with self._explain_errors():
            response = self._checkpointer.save_checkpointables_async(
                step, items, force=True, custom_metadata={**facts, **self._metadata}
            )
        assert response is not None
        self.last_step = step
        self._saving = self._waiter.submit(response.result)
        self._unread = step, jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), items)

    def read_back(self) -> None:
        """Waits for the last save and verifies it. The next save may then prune older ones."""
        self.wait()
        if self._unread:
            (step, items), self._unread = self._unread, None
            together(lambda: verify_checkpoint(self._folder / str(step), items))
            self._policy.last_read = step

    def add_score(self, step: int, score: float) -> None:
        """Adds a score file to a stored checkpoint, since saving again would first delete it."""
        if step != self.last_step:
            return
        self._store_metrics()
        self._policy.scores[step], file = score, self._folder / str(step) / _SCORE_FILE
        if in_bucket(file):
            on_leader(lambda: file.write_text(repr(score)))
        else:
            on_leader(lambda: write_atomically(Path(file), repr(score)))

    def check(self) -> None:
        """Raises if the last save has failed, so that training does not go on unsaved."""
        if self._saving and self._saving.done():
            self.wait()

    def wait(self) -> None:
        """Waits for the last save, and raises if it has failed."""
        saving, self._saving = self._saving, None
        if saving:
            with self._explain_errors():
                saving.result()

    def close(self) -> None:
        """Waits for the last save, and releases the writer's threads."""
        try:
            self.wait()
        finally:
            self._waiter.shutdown()
            with contextlib.suppress(Exception):  # It would raise a failed save's error again.
                self._checkpointer.close()

    @contextlib.contextmanager
    def _explain_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # TensorStore reports a full disk as a ValueError.
            text = str(error)
            known = ("No space left on device", "Disk quota exceeded", "File too large")
            cause = next((cause for cause in known if cause in text), first_line(error)[:300])
            raise OSError(
                f"Cannot save a checkpoint in {self._folder} ({cause}); the earlier ones are intact"
            ) from error
