"""How APGD moves and adapts its step size: with momentum, or under L1 with sparse steps.

Evaluation and training share these rules. In each, `steps` is the number of steps in a run, which
may differ between images.
"""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from robust_vit_jax.attacks.protocol import per_image, where
from robust_vit_jax.threat import Threat
from robust_vit_jax.threat.l1 import sparse_sign
from robust_vit_jax.threat.norm import pixel_axes


class Rule(Protocol):
    """APGD's rule for a batch. Its memory has the next δ as `delta`, and a `Point` as `best`."""

    def random_start(self, keys: jax.Array) -> Any:
        """Returns the memory of a run that starts at random, with one key for each image."""

    def start_at(self, delta: jax.Array) -> Any:
        """Returns the memory of a run that starts from that δ."""

    def move(self, memory: Any, loss: jax.Array, gradient: jax.Array, iteration: jax.Array) -> Any:
        """Returns the memory after one iteration, given the loss and gradient at `memory.delta`."""

    def inside(self, memory: Any) -> jax.Array:
        """Returns bool[batch]: whether `memory.delta` is within ε, so that a success counts."""


def apgd_rule(threat: Threat, images: jax.Array, steps: int | jax.Array) -> Rule:
    return (Sparse if threat.geometry.sparse else Momentum)(threat, images, steps)


class Point(NamedTuple):
    """A perturbation δ, with the gradient and the loss there."""

    delta: jax.Array
    gradient: jax.Array
    loss: jax.Array


class Window(NamedTuple):
    """The iterations from one of APGD's checkpoints to the next, where it may halve the step size.

    Attributes:
        end: the iteration of the next checkpoint.
        length: the number of iterations in the window.
        rises: how many of its steps have raised the loss so far.
        step_size: the step size within it.
        halved: whether the previous checkpoint halved the step size.
        best_loss: the highest loss up to the previous checkpoint.
    """

    end: jax.Array
    length: jax.Array
    rises: jax.Array
    step_size: jax.Array
    halved: jax.Array
    best_loss: jax.Array


class MomentumMemory(NamedTuple):
    """What APGD carries from one iteration to the next."""

    delta: jax.Array
    last_delta: jax.Array
    last_loss: jax.Array
    best: Point
    window: Window


class Momentum(NamedTuple):
    """Algorithm 1 of Croce and Hein, 2020, arXiv 2003.01690."""

    threat: Threat
    images: jax.Array
    steps: int | jax.Array

    def random_start(self, keys: jax.Array) -> MomentumMemory:
        noise = self.threat.sample_surface(keys, self.images.shape[1:])
        return self.start_at(self.threat.project(noise, self.images))

    def start_at(self, delta: jax.Array) -> MomentumMemory:
        ones, best = jnp.ones(len(delta)), _unmeasured(delta)
        first = _percent(22, self.steps) * ones.astype(int)
        window = Window(first, first, 0 * first, 2 * self.threat.eps * ones, ones > 0, best.loss)
        return MomentumMemory(delta, delta, -best.loss, best, window)

    def move(
        self, memory: MomentumMemory, loss: jax.Array, gradient: jax.Array, iteration: jax.Array
    ) -> MomentumMemory:
        threat, images, here = self.threat, self.images, Point(memory.delta, gradient, loss)
        best = where(loss > memory.best.loss, here, memory.best)

        window = memory.window._replace(rises=memory.window.rises + (loss > memory.last_loss))
        at_checkpoint = iteration == window.end
        window = where(at_checkpoint, self._next_window(window, best.loss), window)
        delta, direction, _ = where(at_checkpoint & window.halved, best, here)

        ascended = threat.step(delta, direction, per_image(window.step_size, delta), images)
        weight = per_image(jnp.where(iteration == 0, 1.0, 0.75), delta)
        move = weight * (ascended - delta)
        moved = threat.project(delta + move + (1 - weight) * (delta - memory.last_delta), images)
        return MomentumMemory(moved, delta, loss, best, window)

    def inside(self, memory: MomentumMemory) -> jax.Array:
        return jnp.ones(len(memory.delta), bool)

    def _next_window(self, window: Window, best_loss: jax.Array) -> Window:
        oscillates = window.rises <= 0.75 * window.length
        halved = oscillates | (~window.halved & (best_loss <= window.best_loss))
        length = jnp.maximum(window.length - _percent(3, self.steps), _percent(6, self.steps))
        step_size = jnp.where(halved, window.step_size / 2, window.step_size)
        return Window(window.end + length, length, 0 * window.rises, step_size, halved, best_loss)


class SparseMemory(NamedTuple):
    """What APGD under L1 carries from one iteration to the next.

    Attributes:
        delta: the next δ to measure.
        best: the point of the highest loss at this radius.
        radius: the radius of the ball, as a multiple of ε.
        age: the number of iterations so far at this radius.
        step_size: the length of a step, as a fraction of the radius.
        moving: the number of values that a step moves.
        changed: the number of values that the best δ changed at the previous checkpoint.
    """

    delta: jax.Array
    best: Point
    radius: jax.Array
    age: jax.Array
    step_size: jax.Array
    moving: jax.Array
    changed: jax.Array


class Sparse(NamedTuple):
    """L1-APGD (Croce and Hein, 2021, arXiv 2103.01208), which adapts how many values it moves.

    A run from a random start spends 30% of its steps in a ball of 3ε and 30% in one of 2ε, which
    finds better values to change. A run of fewer than ten steps has no time for that.
    """

    threat: Threat
    images: jax.Array
    steps: int | jax.Array

    def random_start(self, keys: jax.Array) -> SparseMemory:
        noise = jax.vmap(lambda key: jax.random.normal(key, self.images.shape[1:]))(keys)
        radius = jnp.full(len(noise), jnp.where(self.steps < 10, 1.0, 3.0))
        return self._first(self._project(noise, radius), radius)

    def start_at(self, delta: jax.Array) -> SparseMemory:
        ones, values = jnp.ones(len(delta)), delta[0].size
        # In training the paper starts by moving 5% of the values.
        return self._first(delta, ones)._replace(moving=0.05 * values * ones, changed=values * ones)

    def move(
        self, memory: SparseMemory, loss: jax.Array, gradient: jax.Array, iteration: jax.Array
    ) -> SparseMemory:
        # A fault beyond ε says nothing about this threat model, so it must not spread.
        gradient = where(self.inside(memory), gradient, jnp.nan_to_num(gradient))
        here, phase = Point(memory.delta, gradient, loss), _percent(30, self.steps)
        best = where(loss > memory.best.loss, here, memory.best)

        # At a checkpoint, steps grow again if the best δ has become sparser, and else they shrink.
        at_checkpoint = (memory.age > 0) & (memory.age % _percent(4, phase) == 0)
        changed = _changed(best.delta)
        sparser = at_checkpoint & (changed < 0.95 * memory.changed)
        step_size = jnp.where(sparser, 1.0, jnp.maximum(memory.step_size / 1.5, 0.1))
        adapted = memory._replace(step_size=step_size, moving=changed / 1.5, changed=changed)
        memory = where(at_checkpoint, adapted, memory)
        delta, direction, _ = where(sparser, best, here)

        length = per_image(memory.step_size * memory.radius * self.threat.eps, delta)
        moved = delta + length * sparse_sign(direction, per_image(memory.moving, delta).clip(1))
        narrows = (memory.radius > 1) & (memory.age + 1 == phase)
        radius = memory.radius - narrows
        moved = self._project(where(narrows, best.delta, moved), radius)
        going_on = memory._replace(delta=moved, best=best, age=memory.age + 1)
        return SparseMemory(*where(narrows, self._first(moved, radius), going_on))

    def inside(self, memory: SparseMemory) -> jax.Array:
        return memory.radius == 1

    def _first(self, delta: jax.Array, radius: jax.Array) -> SparseMemory:
        age, ones, changed = jnp.zeros(len(delta), jnp.int32), jnp.ones(len(delta)), _changed(delta)
        return SparseMemory(delta, _unmeasured(delta), radius, age, ones, changed / 1.5, changed)

    def _project(self, delta: jax.Array, radius: jax.Array) -> jax.Array:
        eps = per_image(radius * self.threat.eps, delta)
        return self.threat.geometry.project(delta, self.images, eps)


def _unmeasured(delta: jax.Array) -> Point:
    return Point(delta, 0 * delta, jnp.full(len(delta), -jnp.inf, jnp.float32))


def _changed(delta: jax.Array) -> jax.Array:
    return jnp.sum(delta != 0, pixel_axes(delta), jnp.float32)


def _percent(percent: int, steps: int | jax.Array) -> jax.Array:
    """Returns that percentage of the number of steps, rounded down, but at least 1."""
    return jnp.maximum(percent * steps // 100, 1)
