"""The Square Attack: Algorithms 1 to 3 of Andriushchenko et al., 2020, arXiv 1912.00049."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from robust_vit_jax.attacks.protocol import Context, Finding, where
from robust_vit_jax.threat.norm import ImageShape, Norm

# A square's area halves after each of these iterations, whatever the number of queries.
_HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)


class Memory(NamedTuple):
    """Each image's best δ so far, the margin loss there, and the data of its random key."""

    delta: jax.Array
    margin: jax.Array
    keys: jax.Array


class Square(struct.PyTreeNode):
    """A random search that needs no gradients. Each image samples its squares independently."""

    queries: int

    @property
    def iterations(self) -> int:
        return self.queries + 1

    def passes(self, classes: int) -> tuple[int, int]:
        return 1, 0

    def start(self, context: Context) -> Memory:
        images, threat, keys = context.jobs.images, context.threat, context.run_keys()
        shape = _as_image(images.shape[1:])
        pattern = jax.vmap(lambda key: threat.geometry.square_start(key, shape))(keys)
        delta = threat.project(threat.eps * pattern.reshape(images.shape), images)
        return Memory(delta, jnp.full(len(images), -jnp.inf), jax.random.key_data(keys))

    def step(
        self, context: Context, memory: Memory, iteration: jax.Array, key: jax.Array
    ) -> tuple[Memory, Finding]:
        jobs, images, threat = context.jobs, context.jobs.images, context.threat
        shape = _as_image(images.shape[1:])

        def propose(delta: jax.Array, key_data: jax.Array, iteration: jax.Array) -> jax.Array:
            run_key = jax.random.wrap_key_data(key_data, impl=jax.random.key_impl(context.key))
            uniform = jax.random.uniform(jax.random.fold_in(run_key, iteration), (5 + shape[2],))
            side = square_side(iteration - 1, shape, threat.geometry)
            changed = threat.geometry.square_change(delta.reshape(shape), threat.eps, side, uniform)
            return changed.reshape(delta.shape)

        candidate = threat.project(jax.vmap(propose)(memory.delta, memory.keys, iteration), images)
        candidate = where(iteration == 0, memory.delta, candidate)
        logits = context.victim(jobs.perturbed(candidate), key)
        broken, loss = context.goal.stops(logits, jobs), context.goal.margin(logits, jobs)
        accepted = broken | (loss > memory.margin)
        memory = where(accepted, Memory(candidate, loss, memory.keys), memory)
        return memory, Finding.of(memory.delta, broken, logits)


def square_side(iteration: jax.Array, shape: ImageShape, norm: Norm) -> jax.Array:
    """Returns the side of the square at that iteration, in pixels."""
    fractions = 0.8 / 2 ** np.arange(len(_HALVINGS) + 1)
    sides = norm.square_sides(np.round(np.sqrt(fractions * shape[0] * shape[1])).astype(int))
    halvings = jnp.sum(iteration > jnp.array(_HALVINGS))
    return jnp.asarray(np.minimum(sides, min(shape[:2])))[halvings]


def _as_image(shape: tuple[int, ...]) -> ImageShape:
    """Returns the height, width and channels. A vector is one row; a matrix has one channel."""
    if len(shape) < 3:
        return math.prod(shape[:-1]), shape[-1], 1
    return math.prod(shape[:-2]), shape[-2], shape[-1]
