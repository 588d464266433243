"""Processes a batch one chunk at a time, to save memory or to stay in a CPU's cache."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from robust_vit_jax.runtime.devices import platform_of

# One block's activations for about this many tokens fit in a CPU core's cache.
_TOKENS_PER_CHUNK = 640
_VALUES_PER_TOKEN = 4 * 4 * 3  # This is assumed for a model that is not a Classifier.


def chunk_count(mesh: Mesh, batch_size: int, tokens: int) -> int:
    """Returns the number of equal chunks for a batch whose images have `tokens` tokens each."""
    if platform_of(mesh) != "cpu":
        return 1
    per_device = batch_size // mesh.size
    fits = max(1, _TOKENS_PER_CHUNK // tokens)
    return per_device // max(size for size in range(1, fits + 1) if per_device % size == 0)


def attack_batch_size(mesh: Mesh, limit: int, shape: tuple[int, ...], model: object) -> int:
    """Returns how many images to attack at a time, as a multiple of the number of devices.

    `shape` is that of all the images. The result exceeds `limit` only by that rounding.
    """
    per_device = -(-min(limit, shape[0]) // mesh.size)
    if platform_of(mesh) == "cpu":
        guess = math.ceil(math.prod(shape[1:]) / _VALUES_PER_TOKEN)
        tokens = getattr(getattr(model, "network", None), "tokens", guess)
        per_device = min(per_device, max(2, _TOKENS_PER_CHUNK // tokens))
    return per_device * mesh.size


def in_chunks(function: Callable[..., Any], chunks: int, *batch: jax.Array) -> Any:
    """Computes `function(*batch)` chunk by chunk. It must treat each example independently."""
    if chunks == 1:
        return function(*batch)
    result = jax.lax.map(lambda chunk: function(*chunk), _strided(batch, chunks))
    return jax.tree.map(lambda x: jnp.moveaxis(x, 0, 1).reshape(-1, *x.shape[2:]), result)


def mean_over_chunks(
    function: Callable[..., tuple[Any, Any]], chunks: int, carry: Any, *batch: jax.Array
) -> tuple[Any, Any]:
    """Scans `carry, value = function(carry, *chunk)`. Returns the last carry and mean value."""
    if chunks == 1:
        return function(carry, *batch)

    def add(so_far: tuple[Any, Any], chunk: list[jax.Array]) -> tuple[tuple[Any, Any], None]:
        carry, value = function(so_far[0], *chunk)
        return (carry, jax.tree.map(lambda a, b: a + b / chunks, so_far[1], value)), None

    strided = _strided(batch, chunks)
    shapes = jax.eval_shape(function, carry, *(x[0] for x in strided))[1]
    return jax.lax.scan(add, (carry, jax.tree.map(jnp.zeros_like, shapes)), strided)[0]


def _strided(batch: tuple[jax.Array, ...], chunks: int) -> list[jax.Array]:
    """Cuts a batch into strided chunks, so that no example has to move between devices."""
    return [jnp.moveaxis(x.reshape(-1, chunks, *x.shape[1:]), 1, 0) for x in batch]
