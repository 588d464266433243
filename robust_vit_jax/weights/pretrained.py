"""Makes a classifier from pretrained weights, if they are of the network that was asked for."""

from collections.abc import Sequence

import jax
import numpy as np

from robust_vit_jax.errors import UserError, first_line
from robust_vit_jax.models.catalog import FAMILIES, NETWORKS, make_network
from robust_vit_jax.models.classifier import Classifier, make_classifier, per_channel
from robust_vit_jax.models.family import Pretrained, Sizes
from robust_vit_jax.models.network import Network
from robust_vit_jax.models.preprocessing import CIFAR10, HALVES, IMAGENET, Normalization
from robust_vit_jax.models.provenance import Provenance
from robust_vit_jax.runtime.console import warn
from robust_vit_jax.text import verbatim
from robust_vit_jax.weights.architecture import family_of, trained_fields
from robust_vit_jax.weights.fit import Changes, fit_weights
from robust_vit_jax.weights.inputs import Inputs, trained_inputs
from robust_vit_jax.weights.read import read_pretrained

# Weights can be fitted to other values of these fields, so the checkpoint's are only defaults.
_FITTED = ("num_classes", "image_size", "patch_size", "channels", "window_size", "stem")


def pretrained_model(
    name: str,
    pretrained: str,
    given: Sizes,
    mean: Sequence[float] | None,
    std: Sequence[float] | None,
    key: jax.Array,
) -> tuple[Classifier, Changes]:
    """Returns the named model at the `given` sizes, and how the weights had to be changed."""
    requested = make_network(name, **{size: given[size] for size in given.keys() - set(_FITTED)})
    weights = read_pretrained(pretrained)
    found, inputs, guesses = _examine(weights, name, requested)
    if "num_classes" not in {**found, **given}:
        raise UserError(
            f"{pretrained} has no classification head that can be kept. Train first to get a new "
            "head, or in Python give num_classes."
        )
    network = make_network(name, **{size: found.get(size) for size in _FITTED} | given)
    family = FAMILIES[network.family]
    network = network.clone(**{f: found[f] for f in family.adopted_fields if f in found})
    guesses += family.check_import(weights, name, network, found, given)
    keep_head = found.get("num_classes") == network.num_classes
    variables, changes = fit_weights(weights, network, keep_head=keep_head, key=key)
    if found["image_size"] not in (None, network.image_size) and not changes.adapted:
        reason = f"Images: {network.image_size} pixels a side, not {found['image_size']}"
        changes.adapted[reason] = []

    normalization = inputs.normalization
    if normalization is None and (mean is None or std is None):
        normalization, guess = _usual_normalization(weights, name, found.get("image_size"))
        guesses.append(guess)
    default_mean, default_std = normalization or HALVES
    mean, std = default_mean if mean is None else mean, default_std if std is None else std
    model = make_classifier(name, network, variables, mean, std)
    # A crop that suits large photos would spoil the 32×32 images that such weights get fitted to.
    if inputs.preprocessing and inputs.image_size == network.image_size:
        model = model.replace(preprocessing=inputs.preprocessing)
    if keeps_names := keep_head and len(inputs.class_names) == network.num_classes:
        model = model.replace(class_names=inputs.class_names)
    warn(guesses)
    named = inputs.names_classes and keeps_names
    departures = _departures(model, inputs, found)
    provenance = Provenance(tuple(guesses), departures, named, weights.training_images)
    return model.replace(provenance=provenance), changes


def _examine(weights: Pretrained, name: str, requested: Network) -> tuple[Sizes, Inputs, list[str]]:
    """Checks that a checkpoint fits `requested`, and returns its fields, inputs and guesses."""
    family = family_of(weights)
    try:
        (found, guesses), inputs = trained_fields(weights), trained_inputs(weights)
    except UserError:
        raise
    except (LookupError, ValueError, TypeError, AttributeError, ArithmeticError) as error:
        raise UserError(
            f"{weights.source} has tensors or JSON files that no plain {family.title} has "
            f"({type(error).__name__}: {first_line(error)}). Choose other weights."
        ) from error
    found = {"image_size": inputs.image_size, **found}

    def differences(network: Network) -> list[str]:
        if (wanted := FAMILIES[network.family]) is not family:
            return [f"is a {family.title}, but {name} is a {wanted.title}"]
        return [
            f"has {size} {found[size]}, but {name} has {size} {getattr(network, size)}"
            for size in found
            if size not in _FITTED + family.adopted_fields
            and not np.array_equal(found[size], getattr(network, size))
        ]

    if causes := differences(requested):
        matches = [other for other, network in NETWORKS.items() if not differences(network)]
        cure = " or ".join(matches) or "the one that these weights were made for"
        raise UserError(f"{weights.source} {causes[0]}. As the model, choose {cure}.")
    return found, inputs, [*weights.guesses, *guesses, *inputs.guesses]


def _departures(model: Classifier, inputs: Inputs, found: Sizes) -> tuple[str, ...]:
    """Returns a warning for each way in which the model's input differs from the checkpoint's."""
    departures, channels = [], model.network.channels
    if inputs.normalization and channels == found["channels"]:
        stated = [per_channel("mean or std", part, channels) for part in inputs.normalization]
        if not np.allclose(stated, [model.mean, model.std], atol=1e-3):
            departures.append(
                f"The weights state the mean {stated[0]} and the standard deviation {stated[1]}, "
                f"but were given {model.mean} and {model.std}. Leave out mean and std to use the "
                "stated values."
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
    """Guesses the normalisation of weights that state none, and returns it with a warning."""
    if weights.origin == "authors":
        usual, used_by = (CIFAR10 if image_size == 32 else IMAGENET), "the code of Mo et al."
    else:
        from_google = name.startswith("vit") and name != "vit_small_legacy"
        usual, used_by = (HALVES if from_google else IMAGENET), f"a published {name}"
    mean, std = (",".join(map(str, values)) for values in usual)
    return usual, (
        f"{verbatim(weights.source)} does not say how to normalise images, so it gets the mean "
        f"{mean} and the standard deviation {std} of {used_by.rstrip('.')}. Set mean and std if "
        "it was trained with others."
    )
