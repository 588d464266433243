"""The compiled loops that run any attack, and the independent check of what it proposes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from robust_vit_jax.attacks.losses import rank_wrong_classes
from robust_vit_jax.attacks.programs import Program
from robust_vit_jax.attacks.protocol import Attack, Context, Finding, Victim, where
from robust_vit_jax.attacks.stages import Stage
from robust_vit_jax.threat import Threat
from robust_vit_jax.threat.norm import pixel_axes

PRECISION = "highest"  # By default, GPUs and TPUs round float32 operands.


class Slots(NamedTuple):
    """The state of an attack on a batch, with one row, or slot, for each image."""

    iteration: jax.Array
    finding: Finding
    memory: Any

    def running(self, attack: Attack) -> jax.Array:
        """Returns bool[batch]: whether the run in each slot has yet to end."""
        stopped = self.finding.broken | self.finding.not_finite | self.finding.given_up
        return (self.iteration < attack.iterations) & ~stopped


class Judgement(NamedTuple):
    """The result of checking a batch of perturbations.

    Attributes:
        images: the perturbed images x + δ.
        logits: the model's logits for them.
        finite: whether an image and its logits are all finite.
        allowed: whether the threat model allows an image.
        length: its distance from the clean image, under the threat model's norm.
    """

    images: jax.Array
    logits: jax.Array
    finite: jax.Array
    allowed: jax.Array
    length: jax.Array


@Program
def judge(
    victim: Victim, threat: Threat, images: jax.Array, delta: jax.Array, key: jax.Array
) -> Judgement:
    """Classifies x + δ afresh, trusting nothing that the attack says about it."""
    proposed = images + delta
    with jax.default_matmul_precision(PRECISION):
        logits = victim(proposed, key)
    finite = jnp.isfinite(proposed).all(pixel_axes(proposed)) & jnp.isfinite(logits).all(axis=-1)
    length = threat.geometry.length(proposed - images)
    return Judgement(proposed, logits, finite, threat.contains(proposed, images), length)


def fresh_slots(attack: Attack, context: Context) -> Slots:
    """Returns the slots of a batch in which every image is at the start of a run."""
    images = context.jobs.images
    false = jnp.zeros(len(images), bool)
    finding = Finding(0 * images, false, false, false, false, false.astype(jnp.int32))
    return Slots(false.astype(jnp.int32), finding, _in_float32(attack.start(context)))


def _in_float32(tree: Any) -> Any:
    """Casts float64 to float32, since jax_enable_x64 would otherwise widen a loop's carry."""
    return jax.tree.map(lambda x: x.astype(jnp.float32) if x.dtype == jnp.float64 else x, tree)


def iterate(attack: Attack, context: Context, slots: Slots, key: jax.Array) -> Slots:
    """Runs one iteration. A slot whose run has ended keeps its iteration and its finding."""
    running, victim = slots.running(attack), context.victim
    if victim.external:
        context = context._replace(victim=victim.replace(rows=running))
    # A model in float16 rounds its own operands, and JAX has no such setting.
    by_jax = victim.precision in ("tensorfloat32", "bfloat16")
    with jax.default_matmul_precision(victim.precision if by_jax else PRECISION):
        memory, finding = _in_float32(attack.step(context, slots.memory, slots.iteration, key))
    # Only the first gradient is a sign of gradient masking, since an attack may end on a plateau.
    zero = jnp.where(slots.iteration == 0, finding.zero_gradient, slots.finding.zero_gradient)
    new = (slots.iteration + 1, finding._replace(zero_gradient=zero))
    iteration, finding = where(running, new, (slots.iteration, slots.finding))
    return Slots(iteration, finding, memory)


def _victim_key(context: Context, key: jax.Array, count: jax.Array) -> jax.Array:
    return jax.random.fold_in(key, count) if context.victim.takes_key else key


def advance(
    attack: Attack,
    context: Context,
    slots: Slots,
    restart: jax.Array,
    any_restart: bool,
    burst: int,
    key: jax.Array,
) -> tuple[Slots, jax.Array]:
    """Runs all slots for `burst` iterations. Returns them, and which of them are still running.

    Where `restart` is true, a new run begins. The host says whether it is true anywhere.
    """

    def body(count: jax.Array, slots: Slots) -> Slots:
        return iterate(attack, context, slots, _victim_key(context, key, count))

    def restarted(slots: Slots) -> Any:
        return where(restart, fresh_slots(attack, context), slots)

    # On a CPU, the noise of a random start costs as much as several iterations' own work.
    slots = jax.lax.cond(any_restart, restarted, lambda slots: slots, slots)
    slots = jax.lax.fori_loop(0, burst, body, slots)
    return slots, slots.running(attack)


@Program
def run_to_the_end(attack: Attack, context: Context, wanted: jax.Array, key: jax.Array) -> Finding:
    """Runs the attack once on one batch, until it has ended for all the `wanted` images."""

    def body(carry: tuple[jax.Array, Slots]) -> tuple[jax.Array, Slots]:
        count, slots = carry
        return count + 1, iterate(attack, context, slots, _victim_key(context, key, count))

    first = (jnp.int32(0), fresh_slots(attack, context))
    _, slots = jax.lax.while_loop(lambda c: (c[1].running(attack) & wanted).any(), body, first)
    return slots.finding


class _Progress(NamedTuple):
    """Each image's last proposal, whether it has resisted so far, and how its gradient misled."""

    proposals: jax.Array
    resists: jax.Array
    misled: jax.Array


def attack_one_batch(stages: Sequence[Stage], context: Context) -> tuple[jax.Array, jax.Array]:
    """Runs the stages on one batch. Unlike `Pool`, this works under `jax.jit`.

    Returns the last adversarial image proposed for each image, and whether it meets the goal.
    """
    victim, threat, jobs, key, goal = context
    keys = iter(jax.random.split(key, 1 + len(stages)))
    clean = judge(victim, threat, jobs.images, 0 * jobs.images, next(keys)).logits

    def run_stage(stage: Stage, stage_key: jax.Array, before: _Progress) -> _Progress:
        ranked = rank_wrong_classes(clean, jobs.labels, max(stage.targets, 1))

        def one_run(run: jax.Array, now: _Progress) -> _Progress:
            targets = ranked[:, run // stage.restarts] if stage.targets else jobs.targets
            this_run = context._replace(jobs=jobs._replace(targets=targets, runs=jobs.runs + run))
            attack_key, judge_key = jax.random.split(jax.random.fold_in(stage_key, run))
            wanted = now.resists & stage.applies(before.misled)
            finding = run_to_the_end(stage.attack, this_run, wanted, attack_key)
            judged = judge(victim, threat, jobs.images, delta_or_nan(finding), judge_key)
            resists = judged.finite & ~goal.reached(judged.logits, jobs)
            return _Progress(*where(wanted, _Progress(judged.images, resists, finding.misled), now))

        return _Progress(*jax.lax.fori_loop(0, stage.runs(clean.shape[-1]), one_run, before))

    resists = ~goal.reached(clean, jobs) | (not goal.early_stop)
    progress = _Progress(jobs.images, resists, jnp.zeros(len(resists), jnp.int32))
    for stage, stage_key in zip(stages, keys, strict=True):
        progress = run_stage(stage, stage_key, progress)
    return progress.proposals, ~progress.resists


def delta_or_nan(finding: Finding) -> jax.Array:
    """Returns δ, with NaN for each image whose attack met a NaN: under jit, it cannot raise."""
    return where(finding.not_finite, jnp.nan * finding.delta, finding.delta)
