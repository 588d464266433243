"""One round of the minimum-norm search, which slides along the boundary to one rival class.

A round starts with a probe: the gradient at the clean image forecasts the nearest point of the
boundary, exactly so for a linear model. From there, steps of PGD that fall to zero turn δ, while
Newton's method sets its length. Rony et al. (2019, arXiv 1811.09600) and Pintor et al. (2021,
arXiv 2102.12827) separate direction and length in the same way.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from robust_vit_jax.attacks._pgd import loss_and_gradient
from robust_vit_jax.attacks.goal import Jobs
from robust_vit_jax.attacks.losses import MASKED, logit_of, wrong_logits
from robust_vit_jax.attacks.protocol import Context, Finding, any_per_image, per_image, where
from robust_vit_jax.threat.l1 import sparse_sign
from robust_vit_jax.threat.norm import Norm, pixel_axes

_LENGTH, _RESTART_LENGTH = 12, 20


class Round(NamedTuple):
    """The state of each image's round.

    Attributes:
        delta: the next δ to measure.
        direction: a running average of the gradients.
        age: the number of iterations so far.
        rank: the rival's rank among the wrong classes of the clean image, counted from 0.
        restarted: whether it started from a random point, and not with a probe.
        rival: the rival class.
        gap: the true logit minus the rival's, on the clean image.
        forecast: the radius that the probe forecast.
    """

    delta: jax.Array
    direction: jax.Array
    age: jax.Array
    rank: jax.Array
    restarted: jax.Array
    rival: jax.Array
    gap: jax.Array
    forecast: jax.Array

    @property
    def probing(self) -> jax.Array:
        return (self.age == 0) & ~self.restarted

    def steps(self, norm: Norm) -> jax.Array:
        return patience(norm) * jnp.where(self.restarted, _RESTART_LENGTH, _LENGTH) - 1

    def left(self, norm: Norm) -> jax.Array:
        """Returns the fraction of the round that is still to come."""
        return jnp.maximum(1 - self.age / self.steps(norm), 0)


class Reading(NamedTuple):
    """What the model shows at each image's δ.

    Attributes:
        length: ‖δ‖.
        crossed: whether δ is adversarial, by more than rounding could undo.
        faulty: whether the logits or the gradient are not finite.
        gradient: that of the rival's margin, or 0 if it is faulty.
        shortest: the shortest δ that would cross the boundary if the model were linear.
        stretch: the factor that would bring δ itself onto the boundary, by Newton's method.
        next_gap: the true logit minus that of the next rank, or infinity if there is none.
    """

    length: jax.Array
    crossed: jax.Array
    faulty: jax.Array
    gradient: jax.Array
    shortest: jax.Array
    stretch: jax.Array
    next_gap: jax.Array


def patience(norm: Norm) -> int:
    """Returns the multiple of the iterations that a norm needs. δ is slow to become sparse."""
    return 2 if norm.sparse else 1


def dot(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.sum(a * b, pixel_axes(a))


def measure(context: Context, now: Round, key: jax.Array) -> tuple[Round, Reading, Finding]:
    """Runs the model at δ. Returns the round with what a probe tells, the reading, and faults."""
    jobs, norm = context.jobs, context.threat.geometry

    def ranked(logits: jax.Array, rank: jax.Array) -> jax.Array:
        order = jnp.argsort(-wrong_logits(jax.lax.stop_gradient(logits), jobs.labels), axis=1)
        return jnp.take_along_axis(order, rank[:, None], 1, mode="clip")[:, 0].astype(jnp.int32)

    def rival_of(logits: jax.Array) -> jax.Array:
        # Once it has tested its forecast, the first round follows whichever class leads.
        follows = (now.rank == 0) & (now.age > 1) & ~now.restarted
        return jnp.where(now.probing | follows, ranked(logits, now.rank), now.rival)

    def margin_of(logits: jax.Array, jobs: Jobs) -> jax.Array:
        return logit_of(logits, rival_of(logits)) - logit_of(logits, jobs.labels)

    margin, logits, gradient = loss_and_gradient(context, margin_of, now.delta, key)
    finding = Finding.of(now.delta, jnp.zeros(len(margin), bool), logits, gradient)
    faulty = finding.not_finite | any_per_image(jnp.isinf(gradient))
    gradient = where(faulty, jnp.zeros_like(gradient), gradient)
    true, gap = logit_of(logits, jobs.labels), jnp.where(now.probing, -margin, now.gap)

    # The verdict is another program's, which rounds differently.
    clearance = jobs.clearance + 1e-5 * jnp.abs(true) + 5e-4 * jnp.abs(gap) + 1e-12
    crossed = (context.goal.margin(logits, jobs) > clearance) & jnp.isfinite(logits).all(axis=1)
    excess, tangent = jnp.where(faulty, 0, margin - 2 * clearance), dot(gradient, now.delta)
    shortest = norm.move_onto_plane(jobs.images, gradient, jnp.minimum(excess - tangent, 0))
    # On a rough model the tangent can have any slope, so the secant is the least that counts.
    stretch = 1 - excess / jnp.fmax(jnp.maximum(tangent, margin + gap), 1e-30)

    following = logit_of(logits, ranked(logits, now.rank + 1))
    is_last = (now.rank + 2 >= logits.shape[1]) | (following <= MASKED)
    next_gap = jnp.where(is_last, jnp.inf, true - following)
    forecast = jnp.where(now.probing, norm.length(shortest), now.forecast)
    reading = Reading(
        norm.length(now.delta), crossed, faulty, gradient, shortest, stretch, next_gap
    )
    return now._replace(rival=rival_of(logits), gap=gap, forecast=forecast), reading, finding


def move(context: Context, now: Round, reading: Reading, limit: jax.Array) -> Round:
    """Takes a step, to a δ no longer than `limit`. That is infinite until an example is known."""
    images, norm = context.jobs.images, context.threat.geometry
    left, direction = now.left(norm), (now.direction + reading.gradient) / 2
    # A round that is ending with no example at all pushes outwards, ever harder.
    late = jnp.minimum(now.age - now.steps(norm), 5)
    push = jnp.where(limit < jnp.inf, 0, 0.02 * 2.0**late)
    size = jnp.maximum(jnp.where(now.restarted | norm.sparse, 1.0, 1.5) * left, push)

    x = images + now.delta
    free = direction * jnp.where(direction > 0, x < 1, x > 0)
    if norm.sparse:  # As in L1-APGD, a step moves fewer values than δ has changed.
        changed = jnp.sum(now.delta != 0, pixel_axes(x), keepdims=True)
        ascent = sparse_sign(free, jnp.maximum(changed / 1.5, 1))
    else:
        ascent = norm.ascent(free, x)
    turned = now.delta + per_image(size * reading.length, x) * ascent
    turned = norm.project(turned, images, per_image(reading.length, x))

    most = 1.02 + left / 2 + push
    stretch = jnp.clip(reading.stretch + push, 1 / most, most)
    # The projection shortens δ with less loss than scaling would.
    delta = where(now.probing, reading.shortest, turned * per_image(jnp.maximum(stretch, 1), x))
    radius = jnp.where(now.probing, now.forecast, stretch * norm.length(turned))
    delta = norm.project(delta, images, per_image(jnp.minimum(radius, limit), x))
    return now._replace(delta=delta, direction=direction, age=now.age + 1)
