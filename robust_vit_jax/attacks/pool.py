"""Runs attacks on any number of images, in a batch whose finished slots take the next image.

The batch stays on the devices. Each image is sent there once, and comes back only if it is asked
for; otherwise the host sees just the logits and a few flags.
"""

import copy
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
from robust_vit_jax.attacks.job import Job
from robust_vit_jax.attacks.losses import rank_wrong_classes
from robust_vit_jax.attacks.programs import Program
from robust_vit_jax.attacks.protocol import Attack, Context, Finding, Victim
from robust_vit_jax.attacks.stages import TARGETS, Stage
from robust_vit_jax.attacks.verdicts import Clean, Example, Verdict
from robust_vit_jax.runtime.devices import batch_sharding, compiler_options, platform_of, replicated
from robust_vit_jax.runtime.flops import count_flops
from robust_vit_jax.threat import Threat

# A device does about this many float32 FLOPs in the time of one compilation: a CPU for a few
# seconds, and an H100 for half a minute. Tensor cores do about eight times as many.
_CPU_FLOPS, _ACCELERATOR_FLOPS, _TENSOR_CORE_GAIN = 2e11, 1.5e15, 8
_FLOPS_PER_VALUE = 1000  # An attack's own work on each value takes as long as this many.
_BATCHES_IN_DOUBT = 2  # So many may wait for float32. An interruption loses their work.
_rank_targets = jax.jit(rank_wrong_classes, static_argnums=2)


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
    its repaired surrogate or, if the pool `transfers`, another model. Set `randomized` if a model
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
        transfers: bool = False,
    ) -> None:
        self.victim, self.key = jax.device_put((victim, key), replicated(mesh))
        self.attacked: Victim = jax.device_put(attacked, replicated(mesh)) or self.victim
        self.threat, self.size, self.goal, self.mesh = threat, size, goal, mesh
        self.transfers, self.randomized = transfers, False
        self._key_count = itertools.count()

    def with_threat(self, threat: Threat) -> "Pool":
        """Returns a pool with the same models and devices, under another threat model."""
        other = copy.copy(self)
        other.threat = threat
        return other

    def classify(self, images: np.ndarray, labels: np.ndarray, aims: np.ndarray | None) -> Clean:
        """Classifies at most `size` clean images. `aims` are the user's targets, if any."""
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
        usable = np.nan_to_num(logits, posinf=0, neginf=0)
        rivals = np.sort(usable)[:, -2] if aims is None else usable[np.arange(count), aims]
        targets, leads = targets if aims is None else aims[:, None], usable.max(axis=1) - rivals
        facts = logits[0].copy(), are_probabilities(logits)
        return Clean(y, logits.argmax(axis=-1), finite, targets, leads, *facts)

    def attack(
        self,
        stage: Stage,
        examples: Iterator[Example],
        classes: int,
        wants_image: Callable[[Verdict], bool],
        attacked: Victim | None = None,
    ) -> Iterator[list[Verdict]]:
        """Attacks the examples. After each burst, yields the new verdicts, which are often none.

        A verdict gets its image only if `wants_image` says so. `attacked` is the pool's own in the
        precision of this stage. A run that its rounding may have decided is repeated in float32,
        unless another run breaks the image.
        """

        def work(victim: Victim, size: int, jobs: Iterator[Job]) -> Iterator[list[Verdict]]:
            if (first := next(jobs, None)) is None:
                return
            batch = _Batch(self, stage, victim, classes, (size, *first.example.image.shape))
            waiting, in_doubt = itertools.chain([first], jobs), list[Job]()
            while batch.fill(waiting):
                batch.shrink()
                yield batch.end_runs(batch.advance(), wants_image, in_doubt)
                if len(in_doubt) >= _BATCHES_IN_DOUBT * size:
                    yield from settle(in_doubt)
            yield from settle(in_doubt)

        def settle(in_doubt: list[Job]) -> Iterator[list[Verdict]]:
            size = min(len(in_doubt), self.size) if self.attacked.external else self.part(4)
            yield from work(self.attacked, size, (job.in_float32() for job in in_doubt))
            in_doubt.clear()

        jobs = (Job(example, list(range(stage.runs(classes)))) for example in examples)
        placed = jax.device_put(attacked, replicated(self.mesh))
        return work(placed or self.attacked, self.size, jobs)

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

    def part(self, denominator: int) -> int:
        """Returns that part of the size, rounded up to a multiple of the device count."""
        return -(-self.size // (denominator * self.mesh.size)) * self.mesh.size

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

    def __init__(
        self, pool: Pool, stage: Stage, attacked: Victim, classes: int, shape: tuple[int, ...]
    ) -> None:
        self._pool, self._stage, self._programs = pool, stage, _programs(pool.mesh)
        self._attacked = attacked
        # A search may go any distance, though it must stay in [0, 1].
        self._judging = (
            pool.with_threat(Threat(pool.threat.norm, math.inf)) if stage.searches else pool
        )
        self._passes = stage.attack.passes(classes)
        self._jobs: list[Job | None] = [None] * shape[0]
        self._numbers: list[jax.Array] | None = None
        zeros = functools.partial(jnp.zeros_like, device=batch_sharding(pool.mesh))
        self._images = zeros(jax.ShapeDtypeStruct(shape, jnp.float32))
        slots = jax.tree.map(zeros, jax.eval_shape(fresh_slots, stage.attack, self._context()))
        idle = slots.finding._replace(given_up=pool.put(np.ones(shape[0], bool)))
        self._slots: Slots = slots._replace(finding=idle)

    def fill(self, waiting: Iterator[Job]) -> bool:
        """Gives each free slot the next job. Returns whether any slot has one."""
        for row, job in enumerate(self._jobs):
            if not job and (new := next(waiting, None)):
                self._jobs[row], self._numbers = new, None
                pixels = np.asarray(new.example.image[None], np.float32)
                self._images = self._programs.set_row(self._images, np.array([row]), pixels)
        return any(self._jobs)

    def shrink(self) -> None:
        """Moves the last jobs to a smaller batch, if that is worth compiling.

        Timing would judge the saving better than FLOPs do, but the batch shapes, and with them the
        rounding, would then differ from run to run.
        """
        jobs, iterations = list(filter(None, self._jobs)), self._stage.attack.iterations
        left = max(len(job.runs) * iterations - job.iterations for job in jobs)
        if self._stage.searches:  # It seldom comes near its limit.
            left = min(left, max(job.iterations for job in jobs))
        # A few fixed sizes let stages share programs. An external model is no part of a program.
        sizes = [len(jobs)] if self._attacked.external else map(self._pool.part, (16, 4))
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
        burst, flags = _burst(attack), (pool.put(restart), restart.any())
        self._slots, running = self._programs.advance(
            attack, self._context(), self._slots, *flags, burst, pool.next_key()
        )
        for job in filter(None, jobs):
            job.iterations += burst
        return [row for row, on in enumerate(np.asarray(running)) if jobs[row] and not on]

    def end_runs(
        self, ended: list[int], wants_image: Callable[[Verdict], bool], in_doubt: list[Job]
    ) -> list[Verdict]:
        """Judges the runs in those rows, and frees the slot of each job that has no run left.

        Returns the verdicts of those jobs, or adds a job to `in_doubt` if it has none yet.
        """
        if not ended:
            return []
        self._numbers, verdicts = None, []
        iterations, finding = np.asarray(self._slots.iteration), _flags(self._slots.finding)
        for rows, judged, places in self._judgements(ended):
            checked = _flags(judged)
            for row, place in zip(rows, places, strict=True):
                job: Any = self._jobs[row]
                found, seen = _one_row(finding, row), _one_row(checked, place)
                if verdict := self._end_run(job, int(iterations[row]), found, seen):
                    if not verdict.not_finite and wants_image(verdict):
                        image = np.array(_take_image(judged.images, np.array([place])))
                        verdict = verdict._replace(image=image)
                    verdicts.append(verdict)
                    self._jobs[row] = None
                elif not job.runs:
                    in_doubt.append(job)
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
        size = pool.part(4)
        for start in range(0, len(ended), size):
            rows = ended[start : start + size]
            images, delta = self._programs.take_rows(arrays, np.resize(rows, size))
            judged = pool.judge(pool.victim, images, delta, np.ones(size, bool))
            yield rows, judged, range(len(rows))

    def _end_run(
        self, job: Job, iterations: int, finding: Finding, judged: Judgement
    ) -> Verdict | None:
        """Returns the job's verdict, unless it has runs left, or doubtful ones."""
        pool, example, logits = self._pool, job.example, np.asarray(judged.logits)
        failed = bool(finding.not_finite or not judged.finite)
        if not (failed or judged.allowed):
            raise RuntimeError(f"{self._stage.name} left the threat model. This is a bug.")
        job.iterations, job.spent, job.judged = 0, job.spent + iterations, job.judged + 1
        prediction = int(logits.argmax())
        broken = failed or example.is_broken_by(prediction, pool.goal)
        false_claim = bool(finding.broken) and not broken
        if self._stage.searches and false_claim and job.searches_again(logits):
            return None
        run = job.runs.pop(0)
        if self._attacked.rounded and (failed or not broken):
            # Such an attacker cannot see the victim's logits, or sees more noise than rounding.
            blind = pool.transfers or pool.randomized
            rule = self._stage.near, pool.goal.aimed, self._attacked.precision
            if failed or (not blind and (false_claim or job.is_near(logits, *rule))):
                job.doubtful.append(run)
                return None
        job.zero_gradient |= bool(finding.zero_gradient)
        length, mistaken = float(judged.length), bool(judged.finite and prediction != example.label)
        radius = pool.radius(length, mistaken)
        if self._stage.searches and broken and not failed:
            radius, broken = length, length <= float(pool.threat.eps)
        if not broken and (job.runs or job.doubtful):
            return None
        forward, backward = (job.spent * each for each in self._passes)
        faults = failed, job.zero_gradient, int(finding.misled)
        passes = forward + job.judged, backward
        return Verdict(example.place, broken, prediction, *faults, *passes, radius)

    def _context(self) -> Context:
        """Returns the attack's inputs. Those of a free slot mean nothing, nor do its results."""
        pool = self._pool
        if self._numbers is None:
            numbers = [self._numbers_of(job) if job else (0, 0, 0, 0) for job in self._jobs]
            clearance = np.array([job.clearance if job else 0 for job in self._jobs], np.float32)
            self._numbers = pool.put([*np.array(numbers, np.int32).T, clearance])
        jobs = Jobs(self._images, *self._numbers)
        return Context(self._attacked, pool.threat, jobs, pool.key, pool.goal)

    def _numbers_of(self, job: Job) -> tuple[int, int, int, int]:
        stage, (place, _, label, targets, _) = self._stage, job.example
        rank = job.runs[0] // stage.restarts if stage.targets else 0
        target = targets[rank] if stage.targets or self._pool.goal.aimed else NO_TARGET
        return label, target, place, job.runs[0]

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
