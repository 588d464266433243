"""What an attack is: a start and a step, each for a batch in which every image has its own age.

That lets `pool` replace a finished image while the others go on.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from flax import struct

from robust_vit_jax.errors import UserError
from robust_vit_jax.threat import Threat

NO_TARGET = -1
MASKED = -1e30  # The logit of a class that the model rules out. −∞ would make losses NaN.


class Victim(struct.PyTreeNode):
    """The model under attack. One that needs an argument `key` gets a new one at each call."""

    model: Any
    takes_key: bool = struct.field(pytree_node=False, default=False)

    def __call__(self, images: jax.Array, key: jax.Array) -> jax.Array:
        outputs = self.model(images, key=key) if self.takes_key else self.model(images)
        logits = jnp.asarray(_logits_among(outputs), jnp.float32)
        if logits.ndim != 2:
            return logits
        # With every class ruled out there is no answer, and the image stays not finite.
        return jnp.where(
            (logits < MASKED) & (logits > MASKED).any(1, keepdims=True), MASKED, logits
        )


def _logits_among(outputs: Any) -> Any:
    """The entry named `logits`, or else the only array that could be them."""
    if isinstance(outputs, Mapping) and "logits" in outputs:
        return outputs["logits"]
    if hasattr(outputs, "logits") or hasattr(outputs, "shape"):
        return getattr(outputs, "logits", outputs)
    arrays = [leaf for leaf in jax.tree.leaves(outputs) if hasattr(leaf, "shape")]
    tables = [array for array in arrays if len(array.shape) == 2]
    if len(tables) != 1:
        raise UserError(
            f"The model returns a {type(outputs).__name__} with arrays of the shapes "
            f"{[array.shape for array in arrays]}, and it is not clear which are the logits. "
            "Return those alone, as in lambda x: model(x)[0]."
        )
    return tables[0]


class Jobs(NamedTuple):
    """One run of an attack on each of a batch of images."""

    images: jax.Array
    labels: jax.Array
    targets: jax.Array  # a class, or NO_TARGET
    indices: jax.Array  # each image's place in the whole set
    runs: jax.Array  # the restarts and targets before this one


class Context(NamedTuple):
    """All that stays the same during a run."""

    victim: Victim
    threat: Threat
    jobs: Jobs
    key: jax.Array

    def image_keys(self) -> jax.Array:
        """A key for each image that does not depend on the batch that it is in."""
        return jax.vmap(jax.random.fold_in, (None, 0))(self.key, self.jobs.indices)

    def run_keys(self) -> jax.Array:
        return jax.vmap(jax.random.fold_in)(self.image_keys(), self.jobs.runs)


class Finding(NamedTuple):
    """The perturbation that an attack proposes so far, and three bool[batch]."""

    delta: jax.Array
    broken: jax.Array  # It claims that δ is adversarial, and stops.
    not_finite: jax.Array
    zero_gradient: jax.Array


class Attack(Protocol):
    """A pytree. Changing a leaf compiles nothing."""

    @property
    def iterations(self) -> int:
        """The calls of `step` in a whole run."""

    def start(self, context: Context) -> Any:
        """The attack's memory: arrays with the batch on axis 0."""

    def step(
        self, context: Context, memory: Any, iteration: jax.Array, key: jax.Array
    ) -> tuple[Any, Finding]:
        """`iteration` is int[batch], from 0. `key` is for the victim."""


def where(condition: jax.Array, new: Any, old: Any) -> Any:
    """Image by image, for any pytree of batches."""
    return jax.tree.map(lambda a, b: jnp.where(per_image(condition, a), a, b), new, old)


def per_image(values: jax.Array, like: jax.Array) -> jax.Array:
    """values[batch], shaped to broadcast against `like`."""
    return jnp.expand_dims(values, range(1, like.ndim))


def any_per_image(x: jax.Array) -> jax.Array:
    return x.reshape(len(x), -1).any(axis=1)


def gradient_faults(logits: jax.Array, gradient: jax.Array) -> tuple[jax.Array, jax.Array]:
    """For each image: whether anything is NaN, and whether the gradient is all zeros."""
    not_finite = any_per_image(~jnp.isfinite(logits)) | any_per_image(jnp.isnan(gradient))
    return not_finite, ~any_per_image(gradient != 0)
