"""Estimates how long the rest of some work will take."""

import collections
from collections.abc import Iterable

_LEAST_SECONDS, _LEAST_UNITS = 3.0, 3  # A pace that was measured on less is mostly noise.
_SAMPLE_ROUNDS, _LEAST_SAMPLE = 3, 10


class TimeLeft:
    """Follows `units` of work, of which `slots` run side by side.

    The clock starts when the first units are done, since their time includes starting up. If units
    differ in cost, `most` is the highest cost that one can have, and the caller records that of
    each finished one.
    """

    def __init__(self, units: int, slots: int = 1, most: int = 0) -> None:
        self._costs: collections.Counter[int] = collections.Counter()
        self._left, self._slots, self._most = units, slots, most
        self._started: float | None = None
        self._timed, self._elapsed = 0, 0.0
        self._awaited = set(range(max(_SAMPLE_ROUNDS * slots, _LEAST_SAMPLE)))

    def record_costs(self, costs: Iterable[int], turns: Iterable[int]) -> None:
        """Records the costs of some finished units, and their turns in the queue, from 0."""
        self._costs.update(costs)
        self._awaited.difference_update(turns)

    def record(self, count: int, now: float) -> None:
        """Records that `count` more units are done."""
        self._left -= count
        if self._started is None:
            self._started = now
        else:
            self._timed, self._elapsed = self._timed + count, now - self._started

    def pace(self) -> float | None:
        """Returns the units that are done in a second, or None until every slot has had a turn."""
        measured = self._elapsed > 0 and self._timed >= max(self._slots, _LEAST_UNITS)
        return self._timed / self._elapsed if measured else None

    def seconds(self) -> float | None:
        """Returns the time left, or None if the pace says little about it."""
        early = self._elapsed < _LEAST_SECONDS or self.pace() is None
        # The quickest units end first, and the slow ones must end too. They have if the whole head
        # of the queue is done, or if they have had the time, since they seldom need the most.
        work = sum(cost * count for cost, count in self._costs.items())
        biased = self._awaited and work < self._slots * self._most / 3
        if early or biased or self._left < self._slots:
            return None
        waiting = self._left - self._slots
        return (waiting + self._slots * self._tail()) * self._elapsed / self._timed

    def _tail(self) -> float:
        """Returns the expected work left in the slowest slot, as a multiple of the mean cost."""
        if not self._costs:
            return 1.0
        import numpy as np  # The programs load this module even to show their help.

        costs, counts = np.array(list(self._costs.items())).T
        costs = costs / np.average(costs, weights=counts)
        lengths = np.linspace(0, costs.max(), 50)
        # This is the chance that a slot, seen at a random moment, has more than that left to do.
        longer = np.average(np.maximum(costs - lengths[:, None], 0), axis=1, weights=counts)
        return float(np.trapezoid(1 - (1 - longer) ** self._slots, lengths))
