"""Separates the image tower of an open_clip model, and restates its settings as timm's."""

import dataclasses
import re
from typing import Any

import numpy as np

from robust_vit_jax.errors import UserError, first_line
from robust_vit_jax.models.family import Pretrained, Tensors, unsupported
from robust_vit_jax.models.preprocessing import CLIP
from robust_vit_jax.runtime.console import log
from robust_vit_jax.weights.hub import OPEN_CLIP_CONFIG

# These lie beside `visual`. The last three are numbers in the state dicts of OpenAI's own code.
_FOR_TEXT = (
    r"(text|text_decoder|transformer|token_embedding|ln_final|text_projection)\b|logit_(scale|bias)"
    r"|positional_embedding|attn_mask|input_resolution|context_length|vocab_size"
)
_REFUSED = {
    "attnpool.c_proj.weight": "a ModifiedResNet, with a deep stem and attentional pooling",
    "attn_pool.query": "a ViT with attentional pooling",
}
# These keys of `vision_cfg` are read below, show in the tensors, or change no feature.
_UNDERSTOOD = (
    r"layers|width|head_width|mlp_ratio|(patch|image)_size|ls_init_value|patch_dropout|no_ln_pre|"
    r"pos_embed_type|final_ln_after_pool|output_tokens|attn_pooler_\w+|block_type|timm_\w+"
)
_POOLINGS = {"tok": "token", "avg": "avg"}
_CROP_MODES = {"shortest": "center", "squash": "squash", "longest": "border"}


def without_text(tensors: Tensors, scope: str) -> Tensors:
    """Drops the text tower around the network in `scope`, and a timm network's projection."""
    patterns = []
    whole = re.fullmatch(r"(|.*\.)visual\.(trunk\.)?", scope)
    if whole and f"{whole[1]}logit_scale" in tensors:
        patterns.append(f"{re.escape(whole[1])}({_FOR_TEXT})")
        if whole[2]:  # Without a projection of open_clip's, the network's own head serves as one.
            patterns.append(rf"{re.escape(scope)}head\.(fc\.)?(weight|bias)")
    if tower := re.fullmatch(r"(|.*\.)trunk\.", scope):
        patterns.append(rf"{re.escape(tower[1])}head\.(proj|mlp\.fc[12])\.")
    dropped = {name for name in tensors if any(re.match(pattern, name) for pattern in patterns)}
    if dropped:
        log.info(
            "Dropped %d tensors that CLIP needs only for text (%s).", len(dropped), min(dropped)
        )
    return {name: tensor for name, tensor in tensors.items() if name not in dropped}


def as_timms(weights: Pretrained) -> Pretrained:
    """Returns an image tower with timm's names for its settings, and other weights unchanged."""
    tensors, model = weights.tensors, weights.config.get("model_cfg", weights.config)
    for marker, tower in _REFUSED.items():
        if marker in tensors:
            raise unsupported(f"The image tower of {weights.source} is {tower}")
    if isinstance(model, dict) and "vision_cfg" in model:
        try:
            return _configured(weights, model)
        except (LookupError, TypeError, AttributeError, ArithmeticError) as error:
            raise UserError(
                f"The {OPEN_CLIP_CONFIG} of {weights.source} has a value that open_clip does not "
                f"write ({type(error).__name__}: {first_line(error)}). Restore it."
            ) from error
    if weights.layout != "open_clip":
        return weights
    if "norm_pre.weight" not in tensors:
        raise UserError(
            f"{weights.source} has no LayerNorm before its blocks, like CLIPA, and does not say "
            f"how it pools. Put it in a folder of its own, with its {OPEN_CLIP_CONFIG}."
        )
    log.info("The weights state no pooling, so open_clip's default, the class token, is taken.")
    # A name that a script saved, such as vit_base, would pass for timm's and so for GELU.
    config = {"pretrained_cfg": weights.config.get("pretrained_cfg")}
    return dataclasses.replace(weights, config=config)


def _configured(weights: Pretrained, model: dict[str, Any]) -> Pretrained:
    """Applies open_clip_config.json. A key that it leaves out has open_clip's default."""
    vision, tensors = model["vision_cfg"], dict(weights.tensors)
    config: dict[str, Any] = {"pretrained_cfg": _inputs(weights.config, vision)}
    if weights.layout != "open_clip":
        if not vision.get("timm_model_name"):  # The file is another library's copy of the model.
            return weights
        config["architecture"] = vision["timm_model_name"]
        config["global_pool"] = vision.get("timm_pool", "avg") or None
        config["model_args"] = vision.get("timm_model_kwargs")
        return dataclasses.replace(weights, config=config)

    for key, value in vision.items():
        known = {"pool_type": str(value) in _POOLINGS, "norm_kwargs": _is_only_eps(value)}
        if value and not (known.get(key) or re.fullmatch(_UNDERSTOOD, key)):
            raise unsupported(f"{weights.source} has {key} {value}, which our ViT does not compute")
    width = tensors["cls_token"].shape[-1]
    if width != vision.get("width", 768):
        raise UserError(
            f"{weights.source} has a width of {width}, so the {OPEN_CLIP_CONFIG} beside it "
            "describes another model. Replace or remove that file."
        )
    config |= {
        "num_heads": width // vision.get("head_width", 64),
        "act_layer": "quick_gelu" if model.get("quick_gelu") else "gelu",
        "global_pool": _POOLINGS[vision.get("pool_type", "tok")],
        "layer_norm_eps": (vision.get("norm_kwargs") or {}).get("eps", 1e-5),
    }
    if config["global_pool"] == "avg" and vision.get("final_ln_after_pool"):
        tensors = {re.sub(r"^norm\.", "fc_norm.", name): t for name, t in tensors.items()}
    if "norm_pre.weight" not in tensors:  # Our patches then have a bias, and open_clip's never do.
        tensors["patch_embed.proj.bias"] = np.zeros(width, np.float32)
    return dataclasses.replace(weights, tensors=tensors, config=config)


def _is_only_eps(arguments: Any) -> bool:
    return isinstance(arguments, dict) and set(arguments) == {"eps"}


def _inputs(config: dict[str, Any], vision: dict[str, Any]) -> dict[str, Any]:
    """Returns open_clip's preprocessing for evaluation, as timm's `pretrained_cfg`."""
    stated, size = config.get("preprocess_cfg") or {}, vision.get("image_size", 224)
    return {
        "input_size": [3, *(size if isinstance(size, list) else (size, size))],
        "mean": stated.get("mean") or CLIP[0],
        "std": stated.get("std") or CLIP[1],
        "interpolation": "bilinear" if stated.get("interpolation") == "bilinear" else "bicubic",
        "crop_mode": _CROP_MODES[stated.get("resize_mode") or "shortest"],
        "crop_pct": 1.0,
    }
