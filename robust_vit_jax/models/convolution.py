"""Convolutions, in a network's `Arithmetic` and in the form that is fastest on each platform."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from robust_vit_jax.models.arithmetic import Arithmetic, matmul

_Pair = tuple[jax.Array, jax.Array]


def convolve(
    x: jax.Array, kernel: jax.Array, stride: int, arithmetic: Arithmetic, same: bool = False
) -> jax.Array:
    """Convolves x[batch, h, w, in] with kernel[size, size, in, out], padding by size // 2.

    With `same`, it pads as TensorFlow's SAME does, which at a stride may be less before than after.
    """
    size = len(kernel)
    before = max(size - 1 - (x.shape[1] - 1) % stride, 0) // 2 if same else size // 2
    options: Any = {"stride": stride, "padding": (before, size - 1 - before)}
    as_matmul = functools.partial(_im2col_conv, arithmetic=arithmetic, **options)
    native = functools.partial(_native_conv, arithmetic=arithmetic, **options)
    if size != 3:
        return (as_matmul if size == 1 else native)(x, kernel)
    # On a CPU, XLA's convolutions are far slower than its matmuls, above all in the backward pass.
    return jnp.asarray(jax.lax.platform_dependent(x, kernel, cpu=as_matmul, default=native))


def convolve_patches(x: jax.Array, kernel: jax.Array, arithmetic: Arithmetic) -> jax.Array:
    """Convolves at a stride of the kernel's size, without padding. Leftover rows are dropped."""
    size, grid = len(kernel), x.shape[1] // len(kernel)
    x = x[:, : grid * size, : grid * size].reshape(len(x), grid, size, grid, size, -1)
    flat = x.swapaxes(2, 3).reshape(len(x) * grid**2, -1), kernel.reshape(-1, kernel.shape[-1])
    return matmul("ni,io->no", *flat, arithmetic).reshape(len(x), grid, grid, -1)


def convolve_depthwise(x: jax.Array, kernel: jax.Array, arithmetic: Arithmetic) -> jax.Array:
    """Convolves each channel of x[batch, h, w, c] with its slice of kernel[size, size, 1, c]."""

    def by_shifts(x: jax.Array, kernel: jax.Array) -> jax.Array:
        x, kernel = (a.astype(arithmetic.operands).astype(jnp.float32) for a in (x, kernel))
        return _sum_of_shifts(x, kernel[:, :, 0]).astype(arithmetic.activations)

    padding = (len(kernel) // 2,) * 2
    native = functools.partial(_native_conv, stride=1, padding=padding, arithmetic=arithmetic)
    return jnp.asarray(jax.lax.platform_dependent(x, kernel, cpu=by_shifts, default=native))


@jax.custom_vjp
def _sum_of_shifts(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Computes a depthwise convolution in one fused loop, which a CPU runs faster than XLA's own.

    The automatic derivative would store the gradient of every shifted copy of x.
    """
    taps = _taps(x, len(kernel), 1, (len(kernel) // 2,) * 2)
    weights = kernel.reshape(len(taps), -1)
    return jnp.asarray(sum(tap * weights[index] for index, tap in enumerate(taps)))


def _shifts_backward(operands: _Pair, cotangent: jax.Array) -> _Pair:
    x, kernel = operands
    taps = _taps(x, len(kernel), 1, (len(kernel) // 2,) * 2)
    of_kernel = jnp.stack([jnp.sum(tap * cotangent, axis=(0, 1, 2)) for tap in taps])
    return _sum_of_shifts(cotangent, kernel[::-1, ::-1]), of_kernel.reshape(kernel.shape)


_sum_of_shifts.defvjp(lambda *operands: (_sum_of_shifts(*operands), operands), _shifts_backward)


def _taps(x: jax.Array, size: int, stride: int, padding: tuple[int, int]) -> list[jax.Array]:
    """Returns the view of the zero-padded x[batch, h, w, c] for each position in the kernel."""
    _, height, width, _ = x.shape
    x = jnp.pad(x, ((0, 0), padding, padding, (0, 0)))
    strided = functools.partial(jax.lax.slice_in_dim, stride=stride)
    rows = [strided(x, top, top + height, axis=1) for top in range(size)]
    return [strided(row, left, left + width, axis=2) for row in rows for left in range(size)]


def _im2col_conv(
    x: jax.Array, kernel: jax.Array, stride: int, padding: tuple[int, int], arithmetic: Arithmetic
) -> jax.Array:
    patches = jnp.concatenate(_taps(x, len(kernel), stride, padding), axis=-1)
    flat = patches.reshape(-1, patches.shape[-1]), kernel.reshape(-1, kernel.shape[-1])
    return matmul("ni,io->no", *flat, arithmetic).reshape(*patches.shape[:-1], -1)


def _native_conv(
    x: jax.Array, kernel: jax.Array, stride: int, padding: tuple[int, int], arithmetic: Arithmetic
) -> jax.Array:
    # The result is rounded too, because JAX cannot differentiate a convolution of mixed types.
    return jax.lax.conv_general_dilated(
        x.astype(arithmetic.operands),
        kernel.astype(arithmetic.operands),
        (stride, stride),
        [padding] * 2,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=x.shape[-1] // kernel.shape[2],
        precision=jax.lax.Precision(arithmetic.precision)
        if arithmetic.operands == "float32"
        else None,
    ).astype(arithmetic.activations)
