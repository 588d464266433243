"""Runs a stage over any number of images, in a batch whose finished slots take the next image."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from robust_vit_jax.attacks.compiled import Judgement, advance, fresh_slots, judge, rank_rivals
from robust_vit_jax.attacks.gradient_masking import are_probabilities
from robust_vit_jax.attacks.protocol import NO_TARGET, Context, Jobs, Victim
from robust_vit_jax.attacks.stages import TARGETS, Stage
from robust_vit_jax.runtime.devices import replicated, split_by_example
from robust_vit_jax.threat import Threat

# In weights × pixel values: what a CPU gets through in about the time of one compilation.
_WORTH_COMPILING = 1e13
_rank_rivals = jax.jit(rank_rivals, static_argnums=2)


class Example(NamedTuple):
    place: int  # in the whole set
    image: np.ndarray
    label: int
    rivals: np.ndarray  # see rank_rivals


class Verdict(NamedTuple):
    """How an image came out of a stage. One with NaN logits or gradients is `broken` too."""

    place: int
    broken: bool
    prediction: int
    not_finite: bool
    zero_gradient: bool
    image: np.ndarray | None


class Clean(NamedTuple):
    """What the model makes of the clean images."""

    labels: np.ndarray
    predictions: np.ndarray
    finite: np.ndarray
    rivals: np.ndarray
    first_logits: np.ndarray  # of the first image
    probabilities: bool  # whether its outputs look like those

    @property
    def classes(self) -> int:
        return len(self.first_logits)

    @property
    def correct(self) -> np.ndarray:
        return np.asarray(self.finite & (self.predictions == self.labels))

    @staticmethod
    def joined(parts: "Sequence[Clean]") -> "Clean":
        y, predictions, finite, rivals = map(
            np.concatenate, zip(*(p[:4] for p in parts), strict=True)
        )
        probabilities = all(part.probabilities for part in parts)
        return Clean(y, predictions, finite, rivals, parts[0].first_logits, probabilities)


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What a stage did. `robust` is bool[examples], after this stage and all before it."""

    stage: Stage
    robust: np.ndarray
    attacked: int
    not_finite: int
    zero_gradients: int


def run_stages(
    stages: Sequence[Stage],
    robust: np.ndarray,
    attack: Callable[[Stage, np.ndarray], Generator[Verdict, None, None]],
) -> list[Outcome]:
    """Runs each stage on the images that survived those before it.

    `attack(stage, robust)` yields a verdict on each image for which `robust` is true.
    """
    outcomes = []
    for stage in stages:
        broken, not_finite, zero = np.zeros((3, len(robust)), bool)
        with contextlib.closing(attack(stage, robust)) as verdicts:
            for verdict in verdicts:
                place = verdict.place
                broken[place] |= bool(verdict.broken)
                not_finite[place], zero[place] = verdict.not_finite, verdict.zero_gradient
        counts = [int(flags.sum()) for flags in (robust, not_finite, zero)]
        robust = robust & ~broken
        outcomes.append(Outcome(stage, robust, *counts))
    return outcomes


@dataclasses.dataclass
class _Job:
    example: Example
    run: int = 0
    iterations: int = 0
    zero_gradient: bool = False


@functools.lru_cache
def _jit_advance(mesh: Mesh) -> Any:
    return jax.jit(advance, out_shardings=split_by_example(mesh), donate_argnames="slots")


class Pool:
    """A model, a threat and the devices. `size` images, a multiple of those, run at a time."""

    def __init__(
        self, victim: Victim, threat: Threat, key: jax.Array, mesh: Mesh, size: int
    ) -> None:
        self.victim, self._key = jax.device_put((victim, key), replicated(mesh))
        self.threat, self.size, self._mesh = threat, size, mesh
        self._draws = itertools.count()
        # A plain function hides its weights, so it is taken to be large.
        self._weights = sum(leaf.size for leaf in jax.tree.leaves(self.victim)) or 10**7

    def with_threat(self, threat: Threat) -> "Pool":
        return Pool(self.victim, threat, self._key, self._mesh, self.size)

    def classify(self, batches: Iterable[tuple[np.ndarray, np.ndarray]]) -> Clean:
        """The clean images, from batches of at most `size`."""
        parts = []
        for images, labels in batches:
            count = len(labels)
            rows = np.minimum(np.arange(self.size), count - 1)  # Padding repeats the last image.
            x, y = images[rows].astype(np.float32), labels[rows].astype(np.int32)
            seen = self._judge(*self._put((x, np.zeros_like(x))))
            found = (y, seen.logits, seen.finite, _rank_rivals(seen.logits, y, TARGETS))
            y, logits, finite, rivals = (np.array(part)[:count] for part in found)
            predictions, first = logits.argmax(axis=-1), logits[0].copy()
            parts.append(Clean(y, predictions, finite, rivals, first, are_probabilities(logits)))
        return Clean.joined(parts)

    def attack(
        self, stage: Stage, examples: Iterator[Example], classes: int
    ) -> Iterator[list[Verdict]]:
        """The verdicts on the examples, a few at a time, as they end; often none at all."""
        attack, runs = stage.attack, stage.runs(classes)
        burst = _burst(attack.iterations)
        jobs: list[_Job | None] = [None] * self.size
        slots = context = None
        while True:
            jobs = [job or _next_job(examples) for job in jobs]
            taken = [row for row, job in enumerate(jobs) if job]
            if not taken:
                return
            left = max(
                ((runs - job.run) * attack.iterations - job.iterations) * job.example.image.size
                for job in filter(None, jobs)
            )
            if (size := self._size_for(len(taken), left, len(jobs))) < len(jobs):
                rows = (taken + [row for row, job in enumerate(jobs) if not job])[:size]
                jobs, context = [jobs[row] for row in rows], None
                slots = self._put(jax.tree.map(lambda x, r=rows: np.asarray(x)[r], slots))
            restart = np.array([job is not None and job.iterations == 0 for job in jobs])
            if context is None or restart.any():
                context = Context(
                    self.victim, self.threat, self._put(_stack(stage, jobs)), self._key
                )
            if slots is None:
                shapes = jax.eval_shape(fresh_slots, attack, context)
                slots = self._put(jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes))

            step = _jit_advance(self._mesh)
            slots, running = step(attack, context, slots, self._put(restart), burst, self._draw())
            for job in filter(None, jobs):
                job.iterations += burst
            ended = [row for row, on in enumerate(np.asarray(running)) if jobs[row] and not on]
            yield (
                self._settle(stage.name, jobs, ended, runs, context, slots.finding) if ended else []
            )

    def _settle(
        self,
        name: str,
        jobs: list[Any],
        ended: list[int],
        runs: int,
        context: Context,
        finding: Any,
    ) -> list[Verdict]:
        """Frees the slots whose image has its verdict, and sets the others to their next run."""
        seen = jax.device_get(self._judge(context.jobs.images, finding.delta))
        not_finite, zero_gradient = jax.device_get((finding.not_finite, finding.zero_gradient))
        verdicts = []
        for row in ended:
            job, prediction = jobs[row], int(seen.logits[row].argmax())
            failed = bool(not_finite[row] or not seen.finite[row])
            if not (failed or seen.allowed[row]):
                raise RuntimeError(f"{name} left the threat model. This is a bug.")
            job.zero_gradient |= bool(zero_gradient[row])
            broken = failed or prediction != job.example.label
            if broken or job.run + 1 == runs:
                image = None if failed else seen.images[row].copy()
                place = job.example.place
                verdicts.append(
                    Verdict(place, broken, prediction, failed, job.zero_gradient, image)
                )
                jobs[row] = None
            else:
                job.run, job.iterations = job.run + 1, 0
        return verdicts

    def _size_for(self, images: int, work: int, current: int) -> int:
        """The smallest of a few fixed sizes that holds the images, if it is worth compiling.

        `work` is the ticks left times an image's values. Clocks would judge that better, but the
        batch shapes, and with them the rounding, would then differ from run to run.
        """
        sizes = (-(-self.size // (part * self._mesh.size)) * self._mesh.size for part in (16, 4))
        saved = {size: (current - size) * work * self._weights for size in sizes if size >= images}
        return min((size for size in saved if saved[size] > _WORTH_COMPILING), default=current)

    def _judge(self, images: jax.Array, delta: jax.Array) -> Judgement:
        return judge(self.victim, self.threat, images, delta, self._draw())

    def _draw(self) -> jax.Array:
        if not self.victim.takes_key:
            return self._key
        # Counted down from the top, since the images' keys count up from 0.
        return jax.random.fold_in(self._key, np.uint32(2**32 - 1 - next(self._draws)))

    def _put(self, batch: Any) -> Any:
        return jax.device_put(batch, split_by_example(self._mesh))


def _burst(iterations: int) -> int:
    """The ticks between two refills: about 20, in 4 to 100 equal parts of a run.

    A broken image idles to the end of its burst, and the devices idle between two.
    """
    return math.ceil(iterations / min(max(math.ceil(iterations / 20), 4), 100))


def _next_job(examples: Iterator[Example]) -> _Job | None:
    example = next(examples, None)
    return None if example is None else _Job(example)


def _stack(stage: Stage, jobs: list[_Job | None]) -> Jobs:
    """An empty slot repeats another's job, and nobody reads its result."""
    filled = [job or next(filter(None, jobs)) for job in jobs]
    numbers = [
        (
            job.example.label,
            job.example.rivals[job.run // stage.restarts] if stage.targets else NO_TARGET,
            job.example.place,
            job.run,
        )
        for job in filled
    ]
    images: Any = np.stack([job.example.image for job in filled], dtype=np.float32)
    return Jobs(images, *np.array(numbers, np.int32).T)
