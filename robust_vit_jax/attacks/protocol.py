"""The protocol that every evaluation attack follows, and the types that it uses.

An attack has a `start` and a `step`. Both work on a batch in which each image may be at another
iteration, so that `pool` can replace a finished image while the others go on.
"""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from flax import struct

from robust_vit_jax.attacks.goal import Goal, Jobs
from robust_vit_jax.attacks.losses import MASKED
from robust_vit_jax.errors import UserError
from robust_vit_jax.threat import Threat

# A rough gradient forecasts the effect of a step badly. A blind one is also no better than chance.
ROUGH, BLIND = 1, 2
PRECISIONS = ("float32", "tensorfloat32", "float16", "bfloat16")


class Victim(struct.PyTreeNode):
    """The model under attack.

    Attributes:
        model: a function from images to logits.
        takes_key: whether it needs an argument `key`. It then gets a new one at each call.
        precision: that of its matmuls and convolutions under attack, one of `PRECISIONS`.
        external: whether it runs outside JAX, where a batch may have any size. It then gets `rows`
            as an argument, and computes the logits of those alone.
        gpu: the index of the GPU on which an external model takes its images, if it does.
        owner: what its compiled programs last as long as; see `programs`. None is the process.
        opaque: whether it is a function that JAX cannot trace, and that gets NumPy arrays.
        differentiable: whether it has an input gradient, as far as is known.
        one_probability: whether its one output for two classes is a probability, and not a logit.
        repair: for a surrogate of the model, the `Repair` that computes its logits.
        rows: bool[batch], which images still matter. None means all.
    """

    model: Any
    takes_key: bool = struct.field(pytree_node=False, default=False)
    precision: str = struct.field(pytree_node=False, default="float32")
    external: bool = struct.field(pytree_node=False, default=False)
    gpu: int | None = struct.field(pytree_node=False, default=None)
    owner: Hashable = struct.field(pytree_node=False, default=None)
    opaque: bool = struct.field(pytree_node=False, default=False)
    differentiable: bool = struct.field(pytree_node=False, default=True)
    one_probability: bool = struct.field(pytree_node=False, default=False)
    repair: Any = struct.field(pytree_node=False, default=None)
    rows: jax.Array | None = None

    @property
    def rounded(self) -> bool:
        return self.precision != "float32"

    def __call__(self, images: jax.Array, key: jax.Array) -> jax.Array:
        if self.repair:
            return jnp.asarray(self.repair(self.replace(repair=None), images, key))
        return self.as_logits(self.outputs(images, key))

    def outputs(self, images: Any, key: jax.Array) -> Any:
        return logits_among(self.returned(images, key))

    def returned(self, images: Any, key: jax.Array) -> Any:
        arguments: dict[str, Any] = {"key": key} if self.takes_key else {}
        if self.external:
            arguments["rows"] = self.rows
        return self.model(images, **arguments)

    def as_logits(self, outputs: Any) -> jax.Array:
        """Returns the model's outputs as float32[batch, classes]."""
        logits = jnp.asarray(outputs, jnp.float32)
        if logits.shape[1:] in ((), (1,)) and logits.ndim:
            # A probability p becomes (1 − p, p), and a logit z becomes (0, z).
            one = logits.reshape(-1)
            other = 1 - one if self.one_probability else jnp.zeros_like(one)
            logits = jnp.stack([other, one], axis=1)
        if logits.ndim != 2:
            return logits
        # If every class is ruled out there is no prediction, so logits of −∞ must stay infinite.
        ruled_out = (logits < MASKED) & (logits > MASKED).any(1, keepdims=True)
        return jnp.where(ruled_out, MASKED, logits)


class AsFunction(struct.PyTreeNode):
    """A victim as the function from images to logits that a user's own attack gets."""

    victim: Victim

    def __call__(self, images: jax.Array, key: jax.Array | None = None) -> jax.Array:
        return self.victim(images, jax.random.key(0) if key is None else key)


def logits_among(outputs: Any) -> Any:
    """Returns the model's output named `logits`, or else its only array that could be logits."""
    if isinstance(outputs, Mapping) and "logits" in outputs:
        return outputs["logits"]
    if hasattr(outputs, "logits") or hasattr(outputs, "shape"):
        return getattr(outputs, "logits", outputs)
    arrays = [leaf for leaf in jax.tree.leaves(outputs) if hasattr(leaf, "shape")]
    matrices = [array for array in arrays if len(array.shape) == 2]
    matrices = arrays if len(arrays) == 1 else matrices
    if len(matrices) != 1:
        raise UserError(
            f"The model returns a {type(outputs).__name__} with arrays of the shapes "
            f"{[array.shape for array in arrays]}, and it is not clear which are the logits. "
            "Return those alone, as in lambda x: model(x)[0]."
        )
    return matrices[0]


class Context(NamedTuple):
    """The inputs of an attack that stay the same during a run."""

    victim: Victim
    threat: Threat
    jobs: Jobs
    key: jax.Array
    goal: Goal = Goal()

    def image_keys(self) -> jax.Array:
        """Returns a random key for each image, which does not depend on the batch that it is in."""
        return jax.vmap(jax.random.fold_in, (None, 0))(self.key, self.jobs.indices)

    def run_keys(self) -> jax.Array:
        """Returns a random key for each image, which also differs from run to run."""
        return jax.vmap(jax.random.fold_in)(self.image_keys(), self.jobs.runs)


class Finding(NamedTuple):
    """What an attack has found so far. All fields but `delta` have one value for each image.

    Attributes:
        delta: the perturbation δ that it proposes.
        broken: whether it claims that δ is adversarial, which ends the run.
        not_finite: whether it met logits that are not finite or a NaN gradient, which also ends it.
        zero_gradient: whether the input gradient was all zeros, at a point that is no success.
        given_up: whether it sees no chance of success, which ends the run too.
        misled: `ROUGH` or `BLIND` if the gradient seems to have misled it, and else 0.
    """

    delta: jax.Array
    broken: jax.Array
    not_finite: jax.Array
    zero_gradient: jax.Array
    given_up: jax.Array
    misled: jax.Array

    @staticmethod
    def of(
        delta: jax.Array, broken: jax.Array, logits: jax.Array, grad: jax.Array | None = None
    ) -> "Finding":
        """Returns the finding for δ, with any faults that the logits and input gradient show."""
        false = zero = jnp.zeros_like(broken)
        not_finite = any_per_image(~jnp.isfinite(logits))
        if grad is not None:
            size = jnp.abs(grad).reshape(len(grad), -1).sum(axis=1)
            not_finite |= jnp.isnan(size)
            # A success may lie on a plateau: DLR is constant while the true class is third.
            zero = (size == 0) & ~broken
        return Finding(delta, broken, not_finite, zero, false, false.astype(jnp.int32))


class Attack(Protocol):
    """An evaluation attack. It is a pytree, so changing a leaf causes no recompilation."""

    @property
    def iterations(self) -> int:
        """The number of calls to `step` in a whole run."""

    def passes(self, classes: int) -> tuple[int, int]:
        """Returns the numbers of forward and backward passes of an image in one `step`."""

    def start(self, context: Context) -> Any:
        """Returns the attack's initial memory, a pytree of arrays with the batch on axis 0."""

    def step(
        self, context: Context, memory: Any, iteration: jax.Array, key: jax.Array
    ) -> tuple[Any, Finding]:
        """Runs one iteration, and returns the new memory and the finding so far.

        `iteration` is int[batch], counted from 0. `key` is the random key to pass to the victim.
        """


def where(condition: jax.Array, new: Any, old: Any) -> Any:
    """Chooses between two pytrees of batches, image by image."""
    return jax.tree.map(lambda a, b: jnp.where(per_image(condition, a), a, b), new, old)


def per_image(values: jax.Array, like: jax.Array) -> jax.Array:
    """Reshapes values[batch] so that it broadcasts against `like`."""
    return jnp.expand_dims(values, range(1, like.ndim))


def any_per_image(x: jax.Array) -> jax.Array:
    """Returns bool[batch]: whether any of an image's values is true."""
    return x.reshape(len(x), -1).any(axis=1)
