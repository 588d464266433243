"""The named ViTs, and how a ViT corresponds to the checkpoints of timm and transformers."""

import math
import re
from typing import Any

from flax import traverse_util

from robust_vit_jax.errors import UserError
from robust_vit_jax.models.conv_stem import CONV_STEM, conv_stem_rules, halvings
from robust_vit_jax.models.family import (
    TRANSFORMER_SETTINGS,
    Family,
    Pretrained,
    Rules,
    Sizes,
    Untold,
    is_square,
    unsupported,
)
from robust_vit_jax.models.vit import ViT
from robust_vit_jax.runtime.console import log

_TIMM_HEADS = {"tiny": 3, "small": 6, "base": 12, "large": 16}
_SIZES: dict[str, Any] = {
    "small": {"width": 384, "depth": 12, "heads": 6},
    "base": {"width": 768, "depth": 12, "heads": 12},
    "large": {"width": 1024, "depth": 24, "heads": 16},
}
_DINOV2: Any = {"patch_size": 14, "layer_scale": True}
_CLIP: Any = {"pre_norm": True, "norm_eps": 1e-5, "activation": "quick_gelu"}
# transformers leaves a setting out of config.json if it has the default of its model type.
_DEFAULT_EPS = {
    "dinov2": 1e-6,
    "dinov2_with_registers": 1e-6,
    "clip": 1e-5,
    "clip_vision_model": 1e-5,
}


def _read_sizes(weights: Pretrained, settings: dict[str, Any]) -> Sizes:
    tensors = weights.tensors
    found: Sizes = {
        "depth": weights.count_numbered(r"blocks\."),
        "mlp_ratio": weights.mlp_ratio("blocks.0"),
        "qkv_bias": "blocks.0.attn.qkv.bias" in tensors,
        "distilled": "dist_token" in tensors,
        "registers": tensors["reg_token"].shape[1] if "reg_token" in tensors else 0,
        "layer_scale": "blocks.0.ls1.gamma" in tensors,
        "pre_norm": "norm_pre.weight" in tensors,
    }
    if layers := weights.count_numbered(re.escape(f"{CONV_STEM}.")) // 2:
        found["width"] = len(tensors[f"{CONV_STEM}.{3 * layers}.weight"])
        found["channels"] = tensors[f"{CONV_STEM}.0.weight"].shape[1]
        found |= {"patch_size": 2**layers, "stem": "conv"}
    else:
        found |= weights.patch_embedding_sizes()
    patches_only = _only_patches_have_positions(weights, settings, found)
    extra_tokens = 0 if patches_only else 1 + found["distilled"] + found["registers"]
    found["token_positions"] = not patches_only
    found["image_size"] = weights.image_size(found["patch_size"], extra_tokens)
    return found | _read_pooling(weights, settings) | _read_constants(weights, settings, found)


def _only_patches_have_positions(
    weights: Pretrained, settings: dict[str, Any], shown: Sizes
) -> bool:
    """Returns whether the tokens before the patches go without position embeddings.

    A square count does not prove it: a class token and a grid of 3×5 make 16 too.
    """
    if weights.layout != "timm":
        return bool(shown["registers"])
    if "no_embed_class" in settings:
        return bool(settings["no_embed_class"])
    count = weights.tensors["pos_embed"].shape[1]
    if not is_square(count):
        return False
    if set(weights.stated_sides) == {math.isqrt(count) * shown["patch_size"]}:
        return True
    # Of timm's models, these are DeiT III and the DINOv2 with registers.
    if name := settings.get("timm_name", ""):
        return name.startswith("deit3") or bool(shown["registers"])
    if shown["layer_scale"] or shown["registers"]:
        return True
    raise unsupported(
        f"{weights.title} has no square grid of position embeddings, unless its class token has "
        'none. If so, put {"model_args": {"no_embed_class": true}} in a config.json beside it'
    )


def _read_pooling(weights: Pretrained, settings: dict[str, Any]) -> Sizes:
    """Returns the fields `pooling` and `final_norm`."""
    tensors = weights.tensors
    found = {"final_norm": "after" if "fc_norm.weight" in tensors else "before"}
    if settings.get("final_norm") is False:
        found["final_norm"] = "absent"
    head = tensors.get("head.weight")
    if head is not None and head.shape[1] == 2 * tensors["cls_token"].shape[-1]:
        return found | {"pooling": "token_and_mean"}
    if head is not None and weights.layout == "transformers_clip":
        return {"pooling": "mean", "final_norm": "absent"}
    # In timm, a norm after the pooling goes with the mean, unless the settings say otherwise.
    pooling = settings.get("global_pool", "avg" if "fc_norm.weight" in tensors else "")
    if pooling == "avg" and settings.get("pool_include_prefix"):
        raise unsupported(f"{weights.source} averages the class token with the patches")
    return found | {"pooling": "mean" if pooling == "avg" else "token"}


def _read_constants(weights: Pretrained, settings: dict[str, Any], shown: Sizes) -> Sizes:
    """Returns the fields that no tensor shows, as far as the settings state them."""
    found: Sizes = {}
    timm_name, model_type = settings.get("timm_name", ""), settings.get("model_type", "")
    size = re.match(r"[a-z]+3?_([a-z]+)\w*_patch", timm_name)
    if heads := settings.get("num_attention_heads", settings.get("num_heads")):
        found["heads"] = heads
    elif size and _TIMM_HEADS.get(size[1]) == shown["width"] / 64:  # The paper's ViT-S differs.
        found["heads"] = _TIMM_HEADS[size[1]]

    if model_type or "layer_norm_eps" in settings:
        eps = settings.get("layer_norm_eps", _DEFAULT_EPS.get(model_type, 1e-12))
        found |= {"norm_eps": float(eps), "attention_scale": None}
    elif shown["pre_norm"]:
        found["norm_eps"] = 1e-6 if "_patch" in timm_name and "_clip" not in timm_name else 1e-5
    elif weights.layout == "transformers":
        found["norm_eps"] = 1e-6 if shown["layer_scale"] else 1e-12

    if activation := settings.get("hidden_act", settings.get("act_layer")):
        found["activation"] = activation
    elif "quickgelu" in timm_name or model_type.startswith("clip"):
        found["activation"] = "quick_gelu"
    elif timm_name or model_type:
        found["activation"] = "gelu"
    elif shown["pre_norm"]:
        answers = "quick_gelu, as in OpenAI's CLIP, or gelu, as in most of OpenCLIP"
        found["activation"] = Untold("which activation function it has", answers)
    return found


def _check_import(weights: Pretrained, vit: ViT, found: Sizes, given: Sizes, _: bool) -> None:
    if found.get("stem") == "conv" and (vit.stem, vit.patch_size) != ("conv", found["patch_size"]):
        raise UserError(
            f"{weights.source} has a convolutional stem for patches of {found['patch_size']}, "
            f"which fits no other model. Set stem=conv and patch_size={found['patch_size']}."
        )
    notes = str((weights.config.get("pretrained_cfg") or {}).get("notes"))
    if "QuickGELU" in notes and vit.activation == "gelu" and "activation" not in given:
        log.info("Activation: gelu, as in timm. For that of their pre-training, set quick_gelu.")


def _name_rules(vit: ViT) -> Rules:
    rules: Rules = (
        (r"^last_block", f"blocks/{vit.depth - 1}"),
        (r"^distillation_token", "dist_token"),
        (r"^register_token", "reg_token"),
        (r"layer_scale(\d)", r"ls\1/gamma"),
        (r"^norm/", "fc_norm/" if vit.final_norm == "after" else "norm/"),
    )
    if vit.stem != "conv":
        return rules
    embed = r"^embed", f"{CONV_STEM}/{3 * halvings(vit.patch_size)}"
    return (*rules, *conv_stem_rules(CONV_STEM), embed)


def _timm_model(name: str, vit: ViT) -> tuple[str, Sizes]:
    arguments = vit.timm_arguments | {"depth": vit.depth, "qkv_bias": vit.qkv_bias}
    options = {
        "init_values": 1e-4 if vit.layer_scale else None,
        "reg_tokens": vit.registers,
        "no_embed_class": not vit.token_positions,
        "act_layer": "quick_gelu" if vit.activation == "quick_gelu" else None,
        "global_pool": "avg" if vit.pooling == "mean" else None,
    }
    arguments |= {option: value for option, value in options.items() if value}
    if vit.pooling == "mean" or vit.final_norm != "before":
        arguments |= {
            "fc_norm": vit.final_norm == "after",
            "final_norm": vit.final_norm != "absent",
        }
    # The arguments override an architecture's sizes, so only CLIP's ε needs another architecture.
    if vit.pre_norm:
        return "vit_base_patch16_clip_224", arguments
    name = name.removesuffix("_legacy") if name.startswith(("vit_", "deit_")) else "vit_base"
    if vit.distilled:
        name = f"{name if name.startswith('deit') else 'deit_base'}_distilled"
    return f"{name}_patch16_224", arguments


def _timm_lacks(vit: ViT) -> str:
    if vit.stem == "conv":
        return "convolutional stem"
    return "pooling of the class token and the mean" if vit.pooling == "token_and_mean" else ""


def _with_timm_constants(vit: ViT, params: Any) -> tuple[ViT, Any]:
    """Moves the attention scale and LayerNorm's ε, which timm has no argument for, into weights.

    The scale goes into the queries. LayerNorm with ε on x is LayerNorm with c²·ε on c·x, so all
    that writes to the residual stream is multiplied by c. An ε below timm's stays as it is:
    transformers' 1e-12 would take a c of 1,000, which overflows float16.
    """
    rescalable = not vit.pre_norm and vit.final_norm != "absent"
    eps = min(vit.norm_eps, vit.timm_norm_eps) if rescalable else vit.norm_eps
    writers = ("embed", "class_token", "distillation_token", "register_token", "positions")
    factors = dict.fromkeys((*writers, "out", "fc2"), (eps / vit.norm_eps) ** 0.5)
    if vit.attention_scale:
        factors["query"] = vit.attention_scale * (vit.width // vit.heads) ** 0.5

    def scaled(path: tuple[Any, ...], leaf: Any) -> Any:
        factor = math.prod(factors.get(name, 1) for name in path)
        return leaf if factor == 1 else leaf * factor

    params = traverse_util.path_aware_map(scaled, params)
    return vit.clone(norm_eps=eps, attention_scale=None), params


FAMILY = Family(
    title="ViT",
    networks={
        **{f"vit_{size}": ViT(**sizes) for size, sizes in _SIZES.items()},
        # This is the paper's ViT-S, which timm called vit_small_patch16_224 until 2021.
        "vit_small_legacy": ViT(
            width=768,
            depth=8,
            heads=8,
            mlp_ratio=3.0,
            norm_eps=1e-5,
            qkv_bias=False,
            attention_scale=768**-0.5,
        ),
        "deit_tiny": ViT(width=192, depth=12, heads=3),
        "deit_small": ViT(width=384, depth=12, heads=6),
        **{
            f"deit3_{size}": ViT(**sizes, layer_scale=True, token_positions=False)
            for size, sizes in _SIZES.items()
        },
        **{f"dinov2_{size}": ViT(**sizes, **_DINOV2) for size, sizes in _SIZES.items()},
        **{
            f"dinov2_{size}_reg": ViT(**sizes, **_DINOV2, registers=4, token_positions=False)
            for size, sizes in _SIZES.items()
        },
        "clip_base": ViT(**_SIZES["base"], **_CLIP),
        "clip_large": ViT(**_SIZES["large"], **_CLIP, patch_size=14),
        # This name is for sizes that the user chooses. Its defaults are the quickstart's.
        "vit": ViT(width=64, depth=3, heads=4, mlp_ratio=2.0),
    },
    markers=("cls_token",),
    read_sizes=_read_sizes,
    timm_names=r"(vit|deit3?)(_[a-z]+)?(_distilled)?(_patch\d+((_reg4)?_dinov2|(_clip(_quickgelu)?)?"
    r"_\d+)?)?(_in2[12]k|_in21ft1k|_dino|_sam)?|visiontransformer(distilled)?|vit_[blh]_\d+",
    supported_settings={
        **TRANSFORMER_SETTINGS,
        "model_type": "vit|deit|vit_msn|dinov2(_with_registers)?|clip(_vision_model)?",
        "hidden_act": "gelu|quick_gelu",
        "act_layer": "gelu|quick_gelu",
        "global_pool": "token|avg",
        "use_swiglu_ffn": "False",
        "block_fn": "Block",
        "mlp_layer": "Mlp",
        "attn_layer": "Attention",
        "pos_embed": "learn",
        "no_embed_class": "True|False",
        "pool_include_prefix": "True|False",
    },
    name_rules=_name_rules,
    head="head",
    first_conv="patch_embed.proj",
    timm_model=_timm_model,
    timm_lacks=_timm_lacks,
    choices={
        "stem": ("patch", "conv"),
        "activation": ("gelu", "quick_gelu"),
        "pooling": ("token", "mean", "token_and_mean"),
    },
    adopted_fields=(
        *("norm_eps", "attention_scale", "activation"),
        *("distilled", "registers", "token_positions", "pooling", "final_norm"),
    ),
    check_import=_check_import,
    with_timm_constants=_with_timm_constants,
)
