"""Writes checkpoints in the background."""

import contextlib
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint.experimental.v1 as ocp

from robust_vit_jax.buckets import in_bucket
from robust_vit_jax.checkpoints import (
    FORMAT_VERSION,
    LATE_SCORE,
    Checkpoint,
    best_step,
    checkpoint_folder,
    checksum,
    read_back,
)
from robust_vit_jax.errors import first_line
from robust_vit_jax.files import write_whole
from robust_vit_jax.hosts import on_leader, together
from robust_vit_jax.storage import Workdir
from robust_vit_jax.training.state import TrainState, to_items


class _Keep:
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
        self._keep = _Keep(earlier)
        self._metadata, self._folder = metadata, checkpoint_folder(workdir)
        self._waiter = ThreadPoolExecutor(1)
        self._saving: Future[bool] | None = None
        self._unread: tuple[int, dict[str, Any]] | None = None
        with self._explained():
            self._checkpointer = ocp.training.Checkpointer(
                self._folder,
                preservation_policy=self._keep,
                cleanup_tmp_directories=True,
            )

    def save(self, step: int, epoch: int, state: TrainState) -> None:
        """Returns once the arrays are off the devices. `epoch` counts those that are complete."""
        self.wait()
        items = to_items(state)
        facts = {
            "format_version": FORMAT_VERSION,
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
            together(lambda: read_back(self._folder / str(step), items))
            self._keep.last_read = step

    def add_score(self, step: int, score: float) -> None:
        """To a checkpoint that is stored. Saving it again would first delete it."""
        self._keep.scores[step], file = score, self._folder / str(step) / LATE_SCORE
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
