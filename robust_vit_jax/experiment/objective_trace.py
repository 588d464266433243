"""Recognises a user's objective by its trace, and by its values on a fixed batch."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from robust_vit_jax.models.classifier import Classifier, TrainingMode
from robust_vit_jax.models.traces import trace
from robust_vit_jax.training.objectives import UserLoss


class _StandIn(TrainingMode):
    """Gives logits that depend on the images, but not on the weights or on a network's code."""

    shift: jax.Array

    def __call__(self, images: jax.Array) -> jax.Array:
        pixels = images.reshape(len(images), -1)
        phases = 20 * (pixels[:, :1] + pixels.mean(axis=1, keepdims=True)) + self.shift
        return 3 * jnp.sin(phases + 1.7 * jnp.arange(self.model.num_classes))


def objective_trace(objective: UserLoss, model: Classifier) -> dict[str, Any]:
    """Returns an objective's trace, and its losses and gradient on a batch that never changes.

    Checkpoints store the result, so neither the batch nor `_StandIn` may be altered.
    """

    def total(shift: jax.Array, *batch: jax.Array) -> tuple[jax.Array, jax.Array]:
        constant = jax.tree.map(lambda x: jnp.full(x.shape, 0.01, x.dtype), model)
        stand_in = _StandIn(constant, jax.random.key(0))
        stand_in.shift = shift
        losses = objective(stand_in, *batch)[0]
        return losses.sum(), losses

    def measure(*batch: jax.Array) -> jax.Array:
        gradient, losses = jax.grad(total, has_aux=True)(jnp.zeros(()), *batch)
        return jnp.append(losses, gradient)

    pixels = np.random.RandomState(0).rand(2, 3, *model.input_shape).astype(np.float32)
    labels = np.arange(3)[:, None] % model.num_classes == np.arange(model.num_classes)
    batch = *pixels, (0.9 * labels + 0.1 / model.num_classes).astype(np.float32)
    with jax.default_matmul_precision("highest"):
        values = np.nan_to_num(np.asarray(jax.jit(measure)(*batch), np.float32))
    return {**trace(measure, *batch), "values": values.tolist()}


def is_same_objective(found: dict[str, Any], stored: dict[str, Any]) -> bool:
    if found["operations"] == stored["operations"]:
        return True
    # Other libraries trace the same code differently, so then the values decide.
    tolerance = 1e-3 * np.abs(stored["values"]).max()
    close = np.allclose(found["values"], stored["values"], rtol=0, atol=tolerance)
    return found["environment"] != stored["environment"] and bool(close)
