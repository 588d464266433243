"""The Square Attack's proposals under L2 and L1, which move mass from one square to another.

`order` is the p of the Lp norm. The sources are Andriushchenko et al., 2020, arXiv 1912.00049, for
L2, and Croce and Hein, 2021, arXiv 2103.01208, for L1.
"""

import jax
import jax.numpy as jnp
import numpy as np

from robust_vit_jax.threat.norm import ImageShape, Radius, random_signs, random_square

_DECAY = {2: 2, 1: 4}  # A bump falls off by this power of the radius. Under L1 it is sharper.


def tiles(key: jax.Array, shape: ImageShape, order: int) -> jax.Array:
    """Samples five tiles of η along the shorter side, each with its own rotation and signs."""
    height, width, channels = shape
    side = max(min(height, width) // 5, 1)
    tile = bumps(jnp.arange(side)[:, None], jnp.arange(side)[None], side, side, order)
    uniform = jax.random.uniform(key, (height // side, 1, width // side, 1, 1 + channels))
    grid = jnp.where(uniform[..., :1] < 0.5, tile[:, None, :, None], tile.T[:, None, :, None])
    grid = (grid * random_signs(uniform[..., 1:])).reshape(height // side * side, -1, channels)
    margins = [(length % side // 2, length % side - length % side // 2) for length in shape[:2]]
    return unit(jnp.pad(grid, (*margins, (0, 0))), order, (0, 1, 2))


def odd_sides(sides: np.ndarray) -> np.ndarray:
    """Rounds the sides up so that each square has a centre, and room for a peak and a trough."""
    return np.maximum(sides, 3) | 1


def move_mass(
    delta: jax.Array, eps: Radius, side: jax.Array, uniform: jax.Array, order: int, gain: int = 1
) -> jax.Array:
    """Moves the mass of δ from one square into another, with any mass that clipping removed.

    The square that is filled is then multiplied by `gain`.
    """
    rows, columns, filled = random_square(delta.shape, side, uniform[:2])
    _, _, emptied = random_square(delta.shape, side, uniform[2:4])
    rotated = uniform[4] < 0.5
    rows, columns = jnp.where(rotated, columns, rows), jnp.where(rotated, rows, columns)
    eta = bumps(rows, columns, side, min(delta.shape[:2]), order)
    # In a single pixel the old sign would cancel the new one, and no sign could ever change.
    old = unit(delta * filled, order) * (side > 1)
    pattern = unit(eta * random_signs(uniform[5:]) + old, order)
    mass = jnp.abs(delta) ** order
    unused = jnp.maximum(eps**order - jnp.sum(mass), 0) / delta.shape[2]
    length = (unused + jnp.sum(mass * (filled | emptied), axis=(0, 1))) ** (1 / order)
    return jnp.where(filled, gain * length * pattern, delta * ~emptied)


def bumps(
    rows: jax.Array, columns: jax.Array, side: jax.Array | int, largest: int, order: int
) -> jax.Array:
    """Returns the Square Attack's η, of length 1: a peak in half a square, a trough in the rest."""
    # Each ring around a half's centre adds a power of 1 / (radius + 1) to all that it encloses.
    rings = 1 / np.arange(1.0, largest + 2) ** _DECAY[order]
    sums = jnp.asarray(np.cumsum([0, *rings]), jnp.float32)

    def half(top: jax.Array | int, height: jax.Array | int) -> jax.Array:
        radius = jnp.maximum(abs(rows - top - height // 2), abs(columns - side // 2))
        inside = (rows >= top) & (rows < top + height) & (columns >= 0) & (columns < side)
        return unit(inside * (sums[side // 2 + 1] - sums[jnp.minimum(radius, largest)]), order)

    return unit(half(0, side // 2) - half(side // 2, side - side // 2), order)


def unit(x: jax.Array, order: int, axes: tuple[int, ...] = (0, 1)) -> jax.Array:
    """Scales x to a length of 1 along those axes, which by default is each channel by itself."""
    return x / (jnp.linalg.vector_norm(x, axis=axes, keepdims=True, ord=order) + 1e-12)
