"""Signs, in a model's own outputs, that it will look more robust than it is."""

import jax
import numpy as np

from robust_vit_jax.attacks.protocol import Victim
from robust_vit_jax.errors import UserError

RANDOMIZED = (
    "The model gives other logits at each call, and randomness alone defeats these attacks. Give "
    "it a `key` parameter to draw from, and use the rand version of AutoAttack."
)
PROBABILITIES = (
    "The model's outputs sum to 1. Probabilities flatten the gradients that the attacks follow: "
    "return the logits, without the softmax."
)


def is_randomized(victim: Victim, images: np.ndarray) -> bool:
    """Asks outside jit, which would freeze a draw from NumPy."""
    probe = jax.numpy.asarray(images[:8], np.float32)
    try:
        first, second = (np.asarray(victim(probe, jax.random.key(seed))) for seed in (0, 1))
    except jax.errors.UnexpectedTracerError as error:
        raise UserError(
            "The model keeps state between calls, such as a random key, so JAX cannot compile it. "
            "Make it a pure function; for randomness, give it a `key` parameter."
        ) from error
    return bool((np.abs(first - second) > 1e-4 * np.abs(first).max()).any())


def are_probabilities(outputs: np.ndarray) -> bool:
    # Wide enough for a softmax in bfloat16.
    return bool(outputs.min() >= 0 and (np.abs(outputs.sum(axis=-1) - 1) < 0.01).all())


def zero_gradients(attack: str, zero: int, attacked: int) -> str | None:
    if zero <= 0.01 * attacked:
        return None
    return (
        f"The input gradient was exactly zero on {zero} of the {attacked} images that {attack} "
        "attacked, which left it no way to go. Rounded inputs or very large logits do that."
    )
