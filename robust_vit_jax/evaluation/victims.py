"""Checks a model, and makes of it the victim in float32 that gives every verdict."""

from typing import TypeGuard

import numpy as np

from robust_vit_jax.attacks.callbacks import module_errors
from robust_vit_jax.attacks.gradient_masking import check_independent, is_randomized
from robust_vit_jax.attacks.inputs import Model, as_victim, examined
from robust_vit_jax.attacks.protocol import Victim
from robust_vit_jax.attacks.pytorch import TorchModel
from robust_vit_jax.models.classifier import Classifier
from robust_vit_jax.models.custom import Custom


def checked_model(model: Model, victim: Victim, images: np.ndarray) -> Model:
    """Refuses a user's model that mixes the images of a batch, and widens a 16-bit module."""
    with module_errors():
        if not (isinstance(model, Classifier) or is_randomized(victim, images)):
            check_independent(victim, images[0])
    return model.in_float32(images.shape[1:]) if isinstance(model, TorchModel) else model


def exact_victim(model: Model, images: np.ndarray) -> Victim:
    """Returns the model in float32, as far as that is ours to choose, for such images."""
    if isinstance(model, Classifier):
        return as_victim(model.with_precision("float32"))
    return examined(model, images)[0]


def is_built_in(model: Model) -> TypeGuard[Classifier]:
    """Checks for one of this package's networks, which has none of a user's code in it."""
    return isinstance(model, Classifier) and not isinstance(model.network, Custom)
