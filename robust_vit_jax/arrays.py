"""Checks the arrays that callers pass to models and attacks."""

from collections.abc import Sequence
from typing import Any

import chex
import jax
import jax.numpy as jnp

from robust_vit_jax.errors import UserError

PIXEL_ROUNDING = 1e-5  # Undoing a normalisation in float32 can leave [0, 1] by a little.


def is_traced(*arrays: Any) -> bool:
    """Returns whether any array is being traced by JAX, so that its values are unknown."""
    return any(isinstance(array, jax.core.Tracer) for array in arrays)


def check_floats(images: Any) -> None:
    if not jnp.issubdtype(images.dtype, jnp.floating):
        raise UserError(f"The images are {images.dtype}. Divide by 255 to get floats in [0, 1].")


def check_shape(array: Any, shape: Sequence[int | None], message: str) -> None:
    """Raises a UserError with `message` unless the array has `shape`, in which None is any size."""
    try:
        chex.assert_shape(array, shape)
    except AssertionError as error:
        raise UserError(message) from error
