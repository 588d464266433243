"""What an attack raises: float[batch] from logits[batch, classes] and integer labels[batch]."""

import jax
import jax.numpy as jnp
import optax


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return jnp.asarray(optax.softmax_cross_entropy_with_integer_labels(logits, labels))


def margin(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """The best wrong logit minus the true one (Carlini and Wagner, 2017, arXiv 1608.04644)."""
    is_true = jax.nn.one_hot(labels, logits.shape[-1], dtype=bool)
    best_wrong = jnp.max(jnp.where(is_true, -jnp.inf, logits), axis=-1)
    return best_wrong - jnp.sum(jnp.where(is_true, logits, 0.0), axis=-1)


LOSSES = {"cross_entropy": cross_entropy, "margin": margin}
