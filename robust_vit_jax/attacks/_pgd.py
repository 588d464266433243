"""PGD for evaluation (Madry et al., 2018, arXiv 1706.06083)."""

import jax
from flax import struct

from robust_vit_jax.attacks.losses import chosen_loss
from robust_vit_jax.attacks.protocol import Context, Finding, gradient_faults, where


class Pgd(struct.PyTreeNode):
    """Steps of a fixed size from a uniform start. The last point is proposed unseen."""

    steps: int
    step_size: float
    loss: int  # see loss_number

    @property
    def iterations(self) -> int:
        return self.steps

    def start(self, context: Context) -> jax.Array:
        images, threat = context.jobs.images, context.threat
        draw = jax.vmap(lambda key: threat.sample(key, (1, *images.shape[1:]))[0])
        return threat.project(draw(context.image_keys()), images)

    def step(
        self, context: Context, memory: jax.Array, iteration: jax.Array, key: jax.Array
    ) -> tuple[jax.Array, Finding]:
        jobs, threat, delta = context.jobs, context.threat, memory
        _, logits, gradient = loss_and_gradient(context, self.loss, delta, key)
        broken = logits.argmax(axis=-1) != jobs.labels
        moved = threat.project(threat.step(delta, gradient, self.step_size), jobs.images)
        delta = where(broken, delta, moved)
        return delta, Finding(delta, broken, *gradient_faults(logits, gradient))


def loss_and_gradient(
    context: Context, loss: int, delta: jax.Array, key: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Each image's loss, logits and input gradient at x + δ."""
    jobs = context.jobs

    def total(images: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        logits = context.victim(images, key)
        losses = chosen_loss(loss, logits, jobs.labels, jobs.targets)
        return losses.sum(), (losses, logits)

    gradient, (losses, logits) = jax.grad(total, has_aux=True)(jobs.images + delta)
    return losses, logits, gradient
