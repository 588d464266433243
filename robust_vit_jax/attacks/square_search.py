"""The Square Attack: Algorithms 1 to 3 of Andriushchenko et al., 2020, arXiv 1912.00049."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from robust_vit_jax.attacks.losses import margin
from robust_vit_jax.attacks.protocol import Finding, Scene, any_per_image, where

# The share of pixels in a square halves after each of these iterations, whatever the budget.
_HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)


class Memory(NamedTuple):
    delta: jax.Array
    margin: jax.Array
    keys: jax.Array


class Square(struct.PyTreeNode):
    """Random search, without gradients. Each image draws its own squares."""

    queries: int

    @property
    def ticks(self) -> int:
        return self.queries + 1

    def start(self, scene: Scene) -> Memory:
        images, threat, keys = scene.jobs.images, scene.threat, scene.run_keys()
        first = _stripes if threat.norm == "linf" else _tiles
        pattern = jax.vmap(lambda key: first(key, _as_image(images.shape[1:])))(keys)
        delta = threat.project(threat.eps * pattern.reshape(images.shape), images)
        return Memory(delta, jnp.full(len(images), -jnp.inf), jax.random.key_data(keys))

    def step(
        self, scene: Scene, memory: Memory, tick: jax.Array, key: jax.Array
    ) -> tuple[Memory, Finding]:
        (images, labels, *_), threat = scene.jobs, scene.threat
        shape = _as_image(images.shape[1:])

        def propose(delta: jax.Array, key_data: jax.Array, tick: jax.Array) -> jax.Array:
            own = jax.random.wrap_key_data(key_data, impl=jax.random.key_impl(scene.key))
            draws = jax.random.uniform(jax.random.fold_in(own, tick), (5 + shape[2],))
            change = _linf_change if threat.norm == "linf" else _l2_change
            side = square_side(tick - 1, shape, threat.norm)
            return change(delta.reshape(shape), threat.eps, side, draws).reshape(delta.shape)

        candidate = threat.project(jax.vmap(propose)(memory.delta, memory.keys, tick), images)
        candidate = where(tick == 0, memory.delta, candidate)
        logits = scene.victim(images + candidate, key)
        broken, gain = logits.argmax(axis=-1) != labels, margin(logits, labels)
        kept = broken | (gain > memory.margin)
        memory = where(kept, Memory(candidate, gain, memory.keys), memory)
        not_finite = any_per_image(~jnp.isfinite(logits))
        return memory, Finding(memory.delta, broken, not_finite, jnp.zeros_like(broken))


def square_side(iteration: jax.Array, shape: tuple[int, int, int], norm: str) -> jax.Array:
    shares = 0.8 / 2 ** np.arange(len(_HALVINGS) + 1)
    sides = np.round(np.sqrt(shares * shape[0] * shape[1])).astype(int)
    sides = np.maximum(sides, 1) if norm == "linf" else np.maximum(sides, 3) | 1
    halvings = jnp.sum(iteration > jnp.array(_HALVINGS))
    return jnp.asarray(np.minimum(sides, min(shape[:2])))[halvings]


def _as_image(shape: tuple[int, ...]) -> tuple[int, int, int]:
    """Height, width and channels. A vector is one row, and a matrix has one channel."""
    if len(shape) < 3:
        return math.prod(shape[:-1]), shape[-1], 1
    return math.prod(shape[:-2]), shape[-2], shape[-1]


def _place(shape: tuple[int, ...], side: jax.Array, draws: jax.Array) -> tuple[jax.Array, ...]:
    """Rows [h, 1, 1] and columns [1, w, 1] from a random square's corner, and its mask."""
    rows, columns = (
        jnp.arange(length) - jnp.minimum((draw * (length - side + 1)).astype(int), length - side)
        for length, draw in zip(shape[:2], draws, strict=True)
    )
    rows, columns = rows[:, None, None], columns[None, :, None]
    return rows, columns, (rows >= 0) & (rows < side) & (columns >= 0) & (columns < side)


def _signs(draws: jax.Array) -> jax.Array:
    return jnp.where(draws < 0.5, -1.0, 1.0)


def _stripes(key: jax.Array, shape: tuple[int, int, int]) -> jax.Array:
    return jnp.broadcast_to(_signs(jax.random.uniform(key, shape[1:])), shape)


def _linf_change(
    delta: jax.Array, eps: float | jax.Array, side: jax.Array, draws: jax.Array
) -> jax.Array:
    _, _, inside = _place(delta.shape, side, draws[:2])
    return delta + 2 * eps * inside * _signs(draws[5:])


def _unit(x: jax.Array, axes: tuple[int, ...] = (0, 1)) -> jax.Array:
    return x / (jnp.sqrt(jnp.sum(x * x, axes, keepdims=True)) + 1e-12)


def bumps(rows: jax.Array, columns: jax.Array, side: jax.Array | int, largest: int) -> jax.Array:
    """The paper's η on a square, at unit length: a peak in one half and a trough in the other."""
    # Each ring around a half's centre adds 1 / (radius + 1)² to all that it encloses.
    sums = jnp.asarray(np.cumsum([0, *1 / np.arange(1, largest + 2) ** 2]), jnp.float32)

    def half(top: jax.Array | int, height: jax.Array | int) -> jax.Array:
        radius = jnp.maximum(abs(rows - top - height // 2), abs(columns - side // 2))
        inside = (rows >= top) & (rows < top + height) & (columns >= 0) & (columns < side)
        return _unit(inside * (sums[side // 2 + 1] - sums[jnp.minimum(radius, largest)]))

    return _unit(half(0, side // 2) - half(side // 2, side - side // 2))


def _tiles(key: jax.Array, shape: tuple[int, int, int]) -> jax.Array:
    """Five tiles of η to the shorter side, each with its own turn and signs."""
    height, width, channels = shape
    side = max(min(height, width) // 5, 1)
    tile = bumps(jnp.arange(side)[:, None], jnp.arange(side)[None], side, side)
    draws = jax.random.uniform(key, (height // side, 1, width // side, 1, 1 + channels))
    tiles = jnp.where(draws[..., :1] < 0.5, tile[:, None, :, None], tile.T[:, None, :, None])
    tiles = (tiles * _signs(draws[..., 1:])).reshape(height // side * side, -1, channels)
    margins = [(length % side // 2, length % side - length % side // 2) for length in shape[:2]]
    return _unit(jnp.pad(tiles, (*margins, (0, 0))), (0, 1, 2))


def _l2_change(
    delta: jax.Array, eps: float | jax.Array, side: jax.Array, draws: jax.Array
) -> jax.Array:
    """Moves the length in one square, and any that the box cut off, into another."""
    rows, columns, filled = _place(delta.shape, side, draws[:2])
    _, _, emptied = _place(delta.shape, side, draws[2:4])
    turned = draws[4] < 0.5
    rows, columns = jnp.where(turned, columns, rows), jnp.where(turned, rows, columns)
    eta = bumps(rows, columns, side, min(delta.shape[:2]))
    # In a single pixel the old sign would cancel the new one, and no sign could ever change.
    pattern = _unit(eta * _signs(draws[5:]) + _unit(delta * filled) * (side > 1))
    unused = jnp.maximum(eps**2 - jnp.sum(delta**2), 0) / delta.shape[2]
    length = jnp.sqrt(unused + jnp.sum((delta * (filled | emptied)) ** 2, axis=(0, 1)))
    return eps * _unit(jnp.where(filled, length * pattern, delta * ~emptied), (0, 1, 2))
