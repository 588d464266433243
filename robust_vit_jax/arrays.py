"""What models, attacks and threats all ask of an array."""

from typing import Any

import jax
import jax.numpy as jnp

from robust_vit_jax.errors import UserError

PIXEL_ROUNDING = 1e-5  # Undoing a normalisation in float32 can leave [0, 1] by a little.


def is_traced(*arrays: Any) -> bool:
    return any(isinstance(array, jax.core.Tracer) for array in arrays)


def check_floats(images: Any) -> None:
    if not jnp.issubdtype(images.dtype, jnp.floating):
        raise UserError(f"The images are {images.dtype}. Divide by 255 to get floats in [0, 1].")
