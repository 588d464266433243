"""Builds a model, new or pretrained, from its name or from a config."""

import functools
import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from robust_vit_jax.config.checks import check_config
from robust_vit_jax.config.code_files import as_reference
from robust_vit_jax.config.derived import (
    configured_colours,
    keeps_initial_model,
    model_sizes,
    uses_labels,
)
from robust_vit_jax.config.rules import SMALL_PATCH
from robust_vit_jax.data.dataset import Dataset
from robust_vit_jax.data.labels import ORDERS, read_class_names
from robust_vit_jax.errors import UserError
from robust_vit_jax.experiment.build_preprocessing import build_preprocessing
from robust_vit_jax.experiment.head_rows import head_rows, whole_head
from robust_vit_jax.experiment.user_code import NO_USER_CODE, UserCode
from robust_vit_jax.external.opening import is_onnx
from robust_vit_jax.models.catalog import AUTO, make_network
from robust_vit_jax.models.classifier import (
    Classifier,
    initial_variables,
    kernel_scale,
    make_classifier,
)
from robust_vit_jax.models.custom import CUSTOM, custom_network, custom_variables
from robust_vit_jax.models.family import Pretrained, Unsupported
from robust_vit_jax.models.features import with_classes
from robust_vit_jax.models.network import Transformer
from robust_vit_jax.models.preprocessing import Colours, Preprocessing
from robust_vit_jax.models.provenance import Provenance, remember
from robust_vit_jax.runs.workdir import is_workdir
from robust_vit_jax.runtime.console import warn
from robust_vit_jax.text import printable
from robust_vit_jax.weights.fit import Changes
from robust_vit_jax.weights.matching import FITTED
from robust_vit_jax.weights.pretrained import Request, pretrained_model
from robust_vit_jax.weights.read import read_pretrained

_TRAINABLE = (
    "To train, predict or export, give the weights of a ViT, DeiT, DINOv2, CLIP, ConViT, Swin, "
    "ConvNeXt, ResNet or WideResNet: a Hub name, a work directory, a folder or a file."
)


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
    stages: Sequence[int] | None = None,
    window_size: int | None = None,
    stem: str | None = None,
    activation: str | None = None,
    shortcut: str | None = None,
    pooling: str | None = None,
    norm_eps: float | None = None,
    enlarged_size: int | None = None,
    new_head: bool = False,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    precision: str = "float32",
    key: jax.Array | None = None,
) -> Classifier:
    """Creates a model by its name, with new or pretrained weights.

    A size that is left out comes from the name. But pretrained weights decide the classes, the
    channels, the stem and the image, patch and window sizes, and must match the other sizes.

    Args:
        name: such as `vit_base`, `dinov2_small`, `swin_tiny`, `convnext_tiny` or `wrn_28_10`; or
            `auto` for the architecture of the pretrained weights. docs/models.md lists them.
        pretrained: a Hugging Face Hub name, a folder, a work directory, a file or `FILE:ENTRY`. The
            weights are fitted to the image, patch and window sizes, the channels and the stem.
        num_classes: the number of logits. If the weights have another number, they get a new head.
        image_size: the side of the square input, in pixels.
        patch_size: the side of a transformer's patches, in pixels.
        channels: 3 for colour images, or 1 for greyscale.
        width: the embedding width. In a model with stages, it is that of the first stage.
        depth: the number of blocks in a ViT or a ConViT.
        heads: the number of attention heads. In a Swin, it is that of the first stage.
        mlp_ratio: the MLP's hidden width over the embedding width.
        stages: the number of blocks in each stage of a Swin or a convolutional network.
        window_size: the side of a Swin's attention window, in patches.
        stem: a ResNet's first convolution, `imagenet` (7×7, stride 2), `cifar` (3×3, stride 1) or
            `cifar_no_pool` (without max pooling); or a ViT's or ConvNeXt's, `patch` or `conv`.
        activation: a ViT's `gelu` or `quick_gelu`, or a WideResNet's or PreActResNet's `relu` or
            `swish`.
        shortcut: whether a PreActResNet's shortcut convolves the `raw` or the `activated` input.
        pooling: what a ViT's head reads: the class `token`, the `mean` of the patches, or
            `token_and_mean`.
        norm_eps: LayerNorm's ε in a ViT or a Swin.
        enlarged_size: the side to which the model enlarges its input, bilinearly.
        new_head: whether to replace the weights' head even if it has `num_classes` classes.
        mean: each channel's mean, which the model subtracts. By default the weights' own, or 0.5.
        std: each channel's standard deviation. By default the weights' own, or 0.5.
        precision: the precision of matrix products, `float32` or `bfloat16`.
        key: the random key for weights that are not pretrained; `jax.random.key(0)` by default.

    Returns:
        The model, as a `Classifier`.

    Example:
        >>> import robust_vit_jax as rv
        >>> model = rv.create_model("vit", image_size=8, patch_size=4, num_classes=3)
        >>> model.input_shape, model.num_blocks
        ((8, 8, 3), 3)
    """
    sizes = {
        "num_classes": num_classes,
        "image_size": image_size,
        "patch_size": patch_size,
        "channels": channels,
        "width": width,
        "depth": depth,
        "heads": heads,
        "mlp_ratio": mlp_ratio,
        "stages": stages,
        "window_size": window_size,
        "stem": stem,
        "activation": activation,
        "shortcut": shortcut,
        "pooling": pooling,
        "norm_eps": norm_eps,
        "enlarged_size": enlarged_size,
    }
    key = jax.random.key(0) if key is None else key
    request = Request(name, sizes, mean, std, new_head)
    model, provenance, _ = _requested_model(request, pretrained, key)
    warn(provenance.departures)
    return remember(model, provenance).with_precision(precision)


def _requested_model(
    request: Request, pretrained: str | os.PathLike[str], key: jax.Array
) -> tuple[Classifier, Provenance, Changes]:
    """Returns that model, its origin, and the changes made to fit any pretrained weights to it."""
    name, given = request.name, {k: v for k, v in request.sizes.items() if v is not None}
    if not pretrained:
        if name == AUTO:
            raise UserError("auto takes the architecture from pretrained weights. Give pretrained.")
        network = make_network(name, **given)
        weights = initial_variables(network, key)
        model = make_classifier(name, network, weights, request.mean, request.std)
        model = model.replace(preprocessing=Preprocessing().with_colours(Colours()))
        return model, Provenance(), Changes()
    if name != AUTO:  # A mistake in these should not wait for a download.
        make_network(name, **{size: given[size] for size in given.keys() - set(FITTED)})
    return pretrained_model(
        request._replace(sizes=given), _read_weights(os.fspath(pretrained)), key
    )


def _read_weights(source: str) -> Pretrained:
    if not is_workdir(source):
        return read_pretrained(source)
    from robust_vit_jax.runs.loading import read_workdir_weights  # Importing Orbax takes seconds.

    return read_workdir_weights(source)


def configured_model(
    config: ConfigDict, dataset: Dataset | None = None, *, training: bool = False, **sizes: Any
) -> tuple[Classifier, Provenance, Changes]:
    """Returns the config's model, its origin, and how any pretrained weights were fitted to it.

    For `training`, it has a head for the dataset's classes. Otherwise it has the weights' own.
    """
    name, pretrained, order = config.model.name, config.model.pretrained, config.data.classes
    if config.model.architecture or as_reference(pretrained) or is_onnx(pretrained):
        raise UserError(
            f"{printable(pretrained)} runs outside our networks, so it can only be evaluated. "
            f"{_TRAINABLE}"
        )
    rows, labelled = None, uses_labels(config) or not training
    if dataset:
        # A folder's images are read in colour, and made grey for a model that has to stay grey.
        own = training and config.model.own_classes
        sizes = {} if own and dataset.channels == 3 else {"channels": dataset.channels}
        sizes |= {"num_classes": len(dataset.class_names)} if training and labelled else {}
        if own:
            rows = functools.partial(whole_head, dataset, order)
        else:
            rows = functools.partial(head_rows, dataset, order, training)
    mean, std = config.data.mean or None, config.data.std or None
    request = Request(
        name,
        model_sizes(config) | sizes,
        mean,
        std,
        config.model.new_head and (training or "model.new_head" not in config.derived),
        head_rows=rows if labelled else None,
        ask_image_size=True,
        small_patch_size=SMALL_PATCH,
        resize_given=config.data.resize != "auto" or config.data.resized_size > 0,
        needs_head=labelled,
    )
    model, provenance, changes = _requested_model(request, pretrained, _weights_key(config))
    if not training and order and order not in ORDERS:
        model = model.replace(class_names=read_class_names(order, model.num_classes))
        provenance = provenance._replace(names_classes=True)
    configured, colours = _with_preprocessing(model, config), configured_colours(config)
    own, side = model.preprocessing.with_colours(colours), model.network.image_size
    original, used = own.describe(side), configured.preprocessing.describe(side)
    if pretrained and own != Preprocessing().with_colours(colours) and original != used:
        departure = f"The weights' own preprocessing is a {original}, and this one a {used}."
        provenance = provenance._replace(departures=(*provenance.departures, departure))
    return configured, provenance, changes


def settle_config(config: ConfigDict, model: Classifier) -> None:
    """Puts what pretrained weights have decided into the config, to be stored."""
    config.data.image_size = model.network.image_size
    if isinstance(model.network, Transformer):
        config.model.patch_size = model.network.patch_size
    if config.model.name == AUTO and "warmup.ard" in config.derived:
        config.warmup.ard = model.num_blocks > 0
    check_config(config)


def settle_learning_rate(config: ConfigDict, model: Classifier) -> None:
    if config.optimizer.relative_lr and "optimizer.lr" in config.derived:
        config.optimizer.lr = float(f"{config.optimizer.relative_lr * kernel_scale(model):.2g}")


def initial_model(
    config: ConfigDict, dataset: Dataset, user_code: UserCode = NO_USER_CODE
) -> tuple[Classifier, Provenance]:
    """Returns the model that training starts from, with a head for the dataset's classes."""
    sizes = dataset.channels, len(dataset.class_names)
    rows: Sequence[int | None] = ()
    if user_code.module is None:
        try:
            model, provenance, changes = configured_model(config, dataset, training=True)
        except Unsupported as error:
            raise Unsupported(f"{error} {_TRAINABLE}") from error
        if not uses_labels(config):
            return model, provenance._replace(departures=())
        rows = changes.rows
    else:
        network = custom_network(user_code.module, config.data.image_size, *sizes)
        if user_code.variables is None:
            weights = initial_variables(network, _weights_key(config))
        else:
            weights = custom_variables(network, user_code.variables)
        mean, std = config.data.mean or None, config.data.std or None
        model = _with_preprocessing(make_classifier(CUSTOM, network, weights, mean, std), config)
        provenance = Provenance()
    kept = bool(rows) and None not in rows
    if not (kept and config.model.own_classes and provenance.names_classes) or config.data.classes:
        model = model.replace(class_names=dataset.class_names)
    if kept and "model.probe" in config.derived:
        config.model.probe = False
    if kept and config.model.own_classes:
        if config.model.probe:
            raise UserError(
                "model.own_classes keeps the model's head, and model.probe would replace it. Leave "
                "out model.probe, or set model.new_head=true."
            )
        model = with_classes(model, np.argsort(np.array(rows)))
    if keeps_initial_model(config) and not (kept or config.model.probe or user_code.variables):
        raise UserError(
            "max_drop and eval.before compare with the model that training starts from, whose head "
            "would be random. Start from pretrained weights, with model.probe=true."
        )
    return model, provenance._replace(departures=(), names_classes=True)


def _with_preprocessing(model: Classifier, config: ConfigDict) -> Classifier:
    """Returns the model with the config's resizing, interpolation and handling of colours."""
    own, size = model.preprocessing, model.network.image_size
    return model.replace(preprocessing=build_preprocessing(config, own, size))


def _weights_key(config: ConfigDict) -> jax.Array:
    return jax.random.split(jax.random.key(config.seed))[0]
