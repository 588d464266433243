"""Robust networks that others published, in PyTorch and in JAX, with their images and accuracies.

The folder that holds them has `NAME.safetensors`, a PyTorch state dict, for each network, and an
`.npz` of uint8 NHWC `images` and `labels` for each test set. docs/performance.md gives the sources.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from emulation import emulated, in_force
from safetensors.torch import load_file
from torch import nn

from robust_vit_jax.attacks.gradient_scaling import with_scaled_gradient


class Published(NamedTuple):
    """A network's test set, its L∞ radius, and its published robust accuracy in percent.

    `proved` is a lower bound from a verifier, and `attacked` is from the best published attack.
    """

    images: str
    count: int
    eps: float
    attacked: float
    proved: float | None = None


NETWORKS = {
    "cifar_cnn_a_adv": Published("cifar10_200", 200, 2 / 255, 50.0, proved=48.5),
    "cifar_cnn_a_mix": Published("cifar10_200", 200, 2 / 255, 53.0, proved=48.0),
    "mnist_cnn_a_adv": Published("mnist_200", 200, 0.3, 76.5, proved=76.0),
    "trades_mnist": Published("mnist_test", 500, 0.3, 92.81),  # That figure is for all 10,000.
    "wong_mnist": Published("mnist_test", 10_000, 0.3, 82.93),
}


_CIFAR_MEAN_AND_STD = np.array([[125.3, 123.0, 113.9], [63.0, 62.1, 66.7]], np.float32) / 255


class _NormalizeCifar(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        mean, std = x.new_tensor(_CIFAR_MEAN_AND_STD)[..., None, None]
        return (x - mean) / std


def load_network(folder: Path, name: str) -> nn.Module:
    """Returns the network as a module of NCHW pixels in [0, 1], in evaluation mode."""
    tensors = load_file(folder / f"{name}.safetensors")
    names = [key.removesuffix(".weight") for key in tensors if key.endswith(".weight")]
    layers: list[nn.Module] = [_NormalizeCifar()] if name.startswith("cifar") else []
    for index, layer in enumerate(sorted(names, key=lambda n: (-tensors[f"{n}.weight"].ndim, n))):
        weight, bias = tensors[f"{layer}.weight"], tensors[f"{layer}.bias"]
        outputs, inputs, *kernel = weight.shape
        if not kernel:
            layers += [nn.Flatten(), nn.Linear(inputs, outputs)]
        elif kernel[0] == 4:
            layers.append(nn.Conv2d(inputs, outputs, 4, stride=2, padding=1))
        else:
            layers.append(nn.Conv2d(inputs, outputs, 3))
        layers[-1].load_state_dict({"weight": weight, "bias": bias})
        layers.append(nn.ReLU(inplace=True))
        if kernel == [3, 3] and index % 2:
            layers.append(nn.MaxPool2d(2))
    # A CPU's convolutions are fastest with the channels last.
    module = nn.Sequential(*layers[:-1]).to(memory_format=torch.channels_last)
    return module.eval().requires_grad_(False)


def in_jax(module: nn.Module, precision: str = "float32") -> Callable[[jax.Array], jax.Array]:
    """Returns a network of `load_network` as a JAX function of NHWC images.

    Under attack it emulates a GPU in that precision, and scales its gradient as ours do there.
    """

    def layers(now: str, weights: list[list[jax.Array]], x: jax.Array) -> jax.Array:
        for layer, tensors in zip(module, weights, strict=True):
            if isinstance(layer, nn.Conv2d):
                x = emulated(_convolve, now, x, tensors[0]) + tensors[1]
            elif isinstance(layer, nn.Linear):
                x = emulated(jnp.matmul, now, x.reshape(len(x), -1), tensors[0]) + tensors[1]
            elif isinstance(layer, nn.ReLU):
                x = jax.nn.relu(x)
            elif isinstance(layer, nn.MaxPool2d):
                x = _max_pool(x)
            elif isinstance(layer, _NormalizeCifar):
                x = (x - _CIFAR_MEAN_AND_STD[0]) / _CIFAR_MEAN_AND_STD[1]
        return x

    def network(weights: list[list[jax.Array]], x: jax.Array) -> jax.Array:
        model = jax.tree_util.Partial(functools.partial(layers, in_force(precision)), weights)
        return with_scaled_gradient(model, x) if in_force(precision) == "float16" else model(x)

    weights, channels = [], 0
    for layer in module:
        tensors = [tensor.numpy() for tensor in layer.parameters()]
        if isinstance(layer, nn.Conv2d):
            tensors[0], channels = tensors[0].transpose(2, 3, 1, 0), layer.out_channels
        elif isinstance(layer, nn.Linear):  # PyTorch flattens with the channels first.
            by_pixel = tensors[0].reshape(layer.out_features, channels, -1).T
            tensors[0], channels = by_pixel.reshape(-1, layer.out_features), layer.out_features
        weights.append(tensors)
    return jax.tree_util.Partial(network, jax.device_put(weights))


def _max_pool(x: jax.Array) -> jax.Array:
    """Pools 2×2 pixels. As in PyTorch, the first of equal pixels gets the whole gradient."""
    x = jnp.where(x[:, :, ::2] >= x[:, :, 1::2], x[:, :, ::2], x[:, :, 1::2])
    return jnp.where(x[:, ::2] >= x[:, 1::2], x[:, ::2], x[:, 1::2])


def _plain_convolution(x: jax.Array, kernel: jax.Array, stride: int, padding: int) -> jax.Array:
    # The barrier keeps XLA from folding a flip of the kernel into a far slower convolution.
    kernel, layout = jax.lax.optimization_barrier(kernel), ("NHWC", "HWIO", "NHWC")
    sides = [(padding, padding)] * 2
    return jax.lax.conv_general_dilated(x, kernel, (stride,) * 2, sides, dimension_numbers=layout)


@jax.custom_vjp
def _convolve(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Convolves as these networks do. XLA's own input gradient is ten times slower on a CPU."""
    return _plain_convolution(x, kernel, *((2, 1) if len(kernel) == 4 else (1, 0)))


def _input_gradient(kernel: jax.Array, cotangent: jax.Array) -> tuple[jax.Array, None]:
    if len(kernel) == 3:
        return _plain_convolution(cotangent, kernel[::-1, ::-1].swapaxes(2, 3), 1, 2), None
    # With a stride of 2, each pixel of a 2×2 block is a convolution with its own quarter of taps.
    channels = kernel.shape[2]
    taps = kernel.reshape(2, 2, 2, 2, channels, -1).transpose(0, 2, 5, 1, 3, 4)[::-1, ::-1]
    blocks = _plain_convolution(cotangent, taps.reshape(2, 2, -1, 4 * channels), 1, 1)
    count, side = blocks.shape[:2]
    pixels = blocks.reshape(count, side, side, 2, 2, channels).swapaxes(2, 3)
    return pixels.reshape(count, 2 * side, 2 * side, channels)[:, 1:-1, 1:-1], None


_convolve.defvjp(lambda x, kernel: (_convolve(x, kernel), kernel), _input_gradient)


def load_images(folder: Path, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns a test set's NHWC images in [0, 1], and their labels."""
    with np.load(folder / f"{name}.npz") as arrays:
        return arrays["images"] / np.float32(255), arrays["labels"].astype(np.int64)
