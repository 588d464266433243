"""Makes a classifier, new or pretrained."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from robust_vit_jax.classifier import Classifier
from robust_vit_jax.console import log, verbatim
from robust_vit_jax.errors import UserError, first_line
from robust_vit_jax.models.catalog import NETWORKS, make_network
from robust_vit_jax.models.custom import CUSTOM, Custom, custom_variables
from robust_vit_jax.models.network import Network, initialize
from robust_vit_jax.models.swin import Swin
from robust_vit_jax.preprocessing import CIFAR10, HALVES, IMAGENET, Normalization, Preprocessing
from robust_vit_jax.provenance import Provenance
from robust_vit_jax.weights.architecture import family_of, trained_fields
from robust_vit_jax.weights.fit import Changes, fit_weights
from robust_vit_jax.weights.inputs import Inputs, trained_inputs
from robust_vit_jax.weights.read import Pretrained, read_pretrained
from robust_vit_jax.weights.settings import TITLES

# Of a checkpoint's fields, these must be the model's; these are defaults, to which the weights
# can be fitted; and these are the checkpoint's own to say.
_FIXED = ("stages", "depth", "width", "heads", "bottleneck", "widen")
_FITTED = ("num_classes", "image_size", "patch_size", "channels", "window_size", "stem")
_OWN = ("norm_eps", "attention_scale", "distilled")

_initialize = jax.jit(initialize, static_argnums=0)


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
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    precision: str = "float32",
    key: jax.Array | None = None,
) -> Classifier:
    """A named model. Sizes left out come from the pretrained weights, or else from the name.

    Args:
        name: such as `vit_base`, `deit_tiny`, `convit_tiny`, `swin_tiny` or `resnet50`.
        pretrained: a Hugging Face Hub name, a folder or a file. The weights are fitted to the
            image, patch and window sizes, the channels and the stem, and get a new head if
            `num_classes` differs from theirs.
        stages: the blocks in each stage of a Swin or a ResNet, whose `width` and `heads` are those
            of the first stage.
        window_size: a Swin's, in patches.
        stem: a ResNet's first convolution, `imagenet` (7×7, stride 2) or `cifar` (3×3, stride 1);
            or how a ViT embeds its patches, `patch` or `conv`.
        mean: per channel, subtracted from [0, 1] pixels. By default the weights' own, or 0.5.
        std: per channel, the divisor that follows. By default the weights' own, or 0.5.
        precision: of matmul operands, `float32` or `bfloat16`.
        key: draws the parameters that are not pretrained; `jax.random.key(0)` by default.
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
    }
    key = jax.random.key(0) if key is None else key
    model, _ = build_model(name, os.fspath(pretrained or ""), sizes, mean, std, key)
    for departure in model.provenance.departures:
        log.warning("%s", departure)
    return model.with_precision(precision)


def build_model(
    name: str,
    pretrained: str,
    sizes: Mapping[str, Any],
    mean: Sequence[float] | None,
    std: Sequence[float] | None,
    key: jax.Array,
) -> tuple[Classifier, Changes]:
    """`create_model`, and how the pretrained weights had to be changed."""
    given = {size: value for size, value in sizes.items() if value is not None}
    if not pretrained:
        network = make_network(name, **given)
        model = _assemble(name, network, _initialize(network, key), Inputs(), mean, std)
        return model, Changes()

    body = make_network(name, **{size: given[size] for size in given.keys() - set(_FITTED)})
    weights = read_pretrained(pretrained)
    found, inputs, guesses = _examine(weights, name, body)
    if "num_classes" not in {**found, **given}:
        raise UserError(
            f"{pretrained} has no classification head that can be kept. Train first, to get a new "
            "one; in Python, give num_classes."
        )
    guesses += _check_what_tensors_hide(weights, name, found, given)
    network = make_network(name, **{size: found.get(size) for size in _FITTED} | given)
    network = network.clone(**{field: found[field] for field in _OWN if field in found})
    guesses += _check_padding(weights, network, found)
    keep_head = found.get("num_classes") == network.num_classes
    variables, changes = fit_weights(weights, network, keep_head=keep_head, key=key)
    if found["image_size"] not in (None, network.image_size) and not changes.adapted:
        reason = f"Images: {network.image_size} pixels a side, not {found['image_size']}"
        changes.adapted[reason] = []

    normalization = inputs.normalization
    if normalization is None and (mean is None or std is None):
        normalization, guess = _usual_normalization(weights, name, found.get("image_size"))
        guesses.append(guess)
    # A crop that suits large photos would spoil the 32×32 images that such weights get fitted to.
    preprocessing = inputs.preprocessing if inputs.image_size == network.image_size else None
    used = Inputs(None, preprocessing, normalization, inputs.class_names if keep_head else ())
    model = _assemble(name, network, variables, used, mean, std)
    for guess in guesses:
        log.warning("%s", guess)
    named = inputs.provenance.names_classes and model.class_names == used.class_names
    departures = _departures(model, inputs, found)
    provenance = Provenance(tuple(guesses), departures, named, weights.training_images)
    return model.replace(provenance=provenance), changes


def custom_model(
    network: Custom,
    variables: Mapping[str, Any] | None,
    mean: Sequence[float] | None,
    std: Sequence[float] | None,
    key: jax.Array,
) -> Classifier:
    """A user's own module, with those variables or new ones."""
    own = _initialize(network, key) if variables is None else custom_variables(network, variables)
    return _assemble(CUSTOM, network, own, Inputs(), mean, std)


def _examine(
    weights: Pretrained, name: str, body: Network
) -> tuple[dict[str, Any], Inputs, list[str]]:
    """The checkpoint's fields, inputs and guesses, if it is of the same network as `body`."""
    family = family_of(weights)
    try:
        (found, guesses), inputs = trained_fields(weights), trained_inputs(weights)
    except UserError:
        raise
    except (LookupError, ValueError, TypeError, AttributeError, ArithmeticError) as error:
        raise UserError(
            f"{weights.source} has tensors or JSON files that no plain {TITLES[family]} has "
            f"({type(error).__name__}: {first_line(error)}). Choose other weights."
        ) from error
    found = {"image_size": inputs.image_size, **found}

    def differences(network: Network) -> list[str]:
        if network.family != family:
            return [f"is a {TITLES[family]}, but {name} is a {TITLES[network.family]}"]
        return [
            f"has {size} {found[size]}, but {name} has {size} {getattr(network, size)}"
            for size in _FIXED
            if size in found and not np.array_equal(found[size], getattr(network, size))
        ]

    if causes := differences(body):
        matches = [other for other, network in NETWORKS.items() if not differences(network)]
        cure = " or ".join(matches) or "the one that these weights were made for"
        raise UserError(f"{weights.source} {causes[0]}. As the model, choose {cure}.")
    return found, inputs, [*weights.guesses, *guesses, *inputs.provenance.guesses]


def _check_what_tensors_hide(
    weights: Pretrained, name: str, found: dict[str, Any], given: dict[str, Any]
) -> list[str]:
    """Returns what has to be guessed."""
    asked = (given.get(size, found.get(size)) for size in ("stem", "patch_size"))
    if found.get("stem") == "conv" and tuple(asked) != ("conv", found["patch_size"]):
        raise UserError(
            f"{weights.source} has a convolutional stem for patches of {found['patch_size']}, "
            f"which fits no other. Set stem=conv and patch_size={found['patch_size']}."
        )
    if found.get("stem") == "cifar" and weights.origin != "export" and "stem" not in given:
        raise UserError(
            f"{weights.source} starts with a 3×3 convolution. Ours follows that with max pooling, "
            "as the paper does and most CIFAR ResNets do not. If these weights had it too, set "
            "stem=cifar."
        )
    own_size = name == "vit" or "width" in given
    if own_size and NETWORKS[name].family == "vit" and "heads" not in {**found, **given}:
        return [
            f"{verbatim(weights.source)} does not say how many heads it has, so it gets those of "
            f"{name}. Set heads to be sure."
        ]
    return []


def _check_padding(weights: Pretrained, network: Network, found: dict[str, Any]) -> list[str]:
    """transformers pads a Swin's tokens before it shifts them, and timm, like us, afterwards."""
    if not (
        weights.origin == "transformers"
        and isinstance(network, Swin)
        and network.pads_shifted_windows
    ):
        return []
    cause = (
        f"At {network.image_size} pixels a side, windows of {network.window_size} need padding, "
        "which transformers places otherwise than we do"
    )
    sizes = ("image_size", "patch_size", "window_size")
    if all(found[size] == getattr(network, size) for size in sizes):
        raise UserError(
            f"{cause}, so {weights.source} would compute another function. Choose other weights, "
            "or fine-tune these at an image size that whole windows tile."
        )
    return [] if found["image_size"] else [f"{cause}. The weights are taken to be of another size."]


def _departures(model: Classifier, inputs: Inputs, found: dict[str, Any]) -> tuple[str, ...]:
    """Where the model does not take its images as the checkpoint says that it should."""
    departures, channels = [], model.network.channels
    if inputs.normalization and channels == found["channels"]:
        stated = [_per_channel("mean or std", part, channels) for part in inputs.normalization]
        if not np.allclose(stated, [model.mean, model.std], atol=1e-3):
            departures.append(
                f"The weights state the mean and deviation {stated[0]} and {stated[1]}, but were "
                f"given {model.mean} and {model.std}. Leave out mean and std to get their function."
            )
    if inputs.preprocessing and found["image_size"] != inputs.image_size:
        departures.append(
            f"The weights are for images of {found['image_size']} pixels a side, but state a "
            f"preprocessing that ends at {inputs.image_size}."
        )
    return tuple(departures)


def _usual_normalization(
    weights: Pretrained, name: str, image_size: int | None
) -> tuple[Normalization, str]:
    if weights.origin == "authors":
        usual, user = (CIFAR10 if image_size == 32 else IMAGENET), "the code of Mo et al."
    else:
        from_google = name.startswith("vit") and name != "vit_small_legacy"
        usual, user = (HALVES if from_google else IMAGENET), f"a published {name}"
    mean, std = (",".join(map(str, values)) for values in usual)
    return usual, (
        f"{verbatim(weights.source)} does not say how to normalise images, so it gets the mean "
        f"{mean} and the deviation {std} of {user.rstrip('.')}. Set mean and std if it was trained "
        "with others."
    )


def _assemble(
    name: str,
    network: Network,
    variables: Mapping[str, Any],
    inputs: Inputs,
    mean: Sequence[float] | None,
    std: Sequence[float] | None,
) -> Classifier:
    own_mean, own_std = inputs.normalization or HALVES
    mean = _per_channel("mean", own_mean if mean is None else mean, network.channels)
    std = _per_channel("std", own_std if std is None else std, network.channels)
    if min(std) <= 0:
        raise UserError(f"std={std} must be positive in every channel.")
    class_names = inputs.class_names
    if len(class_names) != network.num_classes:
        class_names = tuple(str(index) for index in range(network.num_classes))
    return Classifier(
        network=network,
        name=name,
        mean=mean,
        std=std,
        class_names=class_names,
        preprocessing=inputs.preprocessing or Preprocessing(),
        **variables,
    )


def _per_channel(name: str, values: Sequence[float], channels: int) -> tuple[float, ...]:
    array = np.atleast_1d(np.asarray(values, float))
    if channels == 1:
        array = array.mean(keepdims=True)
    if len(array) not in (1, channels):
        raise UserError(f"{name} has {len(array)} values for {channels} channels. Give 1 or all.")
    return tuple(np.broadcast_to(array, channels).tolist())
