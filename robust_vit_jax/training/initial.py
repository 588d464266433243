"""The model that a config describes, before any training."""

import dataclasses

import jax
from ml_collections import ConfigDict

from robust_vit_jax.classifier import Classifier, with_provenance
from robust_vit_jax.config import configured_colours, model_sizes
from robust_vit_jax.create import build_model, custom_model
from robust_vit_jax.models.custom import custom_network
from robust_vit_jax.preprocessing import Preprocessing
from robust_vit_jax.training.own import Own
from robust_vit_jax.weights.fit import Changes

_CROP_SHARE = 0.875  # 224 of 256


def configured_model(
    config: ConfigDict, channels: int | None = None, num_classes: int | None = None
) -> tuple[Classifier, Changes]:
    """The config's model. What is left out comes from the pretrained weights."""
    model, changes = build_model(
        config.model.name,
        config.model.pretrained,
        {**model_sizes(config), "channels": channels, "num_classes": num_classes},
        config.data.mean or None,
        config.data.std or None,
        _weights_key(config),
    )
    configured, side = _with_preprocessing(model, config), config.data.image_size
    own, used = (m.preprocessing.describe(side) for m in (model, configured))
    if config.model.pretrained and model.preprocessing != Preprocessing() and own != used:
        departure = f"The weights' own preprocessing is a {own}, and this one a {used}."
        departures = (*model.provenance.departures, departure)
        configured = with_provenance(configured, departures=departures)
    return configured, changes


def own_model(config: ConfigDict, own: Own, channels: int, num_classes: int) -> Classifier:
    """The user's module, with the config's image size and preprocessing."""
    network = custom_network(own.module, config.data.image_size, channels, num_classes)
    mean, std = config.data.mean or None, config.data.std or None
    model = custom_model(network, own.variables, mean, std, _weights_key(config))
    return _with_preprocessing(model, config)


def _with_preprocessing(model: Classifier, config: ConfigDict) -> Classifier:
    data, preprocessing = config.data, model.preprocessing
    if data.resize == "square":
        preprocessing = Preprocessing()
    elif data.resize == "crop":
        side = int(data.image_size / _CROP_SHARE)
        preprocessing = Preprocessing("shorter_side", resized_size=side)
    if data.interpolation != "auto":
        preprocessing = dataclasses.replace(preprocessing, interpolation=data.interpolation)
    colours = dataclasses.asdict(configured_colours(config))
    return model.replace(preprocessing=dataclasses.replace(preprocessing, **colours))


def _weights_key(config: ConfigDict) -> jax.Array:
    return jax.random.split(jax.random.key(config.seed))[0]
