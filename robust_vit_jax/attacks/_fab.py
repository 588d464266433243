"""FAB: Algorithm 1 of Croce and Hein, 2020, arXiv 1907.02044, up to the first success within ε."""

import jax
import jax.numpy as jnp
from flax import struct

from robust_vit_jax.attacks.losses import logit_of, wrong_logits
from robust_vit_jax.attacks.protocol import Context, Finding, any_per_image, per_image, where


class Fab(struct.PyTreeNode):
    """The Fast Adaptive Boundary attack, which projects onto the linearised decision boundary.

    If it is not targeted, each step takes one backward pass for every class. For each target, the
    first of the `restarts` runs starts at the clean image, and the others start at random.
    """

    steps: int
    restarts: int
    targeted: bool = struct.field(pytree_node=False)

    @property
    def iterations(self) -> int:
        return self.steps

    def passes(self, classes: int) -> tuple[int, int]:
        return 2, 1 if self.targeted else classes - 1

    def start(self, context: Context) -> jax.Array:
        images = context.jobs.images
        noise = context.threat.sample_surface(context.run_keys(), images.shape[1:]) / 2
        is_restart = context.jobs.runs % self.restarts > 0
        return where(is_restart, context.threat.project(noise, images), 0 * noise)

    def step(
        self, context: Context, memory: jax.Array, iteration: jax.Array, key: jax.Array
    ) -> tuple[jax.Array, Finding]:
        images, threat, delta = context.jobs.images, context.threat, memory
        norm, here = threat.geometry, context.jobs.perturbed(delta)
        logits, gap, normal = self._boundary(context, here, key)
        gap_at_origin = gap - (normal * delta).reshape(len(gap), -1).sum(axis=1)
        from_here = norm.move_onto_plane(here, normal, gap)
        from_origin = norm.move_onto_plane(images, normal, gap_at_origin)

        near, far = (jnp.maximum(norm.length(move), 1e-8) for move in (from_here, from_origin))
        alpha = per_image(jnp.minimum(near / (near + far), 0.1), delta)
        moved = (1 - alpha) * (delta + 1.05 * from_here) + alpha * 1.05 * from_origin
        moved = jnp.clip(moved, -images, 1 - images)
        there = context.victim(context.jobs.perturbed(moved), key)
        adversarial = context.goal.reached(there, context.jobs)

        broken = adversarial & (norm.length(moved) <= threat.eps)
        # The end of a rounded run must show how near it came, so that float32 can repeat it.
        failure = threat.project(moved, images) if context.victim.rounded else jnp.zeros_like(moved)
        finding = Finding.of(where(broken, moved, failure), broken, logits, normal)
        # FAB strays outside the ε-ball, and a fault out there says nothing about this threat model.
        faulty = finding.not_finite | any_per_image(jnp.isinf(normal))
        finding = finding._replace(not_finite=faulty & (norm.length(delta) <= threat.eps))
        return where(adversarial, 0.9 * moved, moved), finding

    def _boundary(self, context: Context, x: jax.Array, key: jax.Array) -> tuple[jax.Array, ...]:
        """Returns the logits z, the gap z_k − z_y to the true class y, and the gap's gradient.

        The class k is the target, or else the class whose linearised boundary is nearest. If the
        attack is aimed, y is instead the target's strongest rival.
        """
        labels, targets = context.jobs.labels, context.jobs.targets
        logits, pull_back = jax.vjp(lambda x: context.victim(x, key), x)
        classes = logits.shape[-1]
        if context.goal.aimed:
            labels = wrong_logits(logits, targets).argmax(axis=-1)

        def towards(others: jax.Array) -> tuple[jax.Array, jax.Array]:
            weights = jax.nn.one_hot(others, classes) - jax.nn.one_hot(labels, classes)
            (normal,) = pull_back(weights.astype(logits.dtype))
            return logit_of(logits, others) - logit_of(logits, labels), normal

        if self.targeted:
            return logits, *towards(targets)

        def nearer(offset: int, nearest: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            gap, normal = towards((labels + offset) % classes)
            dual = context.threat.geometry.dual_order
            slope = jnp.linalg.norm(normal.reshape(len(x), -1), dual, axis=1)
            distance = jnp.abs(gap) / (slope + 1e-12)
            # A NaN counts as the nearest, so that it is reported.
            closer = (distance < nearest[0]) | jnp.isnan(distance)
            return tuple(where(closer, (distance, gap, normal), nearest))

        initial = (jnp.full(len(x), jnp.inf), jnp.zeros(len(x)), jnp.zeros_like(x))
        return logits, *jax.lax.fori_loop(1, classes, nearer, initial)[1:]
