"""Searches for the nearest adversarial example, however far it is."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from robust_vit_jax.attacks._pgd import loss_and_gradient
from robust_vit_jax.attacks.goal import Jobs
from robust_vit_jax.attacks.losses import MASKED, logit_of, wrong_logits
from robust_vit_jax.attacks.protocol import Context, Finding, any_per_image, per_image, where
from robust_vit_jax.threat.norm import pixel_axes

P = dict(
    length=12,
    long=20,
    step=1.0,
    step2=1.0,
    inertia=0.4,
    secant=1.0,
    change=0.5,
    cap=1.0,
    effort=20.0,
    drop=0.3,
    slack=1.0,
    steep=2.0,
    power=1.0,
    fore=0.0,
    again=0.03,
    spread=2.0,
    fw=0.0,
    over=0.0,
    noise=0.0,
    soft=0.0,
    least=12,
)
_RIVALS = 9


class Rivals(NamedTuple):
    classes: jax.Array
    gaps: jax.Array
    radii: jax.Array


class Round(NamedTuple):
    delta: jax.Array
    direction: jax.Array
    age: jax.Array
    number: jax.Array
    place: jax.Array
    restarted: jax.Array
    target: jax.Array
    gap: jax.Array
    forecast: jax.Array


class Best(NamedTuple):
    delta: jax.Array
    radius: jax.Array
    forecast: jax.Array


class Memory(NamedTuple):
    round: Round
    best: Best
    rivals: Rivals
    steepest: jax.Array
    next_gap: jax.Array


class MinimumNorm(struct.PyTreeNode):
    budget: int
    p: dict = struct.field(default_factory=lambda: dict(P))

    @property
    def iterations(self) -> int:
        return self.budget

    def passes(self, classes: int) -> tuple[int, int]:
        return 1, 1

    def start(self, context: Context) -> Memory:
        zeros = 0 * context.jobs.images
        none, zero = jnp.zeros(len(zeros)), jnp.zeros(len(zeros), jnp.int32)
        table = jnp.zeros((len(zeros), _RIVALS))
        first = Round(zeros, zeros, zero, zero, zero, zero > 0, zero, none, none)
        rivals = Rivals(table.astype(jnp.int32), table, table + jnp.inf)
        return Memory(first, Best(zeros, none + jnp.inf, none), rivals, none, none)

    def step(self, context, memory, iteration, key):
        p = self.p
        jobs, norm, images = context.jobs, context.threat.geometry, context.jobs.images
        now, best, rivals = memory.round, memory.best, memory.rivals
        diameter = norm.diameter(images[0].size)
        probing = (now.age == 0) & ~now.restarted

        def ranked(logits, rank):
            order = jnp.argsort(-wrong_logits(jax.lax.stop_gradient(logits), jobs.labels), axis=1)
            return jnp.take_along_axis(order, rank[:, None], 1, mode="clip")[:, 0]

        def target_of(logits):
            rival = ranked(logits, now.number)
            return jnp.where(probing | (now.number == 0), rival, now.target).astype(jnp.int32)

        def margin_of(logits: jax.Array, jobs: Jobs) -> jax.Array:
            return logit_of(logits, target_of(logits)) - logit_of(logits, jobs.labels)

        margin, logits, gradient = loss_and_gradient(context, margin_of, now.delta, key)
        true, length = logit_of(logits, jobs.labels), norm.length(now.delta)
        finding = Finding.of(now.delta, length < 0, logits, gradient)
        faulty = finding.not_finite | any_per_image(jnp.isinf(gradient))
        gradient = where(faulty, 0 * images, gradient)
        gap = jnp.where(probing, -margin, now.gap)
        clearance = jobs.handicap + 1e-5 * jnp.abs(true) + 5e-4 * jnp.abs(gap) + 1e-12
        crossed = (context.goal.margin(logits, jobs) > clearance) & jnp.isfinite(logits).all(1)
        past = jnp.where(faulty, 0, margin - 2 * clearance)
        tangent = _dot(gradient, now.delta)
        shortest = norm.move_onto_plane(images, gradient, jnp.minimum(past - tangent, 0))
        linear = norm.length(shortest)
        forecast = jnp.where(probing, linear, now.forecast)
        best = where(crossed & (length < best.radius), Best(now.delta, length, forecast), best)
        found = best.radius < jnp.inf

        steps = jnp.where(now.restarted, p["long"], p["length"]) - 1
        left = jnp.maximum(1 - now.age / steps, 0)
        overdue = jnp.where(found, 0, 0.005 * 2.0 ** jnp.minimum(now.age - steps + 2, 7))
        slope = jnp.maximum(jnp.maximum(tangent, p["secant"] * (margin + gap)), 1e-30)
        reach = length * (1 - past / slope)
        direction = p["inertia"] * now.direction + (1 - p["inertia"]) * gradient
        size = jnp.maximum(
            jnp.where(now.restarted, p["step2"], p["step"]) * left ** p["power"], overdue
        )
        x = images + now.delta
        movable = jnp.where(direction > 0, x < 1, x > 0)
        moved = now.delta + per_image(size * length, x) * norm.ascent(direction * movable, x)
        moved = norm.project(moved, images, per_image(length, x))
        mixed = now.delta + per_image(jnp.minimum(size * p["fw"], 1), x) * (shortest - now.delta)
        moved = jnp.where(p["fw"] > 0, mixed, moved)
        gain = p["fore"] * _dot(gradient, moved - now.delta)
        most = 1 + p["change"] * left + 0.02 + overdue
        scale = jnp.clip(1 - (past + gain) / slope + overdue + p["over"] * left, 1 / most, most)
        radius = jnp.minimum(
            jnp.minimum(norm.length(moved) * scale, p["cap"] * 0.998 * best.radius), diameter
        )
        moved = where(probing, shortest, moved * per_image(jnp.maximum(scale, 1), x))
        radius = jnp.where(probing, jnp.minimum(linear, p["cap"] * 0.998 * best.radius), radius)
        moved = norm.project(moved, images, per_image(radius, x))

        misfit = jnp.abs(jnp.log(best.radius / best.forecast))
        misfit = jnp.where(found, jnp.nan_to_num(misfit), jnp.inf)
        converged = crossed & (jnp.abs(linear - length) <= 0.005 * length)
        far = linear > best.forecast * (1 + p["slack"] * misfit)
        behind = (now.age >= 3) & (reach > best.radius * (1 + p["drop"] * left))
        hopeless = found & (now.number > 0) & jnp.where(probing, far, behind)
        ends = converged | hopeless | faulty | (now.age >= steps + jnp.where(found, 0, 10))

        on = jax.nn.one_hot(now.place, _RIVALS, dtype=bool)
        target = target_of(logits)
        estimate = jnp.where(
            probing | faulty, jnp.inf, jnp.maximum(reach, jnp.minimum(length, best.radius))
        )
        estimate = jnp.minimum(estimate, jnp.where(probing, jnp.inf, 1e30))
        fresh = on & probing[:, None]
        closing = on & ends[:, None]
        radii = jnp.where(
            now.restarted[:, None],
            jnp.minimum(rivals.radii, estimate[:, None]) * (1 + p["again"]),
            estimate[:, None],
        )
        rivals = Rivals(
            jnp.where(fresh, target[:, None], rivals.classes),
            jnp.where(fresh, gap[:, None], rivals.gaps),
            jnp.where(closing, radii, rivals.radii),
        )
        following = logit_of(logits, ranked(logits, now.number + 1))
        none_left = (now.number + 2 >= logits.shape[1]) | (following <= MASKED)
        next_gap = jnp.where(
            probing, jnp.where(none_left, jnp.inf, true - following), memory.next_gap
        )
        steepest = jnp.where(probing, jnp.maximum(memory.steepest, -past / linear), memory.steepest)

        flat = misfit < 2e-3
        levels = 255 * jnp.sqrt(_dot(best.delta, best.delta) / images[0].size)
        allowance = jnp.where(found, jnp.maximum(p["effort"] * jnp.sqrt(levels), p["least"]), 200)
        affordable = iteration + 4 < allowance
        within = next_gap < jnp.where(flat, 30, p["steep"] * (1 + misfit)) * jnp.maximum(
            steepest * best.forecast, gap
        )
        scans = ~now.restarted & within & (flat | (affordable & (now.number + 1 < _RIVALS)))
        restarts = ~scans & affordable & ~flat & (misfit > 0.02)
        place = jnp.where(scans, now.number + 1, rivals.radii.argmin(axis=1)).astype(jnp.int32)
        keys = jax.vmap(jax.random.fold_in)(context.run_keys(), iteration)
        around = per_image(jnp.where(found, 0.998 * best.radius, diameter / 2), x)
        noise = norm.sample_surface(keys, images.shape[1:], around)
        start = where(
            scans,
            0 * images,
            norm.project(p["spread"] * noise + p["noise"] * best.delta, images, around),
        )
        pick = lambda table: jnp.take_along_axis(table, place[:, None], 1, mode="clip")[:, 0]
        coming = Round(
            start,
            0 * images,
            0 * now.age,
            now.number + 1,
            place,
            ~scans,
            pick(rivals.classes),
            pick(rivals.gaps),
            best.forecast,
        )
        going = now._replace(
            delta=moved,
            direction=direction,
            age=now.age + 1,
            target=target,
            gap=gap,
            forecast=forecast,
        )
        done = (ends & ~scans & ~restarts) | (iteration + 1 >= self.budget)
        memory = Memory(where(ends, coming, going), best, rivals, steepest, next_gap)
        return memory, finding._replace(
            delta=best.delta,
            broken=done & found,
            given_up=done & ~found,
            not_finite=finding.not_finite & (length <= context.threat.eps),
        )


def _dot(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.sum(a * b, pixel_axes(a))
