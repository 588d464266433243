"""Works out from a checkpoint which network it belongs to."""

import re
from typing import Any

from robust_vit_jax.errors import UserError
from robust_vit_jax.models.catalog import FAMILIES, all_fields, family_with, network_from_fields
from robust_vit_jax.models.family import Family, Pretrained, Sizes, unsupported
from robust_vit_jax.runtime.console import log
from robust_vit_jax.weights.read import EXPORT_SECTION

# Every family supports just these values of these settings. See `Family.supported_settings`.
_ANY = {"auto_map": "", "quantization_config": "", "embed_layer": "PatchEmbed"}
# These arguments of timm's need no check, because the tensors show their effect.
_SHOWN_BY_TENSORS = (
    "img_size|patch_size|in_chans|num_classes|embed_dim|depths?|num_heads|head_dim|window_size|"
    "mlp_ratio|(qkv|proj)_bias|(qk|pre|final|fc|scale_attn|scale_mlp)_norm|init_values|class_token|"
    "reg_tokens|embed_norm_layer|local_up_to_layer|layers|channels|cardinality|(base|stem)_width|"
    "stem_type|block_reduce_first|down_kernel_size|dims|kernel_sizes|ls_init_value|conv_(mlp|bias)|"
    "use_grn|head_(norm_first|hidden_size)"
)
# These act only in training, or at other image sizes.
_WITHOUT_EFFECT = (
    r"\w*drop\w*_rate|weight_init|fix_init|zero_init_last|locality_strength|bn_momentum|device|"
    "dtype|(dynamic|strict)_img_size|dynamic_img_pad|head_init_scale|attn_backend"
)
# These mark the names of architectures that have the tensors of a family, but another function.
_VARIANT = (
    r"resnet(aa|blur|rs|v2|\d+[a-z])|resne[sx]t|[a-z]resnet|deit3|flexivit|swin_?v2|_s3_|"
    r"convnext(v2|_xx)|_(rms|ols|hnf)(_|$)|"
    r"_(clip|siglip|gap|rope|s?relpos|rpn|xp|dinov\d|reg\d|gn|pe)(_|$)"
)


def checked_settings(pretrained: Pretrained, family: Family) -> dict[str, Any]:
    """Returns a checkpoint's settings.

    It raises a UserError for a setting that the family's network does not compute.
    """
    arguments = pretrained.config.get("model_args") or {}
    settings = {k: v for k, v in {**pretrained.config, **arguments}.items() if v is not None}
    supported = {**_ANY, **family.supported_settings}

    def refusal(setting: str) -> UserError:
        return unsupported(
            f"{pretrained.source} has {setting} {settings[setting]}, which our {family.title} "
            "does not compute"
        )

    harmless = f"{_SHOWN_BY_TENSORS}|{_WITHOUT_EFFECT}"
    for setting, value in settings.items():
        if setting in supported:
            if not re.fullmatch(supported[setting], str(value)):
                raise refusal(setting)
        elif setting in arguments and not re.fullmatch(harmless, setting):
            raise refusal(setting)
    if "architecture" in settings:
        name = re.sub(r"^.*[:/]|\..*", "", str(settings["architecture"])).lower()
        if re.fullmatch(family.timm_names, name):
            settings["timm_name"] = name
        elif re.search(_VARIANT, name):
            raise refusal("architecture")
        else:
            log.info("The name %r is unknown, and the tensors are a %s's.", name, family.title)
    if settings.get("problem_type") == "multi_label_classification":
        log.info("The weights allow several labels an image. The largest logit is its class.")
    return settings


def family_of(pretrained: Pretrained) -> Family:
    """Returns the family whose marker tensors the checkpoint has, or raises a UserError."""
    if family := family_with(pretrained.tensors):
        return family
    raise unsupported(
        f"{pretrained.title} has an architecture that is none of ours: "
        f"{', '.join(family.title for family in FAMILIES.values())} (its first tensor is "
        f"{min(pretrained.tensors, default='missing')})"
    )


def trained_fields(pretrained: Pretrained) -> Sizes:
    """Returns the network's fields as far as the checkpoint shows them.

    `num_classes` is among them only if there is a head that can be kept.
    """
    family, tensors, config = family_of(pretrained), pretrained.tensors, pretrained.config
    if EXPORT_SECTION in config:
        stored = config[EXPORT_SECTION]["model"]
        return all_fields(network_from_fields(stored["family"], stored["network"]))
    found = family.read_sizes(pretrained, checked_settings(pretrained, family))
    if f"{family.head}.bias" not in tensors or config.get("problem_type") == "regression":
        return found
    # A head is of no use without a pre-logits layer, or the four blocks that one of DINOv2's reads.
    classes, features = tensors[f"{family.head}.weight"].shape[:2]
    reads_blocks = "cls_token" in tensors and features > 2 * found["width"]
    if not (reads_blocks or any("pre_logits" in name for name in tensors)):
        found["num_classes"] = classes
    return found
