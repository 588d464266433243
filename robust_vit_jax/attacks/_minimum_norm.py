"""Searches for each image's nearest adversarial example, however far it is.

The rival classes get a round each, from the likeliest down, and the nearest of them then get
restarts. An image's effort follows from that image alone. The further its example is, the less
linear the model is on the way there, and the more rounds it gets.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from robust_vit_jax.attacks._boundary import Reading, Round, dot, measure, move, patience
from robust_vit_jax.attacks.protocol import Context, Finding, per_image, where
from robust_vit_jax.threat.norm import Norm

_RIVALS = 9
_ALWAYS_PROBED = 5  # A probe takes one pass, and a less likely rival often has a steeper margin.
_LEAST_GAIN = 0.002  # A new example must be nearer than the best by this fraction.
# No round starts after this many iterations, times the root of the best δ's RMS in grey levels.
_EFFORT, _EFFORT_WITHOUT_EXAMPLE = 22, 200
_OVERTIME = 10  # A round goes on for this many more steps while no example is known.
_STEEPEST = 100  # No rival's margin is taken to rise more than this many times as fast as another.


class Best(NamedTuple):
    """The nearest example so far and its length, with the `gap` and `forecast` of its round."""

    delta: jax.Array
    radius: jax.Array
    gap: jax.Array
    forecast: jax.Array

    @property
    def found(self) -> jax.Array:
        return self.radius < jnp.inf

    @property
    def limit(self) -> jax.Array:
        return (1 - _LEAST_GAIN) * self.radius

    @property
    def misfit(self) -> jax.Array:
        """How wrong the forecast was, as the logarithm of a ratio."""
        return jnp.abs(jnp.log(self.radius / self.forecast))


class Rivals(NamedTuple):
    """The likeliest rivals, with their gaps and their estimated radii, as [batch, rank]."""

    classes: jax.Array
    gaps: jax.Array
    radii: jax.Array


class Memory(NamedTuple):
    """What the search carries from one iteration to the next.

    `next_gap` is that of the next rival to probe. `linear` says that the first step left the
    gradient as it was. A probe then settles a rival, so it pays to probe them all.
    """

    round: Round
    best: Best
    rivals: Rivals
    next_gap: jax.Array
    linear: jax.Array


class MinimumNorm(struct.PyTreeNode):
    """Proposes the nearest example that it finds in at most `budget` iterations, whatever ε is."""

    budget: int

    @property
    def iterations(self) -> int:
        return self.budget

    def passes(self, classes: int) -> tuple[int, int]:
        return 1, 1

    def start(self, context: Context) -> Memory:
        clean = 0 * context.jobs.images
        none, zero = jnp.zeros(len(clean)), jnp.zeros(len(clean), jnp.int32)
        table = jnp.zeros((len(clean), _RIVALS))
        first = Round(clean, clean, zero, zero, zero > 0, zero, none, none)
        best = Best(clean, none + jnp.inf, none + jnp.inf, none)
        rivals = Rivals(table.astype(jnp.int32), table, table + jnp.inf)
        return Memory(first, best, rivals, none, zero > 0)

    def step(
        self, context: Context, memory: Memory, iteration: jax.Array, key: jax.Array
    ) -> tuple[Memory, Finding]:
        now, reading, finding = measure(context, memory.round, key)
        here = Best(now.delta, reading.length, now.gap, now.forecast)
        best = where(reading.crossed & (here.radius < memory.best.radius), here, memory.best)
        bend = 2 * now.direction - reading.gradient
        straight = dot(bend, bend) < 1e-8 * dot(reading.gradient, reading.gradient)
        linear = jnp.where(iteration == 1, straight, memory.linear)
        next_gap = jnp.where(now.probing, reading.next_gap, memory.next_gap)

        affordable = _affordable(context, now, best, iteration)
        ends = _round_ends(context.threat.geometry, now, reading, best, affordable)
        rivals = where(ends, _with_result(memory.rivals, now, reading, best), memory.rivals)
        memory = Memory(now, best, rivals, next_gap, linear)
        following, worthwhile = _next_round(context, memory, iteration, affordable)
        now = where(ends, following, move(context, now, reading, best.limit))

        done = (ends & ~worthwhile) | (iteration + 1 >= self.budget)
        return memory._replace(round=now), finding._replace(
            delta=best.delta,
            broken=done & best.found,
            given_up=done & ~best.found,
            # A fault beyond ε says nothing about the threat model.
            not_finite=finding.not_finite & (reading.length <= context.threat.eps),
        )


def _affordable(context: Context, now: Round, best: Best, iteration: jax.Array) -> jax.Array:
    """Checks whether each image has effort left for another round."""
    norm, values = context.threat.geometry, best.delta[0].size
    levels = 255 * jnp.sqrt(dot(best.delta, best.delta) / values)
    effort = jnp.where(best.found, _EFFORT * jnp.sqrt(levels), _EFFORT_WITHOUT_EXAMPLE)
    return iteration + now.steps(norm) / 2 < patience(norm) * effort


def _round_ends(
    norm: Norm, now: Round, reading: Reading, best: Best, affordable: jax.Array
) -> jax.Array:
    """Checks whether a round is over, has converged, or cannot beat the best example."""
    over = now.age >= now.steps(norm) + jnp.where(best.found, 0, _OVERTIME)
    promised = norm.length(reading.shortest)
    converged = reading.crossed & (jnp.abs(promised - reading.length) <= 0.005 * reading.length)
    # Without effort left, a probe goes on only if its forecast is better than the best one's was.
    doubt = jnp.where(affordable, 3 * best.misfit, 0)
    far = now.probing & (now.forecast > best.forecast * (1 + doubt))
    lags = reading.stretch * reading.length > best.radius * (1 + now.left(norm))
    behind = (now.age >= 3) & lags & (now.restarted | (now.rank > 0))
    stuck = reading.faulty | (now.probing & (promised == 0))
    return over | converged | stuck | (best.found & (far | behind))


def _with_result(rivals: Rivals, now: Round, reading: Reading, best: Best) -> Rivals:
    """Records a round that ends here. A restart counts against its rival, so rivals take turns."""
    radius = jnp.maximum(reading.stretch * reading.length, jnp.minimum(reading.length, best.radius))
    radius = jnp.where(now.probing | reading.faulty, jnp.inf, radius)[:, None]
    radii = jnp.where(now.restarted[:, None], 1.03 * jnp.minimum(rivals.radii, radius), radius)
    ours = jax.nn.one_hot(now.rank, _RIVALS, dtype=bool)
    new = now.rival[:, None], now.gap[:, None], radii
    return Rivals(*(jnp.where(ours, *columns) for columns in zip(new, rivals, strict=True)))


def _next_round(
    context: Context, memory: Memory, iteration: jax.Array, affordable: jax.Array
) -> tuple[Round, jax.Array]:
    """Returns each image's next round, and whether it is worth running."""
    (now, best, rivals, next_gap, linear), images = memory, context.jobs.images
    norm, values = context.threat.geometry, images[0].size
    in_reach = ~now.restarted & (next_gap < _STEEPEST * best.gap)
    probes = in_reach & (linear | (now.rank + 1 < jnp.where(affordable, _RIVALS, _ALWAYS_PROBED)))
    restarts = affordable & ~(best.found & (linear | (best.misfit < 0.02)))

    # A restart keeps much of the best example, which often serves other rivals too.
    radius = per_image(jnp.where(best.found, best.limit, norm.diameter(values) / 2), images)
    keys = jax.vmap(jax.random.fold_in)(context.run_keys(), iteration)
    shaken = 4 * best.delta + 2 * norm.sample_surface(keys, images.shape[1:], radius)
    delta = where(probes, 0 * images, norm.project(shaken, images, radius))
    nearest = rivals.radii.argmin(axis=1).astype(jnp.int32)
    rival, gap = (jnp.take_along_axis(x, nearest[:, None], 1)[:, 0] for x in rivals[:2])
    rank = jnp.where(probes, now.rank + 1, nearest)
    following = Round(delta, 0 * images, 0 * now.age, rank, ~probes, rival, gap, best.forecast)
    return following, probes | restarts
