"""PGD for evaluation (Madry et al., 2018, arXiv 1706.06083)."""

import functools
from collections.abc import Callable

import jax
from flax import struct

from robust_vit_jax.attacks.goal import Jobs
from robust_vit_jax.attacks.protocol import Context, Finding, where


class Pgd(struct.PyTreeNode):
    """Projected gradient descent with a fixed step size, from a uniform random start.

    It proposes the point after its last step without classifying it. `loss` is the loss to
    maximise, as `loss_number` numbers it.
    """

    steps: int
    step_size: float
    loss: int

    @property
    def iterations(self) -> int:
        return self.steps

    def passes(self, classes: int) -> tuple[int, int]:
        return 1, 1

    def start(self, context: Context) -> jax.Array:
        images, threat = context.jobs.images, context.threat
        sample = jax.vmap(lambda key: threat.sample(key, (1, *images.shape[1:]))[0])
        return threat.project(sample(context.image_keys()), images)

    def step(
        self, context: Context, memory: jax.Array, iteration: jax.Array, key: jax.Array
    ) -> tuple[jax.Array, Finding]:
        jobs, threat, delta = context.jobs, context.threat, memory
        loss = functools.partial(context.goal.loss, self.loss)
        _, logits, gradient = loss_and_gradient(context, loss, delta, key)
        broken = context.goal.stops(logits, jobs)
        delta = where(broken, delta, threat.step(delta, gradient, self.step_size, jobs.images))
        return delta, Finding.of(delta, broken, logits, gradient)


def loss_and_gradient(
    context: Context, loss: Callable[[jax.Array, Jobs], jax.Array], delta: jax.Array, key: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns each image's loss, logits and input gradient at x + δ."""
    jobs = context.jobs

    def total(images: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        logits = context.victim(images, key)
        losses = loss(logits, jobs)
        return losses.sum(), (losses, logits)

    gradient, (losses, logits) = jax.grad(total, has_aux=True)(jobs.perturbed(delta))
    return losses, logits, gradient
