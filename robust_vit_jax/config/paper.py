"""The experiments of Mo et al. (2022), from which the shipped configs choose."""

from operator import attrgetter
from typing import Any

from ml_collections import ConfigDict

from robust_vit_jax.config.resolve import with_defaults
from robust_vit_jax.config.rules import Derived
from robust_vit_jax.errors import UserError, unknown
from robust_vit_jax.models.catalog import NETWORKS
from robust_vit_jax.models.preprocessing import CIFAR10, IMAGENET


def _while(key: str, setting: Any, value: Any) -> Derived:
    """Returns a value that gives way to the default if `key` gets another setting."""
    return Derived(lambda config: value if attrgetter(key)(config) == setting else None)


def _of_ten_epochs(*epochs: int) -> Derived:
    return Derived(lambda config: [config.epochs * epoch / 10 for epoch in epochs])


_AT_224 = {
    "data.image_size": 224,
    "data.resize": "square",
    "data.mean": IMAGENET[0],
    "data.std": IMAGENET[1],
}
# Each entry holds what differs from the defaults, which are the recipe for CIFAR-10.
_DATASETS: dict[str, dict[str, Any]] = {
    "cifar10": {
        "data.name": "cifar10",
        "data.image_size": 32,
        "data.mean": CIFAR10[0],
        "data.std": CIFAR10[1],
    },
    # The paper uses Imagenette v1, whereas the default of TFDS is v2.
    "imagenette": {**_AT_224, "data.name": "imagenette/full-size"},
    "imagenet": {
        **_AT_224,
        "data.name": "imagenet2012",
        "epochs": 10,
        "batch_size": 512,
        "threat.eps": _while("threat.norm", "linf", 4 / 255),
        "attack.steps": _while("attack.name", "pgd", 5),
        "warmup.epochs": Derived(lambda config: config.epochs / 5),
        "optimizer.lr_drops": _of_ten_epochs(5, 7),
    },
}
_IMAGENET_1K = {
    "vit_small_legacy": "vit_small_p16_224-15ec54c9.pth",  # No hub has it; see docs/paper.md.
    "vit_base": "google/vit-base-patch16-224",
    "deit_tiny": "timm/deit_tiny_patch16_224.fb_in1k",
    "deit_small": "timm/deit_small_patch16_224.fb_in1k",
    "convit_tiny": "timm/convit_tiny.fb_in1k",
    "convit_small": "timm/convit_small.fb_in1k",
    "convit_base": "timm/convit_base.fb_in1k",
    "swin_tiny": "microsoft/swin-tiny-patch4-window7-224",
    "swin_small": "microsoft/swin-small-patch4-window7-224",
    "swin_base": "microsoft/swin-base-patch4-window7-224",
    "resnet18": "timm/resnet18.a1_in1k",
    "resnet50": "timm/resnet50.a1_in1k",
    "wide_resnet50_2": "timm/wide_resnet50_2.racm_in1k",
}
_IMAGENET_21K = {
    "vit_base": "google/vit-base-patch16-224-in21k",
    "swin_base": "microsoft/swin-base-patch4-window7-224-in22k",
}
_VARIANTS: dict[str, dict[str, Any]] = {
    "vanilla": {"warmup.ard": False, "warmup.prm": False},
    "ard": {"warmup.prm": False},
    "prm": {"warmup.ard": False},
    "noclip": {"optimizer.clip_norm": 0},
    "trades": {"method": "trades"},
    "mart": {"method": "mart"},
    "released": {"warmup.draws": "released"},
}
_RELEASED_IMAGENET = {
    "attack.step_size": Derived(lambda config: config.threat.eps / 4),
    "optimizer.lr_drops": _of_ten_epochs(5, 8),
}


def paper_config(dataset: str, model: str, variants: str = "") -> ConfigDict:
    """Returns the recipe of Mo et al.: gradient clipping and, for a transformer, ARD and PRM.

    Args:
        dataset: `cifar10`, `imagenette` or `imagenet`.
        model: the name of a model that the paper trains, or `resnet18`.
        variants: words separated by commas, such as `small,vanilla`. docs/paper.md lists them.

    Returns:
        The config, as an `ml_collections.ConfigDict`.

    Example:
        >>> import robust_vit_jax as rv
        >>> config = rv.paper_config("cifar10", "vit_base", "vanilla")
        >>> config.model.pretrained, config.warmup.ard
        ('google/vit-base-patch16-224', False)
    """
    if dataset not in _DATASETS:
        raise unknown("dataset of the paper", dataset, _DATASETS)
    if model not in _IMAGENET_1K:
        raise unknown("model of the paper", model, _IMAGENET_1K)
    words = [word.strip() for word in variants.lower().split(",") if word.strip()]
    stem = model.rpartition("_")[0] + "_"
    sizes = {name.removeprefix(stem): name for name in _IMAGENET_1K if name.startswith(stem)}
    sizes = sizes if stem in ("deit_", "convit_", "swin_") and dataset != "imagenet" else {}
    model = next((sizes[word] for word in words if word in sizes), model)
    family = NETWORKS[model].family

    offered = {word: {"model.name": name} for word, name in sizes.items()} | _VARIANTS
    if model in _IMAGENET_21K:
        offered["in21k"] = {"model.pretrained": _IMAGENET_21K[model]}
    if family == "resnet":
        del offered["ard"], offered["prm"]
    values = {
        **_DATASETS[dataset],
        **_for_model(model, dataset),
        "model.name": model,
        "model.pretrained": _IMAGENET_1K[model],
        "data.holdout": 0,  # The paper trains on every image and reports the last epoch.
        "eval.attacks": "pgd20,cw20,pgd100,autoattack",
    }
    if dataset == "cifar10":
        offered["l2"] = {"threat.norm": "l2", "threat.eps": _while("threat.norm", "l2", 0.5)}
    if dataset == "imagenet":
        values |= offered.get("in21k", {})
        offered["released"] = offered["released"] | _RELEASED_IMAGENET
    values |= _combine(words, offered)
    if dataset != "imagenet":  # The paper keeps no row, although ImageNet has Imagenette's classes.
        values["model.new_head"] = _while("model.pretrained", values["model.pretrained"], True)
    return with_defaults(values)


def _for_model(model: str, dataset: str) -> dict[str, Any]:
    """Returns the keys that the recipe sets for a model's family."""
    family, small = NETWORKS[model].family, dataset == "cifar10"
    if family == "resnet":
        return {**_VARIANTS["vanilla"], "model.stem": "cifar" if small else "imagenet"}
    if family != "swin":
        return {"model.patch_size": _while("model.name", model, 4 if small else 16)}
    # The paper has no Swin at 32×32. These sizes give stages of 16, 8, 4 and 2 tokens a side.
    patch, window = (2, 4) if small else (4, 7)
    return {
        "model.patch_size": _while("model.name", model, patch),
        "model.window_size": window,
        "optimizer.momentum": _while("optimizer.name", "sgd", 0.5),
    }


def _combine(words: list[str], offered: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Returns the keys that the named variants set, and refuses variants that set the same key."""
    values: dict[str, Any] = {}
    for position, word in enumerate(words):
        if word not in offered:
            raise unknown("variant", word, offered)
        for other in words[:position]:
            if other != word and offered[other].keys() & offered[word].keys():
                raise UserError(f"The variants {other} and {word} exclude each other. Choose one.")
        values |= offered[word]
    if {"ard", "prm"} <= set(words):  # Each turns the other off, and naming both means both.
        values |= {"warmup.ard": True, "warmup.prm": True}
    return values
