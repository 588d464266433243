"""A linear probe: logistic regression on the features of a frozen model."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

_PENALTY = 0.01  # This suits features of unit variance.


def fit_probe(
    features: np.ndarray, labels: np.ndarray, classes: int, balanced: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the kernel and the bias that minimise the cross-entropy, with an L2 penalty.

    If it is `balanced`, each class has the same weight in the loss.
    """
    from scipy.optimize import minimize  # It is slow to import.

    weights = 1 / np.bincount(labels)[labels] if balanced else np.ones(len(labels))
    weights /= weights.sum()
    mean = weights @ features
    spread = np.sqrt(np.mean(weights @ (features - mean) ** 2)) or 1.0
    data = jax.device_put(((features - mean) / spread, labels, weights))

    @jax.jit
    @jax.value_and_grad
    def loss(flat: jax.Array, x: jax.Array, y: jax.Array, weights: jax.Array) -> jax.Array:
        kernel, bias = jnp.split(flat.reshape(-1, classes), [x.shape[1]])
        logits = jnp.dot(x, kernel, precision="highest") + bias
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, y)
        return jnp.sum(weights * losses) + _PENALTY / 2 * jnp.sum(kernel**2)

    def in_float64(flat: np.ndarray) -> Any:
        return [np.asarray(x, np.float64) for x in loss(flat.astype(np.float32), *data)]

    start = np.zeros((features.shape[1] + 1) * classes)
    found = minimize(in_float64, start, jac=True, method="L-BFGS-B").x.reshape(-1, classes)
    kernel = found[:-1] / spread
    return kernel.astype(np.float32), (found[-1] - mean @ kernel).astype(np.float32)
