"""PGD for evaluation (Madry et al., 2018, arXiv 1706.06083)."""

import functools

import jax
import jax.numpy as jnp

from robust_vit_jax.arrays import is_traced
from robust_vit_jax.attacks.inputs import Model, as_pytree, check_batch, check_step_size
from robust_vit_jax.attacks.losses import LOSSES
from robust_vit_jax.errors import UserError, unknown
from robust_vit_jax.threat import Threat, checked_threat


def pgd(
    model: Model,
    images: jax.typing.ArrayLike,
    labels: jax.typing.ArrayLike,
    *,
    key: jax.Array,
    eps: float,
    norm: str = "linf",
    steps: int = 20,
    step_size: float | None = None,
    loss: str = "cross_entropy",
) -> jax.Array:
    """Adversarial images, from a random start. Each stops moving once it is misclassified.

    Args:
        model: images to logits. A pytree, such as a `Classifier` or a `jax.tree_util.Partial`,
            compiles once; a plain function compiles at every call.
        images: float[batch, ...] in [0, 1].
        labels: int[batch].
        key: draws the start.
        eps: the radius, on the [0, 1] scale.
        norm: `linf` or `l2`.
        steps: the number of gradient steps.
        step_size: eps / 4 by default.
        loss: `cross_entropy`, or `margin` for the CW attack.
    """
    model, images, labels = as_pytree(model), jnp.asarray(images), jnp.asarray(labels)
    check_batch(model, images, labels)
    threat = checked_threat(norm, eps, images[0].size)
    if loss not in LOSSES:
        raise unknown("loss", loss, LOSSES)
    if isinstance(key, int | None):
        raise UserError(f"key={key} is not a random key. Give jax.random.key({key or 0}).")
    if steps < 1:
        raise UserError(f"steps={steps} makes no attack. Give 1 or more.")
    step_size = eps / 4 if step_size is None else step_size
    check_step_size(step_size)
    images, indices = images.astype(jnp.float32), jnp.arange(len(labels))
    adversarial = run_pgd(model, images, labels, indices, key, threat, steps, step_size, loss)
    if not is_traced(adversarial) and not jnp.isfinite(adversarial).all():
        raise UserError(
            "The model's input gradient is NaN, so PGD cannot attack it. Find the operation that "
            "makes it with JAX_DEBUG_NANS=1."
        )
    return adversarial


@functools.partial(jax.jit, static_argnames="loss")
def run_pgd(
    model: Model,
    images: jax.Array,
    labels: jax.Array,
    indices: jax.Array,
    key: jax.Array,
    threat: Threat,
    steps: int,
    step_size: float,
    loss: str,
) -> jax.Array:
    """`pgd` without the checks. A NaN gradient shows as NaN pixels.

    An image's start depends on the key and its entry in `indices` alone, not on the batch.
    """

    def start(index: jax.Array) -> jax.Array:
        return threat.sample(jax.random.fold_in(key, index), (1, *images.shape[1:]))[0]

    def total_loss(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        logits = model(x)
        return LOSSES[loss](logits, labels).sum(), logits.argmax(axis=-1) == labels

    def unfinished(carry: tuple[jax.Array, ...]) -> jax.Array:
        step, _, unbroken = carry
        return (step < steps) & unbroken.any()

    def iterate(carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        step, delta, unbroken = carry
        gradient, correct = jax.grad(total_loss, has_aux=True)(images + delta)
        unbroken &= correct
        moved = threat.project(threat.step(delta, gradient, step_size), images)
        delta = jnp.where(jnp.expand_dims(unbroken, range(1, delta.ndim)), moved, delta)
        return step + 1, delta, unbroken

    delta = threat.project(jax.vmap(start)(indices), images)
    first: tuple[jax.Array, ...] = (jnp.int32(0), delta, jnp.ones_like(labels, bool))
    return images + jax.lax.while_loop(unfinished, iterate, first)[1]
