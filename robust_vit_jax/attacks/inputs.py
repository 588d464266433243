"""Checks on what a caller hands to an attack or the evaluator."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from robust_vit_jax.arrays import check_floats, is_traced
from robust_vit_jax.errors import UserError

Model = Callable[[jax.Array], jax.Array]


def as_pytree(model: Model) -> Model:
    """The model in a form that can be an argument of a compiled function."""
    if not jax.tree_util.all_leaves([model]):
        return model
    # A new function each time. JAX would reuse a trace of the old one, and with it the weights
    # that it closed over then.
    return jax.tree_util.Partial(lambda images: model(images))


def check_batch(model: Model, images: Any, labels: Any) -> None:
    """Refuses images and labels that would give a wrong number rather than an error."""
    if images.ndim < 2 or len(images) == 0:
        raise UserError(f"The images have shape {images.shape}. Give a batch of at least one.")
    check_floats(images)
    if labels.shape != images.shape[:1] or not jnp.issubdtype(labels.dtype, jnp.integer):
        raise UserError(
            f"The labels are {labels.dtype}{list(labels.shape)}. Give one integer class index for "
            f"each of the {len(images)} images."
        )
    example = jax.ShapeDtypeStruct(images.shape, jnp.float32)
    shape = jax.eval_shape(lambda model, x: model(x), model, example).shape
    if len(shape) != 2 or shape[0] != len(images) or shape[1] < 2:
        raise UserError(
            f"The model returns shape {shape}. It must return logits of shape (batch, classes), "
            "for two classes or more."
        )
    if is_traced(images, labels):
        return
    images, labels = np.asarray(images), np.asarray(labels)
    if not (images.min() >= 0 and images.max() <= 1):
        raise UserError(
            f"The pixels run from {images.min():g} to {images.max():g}. Give images in [0, 1], "
            "and let the model normalise them."
        )
    if labels.min() < 0 or labels.max() >= shape[1]:
        raise UserError(
            f"The labels run from {labels.min()} to {labels.max()}, but the model has {shape[1]} "
            f"classes. Give indices from 0 to {shape[1] - 1}."
        )


def check_step_size(step_size: float) -> None:
    if not is_traced(step_size) and (isinstance(step_size, str) or not 0 <= step_size < np.inf):
        raise UserError(f"step_size={step_size!r} is not a length. Give one such as eps / 4.")
