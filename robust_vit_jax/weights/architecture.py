"""Tells from a checkpoint which network it was trained as."""

import math
import re
from collections.abc import Iterable
from typing import Any

from robust_vit_jax.errors import UserError
from robust_vit_jax.models.resnet import STEMS
from robust_vit_jax.weights.formats import Tensors
from robust_vit_jax.weights.names import CONV_STEM
from robust_vit_jax.weights.read import EXPORT_SECTION, Pretrained
from robust_vit_jax.weights.settings import checked_settings

HEADS = {"vit": "head", "convit": "head", "swin": "head.fc", "resnet": "fc"}
TIMM_VIT_EPS = 1e-6
_TABLE = "layers.0.blocks.0.attn.relative_position_bias_table"
# A tensor that only this family has, among those that we know. A ConViT has the ViT's too.
_MARKS = {
    "convit": "blocks.0.attn.gating_param",
    "vit": "cls_token",
    "swin": _TABLE,
    "resnet": "layer1.0.conv1.weight",
}


def family_of(pretrained: Pretrained) -> str:
    for family, mark in _MARKS.items():
        if mark in pretrained.tensors:
            return family
    for name in pretrained.tensors:
        if ends := [mark for mark in _MARKS.values() if name.endswith(f".{mark}")]:
            prefix = name.removesuffix(ends[0])
            others = [other for other in pretrained.tensors if not other.startswith(prefix)]
            raise UserError(
                f"{pretrained.source} has a network under {prefix!r}, and beside it tensors such "
                f"as {min(others, default=name)}, which may be part of the model. Save the "
                "network's own state_dict(), and give any normalisation as mean and std."
            )
    raise UserError(
        f"{pretrained.source} is not a ViT, DeiT, ConViT, Swin or ResNet as timm, transformers or "
        f"Google saves one (its first tensor is {min(pretrained.tensors, default='missing')}). "
        "Choose weights of one of those."
    )


def trained_fields(pretrained: Pretrained) -> tuple[dict[str, Any], list[str]]:
    """The network's fields as far as the checkpoint shows them, and what had to be guessed.

    `num_classes` is among them only if there is a head.
    """
    family, tensors, config = family_of(pretrained), pretrained.tensors, pretrained.config
    if EXPORT_SECTION in config:
        return dict(config[EXPORT_SECTION]["model"]["network"]), []
    settings, guesses = checked_settings(pretrained, family)
    if family == "resnet":
        found = _resnet(tensors)
    elif family == "swin":
        found = _swin(tensors)
    else:
        found = _vit(pretrained, settings, family)
    # A head behind a pre-logits layer is of no use without it.
    if f"{HEADS[family]}.bias" in tensors and not any("pre_logits" in name for name in tensors):
        found["num_classes"] = len(tensors[f"{HEADS[family]}.bias"])
    return found, guesses


def _count(names: Iterable[str], prefix: str) -> int:
    """How many different numbers follow the prefix."""
    return len({match[1] for name in names if (match := re.match(rf"{prefix}(\d+)\.", name))})


def _patches(tensors: Tensors) -> dict[str, Any]:
    if layers := _count(tensors, re.escape(f"{CONV_STEM}.")) // 2:
        return {
            "width": len(tensors[f"{CONV_STEM}.{3 * layers}.weight"]),
            "channels": tensors[f"{CONV_STEM}.0.weight"].shape[1],
            "patch_size": 2**layers,
            "stem": "conv",
        }
    width, channels, patch_size, _ = tensors["patch_embed.proj.weight"].shape
    return {"width": width, "channels": channels, "patch_size": patch_size}


def _vit(pretrained: Pretrained, settings: dict[str, Any], family: str) -> dict[str, Any]:
    tensors, found = pretrained.tensors, _patches(pretrained.tensors)
    distilled = "dist_token" in tensors
    patches = tensors["pos_embed"].shape[1] - (family == "vit") - distilled
    if math.isqrt(patches) ** 2 != patches:
        raise UserError(
            f"{pretrained.source} is not a ViT with one class token and a square grid of patches. "
            "Choose a plain ViT, DeiT or ConViT."
        )
    found["depth"] = _count(tensors, r"blocks\.")
    found["image_size"] = found["patch_size"] * math.isqrt(patches)
    if family == "convit":
        return {**found, "heads": len(tensors[_MARKS["convit"]])}
    if heads := settings.get("num_attention_heads", settings.get("num_heads")):
        found["heads"] = heads
    elif settings.get("heads_by_name") == found["width"] / 64:  # Not so in the paper's ViT-S.
        found["heads"] = settings["heads_by_name"]
    if "model_type" in settings or "layer_norm_eps" in settings:
        found |= {"norm_eps": float(settings.get("layer_norm_eps", 1e-12)), "attention_scale": None}
    elif pretrained.origin == "export":  # Parted from its config, it is still in timm's terms.
        found |= {"norm_eps": TIMM_VIT_EPS, "attention_scale": None}
    return {**found, "distilled": distilled}


def _swin(tensors: Tensors) -> dict[str, Any]:
    stages = range(_count(tensors, r"layers\."))
    return {
        **_patches(tensors),
        "heads": tensors[_TABLE].shape[1],
        "stages": tuple(_count(tensors, rf"layers\.{stage}\.blocks\.") for stage in stages),
        "window_size": (math.isqrt(len(tensors[_TABLE])) + 1) // 2,
    }


def _resnet(tensors: Tensors) -> dict[str, Any]:
    _, channels, size, _ = tensors["conv1.weight"].shape
    inside, outside = len(tensors["layer1.0.conv1.weight"]), tensors.get("layer1.0.conv3.weight")
    width = inside if outside is None else len(outside) // 4
    return {
        "channels": channels,
        "stem": {kernel: stem for stem, (kernel, _) in STEMS.items()}[size],
        "stages": tuple(_count(tensors, rf"layer{stage}\.") for stage in (1, 2, 3, 4)),
        "bottleneck": outside is not None,
        "width": width,
        "widen": inside // width,
    }
