"""Converts the tensors of other libraries and papers to timm's current layout.

A family that timm lacks has one layout of its own choice instead.
"""

import re
from collections.abc import Callable, Iterable

import numpy as np

from robust_vit_jax.models.catalog import FAMILIES
from robust_vit_jax.models.family import Rules, Tensors
from robust_vit_jax.models.preprocessing import Normalization
from robust_vit_jax.weights.names import rename

# These are the names of a normalising layer's mean, each with that of its standard deviation.
_NORMALIZERS = {"mean": "std", "mu": "sigma", "new_mean": "new_std"}
_GOOGLE_QUERY = "Transformer/encoderblock_0/MultiHeadDotProductAttention_1/query/kernel"


def _plus_one(template: str) -> Callable[[re.Match[str]], str]:
    """Returns a replacement that fills the template with the matched number plus one."""
    return lambda match: template.format(int(match[1]) + 1)


def _halved(template: str) -> Callable[[re.Match[str]], str]:
    """Returns a replacement that fills the template with half the matched number, rounded down."""
    return lambda match: template.format(int(match[1]) // 2)


# Files from transformers have its version 4 names; a state dict of version 5 has q_proj and so on.
_TRANSFORMERS: Rules = (
    (r"^(vit|deit|swin|dinov2|dinov2_with_registers)\.", ""),
    (r"^embeddings\.(cls_token|mask_token|register_tokens)", r"\1"),
    (r"^embeddings\.distillation_token", "dist_token"),
    (r"^embeddings\.position_embeddings", "pos_embed"),
    (r"^embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^embeddings\.norm", "patch_embed.norm"),
    (r"^(encoder\.layer|layers)\.", "blocks."),
    (r"^encoder\.layers\.", "layers."),
    (r"attention\.(output\.dense|o_proj)", "attn.proj"),
    (r"attention\.(attention|self|relative_position_bias)\.", "attn."),
    (r"attention\.q_proj", "attn.query"),
    (r"attention\.k_proj", "attn.key"),
    (r"attention\.v_proj", "attn.value"),
    (r"layer_scale(\d)\.lambda1", r"ls\1.gamma"),
    (r"layernorm_before", "norm1"),
    (r"layernorm_after", "norm2"),
    (r"intermediate\.dense", "mlp.fc1"),
    (r"output\.dense", "mlp.fc2"),
    (r"^layernorm", "norm"),
    (r"^(cls_)?classifier", "head"),
    (r"^distillation_classifier", "head_dist"),
)
_TRANSFORMERS_RESNET: Rules = (
    (r"^resnet\.", ""),
    (r"^embedder\.embedder\.convolution", "conv1"),
    (r"^embedder\.embedder\.normalization", "bn1"),
    (r"^encoder\.stages\.(\d+)\.layers", _plus_one("layer{}")),
    (r"layer\.(\d+)\.convolution", _plus_one("conv{}")),
    (r"layer\.(\d+)\.normalization", _plus_one("bn{}")),
    (r"shortcut\.convolution", "downsample.0"),
    (r"shortcut\.normalization", "downsample.1"),
    (r"^classifier\.1", "fc"),
)
_TRANSFORMERS_CLIP: Rules = (
    (r"^vision_model\.", ""),
    (r"^embeddings\.class_embedding", "cls_token"),
    (r"^embeddings\.position_embedding\.weight", "pos_embed"),
    (r"^embeddings\.patch_embedding", "patch_embed.proj"),
    (r"^pre_layrnorm", "norm_pre"),  # The misspelling is transformers'.
    (r"^encoder\.layers", "blocks"),
    (r"self_attn\.q_proj", "attn.query"),
    (r"self_attn\.k_proj", "attn.key"),
    (r"self_attn\.v_proj", "attn.value"),
    (r"self_attn\.out_proj", "attn.proj"),
    (r"layer_norm(\d)", r"norm\1"),
    (r"^post_layernorm", "norm"),
    (r"^classifier", "head"),
)
_OPEN_CLIP: Rules = (
    (r"^class_embedding", "cls_token"),
    (r"^positional_embedding", "pos_embed"),
    (r"^conv1", "patch_embed.proj"),
    (r"^ln_pre", "norm_pre"),
    (r"^transformer\.resblocks", "blocks"),
    (r"\.ln_(\d)", r".norm\1"),
    (r"\.ls_(\d)", r".ls\1"),
    (r"attn\.in_proj_", "attn.qkv."),
    (r"attn\.out_proj", "attn.proj"),
    (r"mlp\.c_fc", "mlp.fc1"),
    (r"mlp\.c_proj", "mlp.fc2"),
    (r"^ln_post", "norm"),
    (r"^proj$", "visual_projection"),
)
# These are for ConvNeXt, as transformers and as its authors save it.
_CONVNEXT: Rules = (
    (r"^(convnext\.)?(encoder\.)?", ""),
    (r"^embeddings\.patch_embeddings", "stem.0"),
    (r"^embeddings\.layernorm", "stem.1"),
    (r"^downsample_layers\.0", "stem"),
    (r"^downsample_layers\.(\d)", r"stages.\1.downsample"),
    (r"downsampling_layer", "downsample"),
    (r"^stages\.(\d)\.(layers\.)?(\d+)", r"stages.\1.blocks.\3"),
    (r"dwconv", "conv_dw"),
    (r"pwconv", "mlp.fc"),
    (r"layer_scale_parameter", "gamma"),
    (r"layernorm", "norm"),
    (r"^(classifier|head)", "head.fc"),
    (r"^norm", "head.norm"),
)
_WIDE_RESNET: Rules = (
    (r"^block(\d)\.layer", r"layer\1"),
    (r"convShortcut", "shortcut.0"),
    (r"^bn1", "bn"),
    (r"^fc", "linear"),
)
_DEEPMIND: Rules = (
    (r"^(init_conv|conv_2d)\.", "conv1."),
    (r"^layer[._](\d)(\.block)?", _plus_one("layer{}")),
    (r"batchnorm_(\d)", _plus_one("bn{}")),
    (r"conv_(\d)\.", _plus_one("conv{}.")),
    (r"conv_2d_", "conv"),
    (r"shortcut", "shortcut.0"),
    (r"^batchnorm", "bn"),
    (r"^logits", "linear"),
)
_CIFAR_RESNET: Rules = ((r"shortcut", "downsample"), (r"^linear", "fc"))
_TORCHVISION_MLP: Rules = ((r"mlp\.(0|linear_1)", "mlp.fc1"), (r"mlp\.(3|linear_2)", "mlp.fc2"))
_TORCHVISION_VIT: Rules = (
    (r"^class_token", "cls_token"),
    (r"^conv_proj", "patch_embed.proj"),
    (r"^encoder\.pos_embedding", "pos_embed"),
    (r"^encoder\.layers\.encoder_layer_", "blocks."),
    (r"^encoder\.ln", "norm"),
    (r"\.ln_", ".norm"),
    (r"self_attention\.in_proj_", "attn.qkv."),
    (r"self_attention\.out_proj", "attn.proj"),
    (r"^heads\.pre_logits", "pre_logits"),
    (r"^heads(\.head|\.0)?", "head"),
    *_TORCHVISION_MLP,
)
# In torchvision's `features`, the stem is followed by stages and their downsampling in turn.
_TORCHVISION_SWIN: Rules = (
    (r"^features\.0\.0", "patch_embed.proj"),
    (r"^features\.0\.2", "patch_embed.norm"),
    (r"^features\.([1357])\.", _halved("layers.{}.blocks.")),
    (r"^features\.([246])\.", _halved("layers.{}.downsample.")),
    *_TORCHVISION_MLP,
)
_TORCHVISION_CONVNEXT: Rules = (
    (r"^features\.0", "stem"),
    (r"^features\.([1357])\.", _halved("stages.{}.blocks.")),
    (r"^features\.([246])\.", _halved("stages.{}.downsample.")),
    (r"block\.0", "conv_dw"),
    (r"block\.2", "norm"),
    (r"block\.3", "mlp.fc1"),
    (r"block\.5", "mlp.fc2"),
    (r"layer_scale", "gamma"),
    (r"^classifier\.0", "head.norm"),
    (r"^classifier\.2", "head.fc"),
)
# DINOv2's training groups the blocks into chunks, within which they keep their numbers.
_DINOV2: Rules = ((r"^blocks\.\d+\.(\d+)\.", r"blocks.\1."),)
_GOOGLE: Rules = (
    (r"^(opt/target/|params/)+", ""),
    (r"^cls$", "cls_token"),
    (r"^embedding/", "patch_embed.proj/"),
    (r"^Transformer/posembed_input/pos_embedding", "pos_embed"),
    (r"^Transformer/encoder_norm", "norm"),
    (r"^Transformer/encoderblock_", "blocks."),
    (r"LayerNorm_0", "norm1"),
    (r"LayerNorm_2", "norm2"),
    (r"MultiHeadDotProductAttention_1", "attn"),
    (r"attn/out", "attn/proj"),
    (r"MlpBlock_3/Dense_(\d)", _plus_one("mlp.fc{}")),
    (r"/(kernel|scale)$", "/weight"),
    (r"/", "."),
)
# Patch merging ends a stage in transformers and timm 0.5, but starts the next in current timm.
_OLD_SWIN: Rules = ((r"^layers\.(\d+)\.downsample", _plus_one("layers.{}.downsample")),)
# Each entry has the end of a name that tells a layout, the layout, and its rules. The first counts.
_LAYOUTS: tuple[tuple[str, str, Rules], ...] = (
    (_GOOGLE_QUERY, "google", _GOOGLE),
    ("embedder.embedder.convolution.weight", "transformers", _TRANSFORMERS_RESNET),
    ("embeddings.patch_embeddings.projection.weight", "transformers", _TRANSFORMERS),
    ("embeddings.patch_embeddings.weight", "transformers", _CONVNEXT),
    ("pre_layrnorm.weight", "transformers_clip", _TRANSFORMERS_CLIP),
    ("class_embedding", "open_clip", _OPEN_CLIP),
    ("stages.0.0.dwconv.weight", "convnext", _CONVNEXT),
    ("block1.layer.0.bn1.weight", "wide_resnet", _WIDE_RESNET),
    ("layer.0.block.0.batchnorm_0.weight", "dm_wide_resnet", _DEEPMIND),
    ("layer_0.0.conv_2d_1.weight", "dm_preact_resnet", _DEEPMIND),
    ("layer2.0.shortcut.1.running_mean", "cifar_resnet", _CIFAR_RESNET),
    ("encoder.pos_embedding", "torchvision", _TORCHVISION_VIT),
    ("features.1.0.attn.relative_position_bias_table", "torchvision", _TORCHVISION_SWIN),
    ("features.1.0.layer_scale", "torchvision", _TORCHVISION_CONVNEXT),
    ("blocks.0.0.attn.qkv.weight", "dinov2", _DINOV2),
    ("register_tokens", "dinov2", ()),
    ("blocks.0.gamma_1", "timm", ((r"gamma_(\d)", r"ls\1.gamma"),)),  # DeiT III's authors use it.
)


# A classifier of transformers keeps its body in one of these, and its head beside that.
_BODY = r"(vit|deit|swin|dinov2|dinov2_with_registers|resnet|convnext|vision_model)\."


def network_scopes(names: Iterable[str]) -> list[str]:
    """Returns what comes before the names of each network that is among the tensors."""
    telling = [
        (f"({_BODY})?" if layout.startswith("transformers") else "") + re.escape(end)
        for end, layout, _ in _LAYOUTS
    ]
    telling += [re.escape(marker) for family in FAMILIES.values() for marker in family.markers]
    # In transformers, `embeddings` holds tokens that other layouts have at their top.
    pattern = re.compile(rf"(|.*?\.)(?<!embeddings\.)({'|'.join(telling)})")
    return list(dict.fromkeys(match[1] for name in names if (match := pattern.fullmatch(name))))


def in_timm_layout(tensors: Tensors) -> tuple[Tensors, str]:
    """Returns the tensors with timm's names and shapes, and the layout that they had.

    None is lost: a tensor that no rule matches keeps its name, so that the import can refuse it.
    """
    known = (entry for entry in _LAYOUTS if any(name.endswith(entry[0]) for name in tensors))
    _, layout, rules = next(known, ("", "timm", ()))
    if layout == "timm" and np.ndim(tensors.get("mask_token", 0)) == 2:  # MAE's has three axes.
        layout = "dinov2"
    if layout == "google":
        tensors = {name: _transposed(name, tensor) for name, tensor in tensors.items()}
    tensors = _renamed(tensors, rules)
    if "layers.0.downsample.reduction.weight" in tensors:
        tensors = _renamed(tensors, _OLD_SWIN)
    if "layers.0.blocks.0.attn.relative_position_bias_table" in tensors:
        tensors = _renamed(tensors, ((r"^head\.(weight|bias)", r"head.fc.\1"),))
    for name, tensor in tensors.items():
        if name in ("cls_token", "pos_embed"):
            tensors[name] = tensor.reshape((1, 1, *tensor.shape)[-max(3, tensor.ndim) :])
        elif ".mlp.fc" in name and tensor.shape[2:] == (1, 1):  # Small ConvNeXts convolve here.
            tensors[name] = tensor[:, :, 0, 0]
        elif name.endswith(".gamma"):
            tensors[name] = tensor.reshape(-1)
    if layout == "transformers_clip" and "head.weight" in tensors:
        tensors = _renamed(tensors, ((r"^norm\.", "unread_norm."),))
    return _with_timms_registers(_with_fused_qkv(tensors)), layout


def without_normalizer(tensors: Tensors) -> tuple[Tensors, Normalization | None]:
    """Separates a layer that normalises the pixels from the network's own tensors.

    If several such layers disagree, all stay among the tensors, so that the import refuses them.
    """
    found = {}
    for name in tensors:
        scope, dot, leaf = name.rpartition(".")
        pair = name, f"{scope}{dot}{_NORMALIZERS.get(leaf)}"
        if all(part in tensors and tensors[part].size in (1, 3) for part in pair):
            mean, std = (tuple(float(str(x)) for x in tensors[part].ravel()) for part in pair)
            found[pair] = mean, std
    if len(set(found.values())) != 1:
        return tensors, None
    rest = {name: tensor for name, tensor in tensors.items() if not any(name in p for p in found)}
    return rest, next(iter(found.values()))


def google_heads(tensors: Tensors) -> int | None:
    """Returns the number of attention heads in one of Google's files, and None for any other."""
    return next((t.shape[1] for name, t in tensors.items() if name.endswith(_GOOGLE_QUERY)), None)


def _renamed(tensors: Tensors, rules: Rules) -> Tensors:
    renamed: Tensors = {}
    for name, tensor in tensors.items():
        new = rename(name, rules)
        renamed[f"{name} (a second {new})" if new in renamed else new] = tensor
    return renamed


def _transposed(name: str, tensor: np.ndarray) -> np.ndarray:
    """Converts a tensor from Flax's layout, which has the inputs first and an axis for heads."""
    if name.endswith("/bias"):
        return tensor.reshape(-1)
    if not name.endswith("/kernel"):
        return tensor
    if tensor.ndim == 4:
        return tensor.transpose(3, 2, 0, 1)
    is_output = name.endswith("/out/kernel")
    return tensor.reshape((-1, tensor.shape[-1]) if is_output else (len(tensor), -1)).T


def _with_fused_qkv(tensors: Tensors) -> Tensors:
    """Joins separate query, key and value tensors into timm's single `qkv`."""
    for query in [name for name in tensors if ".attn.query." in name]:
        names = [query.replace("query", part) for part in ("query", "key", "value")]
        if all(name in tensors and tensors[name].shape == tensors[query].shape for name in names):
            tensors[query.replace("query", "qkv")] = np.concatenate([tensors.pop(n) for n in names])
    return tensors


def _with_timms_registers(tensors: Tensors) -> Tensors:
    """Adds the class token's position to that token in a DINOv2 with registers, as timm does.

    Its registers have no positions, and in timm either all tokens have them or only the patches do.
    """
    if {"register_tokens", "cls_token", "pos_embed"} <= tensors.keys():
        own, tensors["pos_embed"] = np.split(tensors["pos_embed"], [1], axis=1)
        tensors["cls_token"] = tensors["cls_token"] + own
        tensors["reg_token"] = tensors.pop("register_tokens")
    return tensors
