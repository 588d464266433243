"""The compiled loops that run any attack, and the check of what it proposes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from robust_vit_jax.attacks.losses import wrong_logits
from robust_vit_jax.attacks.protocol import (
    MASKED,
    NO_TARGET,
    Attack,
    Context,
    Finding,
    Jobs,
    Victim,
    any_per_image,
    where,
)
from robust_vit_jax.attacks.stages import Stage
from robust_vit_jax.threat import Threat

# GPUs and TPUs would round float32 operands, and a rounded gradient is a weaker one.
PRECISION = "highest"


class Slots(NamedTuple):
    iteration: jax.Array
    finding: Finding
    memory: Any

    def running(self, attack: Attack) -> jax.Array:
        return (
            (self.iteration < attack.iterations) & ~self.finding.broken & ~self.finding.not_finite
        )


class Judgement(NamedTuple):
    images: jax.Array  # x + δ
    logits: jax.Array
    finite: jax.Array
    allowed: jax.Array  # by the threat model


@jax.jit
def judge(
    victim: Victim, threat: Threat, images: jax.Array, delta: jax.Array, key: jax.Array
) -> Judgement:
    """Classifies x + δ afresh, trusting nothing that the attack says about it."""
    proposed = images + delta
    with jax.default_matmul_precision(PRECISION):
        logits = victim(proposed, key)
    finite = ~any_per_image(~jnp.isfinite(proposed)) & jnp.isfinite(logits).all(axis=-1)
    return Judgement(proposed, logits, finite, threat.contains(proposed, images))


def fresh_slots(attack: Attack, context: Context) -> Slots:
    images = context.jobs.images
    no = jnp.zeros(len(images), bool)
    return Slots(
        no.astype(jnp.int32), Finding(0 * images, no, no, no), _in_float32(attack.start(context))
    )


def _in_float32(tree: Any) -> Any:
    """Under jax_enable_x64 a draw or a constant would widen what the loop carries."""
    return jax.tree.map(lambda x: x.astype(jnp.float32) if x.dtype == jnp.float64 else x, tree)


def _iterate(attack: Attack, context: Context, slots: Slots, key: jax.Array) -> Slots:
    memory, finding = _in_float32(attack.step(context, slots.memory, slots.iteration, key))
    # Only the first gradient tells of masking: an attack may well end on a plateau.
    zero = jnp.where(slots.iteration == 0, finding.zero_gradient, slots.finding.zero_gradient)
    new = (slots.iteration + 1, finding._replace(zero_gradient=zero))
    iteration, finding = where(slots.running(attack), new, (slots.iteration, slots.finding))
    return Slots(iteration, finding, memory)


def _victim_key(context: Context, key: jax.Array, count: jax.Array) -> jax.Array:
    return jax.random.fold_in(key, count) if context.victim.takes_key else key


def advance(
    attack: Attack,
    context: Context,
    slots: Slots,
    restart: jax.Array,
    iterations: int,
    key: jax.Array,
) -> tuple[Slots, jax.Array]:
    """Starts the slots in `restart` anew, runs all for some ticks, and tells which still run."""

    def body(count: jax.Array, slots: Slots) -> Slots:
        return _iterate(attack, context, slots, _victim_key(context, key, count))

    with jax.default_matmul_precision(PRECISION):
        slots = jax.lax.fori_loop(
            0, iterations, body, where(restart, fresh_slots(attack, context), slots)
        )
    return slots, slots.running(attack)


@jax.jit
def run_to_the_end(attack: Attack, context: Context, wanted: jax.Array, key: jax.Array) -> Finding:
    """One run on one batch, until none of the `wanted` images is running."""

    def body(carry: tuple[jax.Array, Slots]) -> tuple[jax.Array, Slots]:
        count, slots = carry
        return count + 1, _iterate(attack, context, slots, _victim_key(context, key, count))

    first = (jnp.int32(0), fresh_slots(attack, context))
    _, slots = jax.lax.while_loop(lambda c: (c[1].running(attack) & wanted).any(), body, first)
    return slots.finding


def rank_rivals(logits: jax.Array, labels: jax.Array, count: int) -> jax.Array:
    """int[batch, up to count]: the wrong classes, by falling logit.

    The first stands in for any that the model rules out.
    """
    top, rivals = jax.lax.top_k(wrong_logits(logits, labels), min(count, logits.shape[-1] - 1))
    return jnp.where(top > MASKED, rivals, rivals[:, :1])


def attack_one_batch(
    stages: Sequence[Stage],
    victim: Victim,
    threat: Threat,
    images: jax.Array,
    labels: jax.Array,
    key: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Each image's last proposal, and whether it is broken. Unlike `pool`, this runs under jit."""
    keys = iter(jax.random.split(key, 1 + len(stages)))
    clean = judge(victim, threat, images, 0 * images, next(keys)).logits
    carry = (images, clean.argmax(axis=-1) == labels)
    for stage, stage_key in zip(stages, keys, strict=True):
        rivals = rank_rivals(clean, labels, max(stage.targets, 1))

        def one_run(
            run: jax.Array,
            carry: tuple[jax.Array, jax.Array],
            stage: Stage = stage,
            rivals: jax.Array = rivals,
            stage_key: jax.Array = stage_key,
        ) -> tuple[jax.Array, jax.Array]:
            proposals, alive = carry
            ones = jnp.ones(len(labels), jnp.int32)
            targets = rivals[:, run // stage.restarts] if stage.targets else NO_TARGET * ones
            jobs = Jobs(images, labels, targets, jnp.arange(len(labels)), run * ones)
            attack_key, judge_key = jax.random.split(jax.random.fold_in(stage_key, run))
            context = Context(victim, threat, jobs, key)
            with jax.default_matmul_precision(PRECISION):
                found = run_to_the_end(stage.attack, context, alive, attack_key)
            seen = judge(victim, threat, images, poisoned(found), judge_key)
            right = seen.finite & (seen.logits.argmax(axis=-1) == labels)
            return where(alive, seen.images, proposals), alive & right

        carry = jax.lax.fori_loop(0, stage.runs(clean.shape[-1]), one_run, carry)
    return carry[0], ~carry[1]


def poisoned(finding: Finding) -> jax.Array:
    """δ, with NaN where the attack met one: under jit there is no other way to tell."""
    return where(finding.not_finite, jnp.nan * finding.delta, finding.delta)
