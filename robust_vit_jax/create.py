"""Makes a classifier, new or pretrained."""

import functools
import os
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from robust_vit_jax.classifier import Classifier
from robust_vit_jax.console import log
from robust_vit_jax.errors import UserError
from robust_vit_jax.models.catalog import make_network
from robust_vit_jax.models.vit import ViT
from robust_vit_jax.weights import vit as vit_weights
from robust_vit_jax.weights.read import read_pretrained


def create_model(
    name: str,
    *,
    pretrained: str | os.PathLike[str] = "",
    num_classes: int | None = None,
    image_size: int | None = None,
    patch_size: int | None = None,
    channels: int | None = None,
    width: int | None = None,
    depth: int | None = None,
    heads: int | None = None,
    mlp_ratio: float | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    precision: str = "float32",
    key: jax.Array | None = None,
) -> Classifier:
    """A named model. Sizes left out come from the pretrained weights, or else from the name.

    Args:
        name: `vit_base`, `vit_small`, `deit_small`, `deit_tiny`, or `vit` for a size of your own.
        pretrained: a Hugging Face Hub name, a folder or a safetensors file. The weights are
            fitted to the image size, patch size and channels, and get a new head if
            `num_classes` differs from theirs.
        mean: per channel, subtracted from [0, 1] pixels. By default the weights' own, or 0.5.
        std: per channel, the divisor that follows. By default the weights' own, or 0.5.
        precision: of matmul operands, `float32` or `bfloat16`.
        key: draws the parameters that are not pretrained; `jax.random.key(0)` by default.
    """
    shape = {"width": width, "depth": depth, "heads": heads, "mlp_ratio": mlp_ratio}
    task = {
        "num_classes": num_classes,
        "image_size": image_size,
        "patch_size": patch_size,
        "channels": channels,
    }
    key = jax.random.key(0) if key is None else key
    normalization: tuple[Sequence[float], Sequence[float]] = ([0.5], [0.5])
    class_names: Sequence[str] = ()
    if not pretrained:
        network = make_network(name, **shape, **task)
        params = _initialize(network, key)
    else:
        body = make_network(name, **shape)
        weights = read_pretrained(os.fspath(pretrained))
        found = vit_weights.describe(weights)
        _check_match(name, body, weights.source, found, num_classes)
        task = {size: found[size] if value is None else value for size, value in task.items()}
        network = make_network(name, **shape, **task, norm_eps=found.get("norm_eps"))
        head = jax.jit(lambda key: _initialize(network, key)["head"])(key)
        params = vit_weights.load_params(
            weights, network, {**parameter_shapes(network), "head": head}
        )
        if weights.normalization:
            normalization = weights.normalization
        elif mean is None or std is None:
            log.warning(
                "%s does not say how to normalise images, so 0.5 stands for the mean and the "
                "deviation. Set mean and std if it was trained with others.",
                weights.source,
            )
        class_names = weights.class_names if found.get("num_classes") == network.num_classes else ()

    mean = _per_channel("mean", normalization[0] if mean is None else mean, network.channels)
    std = _per_channel("std", normalization[1] if std is None else std, network.channels)
    if min(std) <= 0:
        raise UserError(f"std={std} must be positive in every channel.")
    if len(class_names) != network.num_classes:
        class_names = [str(index) for index in range(network.num_classes)]
    return Classifier(params, network, name, mean, std, tuple(class_names)).with_precision(
        precision
    )


def parameter_shapes(network: ViT) -> Any:
    return jax.eval_shape(lambda: _initialize(network, jax.random.key(0)))


def _check_match(
    name: str, body: ViT, source: str, found: dict[str, Any], num_classes: int | None
) -> None:
    for size in ("width", "depth", "heads"):
        if found.get(size, getattr(body, size)) != getattr(body, size):
            raise UserError(
                f"{source} has {size} {found[size]}, but {name} has {size} {getattr(body, size)}. "
                "Choose the model that these weights were made for."
            )
    if num_classes is None and "num_classes" not in found:
        raise UserError(f"{source} has no classification head. Give num_classes to start one.")


@functools.partial(jax.jit, static_argnums=0)
def _initialize(network: ViT, key: jax.Array) -> Any:
    images = jnp.zeros((1, network.image_size, network.image_size, network.channels))
    return network.init(key, images)["params"]


def _per_channel(name: str, values: Sequence[float], channels: int) -> tuple[float, ...]:
    array = np.atleast_1d(np.asarray(values, float))
    if channels == 1:
        array = array.mean(keepdims=True)
    if len(array) not in (1, channels):
        raise UserError(f"{name} has {len(array)} values for {channels} channels. Give 1 or all.")
    return tuple(np.broadcast_to(array, channels).tolist())
