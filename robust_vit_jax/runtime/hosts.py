"""Exchanges values between the processes of a cluster. With one process, nothing is sent.

Every process must make the same calls in the same order, from its main thread.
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
    """Returns whether this process writes the logs and the work directory's small files."""
    return jax.process_index() == 0


def gather(value: T) -> list[T]:
    """Returns the value of every process, in the order of the processes."""
    if jax.process_count() == 1:
        return [value]
    data = pickle.dumps(value)
    longest = int(process_allgather(np.int32(len(data))).max())
    # Each size is compiled, so padding keeps the sizes few. Unpickling ignores the padding.
    padded = np.frombuffer(data.ljust(max(4096, 1 << longest.bit_length())), np.uint8)
    return [pickle.loads(row.tobytes()) for row in process_allgather(padded)]


def on_each(function: Callable[[], T]) -> list[T]:
    """Calls a function in every process, and returns all their results.

    A UserError or an OSError in one process is raised in all of them, so that none is left waiting.
    """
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
    """Returns this process's result once all have theirs. Errors are shared as in `on_each`."""
    results: list[T] = []
    on_each(lambda: results.append(function()))
    return results[0]


def on_leader(function: Callable[[], T]) -> T:
    """Calls a function in the leader only, and returns its result in every process."""
    return cast(T, on_each(lambda: function() if is_leader() else None)[0])


def process_share(items: np.ndarray) -> np.ndarray:
    """Returns the items that this process is responsible for."""
    return items[jax.process_index() :: jax.process_count()]


def pool_results(work: Iterator[list[T]], limit: float = math.inf) -> Iterator[list[T]]:
    """Yields the items that `work` gives in all processes, while each runs at its own pace.

    A deferred signal in any process stops them all, after they have received the finished items.
    Every device holds a whole exchange, so for large items set `limit`: a process starts an
    exchange once it has that many.
    """
    seconds = _SECONDS_BETWEEN_EXCHANGES if jax.process_count() > 1 else 0

    def work_a_while() -> tuple[list[T], bool, int]:
        found, deadline = [], time.monotonic() + seconds
        for items in work:
            found += items
            if time.monotonic() >= deadline or len(found) >= limit or signals.received():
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
    """Takes the maximum of some numbers over all processes at each step, without blocking.

    With several processes, a call returns the result for the call `delay` calls earlier, or zeros
    if there was none.
    """

    def __init__(self, mesh: Mesh, delay: int) -> None:
        self._mesh, self._delay = mesh, delay
        self._max = jax.jit(lambda rows: rows.max(axis=0), out_shardings=replicated(mesh))
        self._pending: collections.deque[jax.Array] = collections.deque()

    def __call__(self, *numbers: int) -> list[int]:
        if jax.process_count() == 1:
            return list(numbers)
        rows = np.tile(np.array(numbers, np.int32), (len(self._mesh.local_devices), 1))
        self._pending.append(self._max(from_local_rows(self._mesh, rows)))
        if len(self._pending) <= self._delay:
            return [0] * len(numbers)
        return list(np.asarray(self._pending.popleft()).tolist())
