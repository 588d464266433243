"""A config: its defaults, and its validation. `config_keys` gives the meaning of each key."""

import math
from collections.abc import Mapping
from typing import Any

from flax import traverse_util
from ml_collections import ConfigDict

from robust_vit_jax.colours import Colours
from robust_vit_jax.config_keys import KEYS
from robust_vit_jax.errors import UserError, unknown
from robust_vit_jax.models.catalog import NETWORKS, make_network
from robust_vit_jax.models.custom import CUSTOM, Custom
from robust_vit_jax.models.network import Network, Transformer
from robust_vit_jax.threat import checked_threat


def default_config() -> ConfigDict:
    """The paper's CIFAR-10 recipe, for DeiT-Ti on the built-in digits. Change what you need."""
    return _nest({name: key.default for name, key in KEYS.items()})


def flatten(config: ConfigDict | Mapping[str, Any]) -> dict[str, Any]:
    """The values by dotted key."""
    nested = config.to_dict() if isinstance(config, ConfigDict) else dict(config)
    return dict(traverse_util.flatten_dict(nested, sep="."))


def resolve(
    config: ConfigDict | Mapping[str, Any], overrides: Mapping[str, Any] | None = None
) -> ConfigDict:
    """A checked copy with the overrides applied and every key present, in its proper type."""
    given = {**flatten(config), **(overrides or {})}
    values = {name: key.default for name, key in KEYS.items()}
    values.update((name, _parse(name, value)) for name, value in given.items())
    resolved = _nest(values)
    if resolved.batch_size % resolved.accumulation:
        raise UserError(
            f"accumulation={resolved.accumulation} does not divide batch_size="
            f"{resolved.batch_size}. Choose one that does."
        )
    _check_data(resolved)
    configured_network(resolved)
    _check_threat(resolved)
    return resolved


def model_sizes(config: ConfigDict) -> dict[str, Any]:
    """The config's sizes, as arguments of `create_model`."""
    model = config.model
    free = ("width", "depth", "heads", "mlp_ratio", "stages", "window_size")
    has_patches = isinstance(NETWORKS[model.name], Transformer)
    return {
        **{size: model[size] or None for size in free},
        "stem": None if model.stem == "auto" else model.stem,
        "patch_size": model.patch_size or None if has_patches else None,
        "image_size": config.data.image_size,
    }


def configured_network(config: ConfigDict) -> Network:
    """The network, but for what the data and the pretrained weights decide."""
    if (config.model.name == CUSTOM) != bool(config.model.module):
        raise UserError(
            "model.name=custom and model.module are set by rv.train(config, workdir, module=...). "
            "Pass your Flax module there, and leave these keys alone."
        )
    if config.model.module:
        return Custom(config.data.image_size)
    return make_network(config.model.name, **model_sizes(config))


def loss_depends_on_parts(config: ConfigDict) -> bool:
    """Whether taking a batch in parts may change its loss, as BatchNorm and users' code can."""
    return configured_network(config).sees_the_batch or bool(config.objective)


def evaluation_batch_size(config: ConfigDict) -> int:
    """The most images that an evaluation attacks at a time, over all devices."""
    return int(config.eval.batch_size or config.batch_size // config.accumulation)


def evaluation_step(config: ConfigDict, eps: float) -> float:
    """The step of PGD and CW at `eps`: the training attack's, as in the paper, if it suits."""
    own = config.attack.step_size
    suits = config.attack.name == "pgd" and 1 / 8 - 1e-9 <= own / (eps or math.inf) <= 1 / 2 + 1e-9
    return float(config.eval.step_size or (own if suits else eps / 4))


def configured_colours(config: ConfigDict) -> Colours:
    return Colours(config.data.background, config.data.bit_depth)


def held_out_count(config: ConfigDict, available: int) -> int:
    return max(1, round(config.data.holdout * available)) if config.data.holdout else 0


def mask_patch_size(config: ConfigDict) -> int:
    if config.warmup.patch_size:
        return int(config.warmup.patch_size)
    if masks_own_patches(config):
        return int(config.model.patch_size)
    # The paper masks 4 pixels at 32×32 and 16 at 224×224, in Swin too.
    return 16 if config.data.image_size > 64 else 4


def masks_own_patches(config: ConfigDict) -> bool:
    family = configured_network(config).family
    return family in ("vit", "convit") and config.model.patch_size > 0


def _nest(values: Mapping[str, Any]) -> ConfigDict:
    # Not type safe, so that "8/255" may stand for a float until `resolve` parses it.
    config = ConfigDict(type_safe=False)
    for name, value in values.items():
        section, _, leaf = name.rpartition(".")
        if section and section not in config:
            config[section] = ConfigDict(type_safe=False)
        (config[section] if section else config)[leaf] = value
    return config


def _parse(name: str, value: Any) -> Any:
    if name not in KEYS:
        # A key in the wrong section is a likelier slip than a distant spelling.
        leaf = name.rpartition(".")[2]
        same_leaf = [key for key in KEYS if key.rpartition(".")[2] == leaf]
        if len(same_leaf) == 1:
            raise UserError(f"Unknown config key {name!r}. Did you mean {same_leaf[0]!r}?")
        raise UserError(f"{unknown('config key', name, KEYS)} --help lists the keys.")
    parse = KEYS[name].parse
    try:
        return parse(value)
    except UserError as error:
        raise UserError(f"{name}: {error}") from error
    except (ValueError, TypeError) as error:
        raise UserError(f"{name} is {value!r}, but must be {parse.__doc__}.") from error


def _check_data(config: ConfigDict) -> None:
    data = config.data
    if data.name == "folder" and not data.dir:
        raise UserError("data.name=folder needs data.dir. Set it to your folder of class folders.")
    if data.name == "digits" and data.dir:
        raise UserError("data.dir is set, but digits are built in. Set data.name=folder to use it.")
    if configured_colours(config) != Colours() and data.name not in ("folder", "arrays"):
        raise UserError(
            f"data.background and data.bit_depth are for image folders and Pillow images, not for "
            f"{data.name}. Leave them out."
        )
    if config.eval.checkpoint == "best" and not data.holdout:
        raise UserError(
            "eval.checkpoint=best needs held-out training images to choose by. Set data.holdout, "
            "for example to 0.1, or eval.checkpoint=last."
        )


def _check_threat(config: ConfigDict) -> None:
    norm, eps = config.threat.norm, config.threat.eps
    checked_threat(norm, eps, 3 * config.data.image_size**2, "threat.eps")
    for radius in config.eval.curve:
        checked_threat(norm, radius, 3 * config.data.image_size**2, "eval.curve")
    for section in ("attack", "eval"):
        size = config[section].step_size
        if norm == "linf" and size >= 1:
            raise UserError(
                f"{section}.step_size={size:g} is longer than the range of a pixel, 0 to 1. For "
                f"{size:g} levels out of 255, write {section}.step_size={size:g}/255."
            )
