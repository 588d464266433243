"""Runs attacks on any number of images, in a batch whose finished slots take the next image."""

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

from robust_vit_jax.attacks.compiled import Judgement, advance, fresh_slots, judge
from robust_vit_jax.attacks.gradient_masking import are_probabilities
from robust_vit_jax.attacks.losses import rank_wrong_classes
from robust_vit_jax.attacks.protocol import NO_TARGET, Context, Finding, Jobs, Victim
from robust_vit_jax.attacks.stages import TARGETS, Stage
from robust_vit_jax.runtime.devices import batch_sharding, replicated
from robust_vit_jax.threat import Threat

# A CPU does about this much work, in weights × pixel values, in the time of one compilation.
_WORTH_COMPILING = 1e13
_rank_targets = jax.jit(rank_wrong_classes, static_argnums=2)


class Example(NamedTuple):
    """A test image to attack.

    `place` is its index in the test set, and `targets` its wrong classes from the likeliest down.
    """

    place: int
    image: np.ndarray
    label: int
    targets: np.ndarray


class Verdict(NamedTuple):
    """The result of one stage for the image whose index in the test set is `place`.

    An image with NaN logits or gradients counts as `broken` too, and has no adversarial `image`.
    """

    place: int
    broken: bool
    prediction: int
    not_finite: bool
    zero_gradient: bool
    image: np.ndarray | None


class Clean(NamedTuple):
    """The model's results on the clean images.

    Attributes:
        labels: the true classes.
        predictions: the predicted classes.
        finite: whether each image's logits are finite.
        targets: each image's wrong classes, from the likeliest down, for the targeted attacks.
        first_logits: the logits of the first image.
        probabilities: whether the model's outputs look like probabilities rather than logits.
    """

    labels: np.ndarray
    predictions: np.ndarray
    finite: np.ndarray
    targets: np.ndarray
    first_logits: np.ndarray
    probabilities: bool

    @property
    def classes(self) -> int:
        return len(self.first_logits)

    @property
    def correct(self) -> np.ndarray:
        return np.asarray(self.finite & (self.predictions == self.labels))

    @staticmethod
    def joined(batches: "Sequence[Clean]") -> "Clean":
        """Concatenates the results of consecutive batches."""
        columns = zip(*(batch[:4] for batch in batches), strict=True)
        y, predictions, finite, targets = map(np.concatenate, columns)
        probabilities = all(batch.probabilities for batch in batches)
        return Clean(y, predictions, finite, targets, batches[0].first_logits, probabilities)


@dataclasses.dataclass(frozen=True)
class Outcome:
    """The result of one stage on the whole test set.

    `robust` is bool[examples], after this stage and all before it. The other fields count the
    images that the stage attacked, and those on which it met a NaN or a zero gradient.
    """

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
                index = verdict.place
                broken[index] |= bool(verdict.broken)
                not_finite[index], zero[index] = verdict.not_finite, verdict.zero_gradient
        counts = [int(flags.sum()) for flags in (robust, not_finite, zero)]
        robust = robust & ~broken
        outcomes.append(Outcome(stage, robust, *counts))
    return outcomes


@dataclasses.dataclass
class _Job:
    """One image's progress through a stage: `iterations` into run number `run`, out of `runs`."""

    example: Example
    stage: Stage
    runs: int
    run: int = 0
    iterations: int = 0
    zero_gradient: bool = False

    @property
    def target(self) -> int:
        stage = self.stage
        return self.example.targets[self.run // stage.restarts] if stage.targets else NO_TARGET


@functools.lru_cache
def _jit_advance(mesh: Mesh) -> Any:
    return jax.jit(advance, out_shardings=batch_sharding(mesh), donate_argnames="slots")


class Pool:
    """Classifies and attacks images, `size` at a time, which is a multiple of the device count."""

    def __init__(
        self, victim: Victim, threat: Threat, key: jax.Array, mesh: Mesh, size: int
    ) -> None:
        self.victim, self._key = jax.device_put((victim, key), replicated(mesh))
        self.threat, self.size, self._mesh = threat, size, mesh
        self._key_count = itertools.count()
        # A plain function hides its weights, so it is assumed to be large.
        self._weights = sum(leaf.size for leaf in jax.tree.leaves(self.victim)) or 10**7

    def with_threat(self, threat: Threat) -> "Pool":
        """Returns a pool with the same model and devices, under another threat model."""
        return Pool(self.victim, threat, self._key, self._mesh, self.size)

    def classify(self, batches: Iterable[tuple[np.ndarray, np.ndarray]]) -> Clean:
        """Classifies the clean images, given in batches of at most `size`."""
        cleans = []
        for images, labels in batches:
            count = len(labels)
            rows = np.minimum(np.arange(self.size), count - 1)  # Padding repeats the last image.
            x, y = images[rows].astype(np.float32), labels[rows].astype(np.int32)
            judged = self._judge(*self._put((x, np.zeros_like(x))))
            columns = (y, judged.logits, judged.finite, _rank_targets(judged.logits, y, TARGETS))
            y, logits, finite, targets = (np.array(column)[:count] for column in columns)
            predictions, first = logits.argmax(axis=-1), logits[0].copy()
            cleans.append(Clean(y, predictions, finite, targets, first, are_probabilities(logits)))
        return Clean.joined(cleans)

    def attack(
        self, stage: Stage, examples: Iterator[Example], classes: int
    ) -> Iterator[list[Verdict]]:
        """Attacks the examples. After each burst, yields the new verdicts, which are often none."""
        attack, runs = stage.attack, stage.runs(classes)
        burst = _burst(attack.iterations)
        waiting = (_Job(example, stage, runs) for example in examples)
        jobs: list[_Job | None] = [None] * self.size
        slots = context = None
        while True:
            jobs = [job or next(waiting, None) for job in jobs]
            occupied = [row for row, job in enumerate(jobs) if job]
            if not occupied:
                return
            work = max(
                ((runs - job.run) * attack.iterations - job.iterations) * job.example.image.size
                for job in filter(None, jobs)
            )
            if (size := self._size_for(len(occupied), work, len(jobs))) < len(jobs):
                rows = (occupied + [row for row, job in enumerate(jobs) if not job])[:size]
                jobs, context = [jobs[row] for row in rows], None
                slots = self._put(jax.tree.map(lambda x, r=rows: np.asarray(x)[r], slots))
            restart = np.array([job is not None and job.iterations == 0 for job in jobs])
            if context is None or restart.any():
                context = Context(self.victim, self.threat, self._put(_stack(jobs)), self._key)
            if slots is None:
                shapes = jax.eval_shape(fresh_slots, attack, context)
                slots = self._put(jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes))

            step, key = _jit_advance(self._mesh), self._next_key()
            slots, running = step(attack, context, slots, self._put(restart), burst, key)
            for job in filter(None, jobs):
                job.iterations += burst
            ended = [row for row, on in enumerate(np.asarray(running)) if jobs[row] and not on]
            yield self._end_runs(jobs, ended, context, slots.finding) if ended else []

    def _end_runs(
        self, jobs: list[Any], ended: list[int], context: Context, finding: Finding
    ) -> list[Verdict]:
        """Judges the runs that ended in those slots, and returns the verdicts that are final.

        A slot whose image has its verdict is freed, and any other moves on to its next run.
        """
        judged = jax.device_get(self._judge(context.jobs.images, finding.delta))
        not_finite, zero_gradient = jax.device_get((finding.not_finite, finding.zero_gradient))
        verdicts = []
        for row in ended:
            job, prediction = jobs[row], int(judged.logits[row].argmax())
            failed = bool(not_finite[row] or not judged.finite[row])
            if not (failed or judged.allowed[row]):
                raise RuntimeError(f"{job.stage.name} left the threat model. This is a bug.")
            job.zero_gradient |= bool(zero_gradient[row])
            broken = failed or prediction != job.example.label
            if broken or job.run + 1 == job.runs:
                image = None if failed else judged.images[row].copy()
                index, zero = job.example.place, job.zero_gradient
                verdicts.append(Verdict(index, broken, prediction, failed, zero, image))
                jobs[row] = None
            else:
                job.run, job.iterations = job.run + 1, 0
        return verdicts

    def _size_for(self, images: int, work: int, current: int) -> int:
        """Returns a smaller batch size that holds the remaining images, if it is worth compiling.

        It is the smallest of a few fixed sizes, or else `current`. `work` is the number of
        iterations left times the number of values in an image. Timing would judge the saving
        better, but the batch shapes, and with them the rounding, would then differ from run to run.
        """
        sizes = (-(-self.size // (n * self._mesh.size)) * self._mesh.size for n in (16, 4))
        saved = {size: (current - size) * work * self._weights for size in sizes if size >= images}
        return min((size for size in saved if saved[size] > _WORTH_COMPILING), default=current)

    def _judge(self, images: jax.Array, delta: jax.Array) -> Judgement:
        return judge(self.victim, self.threat, images, delta, self._next_key())

    def _next_key(self) -> jax.Array:
        """Returns the random key for the next calls of the model."""
        if not self.victim.takes_key:
            return self._key
        # These keys count down from the top, because the images' keys count up from 0.
        return jax.random.fold_in(self._key, np.uint32(2**32 - 1 - next(self._key_count)))

    def _put(self, batch: Any) -> Any:
        return jax.device_put(batch, batch_sharding(self._mesh))


def _burst(iterations: int) -> int:
    """Returns the number of iterations in a burst, which runs between two refills of the slots.

    It is about 20, such that a run has 4 to 100 equal bursts. That is a compromise: a broken image
    idles until the end of its burst, and the devices idle between two bursts.
    """
    return math.ceil(iterations / min(max(math.ceil(iterations / 20), 4), 100))


def _stack(jobs: list[_Job | None]) -> Jobs:
    """Stacks the jobs into a batch. An empty slot repeats another job; its result is ignored."""
    filled = [job or next(filter(None, jobs)) for job in jobs]
    numbers = [(job.example.label, job.target, job.example.place, job.run) for job in filled]
    images: Any = np.stack([job.example.image for job in filled], dtype=np.float32)
    return Jobs(images, *np.array(numbers, np.int32).T)
