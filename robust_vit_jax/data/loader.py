"""Makes batches through Grain, on threads or in worker processes.

A batch is uint8 pixels[batch, size, size, channels] and int32 labels[batch].
"""

import contextlib
import dataclasses
import importlib.machinery
import multiprocessing
import os
import shutil
import signal
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any

import grain
import jax
import numpy as np

from robust_vit_jax.data.dataset import Split, UnreadableImage
from robust_vit_jax.data.extra import Extra
from robust_vit_jax.data.transforms import Augmentation
from robust_vit_jax.errors import UserError
from robust_vit_jax.models.preprocessing import Preprocessing
from robust_vit_jax.runtime.console import log

Batch = tuple[Any, Any]
Batches = Generator[Batch, None, None]
UNREADABLE_SHARE = 0.01
_TRIES = 100  # for one place in a batch
_EXTRA_SEED = 2**30  # So that the two streams do not augment alike.
_BUCKET_THREADS = 32  # A read waits for the network far longer than it works.
BATCHES_PER_WORKER = 2
_MOST_WORKERS = 16
_SHARED_MEMORY = "/dev/shm"


def too_many_unreadable(count: int, total: int) -> bool:
    return count > max(1, int(UNREADABLE_SHARE * total))


@dataclasses.dataclass
class Unreadable:
    """The training images that were replaced, by index: out of `total`, and then of `extra`."""

    total: int
    extra: int = 0
    reasons: dict[int, UnreadableImage] = dataclasses.field(default_factory=dict)

    def add(self, index: int, reason: UnreadableImage) -> None:
        if index in self.reasons:
            return
        self.reasons[index] = reason
        own = index < self.total
        alike = sum((other < self.total) == own for other in self.reasons)
        if too_many_unreadable(alike, self.total if own else self.extra):
            raise UserError(
                f"More than {UNREADABLE_SHARE:.0%} of the training images are unreadable. Check "
                f"the disk; --mode=check lists them all. The latest: {reason}"
            )
        # As an error, since another host than the one that logs may be the one to meet it.
        log.error(
            "Cannot read the image %s (%s). Training goes on with another in its place.",
            reason.name,
            reason.reason,
        )


def training_batches(
    split: Split,
    augmentation: Augmentation,
    *,
    batch_size: int,
    seed: int,
    steps: range,
    rows: Sequence[int] | None = None,
    workers: int = 0,
    in_bucket: bool = False,
    place: Callable[[Batch], Batch] = lambda batch: batch,
    unreadable: Unreadable | None = None,
    extra: Extra | None = None,
) -> Batches:
    """The batches of `steps`, from an endless stream that is shuffled anew on each pass.

    A batch depends on the seed and its step alone, so resuming needs no saved position.

    Args:
        rows: this host's part of each batch; all of it by default.
        place: puts a batch on the devices, ahead of its step.
        unreadable: notes the images that were replaced.
        extra: other images, with a stream of their own, for each batch's last rows.
    """
    unreadable = unreadable or Unreadable(len(split), len(extra.split) if extra else 0)
    offsets = list(range(batch_size) if rows is None else rows)
    extra_rows = extra.rows if extra else 0
    own_rows = batch_size - extra_rows
    examples = others = _stream(split, augmentation, seed)
    if extra:
        others = _stream(extra.split, augmentation, seed ^ _EXTRA_SEED, len(split))

    def example(place: tuple[int, int]) -> Any:
        step, row = place
        if row < own_rows:
            return examples[step * own_rows + row]
        return others[step * extra_rows + row - own_rows]

    def batch(step: int) -> tuple[Batch, list[Any]]:
        places = [(step, offset) for offset in offsets]
        found: Iterable[Any] = map(example, places)
        if in_bucket:
            found = read_ahead(places, example, _BUCKET_THREADS)
        # Each image goes into the batch while it is still in the cache.
        pixels, labels, failures = np.empty(0), np.empty(len(places), np.int32), []
        for row, (image, labels[row], failed) in enumerate(found):
            if not row:
                pixels = np.empty((len(places), *image.shape), np.uint8)
            pixels[row] = image
            failures += failed
        return (pixels, labels), failures

    threads = 0 if workers else min(cores(), 4)
    batches = grain.MapDataset.source(steps).map(batch)
    prepared = batches.to_iter_dataset(grain.ReadOptions(threads, prefetch_buffer_size=threads))
    if workers:
        options = grain.MultiprocessingOptions(workers, per_worker_buffer_size=BATCHES_PER_WORKER)
        prepared = prepared.mp_prefetch(options, worker_init_fn=start_worker)
    placed = grain.experimental.ThreadPrefetchIterDataset(
        prepared.map(lambda made: (place(made[0]), made[1])), prefetch_buffer_size=2
    )
    with (
        main_script_hidden() if workers else contextlib.nullcontext(),
        contextlib.closing(iter(placed)) as iterator,
    ):
        for ready, failures in iterator:
            for position, reason in failures:
                unreadable.add(position, reason)
            yield ready


def _stream(split: Split, augmentation: Augmentation, seed: int, first: int = 0) -> Any:
    """Endless augmented examples, each with the images that it replaces, counted from `first`."""
    split = Split(split.read, split.indices)  # All that a worker needs.

    def augment(position: int, random: np.random.Generator) -> tuple[np.ndarray, int, list[Any]]:
        failures: list[tuple[int, UnreadableImage]] = []
        while True:
            try:
                pixels, label = split[position]
                return augmentation(pixels, random), label, failures
            except UnreadableImage as error:
                failures.append((first + position, UnreadableImage(error.name, error.reason)))
                if len(failures) == _TRIES:
                    raise
                position = int(random.integers(len(split)))

    # Grain derives seeds from each operation's place here: another order gives other batches.
    stream = grain.MapDataset.source(range(len(split))).seed(seed).shuffle().repeat()
    return stream.random_map(augment)


def evaluation_batches(
    split: Split,
    *,
    batch_size: int,
    image_size: int,
    preprocessing: Preprocessing,
    in_bucket: bool = False,
) -> Batches:
    """Every example once, in order. The last batch may be short."""

    def batch(start: int) -> Batch:
        examples = map(split.__getitem__, range(start, min(start + batch_size, len(split))))
        pairs = [(preprocessing.apply(pixels, image_size), label) for pixels, label in examples]
        return np.stack([pixels for pixels, _ in pairs]), np.array([y for _, y in pairs], np.int32)

    return read_ahead(range(0, len(split), batch_size), batch, reading_threads(in_bucket))


def reading_threads(in_bucket: bool) -> int:
    return _BUCKET_THREADS if in_bucket else min(cores(), 16)


def read_ahead(
    items: Sequence[Any], read: Callable[[Any], Any], threads: int
) -> Generator[Any, None, None]:
    """`map(read, items)` on threads. The decoders let go of the interpreter while they work."""
    options = grain.ReadOptions(threads, prefetch_buffer_size=2 * threads)
    results = grain.MapDataset.source(items).map(read).to_iter_dataset(options)
    with contextlib.closing(iter(results)) as iterator:
        yield from iterator


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def count_workers(wanted: int | str, medium: str, batch_bytes: int) -> int:
    """`auto` gives none where threads keep up: on a CPU, and for images in memory."""
    room = _MOST_WORKERS if wanted == "auto" else int(wanted)
    if os.path.isdir(_SHARED_MEMORY):
        # Each has its queue, the parent's, and a batch in hand. Running out is a bus error.
        batches = shutil.disk_usage(_SHARED_MEMORY).free // batch_bytes - 4
        room = max(0, min(room, batches // (2 * BATCHES_PER_WORKER + 2)))
    if wanted == "auto":
        idle = medium == "memory" or jax.default_backend() == "cpu"
        return 0 if idle else min(room, cores() - 1)
    if room < int(wanted):
        raise UserError(
            f"{_SHARED_MEMORY} has room for the batches of {room} workers, not {wanted}. Lower "
            "data.workers, or enlarge it: docker run --shm-size=16g."
        )
    return room


def start_worker(index: int, count: int) -> None:
    """Runs first in each worker."""
    jax.config.update("jax_platforms", "cpu")
    # The parent saves first, and then stops its workers.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)

    def end_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()


@contextlib.contextmanager
def main_script_hidden() -> Iterator[None]:
    """Keeps workers from running the user's script again, which they need nothing of.

    multiprocessing leaves a main module alone if it is called `__main__`, as a package's is.
    """
    main = sys.modules["__main__"]
    spec = getattr(main, "__spec__", None)
    main.__spec__ = importlib.machinery.ModuleSpec("__main__", None)
    try:
        yield
    finally:
        main.__spec__ = spec
