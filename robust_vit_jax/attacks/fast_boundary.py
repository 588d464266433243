"""FAB: Algorithm 1 of Croce and Hein, 2020, arXiv 1907.02044, up to the first success within ε."""

import jax
import jax.numpy as jnp
from flax import struct

from robust_vit_jax.attacks.losses import logit_of
from robust_vit_jax.attacks.protocol import (
    Finding,
    Scene,
    any_per_image,
    gradient_faults,
    per_image,
    where,
)

_NEWTON_STEPS = 12


class Fab(struct.PyTreeNode):
    """Untargeted, a step takes one backward pass for each class."""

    steps: int
    restarts: int  # All but the first for a target start at random.
    targeted: bool = struct.field(pytree_node=False)

    @property
    def ticks(self) -> int:
        return self.steps

    def start(self, scene: Scene) -> jax.Array:
        images = scene.jobs.images
        noise = scene.threat.sample_surface(scene.run_keys(), images.shape[1:]) / 2
        return where(
            scene.jobs.runs % self.restarts > 0, scene.threat.project(noise, images), 0 * noise
        )

    def step(
        self, scene: Scene, memory: jax.Array, tick: jax.Array, key: jax.Array
    ) -> tuple[jax.Array, Finding]:
        (images, labels, *_), threat, delta = scene.jobs, scene.threat, memory
        logits, gap, normal = self._boundary(scene, images + delta, key)
        gap_at_origin = gap - (normal * delta).reshape(len(gap), -1).sum(axis=1)
        from_here = move_onto_plane(images + delta, normal, gap, threat.norm)
        from_origin = move_onto_plane(images, normal, gap_at_origin, threat.norm)

        near, far = (jnp.maximum(threat.length(move), 1e-8) for move in (from_here, from_origin))
        alpha = per_image(jnp.minimum(near / (near + far), 0.1), delta)
        moved = (1 - alpha) * (delta + 1.05 * from_here) + alpha * 1.05 * from_origin
        moved = jnp.clip(moved, -images, 1 - images)
        adversarial = scene.victim(images + moved, key).argmax(axis=-1) != labels

        broken = adversarial & (threat.length(moved) <= threat.eps)
        not_finite, zero = gradient_faults(logits, normal)
        # FAB strays from the ball, and a fault out there says nothing about this threat.
        not_finite = (not_finite | any_per_image(jnp.isinf(normal))) & (
            threat.length(delta) <= threat.eps
        )
        finding = Finding(where(broken, moved, jnp.zeros_like(moved)), broken, not_finite, zero)
        return where(adversarial, 0.9 * moved, moved), finding

    def _boundary(self, scene: Scene, x: jax.Array, key: jax.Array) -> tuple[jax.Array, ...]:
        """The logits, and z_k − z_y with its gradient, for the target or else the nearest k."""
        labels, targets = scene.jobs.labels, scene.jobs.targets
        logits, pull_back = jax.vjp(lambda x: scene.victim(x, key), x)
        classes = logits.shape[-1]

        def towards(rivals: jax.Array) -> tuple[jax.Array, jax.Array]:
            weights = jax.nn.one_hot(rivals, classes) - jax.nn.one_hot(labels, classes)
            (normal,) = pull_back(weights.astype(logits.dtype))
            return logit_of(logits, rivals) - logit_of(logits, labels), normal

        if self.targeted:
            return logits, *towards(targets)

        def nearer(offset: int, nearest: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            gap, normal = towards((labels + offset) % classes)
            dual = 1 if scene.threat.norm == "linf" else 2
            slope = jnp.linalg.norm(normal.reshape(len(x), -1), dual, axis=1)
            distance = jnp.abs(gap) / (slope + 1e-12)
            # NaN wins, so that it is reported.
            closer = (distance < nearest[0]) | jnp.isnan(distance)
            return tuple(where(closer, (distance, gap, normal), nearest))

        none = (jnp.full(len(x), jnp.inf), jnp.zeros(len(x)), jnp.zeros_like(x))
        return logits, *jax.lax.fori_loop(1, classes, nearer, none)[1:]


def move_onto_plane(x: jax.Array, normal: jax.Array, gap: jax.Array, norm: str) -> jax.Array:
    """The shortest d with gap + normal·d = 0 and x + d in [0, 1], or else the one nearest to it.

    Each pixel moves by min(λ·speed, its room in the box), all at one speed under L∞, and at
    |normal| under L2. The gap that this closes is concave and piecewise linear in λ, so Newton's
    method reaches the root from below, without the sort of the paper's method.
    """
    shape, x, normal = x.shape, x.reshape(len(x), -1), normal.reshape(len(x), -1)
    scale = jnp.abs(normal).max(axis=1, keepdims=True)
    scale = jnp.where(scale > 0, scale, 1)  # The squares of a small gradient would underflow.
    weight, needed = jnp.abs(normal) / scale, jnp.abs(gap)[:, None] / scale
    direction = -jnp.sign(gap)[:, None] * jnp.sign(normal)
    room = jnp.where(direction > 0, 1 - x, x)
    speed = 1 if norm == "linf" else weight

    def newton(_: int, lam: jax.Array) -> jax.Array:
        closed = jnp.sum(weight * jnp.minimum(lam * speed, room), axis=1, keepdims=True)
        slope = jnp.sum(jnp.where(lam * speed < room, weight * speed, 0), axis=1, keepdims=True)
        return jnp.minimum(lam + jnp.where(slope > 0, (needed - closed) / slope, 0), 1e30)

    lam = jax.lax.fori_loop(0, _NEWTON_STEPS, newton, jnp.zeros_like(needed))
    return (direction * jnp.minimum(lam * speed, room)).reshape(shape)
