"""What an attack raises: float[batch] from logits[batch, classes] and integer labels[batch]."""

import jax
import jax.numpy as jnp

from robust_vit_jax.attacks.protocol import MASKED


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    # Not optax's, which rounds a small loss to the spacing of the logits. APGD compares losses.
    return -logit_of(jax.nn.log_softmax(logits), labels)


def margin(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """The best wrong logit minus the true one (Carlini and Wagner, 2017, arXiv 1608.04644)."""
    return jnp.max(wrong_logits(logits, labels), axis=-1) - logit_of(logits, labels)


def dlr(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """The margin over z₁ − z₃, with logits sorted z₁ ≥ z₂ ≥ … (Croce and Hein, 2020, Eq. 6)."""
    return margin(logits, labels) / _spread(logits, 3)


def targeted_dlr(logits: jax.Array, labels: jax.Array, targets: jax.Array) -> jax.Array:
    """z_t − z_y over z₁ − (z₃ + z₄) / 2 (their Eq. 7)."""
    return (logit_of(logits, targets) - logit_of(logits, labels)) / _spread(logits, 4)


def logit_of(logits: jax.Array, classes: jax.Array) -> jax.Array:
    return jnp.sum(jnp.where(jax.nn.one_hot(classes, logits.shape[-1], dtype=bool), logits, 0), -1)


def wrong_logits(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """The logits, with −∞ for the true class."""
    return jnp.where(jax.nn.one_hot(labels, logits.shape[-1], dtype=bool), -jnp.inf, logits)


def _spread(logits: jax.Array, last: int) -> jax.Array | float:
    """z₁ minus the mean of z₃ … z_last, or 1 if there are not that many classes in play.

    With z₃ alone in place of that mean, the loss towards the third class would be constant.
    """
    if logits.shape[-1] < last:
        return 1.0
    top = jax.lax.top_k(logits, last)[0]
    return jnp.where(top[:, -1] > MASKED, top[:, 0] - top[:, 2:].mean(axis=-1) + 1e-12, 1.0)


LOSSES = {"cross_entropy": cross_entropy, "margin": margin, "dlr": dlr}


def chosen_loss(
    number: int | jax.Array, logits: jax.Array, labels: jax.Array, targets: jax.Array
) -> jax.Array:
    """The loss that `loss_number` gave that number. All share one compilation."""
    branches = [*LOSSES.values(), lambda z, y: targeted_dlr(z, y, targets)]
    return jax.lax.switch(number, branches, logits, labels)


def loss_number(name: str) -> int:
    return [*LOSSES, "targeted_dlr"].index(name)
