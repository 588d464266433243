"""Works through a batch a part at a time, to save memory or to stay in a CPU's cache."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from robust_vit_jax.runtime.devices import platform_of

# About as many tokens as keep one block's activations in a CPU core's cache.
_TOKENS_PER_CHUNK = 640
_VALUES_PER_TOKEN = 4 * 4 * 3  # for a model that is not a Classifier


def chunk_count(mesh: Mesh, batch_size: int, tokens: int) -> int:
    """Into how many equal chunks to cut a batch whose images have `tokens` tokens each."""
    if platform_of(mesh) != "cpu":
        return 1
    local = batch_size // mesh.size
    fits = max(1, _TOKENS_PER_CHUNK // tokens)
    return local // max(size for size in range(1, fits + 1) if local % size == 0)


def attack_batch_size(mesh: Mesh, most: int, shape: tuple[int, ...], model: object) -> int:
    """How many of the images of that shape to attack at a time: a multiple of the devices."""
    local = -(-min(most, shape[0]) // mesh.size)
    if platform_of(mesh) == "cpu":
        guess = math.ceil(math.prod(shape[1:]) / _VALUES_PER_TOKEN)
        tokens = getattr(getattr(model, "network", None), "tokens", guess)
        local = min(local, max(2, _TOKENS_PER_CHUNK // tokens))
    return local * mesh.size


def in_chunks(function: Callable[..., Any], chunks: int, *batch: jax.Array) -> Any:
    """`function(*batch)` for a function that treats each example alone, a chunk at a time."""
    if chunks == 1:
        return function(*batch)
    result = jax.lax.map(lambda chunk: function(*chunk), _strided(batch, chunks))
    return jax.tree.map(lambda x: jnp.moveaxis(x, 0, 1).reshape(-1, *x.shape[2:]), result)


def mean_over_chunks(
    function: Callable[..., tuple[Any, Any]], chunks: int, carry: Any, *batch: jax.Array
) -> tuple[Any, Any]:
    """The last carry and the mean value of `carry, value = function(carry, *chunk)`."""
    if chunks == 1:
        return function(carry, *batch)

    def add(so_far: tuple[Any, Any], chunk: list[jax.Array]) -> tuple[tuple[Any, Any], None]:
        carry, value = function(so_far[0], *chunk)
        return (carry, jax.tree.map(lambda a, b: a + b / chunks, so_far[1], value)), None

    strided = _strided(batch, chunks)
    shapes = jax.eval_shape(function, carry, *(x[0] for x in strided))[1]
    return jax.lax.scan(add, (carry, jax.tree.map(jnp.zeros_like, shapes)), strided)[0]


def _strided(batch: tuple[jax.Array, ...], chunks: int) -> list[jax.Array]:
    """Strided chunks take equally from every device, so no example moves between devices."""
    return [jnp.moveaxis(x.reshape(-1, chunks, *x.shape[1:]), 1, 0) for x in batch]
