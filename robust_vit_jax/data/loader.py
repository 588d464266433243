"""Makes batches with Grain, on threads or in worker processes.

A batch is a pair of uint8 pixels[batch, size, size, channels] and int32 labels[batch].
"""

import contextlib
import dataclasses
import functools
import importlib.machinery
import multiprocessing
import os
import shutil
import signal
import sys
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import grain
import jax
import numpy as np

from robust_vit_jax.data.dataset import Split, UnreadableImage
from robust_vit_jax.data.extra import Extra
from robust_vit_jax.data.photos import ModelInput, reader_of
from robust_vit_jax.data.transforms import Augmentation
from robust_vit_jax.errors import UserError
from robust_vit_jax.models.preprocessing import Preprocessing
from robust_vit_jax.runtime.accelerator import keep_to_the_cpu
from robust_vit_jax.runtime.console import log

Batch = tuple[Any, Any]
Batches = Generator[Batch, None, None]
UNREADABLE_SHARE = 0.01
_MAX_FAILED_READS = 100  # This many failures for one row of a batch stop the training.
_EXTRA_SEED = 2**30  # It keeps the extra images' augmentations independent of the dataset's.
_BUCKET_THREADS = 32  # A read from a bucket spends most of its time waiting for the network.
_BATCHES_PER_WORKER = 2
_MAX_WORKERS = 16
_MAX_GROUP = 32  # Handing a thread one small image at a time costs more than decoding it.
_SHARED_MEMORY = "/dev/shm"


def too_many_unreadable(count: int, total: int) -> bool:
    """Returns whether so many images are unreadable that training must stop. One is allowed."""
    return count > max(1, int(UNREADABLE_SHARE * total))


@dataclasses.dataclass
class UnreadableLog:
    """A record of the unreadable training images that were replaced by others.

    Attributes:
        total: the number of training images in the dataset.
        extra: the number of extra images. Their indices start at `total`.
        reasons: the error of each unreadable image, by index.
    """

    total: int
    extra: int = 0
    reasons: dict[int, UnreadableImage] = dataclasses.field(default_factory=dict)

    def add(self, index: int, reason: UnreadableImage) -> None:
        """Records and logs an unreadable image once. Raises a UserError if there are too many."""
        if index in self.reasons:
            return
        self.reasons[index] = reason
        is_extra = index >= self.total
        count = sum((other >= self.total) == is_extra for other in self.reasons)
        if too_many_unreadable(count, self.extra if is_extra else self.total):
            raise UserError(
                f"More than {UNREADABLE_SHARE:.0%} of the training images are unreadable. Check "
                f"the disk; --mode=check lists them all. The latest error: {reason}"
            )
        # Any host may meet the image, and hosts other than the leader log only errors.
        message = "Cannot read the image %s (%s). Training continues with another in its place."
        log.error(message, reason.name, reason.reason)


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
    unreadable: UnreadableLog | None = None,
    extra: Extra | None = None,
) -> Batches:
    """Yields the batches of `steps`, from an endless stream that is reshuffled on each pass.

    A batch depends only on the seed and its step, so resuming needs no saved position.

    Args:
        rows: the rows of each batch that this host reads. By default it reads them all.
        place: puts a batch on the devices, ahead of its step.
        unreadable: records the images that were replaced.
        extra: extra images, which fill the last rows of each batch from a separate stream.
    """
    unreadable = unreadable or UnreadableLog(len(split), len(extra.split) if extra else 0)
    host_rows = list(range(batch_size) if rows is None else rows)
    extra_rows = extra.rows if extra else 0
    dataset_rows = batch_size - extra_rows
    examples = extra_examples = _stream(split, augmentation, seed)
    if extra:
        extra_examples = _stream(extra.split, augmentation, seed ^ _EXTRA_SEED, len(split))

    def example(step: int, row: int) -> Any:
        if row < dataset_rows:
            return examples[step * dataset_rows + row]
        return extra_examples[step * extra_rows + row - dataset_rows]

    def batch(step: int) -> tuple[Batch, list[Any]]:
        read = functools.partial(example, step)
        found = read_ahead(host_rows, read, _BUCKET_THREADS) if in_bucket else map(read, host_rows)
        # Each image is copied into the batch while it is still in the CPU's cache.
        pixels, labels, failures = np.empty(0), np.empty(len(host_rows), np.int32), []
        for row, (image, labels[row], failed) in enumerate(found):
            if not row:
                pixels = np.empty((len(host_rows), *image.shape), np.uint8)
            pixels[row] = image
            failures += failed
        return (pixels, labels), failures

    threads = 0 if workers else min(cores(), 4)
    batches = grain.MapDataset.source(steps).map(batch)
    prepared = batches.to_iter_dataset(grain.ReadOptions(threads, prefetch_buffer_size=threads))
    if workers:
        options = grain.MultiprocessingOptions(workers, per_worker_buffer_size=_BATCHES_PER_WORKER)
        prepared = prepared.mp_prefetch(options, worker_init_fn=_start_worker)
    placed = iter(prepared.map(lambda made: (place(made[0]), made[1])))
    prefetched = grain.experimental.ThreadPrefetchDatasetIterator(placed, prefetch_buffer_size=2)
    hidden = _main_script_hidden() if workers else contextlib.nullcontext()
    with hidden, contextlib.closing(prefetched):
        placed.start_prefetch()  # Otherwise each worker would start only after the one before it.
        for ready, failures in prefetched:
            for position, reason in failures:
                unreadable.add(position, reason)
            yield ready


def _stream(split: Split, augmentation: Augmentation, seed: int, first: int = 0) -> Any:
    """Returns an endless stream of augmented examples, as (pixels, label, failures).

    An unreadable image is replaced by a random one. `failures` lists the error of each such image,
    with its position in the split plus `first`.
    """
    split = Split(reader_of(split).for_training(), split.indices)  # Workers need no other field.

    def augment(position: int, random: np.random.Generator) -> tuple[np.ndarray, int, list[Any]]:
        failures: list[tuple[int, UnreadableImage]] = []
        while True:
            try:
                pixels, label = split[position]
                return augmentation(pixels, random), label, failures
            except UnreadableImage as error:
                failures.append((first + position, UnreadableImage(error.name, error.reason)))
                if len(failures) == _MAX_FAILED_READS:
                    raise
                position = int(random.integers(len(split)))

    # Grain derives seeds from each operation's position, so reordering them changes the batches.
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
    """Yields every example once, preprocessed and in order. The last batch may be smaller."""
    read, preprocess = reader_of(split).for_evaluation, ModelInput(preprocessing, image_size)

    def batch(start: int) -> Batch:
        pairs = [read(i, preprocess) for i in split.indices[start : start + batch_size].tolist()]
        return np.stack([pixels for pixels, _ in pairs]), np.array([y for _, y in pairs], np.int32)

    return read_ahead(range(0, len(split), batch_size), batch, reading_threads(in_bucket))


def reading_threads(in_bucket: bool) -> int:
    return _BUCKET_THREADS if in_bucket else min(cores(), 16)


def read_ahead(
    items: Sequence[Any], read: Callable[[Any], Any], threads: int
) -> Generator[Any, None, None]:
    """Yields `map(read, items)`, computed ahead on threads. The decoders release the GIL."""
    options = grain.ReadOptions(threads, prefetch_buffer_size=2 * threads)
    results = grain.MapDataset.source(items).map(read).to_iter_dataset(options)
    with contextlib.closing(iter(results)) as iterator:
        yield from iterator


def read_in_groups(
    items: Any, read: Callable[[Any], Any], in_bucket: bool = False
) -> Generator[Any, None, None]:
    """Yields `read` of each slice of the items. They are short enough to use every thread."""
    threads = reading_threads(in_bucket)
    size = min(max(len(items) // (8 * threads), 1), _MAX_GROUP)
    if groups := [items[start : start + size] for start in range(0, len(items), size)]:
        yield from read_ahead(groups, read, threads)


def cores() -> int:
    """Returns the number of CPU cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def count_workers(wanted: int | str, medium: str, batch_bytes: int) -> int:
    """Returns the number of worker processes for `data.workers`, within the shared memory.

    `auto` gives 0 where threads are fast enough: on a CPU, and for images in memory.
    """
    room = _MAX_WORKERS if wanted == "auto" else int(wanted)
    if os.path.isdir(_SHARED_MEMORY):
        # A worker fills its queue and the parent's, and holds a batch. Running out is a bus error.
        batches = shutil.disk_usage(_SHARED_MEMORY).free // batch_bytes - 4
        room = max(0, min(room, batches // (2 * _BATCHES_PER_WORKER + 2)))
    if wanted == "auto":
        threads_suffice = medium == "memory" or jax.default_backend() == "cpu"
        return 0 if threads_suffice else min(room, cores() - 1)
    if room < int(wanted):
        raise UserError(
            f"{_SHARED_MEMORY} has room for the batches of {room} workers, not {wanted}. Lower "
            "data.workers, or enlarge the shared memory: docker run --shm-size=16g."
        )
    return room


def _start_worker(index: int, count: int) -> None:
    """Sets up a worker process to use only the CPU, and to end when its parent does.

    It ignores signals, because the parent saves a checkpoint first and then stops its workers.
    """
    keep_to_the_cpu()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)

    def end_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()


@contextlib.contextmanager
def _main_script_hidden() -> Iterator[None]:
    """Keeps worker processes from running the user's script again, since they do not need it.

    multiprocessing does not import a main module whose spec is named `__main__`.
    """
    main = sys.modules["__main__"]
    spec = getattr(main, "__spec__", None)
    main.__spec__ = importlib.machinery.ModuleSpec("__main__", None)
    try:
        yield
    finally:
        main.__spec__ = spec
