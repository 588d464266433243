"""Runs attacks on any number of images, in a batch whose finished slots take the next image.

The batch stays on the devices. Each image is sent there once, and comes back only if it is asked
for; otherwise the host sees just the logits and a few flags.
"""

import copy
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from robust_vit_jax.attacks._adaptive import AdaptiveApgd
from robust_vit_jax.attacks._minimum_norm import MinimumNorm
from robust_vit_jax.attacks.compiled import Judgement, Slots, advance, fresh_slots, judge
from robust_vit_jax.attacks.goal import NO_TARGET, Goal, Jobs
from robust_vit_jax.attacks.gradient_masking import are_probabilities
from robust_vit_jax.attacks.losses import rank_wrong_classes
from robust_vit_jax.attacks.programs import Program
from robust_vit_jax.attacks.protocol import Attack, Context, Finding, Victim
from robust_vit_jax.attacks.stages import TARGETS, Stage
from robust_vit_jax.attacks.verdicts import Clean, Verdict
from robust_vit_jax.runtime.devices import batch_sharding, compiler_options, platform_of, replicated
from robust_vit_jax.runtime.flops import count_flops
from robust_vit_jax.threat import Threat

# A device does about this many float32 FLOPs in the time of one compilation: a CPU for a few
# seconds, and an H100 for half a minute. Tensor cores do about eight times as many.
_CPU_FLOPS, _ACCELERATOR_FLOPS, _TENSOR_CORE_GAIN = 2e11, 1.5e15, 8
_FLOPS_PER_VALUE = 1000  # An attack's own work on each value takes as long as this many.
_MOST_FALSE_CLAIMS = 8  # Each one costs a whole minimum-norm search.
_rank_targets = jax.jit(rank_wrong_classes, static_argnums=2)


class Example(NamedTuple):
    """A test image to attack.

    `place` is its index in the test set. `targets` are its wrong classes from the likeliest down
    or, for an aimed attack, the chosen class alone.
    """

    place: int
    image: np.ndarray
    label: int
    targets: np.ndarray

    def is_broken_by(self, prediction: int, goal: Goal) -> bool:
        return bool(prediction == self.targets[0] if goal.aimed else prediction != self.label)


@dataclasses.dataclass
class _Job:
    """One image's progress through a stage: at least `iterations` into run number `run`.

    `spent` counts the iterations of its finished runs, and `judged` the times it was classified.
    `resumes` says that the run goes on after a false claim of success.
    """

    example: Example
    run: int = 0
    iterations: int = 0
    spent: int = 0
    judged: int = 0
    handicap: float = 0.0
    false_claims: int = 0
    resumes: bool = False
    zero_gradient: bool = False


class _Programs(NamedTuple):
    """The compiled functions on a batch that is split across the devices."""

    advance: Callable[..., Any]
    take_rows: Callable[..., Any]
    set_row: Callable[..., Any]


@functools.lru_cache
def _programs(mesh: Mesh) -> _Programs:
    split, options = batch_sharding(mesh), compiler_options(mesh)
    jit = functools.partial(jax.jit, out_shardings=split)
    return _Programs(
        Program(advance, out_shardings=split, donate_argnames="slots", compiler_options=options),
        jit(lambda tree, rows: jax.tree.map(lambda x: x[rows], tree)),
        jit(lambda batch, rows, image: batch.at[rows].set(image), donate_argnums=0),
    )


@jax.jit
def _take_image(batch: jax.Array, rows: np.ndarray) -> jax.Array:
    return batch[rows][0]


class Pool:
    """Classifies and attacks images, `size` at a time, which is a multiple of the device count.

    `victim` gives every verdict. The attacks are made on it too, or else on `attacked`, which is
    its repaired surrogate or, if the pool `transfers`, another model. `rounded` is the model that
    they are made on in bfloat16, if they should use tensor cores. Set `randomized` if a model
    gives other logits at each call.
    """

    def __init__(
        self,
        victim: Victim,
        threat: Threat,
        key: jax.Array,
        mesh: Mesh,
        size: int,
        goal: Goal = Goal(),
        attacked: Victim | None = None,
        rounded: Victim | None = None,
        transfers: bool = False,
    ) -> None:
        self.victim, self.key = jax.device_put((victim, key), replicated(mesh))
        self.attacked: Victim = jax.device_put(attacked, replicated(mesh)) or self.victim
        self.rounded: Victim | None = jax.device_put(rounded, replicated(mesh))
        self.threat, self.size, self.goal, self.mesh = threat, size, goal, mesh
        self.transfers, self.randomized = transfers, False
        self._key_count = itertools.count()

    def with_threat(self, threat: Threat) -> "Pool":
        """Returns a pool with the same models and devices, under another threat model."""
        other = copy.copy(self)
        other.threat = threat
        return other

    def classify(self, batches: Iterable[tuple[np.ndarray, np.ndarray]]) -> Clean:
        """Classifies the clean images, given in batches of at most `size`."""
        cleans = []
        for images, labels in batches:
            count = len(labels)
            rows = np.minimum(np.arange(self.size), count - 1)  # Padding repeats the last image.
            x, y = self.put(images[rows].astype(np.float32)), labels[rows].astype(np.int32)
            unchanged = x, jnp.zeros_like(x), np.arange(self.size) < count
            judged = self.judge(self.victim, *unchanged)
            # A transfer attacker cannot see which classes the victim favours, and saturated
            # probabilities do not show it.
            apart = self.transfers or self.attacked.repair
            seen = self.judge(self.attacked, *unchanged) if apart else judged
            columns = (y, judged.logits, judged.finite, _rank_targets(seen.logits, y, TARGETS))
            y, logits, finite, targets = (np.array(column)[:count] for column in columns)
            predictions, first = logits.argmax(axis=-1), logits[0].copy()
            cleans.append(Clean(y, predictions, finite, targets, first, are_probabilities(logits)))
        return Clean.joined(cleans)

    def attack(
        self,
        stage: Stage,
        examples: Iterator[Example],
        classes: int,
        wants_image: Callable[[Verdict], bool],
    ) -> Iterator[list[Verdict]]:
        """Attacks the examples. After each burst, yields the new verdicts, which are often none.

        A verdict gets its image only if `wants_image` says so.
        """
        if (first := next(examples, None)) is None:
            return
        batch = _Batch(self, stage, classes, first.image.shape)
        waiting = itertools.chain([first], examples)
        while batch.fill(waiting):
            batch.shrink()
            yield batch.end_runs(batch.advance(), wants_image)

    def judge(
        self, victim: Victim, images: jax.Array, delta: jax.Array, rows: np.ndarray
    ) -> Judgement:
        """Checks and classifies images + δ. Only the results where `rows` is true are needed."""
        victim = victim.replace(rows=rows) if victim.external else victim
        # Such a model may use JAX itself, and would wait for ever for a GPU that is calling it.
        run = judge.function if victim.opaque and self.transfers else judge
        return run(victim, self.threat, images, delta, self.next_key())

    def radius(self, length: float, mistaken: bool) -> float:
        """Returns the radius of an allowed proposal of that length, which rounding may lift over ε.

        It is ε unless the model is `mistaken` about the proposal, and not just by a lucky draw.
        """
        eps = float(self.threat.eps)
        return min(float(length), eps) if mistaken and not self.randomized else eps

    def attacked_by(self, stage: Stage) -> Victim:
        """Returns the model in the precision that the stage runs it in."""
        if self.rounded and not stage.needs_fine_logits:
            return self.rounded
        split = self.rounded is not None and not self.attacked.external
        return self.attacked.replace(rounded=split, split=split)

    def next_key(self) -> jax.Array:
        """Returns the random key for the next calls of a model."""
        if not (self.victim.takes_key or self.attacked.takes_key):
            return self.key
        # These keys count down from the top, because the images' keys count up from 0.
        return jax.random.fold_in(self.key, np.uint32(2**32 - 1 - next(self._key_count)))

    def put(self, batch: Any) -> Any:
        return jax.device_put(batch, batch_sharding(self.mesh))


class _Batch:
    """The slots of one stage: their jobs on the host, and their arrays on the devices."""

    def __init__(self, pool: Pool, stage: Stage, classes: int, shape: tuple[int, ...]) -> None:
        self._pool, self._stage, self._programs = pool, stage, _programs(pool.mesh)
        self._attacked = pool.attacked_by(stage)
        # A search may go any distance, though it must stay in [0, 1].
        self._judging = (
            pool.with_threat(Threat(pool.threat.norm, math.inf)) if stage.searches else pool
        )
        self._runs, self._passes = stage.runs(classes), stage.attack.passes(classes)
        self._jobs: list[_Job | None] = [None] * pool.size
        self._numbers: list[jax.Array] | None = None
        zeros = functools.partial(jnp.zeros_like, device=batch_sharding(pool.mesh))
        self._images = zeros(jax.ShapeDtypeStruct((pool.size, *shape), jnp.float32))
        slots = jax.tree.map(zeros, jax.eval_shape(fresh_slots, stage.attack, self._context()))
        idle = slots.finding._replace(given_up=pool.put(np.ones(pool.size, bool)))
        self._slots: Slots = slots._replace(finding=idle)

    def fill(self, waiting: Iterator[Example]) -> bool:
        """Gives each free slot the next example. Returns whether any slot has one."""
        for row, job in enumerate(self._jobs):
            if not job and (example := next(waiting, None)):
                self._jobs[row], self._numbers = _Job(example), None
                pixels = np.asarray(example.image[None], np.float32)
                self._images = self._programs.set_row(self._images, np.array([row]), pixels)
        return any(self._jobs)

    def shrink(self) -> None:
        """Moves the last jobs to a smaller batch, if that is worth compiling.

        Timing would judge the saving better than FLOPs do, but the batch shapes, and with them the
        rounding, would then differ from run to run.
        """
        jobs, iterations = list(filter(None, self._jobs)), self._stage.attack.iterations
        left = max((self._runs - job.run) * iterations - job.iterations for job in jobs)
        if self._stage.searches:  # It seldom comes near its limit.
            left = min(left, max(job.iterations for job in jobs))
        # A few fixed sizes let stages share programs. An external model is no part of a program.
        sizes = [len(jobs)] if self._attacked.external else [self._part(16), self._part(4)]
        for size in sizes:
            spare = len(self._jobs) - size
            if size >= len(jobs) and spare > 0 and spare * left * self._compilations_each > 1:
                rows = np.argsort([not job for job in self._jobs], stable=True)[:size]
                self._jobs, self._numbers = [self._jobs[row] for row in rows], None
                arrays = self._images, self._slots
                self._images, self._slots = self._programs.take_rows(arrays, rows)
                return

    def advance(self) -> list[int]:
        """Runs one burst of iterations, and returns the rows whose runs have ended."""
        attack, pool, jobs = self._stage.attack, self._pool, self._jobs
        restart = np.array([job is not None and job.iterations == 0 for job in jobs])
        resume = np.array([job is not None and job.resumes for job in jobs])
        burst, flags = _burst(attack), pool.put((restart, resume))
        self._slots, running = self._programs.advance(
            attack, self._context(), self._slots, *flags, burst, pool.next_key()
        )
        for job in filter(None, jobs):
            job.iterations, job.resumes = job.iterations + burst, False
        return [row for row, on in enumerate(np.asarray(running)) if jobs[row] and not on]

    def end_runs(self, ended: list[int], wants_image: Callable[[Verdict], bool]) -> list[Verdict]:
        """Judges the runs in those rows. Frees each slot that has a verdict, and returns those."""
        if not ended:
            return []
        self._numbers, verdicts = None, []
        iterations, finding = np.asarray(self._slots.iteration), _flags(self._slots.finding)
        for rows, judged, places in self._judgements(ended):
            checked = _flags(judged)
            for row, place in zip(rows, places, strict=True):
                found, seen = _one_row(finding, row), _one_row(checked, place)
                if verdict := self._end_run(self._jobs[row], int(iterations[row]), found, seen):
                    if not verdict.not_finite and wants_image(verdict):
                        image = np.array(_take_image(judged.images, np.array([place])))
                        verdict = verdict._replace(image=image)
                    verdicts.append(verdict)
                    self._jobs[row] = None
        return verdicts

    def _judgements(self, ended: list[int]) -> Iterator[tuple[list[int], Judgement, Iterable[int]]]:
        """Yields some of the rows at a time, with a judgement and their places in it."""
        pool, arrays = self._judging, (self._images, self._slots.finding.delta)
        if not self._attacked.rounded or pool.victim.external:
            wanted = np.isin(np.arange(len(self._jobs)), ended)
            yield ended, pool.judge(pool.victim, *arrays, wanted), ended
            return
        # Beside passes on tensor cores, classifying the whole batch in float32 would be dear.
        size = self._part(4)
        for start in range(0, len(ended), size):
            rows = ended[start : start + size]
            images, delta = self._programs.take_rows(arrays, np.resize(rows, size))
            judged = pool.judge(pool.victim, images, delta, np.ones(size, bool))
            yield rows, judged, range(len(rows))

    def _end_run(
        self, job: Any, iterations: int, finding: Finding, judged: Judgement
    ) -> Verdict | None:
        """Returns the job's verdict if it is final, or else prepares the job to go on."""
        pool, example = self._pool, job.example
        failed = bool(finding.not_finite or not judged.finite)
        if not (failed or judged.allowed):
            raise RuntimeError(f"{self._stage.name} left the threat model. This is a bug.")
        job.judged += 1
        job.zero_gradient |= bool(finding.zero_gradient)
        prediction = int(judged.logits.argmax())
        broken = failed or example.is_broken_by(prediction, pool.goal)
        if finding.broken and not broken and self._tries_again(job, iterations, judged):
            return None
        length, mistaken = float(judged.length), bool(judged.finite and prediction != example.label)
        radius = pool.radius(length, mistaken)
        if self._stage.searches and broken and not failed:
            radius, broken = length, length <= float(pool.threat.eps)
        job.spent += iterations
        if not broken and job.run + 1 < self._runs:
            job.run, job.iterations, job.handicap, job.false_claims = job.run + 1, 0, 0.0, 0
            return None
        forward, backward = (job.spent * each for each in self._passes)
        faults = failed, job.zero_gradient, int(finding.misled)
        passes = forward + job.judged, backward
        return Verdict(example.place, broken, prediction, *faults, *passes, radius)

    def _tries_again(self, job: _Job, iterations: int, judged: Judgement) -> bool:
        """After a false claim of success, prepares the job to go further, if that can help."""
        second, first = np.sort(judged.logits)[-2:]
        # The handicap grows even if the logits are tied, so that false claims come to an end.
        shortfall = max(first - second, 1e-6 * 2**job.false_claims)
        if self._stage.searches and job.false_claims < _MOST_FALSE_CLAIMS:
            # A search keeps only its nearest example, so it starts anew, with room to spare.
            job.handicap = 2 * (job.handicap + shortfall)
            job.spent, job.iterations = job.spent + iterations, 0
        elif self._stage.searches or self._pool.transfers or not self._attacked.rounded:
            return False
        elif iterations < self._stage.attack.iterations:
            job.handicap, job.resumes = job.handicap + shortfall, True
        else:
            return False
        job.false_claims += 1
        return True

    def _context(self) -> Context:
        """Returns the attack's inputs. Those of a free slot mean nothing, nor do its results."""
        pool = self._pool
        if self._numbers is None:
            numbers = [self._numbers_of(job) if job else (0, 0, 0, 0) for job in self._jobs]
            handicaps = np.array([job.handicap if job else 0 for job in self._jobs], np.float32)
            self._numbers = pool.put([*np.array(numbers, np.int32).T, handicaps])
        jobs = Jobs(self._images, *self._numbers)
        return Context(self._attacked, pool.threat, jobs, pool.key, pool.goal)

    def _numbers_of(self, job: _Job) -> tuple[int, int, int, int]:
        stage, (place, _, label, targets) = self._stage, job.example
        rank = job.run // stage.restarts if stage.targets else 0
        target = targets[rank] if stage.targets or self._pool.goal.aimed else NO_TARGET
        return label, target, place, job.run

    def _part(self, denominator: int) -> int:
        """Returns that part of the pool's size, rounded up to a multiple of the device count."""
        devices = self._pool.mesh.size
        return -(-self._pool.size // (denominator * devices)) * devices

    @functools.cached_property
    def _compilations_each(self) -> float:
        """The cost of one iteration on one image, as a fraction of the cost of a compilation."""
        pool, x = self._pool, self._images
        forward = count_flops(judge.trace(pool.victim, pool.threat, x, x, pool.key)) / len(x)
        gain = _TENSOR_CORE_GAIN if self._attacked.rounded else 1
        accelerators = _ACCELERATOR_FLOPS * gain * pool.mesh.size
        on_cpu = platform_of(pool.mesh) == "cpu"
        flops = forward * sum(self._passes) + _FLOPS_PER_VALUE * math.prod(x.shape[1:])
        return flops / (_CPU_FLOPS if on_cpu else accelerators)


def _flags(batch: Any) -> Any:
    """Copies a `Finding` or a `Judgement` to the host, but for its first field, the pixels."""
    return jax.device_get(batch._make((None, *batch[1:])))


def _one_row(batch: Any, row: int) -> Any:
    return jax.tree.map(lambda column: column[row], batch)


def _burst(attack: Attack) -> int:
    """Returns the number of iterations in a burst, which runs between two refills of the slots.

    It is about 20, such that a run has 4 to 100 equal bursts. That is a compromise: a broken image
    idles until the end of its burst, and the devices idle between two bursts.
    """
    if isinstance(attack, AdaptiveApgd):  # Most of its runs are short, whatever their limit.
        return 10
    if isinstance(attack, MinimumNorm):  # On an undefended model its runs are shorter still.
        return 4
    iterations = attack.iterations
    return math.ceil(iterations / min(max(math.ceil(iterations / 20), 4), 100))
