"""One image's way through the runs of a stage, and the rule for repeating a run in float32."""

import dataclasses

import jax.numpy as jnp
import numpy as np

from robust_vit_jax.attacks.verdicts import Example

_ROUNDING_STEPS = 4  # A margin of this many steps of a rounded logit is near, whatever it was.
_MOST_FALSE_CLAIMS = 8  # Each one costs a whole minimum-norm search.


@dataclasses.dataclass
class Job:
    """One image's progress: at least `iterations` into the first of the `runs` that it has left.

    Attributes:
        doubtful: the finished runs that rounding may have decided.
        spent: the iterations of all finished runs.
        judged: the number of times that a proposal was classified.
        clearance: see `Jobs`.
    """

    example: Example
    runs: list[int]
    doubtful: list[int] = dataclasses.field(default_factory=list)
    iterations: int = 0
    spent: int = 0
    judged: int = 0
    clearance: float = 0.0
    false_claims: int = 0
    zero_gradient: bool = False

    def is_near(self, logits: np.ndarray, share: float, aimed: bool, precision: str) -> bool:
        """Checks whether a failure with these logits left only that share of the clean margin."""
        top, rival = logits.max(), logits[self.example.targets[0]] if aimed else np.sort(logits)[-2]
        step = abs(top) * float(jnp.finfo("bfloat16" if precision == "bfloat16" else "float16").eps)
        return bool(top - rival <= max(share * self.example.lead, _ROUNDING_STEPS * step))

    def searches_again(self, logits: np.ndarray) -> bool:
        """After a search's false claim, asks for more clearance, unless that has been futile."""
        second, first = np.sort(logits)[-2:]
        # It grows even if the logits are tied, so that false claims come to an end.
        self.clearance = 2 * (self.clearance + max(first - second, 1e-6 * 2**self.false_claims))
        self.false_claims += 1
        return self.false_claims <= _MOST_FALSE_CLAIMS

    def in_float32(self) -> "Job":
        """Returns the job of repeating the doubtful runs."""
        return dataclasses.replace(self, runs=self.doubtful, doubtful=[])
