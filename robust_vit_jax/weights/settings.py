"""Holds what a checkpoint says of itself, beyond its tensors, against what we compute."""

import re
from typing import Any

from robust_vit_jax.console import verbatim
from robust_vit_jax.errors import UserError
from robust_vit_jax.weights.read import Pretrained

TITLES = {"vit": "ViT", "convit": "ConViT", "swin": "Swin", "resnet": "ResNet"}
# Settings of timm and transformers that can change the function and leave the tensors as they
# are, as patterns of the values that we compute.
_ANY = {"auto_map": "", "quantization_config": "", "embed_layer": "PatchEmbed"}
_TRANSFORMER = {
    **_ANY,
    "hidden_act": "gelu",
    "act_layer": "gelu",
    "norm_layer": "layernorm",
    "global_pool": "token",
}
_COMPUTED = {
    "vit": {
        **_TRANSFORMER,
        "model_type": "vit|deit|vit_msn",
        "block_fn": "Block",
        "mlp_layer": "Mlp",
        "attn_layer": "Attention",
        "pos_embed": "learn",
        "no_embed_class": "False",
    },
    "convit": {**_TRANSFORMER, "use_pos_embed": "True"},
    "swin": {
        **_TRANSFORMER,
        "model_type": "swin",
        "global_pool": "avg",
        "norm_layer": "",
        "layer_norm_eps": "1e-05",
        "always_partition": "False",
    },
    "resnet": {
        **_ANY,
        "model_type": "resnet",
        "hidden_act": "relu",
        "act_layer": "relu",
        "norm_layer": "batchnorm(2d)?",
        "bn_eps": "1e-05",
        "global_pool": "avg",
        "output_stride": "32",
        "aa_layer": "",
        "avg_down": "False",
        "replace_stem_pool": "False",
        "block_args": r"\{\}",
        "downsample_in_first_stage": "False",
        "downsample_in_bottleneck": "False",
    },
}
# timm's other arguments. The tensors show the first lot, and the second acts only in training or
# at other sizes.
_SHOWN_BY_TENSORS = (
    "img_size|patch_size|in_chans|num_classes|embed_dim|depths?|num_heads|head_dim|window_size|"
    "mlp_ratio|(qkv|proj)_bias|(qk|pre|final|fc|scale_attn|scale_mlp)_norm|init_values|class_token|"
    "reg_tokens|embed_norm_layer|local_up_to_layer|layers|channels|cardinality|(base|stem)_width|"
    "stem_type|block_reduce_first|down_kernel_size"
)
_WITHOUT_EFFECT = (
    r"\w*drop\w*_rate|weight_init|fix_init|zero_init_last|locality_strength|bn_momentum|device|"
    "dtype|(dynamic|strict)_img_size|dynamic_img_pad|pool_include_prefix"
)
# The names of the plain architectures, in timm or as their classes, and the marks of variants.
_PLAIN = {
    "vit": r"(vit|deit)(_[a-z]+)?(_distilled)?(_patch\d+(_\d+)?)?(_in2[12]k|_dino|_sam)?|"
    r"visiontransformer(distilled)?",
    "convit": r"convit(_[a-z]+)?",
    "swin": r"swin(_[a-z]+(_patch\d+_window\d+_\d+)?(_in22k)?|transformer)?",
    "resnet": r"(wide_|tv_|s[sw]s?l_)?resnet(\d+(_2)?)?",
}
_VARIANT = (
    r"resnet(aa|blur|rs|v2|\d+[a-z])|resne[sx]t|[a-z]resnet|deit3|flexivit|swinv2|_s3_|"
    r"_(clip|siglip|gap|rope|s?relpos|rpn|xp|dinov\d|reg\d|gn|pe)(_|$)"
)
_TIMM_HEADS = {"tiny": 3, "small": 6, "base": 12, "large": 16, "huge": 16}


def checked_settings(pretrained: Pretrained, family: str) -> tuple[dict[str, Any], list[str]]:
    """Its settings, and what could not be verified. Refuses one that we do not compute."""
    arguments = pretrained.config.get("model_args") or {}
    settings = {k: v for k, v in {**pretrained.config, **arguments}.items() if v is not None}
    computed, guesses = _COMPUTED[family], []

    def refusal(setting: str) -> UserError:
        return UserError(
            f"{pretrained.source} has {setting} {settings[setting]}, which our {TITLES[family]} "
            "does not compute. Choose weights of the plain model."
        )

    for setting, value in settings.items():
        if setting in computed:
            if not re.fullmatch(computed[setting], str(value)):
                raise refusal(setting)
        elif setting in arguments and not re.fullmatch(
            f"{_SHOWN_BY_TENSORS}|{_WITHOUT_EFFECT}", setting
        ):
            raise refusal(setting)
    if "architecture" in settings:
        name = re.sub(r"^.*[:/]|\..*", "", str(settings["architecture"])).lower()
        if not re.fullmatch(_PLAIN[family], name):
            if re.search(_VARIANT, name):
                raise refusal("architecture")
            guesses.append(
                f"The weights name their architecture {verbatim(name)}, which is taken to be a "
                f"plain {TITLES[family]}."
            )
        elif family == "vit" and (size := re.match(r"[a-z]+_([a-z]+)\w*_patch", name)):
            settings.setdefault("heads_by_name", _TIMM_HEADS.get(size[1]))
    if settings.get("problem_type", "single_label_classification") != "single_label_classification":
        guesses.append(
            f"The weights were trained for {verbatim(str(settings['problem_type']))}, and their "
            "largest output is taken for their class."
        )
    return settings, guesses
