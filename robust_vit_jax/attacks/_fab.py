"""FAB: Algorithm 1 of Croce and Hein, 2020, arXiv 1907.02044, up to the first success within ε."""

import jax
import jax.numpy as jnp
from flax import struct

from robust_vit_jax.attacks.losses import logit_of
from robust_vit_jax.attacks.protocol import (
    Context,
    Finding,
    any_per_image,
    gradient_faults,
    per_image,
    where,
)


class Fab(struct.PyTreeNode):
    """Untargeted, a step takes one backward pass for each class."""

    steps: int
    restarts: int  # All but the first for a target start at random.
    targeted: bool = struct.field(pytree_node=False)

    @property
    def iterations(self) -> int:
        return self.steps

    def start(self, context: Context) -> jax.Array:
        images = context.jobs.images
        noise = context.threat.sample_surface(context.run_keys(), images.shape[1:]) / 2
        return where(
            context.jobs.runs % self.restarts > 0, context.threat.project(noise, images), 0 * noise
        )

    def step(
        self, context: Context, memory: jax.Array, iteration: jax.Array, key: jax.Array
    ) -> tuple[jax.Array, Finding]:
        (images, labels, *_), threat, delta = context.jobs, context.threat, memory
        norm = threat.geometry
        logits, gap, normal = self._boundary(context, images + delta, key)
        gap_at_origin = gap - (normal * delta).reshape(len(gap), -1).sum(axis=1)
        from_here = norm.move_onto_plane(images + delta, normal, gap)
        from_origin = norm.move_onto_plane(images, normal, gap_at_origin)

        near, far = (jnp.maximum(norm.length(move), 1e-8) for move in (from_here, from_origin))
        alpha = per_image(jnp.minimum(near / (near + far), 0.1), delta)
        moved = (1 - alpha) * (delta + 1.05 * from_here) + alpha * 1.05 * from_origin
        moved = jnp.clip(moved, -images, 1 - images)
        adversarial = context.victim(images + moved, key).argmax(axis=-1) != labels

        broken = adversarial & (norm.length(moved) <= threat.eps)
        not_finite, zero = gradient_faults(logits, normal)
        # FAB strays from the ball, and a fault out there says nothing about this threat.
        not_finite = (not_finite | any_per_image(jnp.isinf(normal))) & (
            norm.length(delta) <= threat.eps
        )
        finding = Finding(where(broken, moved, jnp.zeros_like(moved)), broken, not_finite, zero)
        return where(adversarial, 0.9 * moved, moved), finding

    def _boundary(self, context: Context, x: jax.Array, key: jax.Array) -> tuple[jax.Array, ...]:
        """The logits, and z_k − z_y with its gradient, for the target or else the nearest k."""
        labels, targets = context.jobs.labels, context.jobs.targets
        logits, pull_back = jax.vjp(lambda x: context.victim(x, key), x)
        classes = logits.shape[-1]

        def towards(rivals: jax.Array) -> tuple[jax.Array, jax.Array]:
            weights = jax.nn.one_hot(rivals, classes) - jax.nn.one_hot(labels, classes)
            (normal,) = pull_back(weights.astype(logits.dtype))
            return logit_of(logits, rivals) - logit_of(logits, labels), normal

        if self.targeted:
            return logits, *towards(targets)

        def nearer(offset: int, nearest: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            gap, normal = towards((labels + offset) % classes)
            dual = context.threat.geometry.dual_order
            slope = jnp.linalg.norm(normal.reshape(len(x), -1), dual, axis=1)
            distance = jnp.abs(gap) / (slope + 1e-12)
            # NaN wins, so that it is reported.
            closer = (distance < nearest[0]) | jnp.isnan(distance)
            return tuple(where(closer, (distance, gap, normal), nearest))

        none = (jnp.full(len(x), jnp.inf), jnp.zeros(len(x)), jnp.zeros_like(x))
        return logits, *jax.lax.fori_loop(1, classes, nearer, none)[1:]
