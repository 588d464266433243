"""APGD: Algorithm 1 of Croce and Hein, 2020, arXiv 2003.01690."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from robust_vit_jax.attacks._pgd import loss_and_gradient
from robust_vit_jax.attacks.protocol import Context, Finding, per_image, where
from robust_vit_jax.threat import Threat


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


class Memory(NamedTuple):
    """What APGD carries from one iteration to the next."""

    delta: jax.Array
    last_delta: jax.Array
    last_loss: jax.Array
    best: Point
    window: Window


class Apgd(struct.PyTreeNode):
    """Auto-PGD, which adds momentum to PGD and adapts its step size.

    Attributes:
        steps: the number of gradient steps in a run.
        loss: the loss to maximise, as `loss_number` numbers it.
        draws: the number of random samples of a randomised model to average over. With more than
            one, the attack never stops early.
    """

    steps: int
    loss: int
    draws: int = struct.field(pytree_node=False, default=1)

    @property
    def iterations(self) -> int:
        return self.steps + 1

    def start(self, context: Context) -> Memory:
        images, threat = context.jobs.images, context.threat
        delta = threat.project(threat.sample_surface(context.run_keys(), images.shape[1:]), images)
        return self.first_memory(delta, threat)

    def first_memory(self, delta: jax.Array, threat: Threat) -> Memory:
        """Returns the memory of a run that starts from that δ."""
        ones = jnp.ones(len(delta))
        first, worst = self._percent(22) * ones.astype(int), -jnp.inf * ones
        window = Window(first, first, 0 * first, 2 * threat.eps * ones, ones > 0, worst)
        return Memory(delta, delta, -worst, Point(delta, 0 * delta, worst), window)

    def step(
        self, context: Context, memory: Memory, iteration: jax.Array, key: jax.Array
    ) -> tuple[Memory, Finding]:
        loss, logits, gradient = self._measure(context, memory.delta, key)
        after = self.move(memory, loss, gradient, iteration, context.threat, context.jobs.images)
        broken = (logits.argmax(axis=-1) != context.jobs.labels) & (self.draws == 1)
        proposal = where(broken, memory.delta, after.best.delta)
        return after, Finding.of(proposal, broken, logits, gradient)

    def move(
        self,
        memory: Memory,
        loss: jax.Array,
        gradient: jax.Array,
        iteration: jax.Array,
        threat: Threat,
        images: jax.Array,
    ) -> Memory:
        """Returns the memory after one iteration, given the loss and gradient at `memory.delta`."""
        here = Point(memory.delta, gradient, loss)
        best = where(loss > memory.best.loss, here, memory.best)

        window = memory.window._replace(rises=memory.window.rises + (loss > memory.last_loss))
        at_checkpoint = iteration == window.end
        window = where(at_checkpoint, self._next_window(window, best.loss), window)
        delta, direction, _ = where(at_checkpoint & window.halved, best, here)

        ascended = threat.step(delta, direction, per_image(window.step_size, delta))
        weight = per_image(jnp.where(iteration == 0, 1.0, 0.75), delta)
        move = weight * (threat.project(ascended, images) - delta)
        moved = threat.project(delta + move + (1 - weight) * (delta - memory.last_delta), images)
        return Memory(moved, delta, loss, best, window)

    def _next_window(self, window: Window, best_loss: jax.Array) -> Window:
        oscillates = window.rises <= 0.75 * window.length
        halved = oscillates | (~window.halved & (best_loss <= window.best_loss))
        length = jnp.maximum(window.length - self._percent(3), self._percent(6))
        step_size = jnp.where(halved, window.step_size / 2, window.step_size)
        return Window(window.end + length, length, 0 * window.rises, step_size, halved, best_loss)

    def _percent(self, percent: int) -> jax.Array:
        """Returns that percentage of the number of steps, rounded down, but at least 1."""
        return jnp.maximum(percent * self.steps // 100, 1)

    def _measure(self, context: Context, delta: jax.Array, key: jax.Array) -> tuple[jax.Array, ...]:
        """Returns the loss, the logits and the gradient at δ, averaged over `draws` samples."""

        def sample(key: jax.Array) -> tuple[jax.Array, ...]:
            return loss_and_gradient(context, self.loss, delta, key)

        if self.draws == 1:
            return sample(key)
        return tuple(x.mean(axis=0) for x in jax.lax.map(sample, jax.random.split(key, self.draws)))
