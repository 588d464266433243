"""What the processes of a cluster tell each other. With one process, each is a plain call.

Every process has to make the same calls in the same order, from its main thread.
"""

import collections
import math
import pickle
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh

from robust_vit_jax.errors import UserError
from robust_vit_jax.runtime import signals
from robust_vit_jax.runtime.devices import from_local_rows, replicated

T = TypeVar("T")
_SECONDS_BETWEEN_EXCHANGES = 5.0


def is_leader() -> bool:
    """The process that writes the logs and the work directory's small files."""
    return jax.process_index() == 0


def gather(value: T) -> list[T]:
    """Each process's value, in their order."""
    if jax.process_count() == 1:
        return [value]
    data = pickle.dumps(value)
    longest = int(process_allgather(np.int32(len(data))).max())
    # Each size compiles once, so there are few. Unpickling ignores the padding.
    padded = np.frombuffer(data.ljust(max(4096, 1 << longest.bit_length())), np.uint8)
    return [pickle.loads(row.tobytes()) for row in process_allgather(padded)]


def on_each(function: Callable[[], T]) -> list[T]:
    """Each process's result. An error that a user can cure is raised in all, so none is left."""
    if jax.process_count() == 1:
        return [function()]
    outcome: tuple[Any, Exception | None]
    try:
        outcome = function(), None
    except (UserError, OSError) as error:
        outcome = None, error
    outcomes: list[Any] = gather(outcome)
    for _, failure in outcomes:
        if failure:
            raise failure
    return [result for result, _ in outcomes]


def together(function: Callable[[], T]) -> T:
    """This process's own result, once all have theirs. Errors are shared as in `on_each`."""
    results: list[T] = []
    on_each(lambda: results.append(function()))
    return results[0]


def on_leader(function: Callable[[], T]) -> T:
    """Runs in the leader alone, and gives all its result."""
    results: list[Any] = on_each(lambda: function() if is_leader() else None)
    return cast(T, results[0])


def process_share(items: np.ndarray) -> np.ndarray:
    return items[jax.process_index() :: jax.process_count()]


def pooled(work: Iterator[list[T]], most: float = math.inf) -> Iterator[list[T]]:
    """What the `work` of all processes gives, as it comes. Each goes at its own pace.

    A signal that was put off in any process stops all, after they have what was done. Every
    device holds a whole exchange, so large items need a limit, `most`, for each process.
    """
    seconds = _SECONDS_BETWEEN_EXCHANGES if jax.process_count() > 1 else 0

    def work_a_while() -> tuple[list[T], bool, int]:
        found, deadline = [], time.monotonic() + seconds
        for items in work:
            found += items
            if time.monotonic() >= deadline or len(found) >= most or signals.received():
                return found, False, signals.received()
        return found, True, signals.received()

    while True:
        found, finished, received = zip(*on_each(work_a_while), strict=True)
        if any(found):
            yield [item for items in found for item in items]
        signals.stop_if(max(received))
        if all(finished):
            return


class ClusterMax:
    """The largest of some numbers over all processes, once a step, without waiting for a step.

    With several processes, the answer is that of the call `delay` calls earlier.
    """

    def __init__(self, mesh: Mesh, delay: int) -> None:
        self._mesh, self._delay = mesh, delay
        self._count = jax.jit(lambda votes: votes.max(axis=0), out_shardings=replicated(mesh))
        self._pending: collections.deque[jax.Array] = collections.deque()

    def __call__(self, *numbers: int) -> list[int]:
        if jax.process_count() == 1:
            return list(numbers)
        votes = np.tile(np.array(numbers, np.int32), (len(self._mesh.local_devices), 1))
        self._pending.append(self._count(from_local_rows(self._mesh, votes)))
        if len(self._pending) <= self._delay:
            return [0] * len(numbers)
        return list(np.asarray(self._pending.popleft()).tolist())
