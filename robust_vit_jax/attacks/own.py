"""Runs a user's own attack in an evaluation, and checks what it returns."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from robust_vit_jax.arrays import as_array
from robust_vit_jax.attacks.own_signature import SIGNATURE, OwnAttack, call_own
from robust_vit_jax.attacks.pool import Pool
from robust_vit_jax.attacks.verdicts import Example, Verdict
from robust_vit_jax.errors import UserError, first_line


@dataclasses.dataclass(frozen=True)
class Own:
    """Stands for the user's function in a `Stage`."""


def own_verdicts(
    name: str,
    attack: OwnAttack,
    model: Any,
    pool: Pool,
    examples: Iterator[Example],
    wants_image: Callable[[Verdict], bool],
) -> Iterator[list[Verdict]]:
    """Does as `Pool.attack` does. Every batch has the pool's size, so that one program serves."""
    while batch := list(itertools.islice(examples, pool.size)):
        padded = batch + batch[-1:] * (pool.size - len(batch))
        images = np.stack([example.image for example in padded]).astype(np.float32)
        labels = jnp.array([example.label for example in padded])
        offered = {"eps": pool.threat.eps, "norm": pool.threat.norm}
        offered["key"] = jax.random.fold_in(pool.key, batch[0].place)
        if pool.goal.aimed:
            offered["targets"] = jnp.array([example.targets[0] for example in padded])
        try:
            returned = call_own(attack, model, jnp.array(images), labels, **offered)
        except TypeError as error:
            raise UserError(
                f"The attack {name} fails ({first_line(error)}). {SIGNATURE}"
            ) from error
        except ValueError as error:
            if pool.attacked.differentiable:
                raise
            raise UserError(
                f"The attack {name} fails ({first_line(error)}). The model has no gradient: use "
                "only its outputs, or give a differentiable twin of it as source."
            ) from error
        delta = _checked(name, as_array(returned), images, pool)
        rows = np.arange(pool.size) < len(batch)
        judged = jax.device_get(pool.judge(pool.victim, pool.put(images), pool.put(delta), rows))
        verdicts = []
        for row, example in enumerate(batch):
            prediction, failed = int(judged.logits[row].argmax()), not judged.finite[row]
            broken = failed or example.is_broken_by(prediction, pool.goal)
            verified = not failed and prediction != example.label
            radius = pool.radius(judged.length[row], verified)
            faults = failed, False, 0
            verdict = Verdict(example.place, broken, prediction, *faults, None, None, radius)
            shown = not failed and wants_image(verdict)
            verdicts.append(verdict._replace(image=judged.images[row].copy()) if shown else verdict)
        yield verdicts


def _checked(name: str, adversarial: np.ndarray, images: np.ndarray, pool: Pool) -> jax.Array:
    """Returns the perturbations, and refuses any that the threat model does not allow."""
    if adversarial.shape != images.shape or not jnp.issubdtype(adversarial.dtype, jnp.floating):
        raise UserError(
            f"The attack {name} returns {adversarial.dtype}{list(adversarial.shape)} for images of "
            f"float32{list(images.shape)}. {SIGNATURE}"
        )
    threat, delta = pool.threat, jnp.asarray(adversarial - images, jnp.float32)
    length, low, high = threat.geometry.length(delta).max(), adversarial.min(), adversarial.max()
    # The slack is for rounding alone, and the projection below takes it away again.
    slack = 1e-6 * threat.geometry.diameter(images[0].size)
    if not (length <= threat.eps + slack and low >= -1e-6 and high <= 1 + 1e-6):
        raise UserError(
            f"The attack {name} left the threat model: it moved an image by {length:.4g} under "
            f"{threat.norm}, where ε is {threat.eps:.4g}, and its pixels run from {low:.4g} to "
            f"{high:.4g}. Return images that are projected into the ball and clipped to [0, 1]. "
            "The attack gets `eps` and `norm` if it has parameters of those names."
        )
    return threat.project(delta, jnp.asarray(images))
