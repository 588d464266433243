"""Converts tensors from transformers, Google's .npz files and timm 0.5 to timm's current layout."""

import itertools

import numpy as np

from robust_vit_jax.models.family import Rules, Tensors
from robust_vit_jax.weights.names import rename

# DataParallel, torch.compile, wrappers and Google's optimiser put these before every name.
_PREFIXES: Rules = ((r"^(module\.|_orig_mod\.|(base_)?model\.|opt/target/|params/)+", ""),)
_GOOGLE_QUERY = "Transformer/encoderblock_0/MultiHeadDotProductAttention_1/query/kernel"

# Files from transformers have its version 4 names; a state dict of version 5 has q_proj and so on.
_TRANSFORMERS: Rules = (
    (r"^(vit|deit|swin)\.", ""),
    (r"^embeddings\.cls_token", "cls_token"),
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
    (r"^encoder\.stages\.(\d+)\.layers", lambda match: f"layer{int(match[1]) + 1}"),
    (r"layer\.(\d+)\.convolution", lambda match: f"conv{int(match[1]) + 1}"),
    (r"layer\.(\d+)\.normalization", lambda match: f"bn{int(match[1]) + 1}"),
    (r"shortcut\.convolution", "downsample.0"),
    (r"shortcut\.normalization", "downsample.1"),
    (r"^classifier\.1", "fc"),
)
_GOOGLE: Rules = (
    (r"^cls$", "cls_token"),
    (r"^embedding/", "patch_embed.proj/"),
    (r"^Transformer/posembed_input/pos_embedding", "pos_embed"),
    (r"^Transformer/encoder_norm", "norm"),
    (r"^Transformer/encoderblock_", "blocks."),
    (r"LayerNorm_0", "norm1"),
    (r"LayerNorm_2", "norm2"),
    (r"MultiHeadDotProductAttention_1", "attn"),
    (r"attn/out", "attn/proj"),
    (r"MlpBlock_3/Dense_(\d)", lambda match: f"mlp.fc{int(match[1]) + 1}"),
    (r"/(kernel|scale)$", "/weight"),
    (r"/", "."),
)
# Patch merging ends a stage in transformers and timm 0.5, but starts the next in current timm.
_OLD_SWIN: Rules = (
    (r"^layers\.(\d+)\.downsample", lambda match: f"layers.{int(match[1]) + 1}.downsample"),
)


def in_timm_layout(tensors: Tensors) -> Tensors:
    """Returns the tensors with timm's names and shapes.

    None is lost: a tensor that no rule matches keeps its name, so that the import can refuse it.
    """
    tensors = _unwrapped(_renamed(tensors, _PREFIXES))
    if google_heads(tensors):
        tensors = _renamed({n: _transposed(n, tensor) for n, tensor in tensors.items()}, _GOOGLE)
    elif any("embedder.embedder." in name for name in tensors):
        tensors = _renamed(tensors, _TRANSFORMERS_RESNET)
    elif from_transformers(tensors):
        tensors = _renamed(tensors, _TRANSFORMERS)
    if "layers.0.downsample.reduction.weight" in tensors:
        tensors = _renamed(tensors, _OLD_SWIN)
    if "layers.0.blocks.0.attn.relative_position_bias_table" in tensors:
        tensors = _renamed(tensors, ((r"^head\.(weight|bias)", r"head.fc.\1"),))
    return _with_fused_qkv(tensors)


def from_transformers(tensors: Tensors) -> bool:
    """Returns whether the tensors are a ViT's, DeiT's or Swin's, named by transformers."""
    return any("embeddings.patch_embeddings." in name for name in tensors)


def _unwrapped(tensors: Tensors) -> Tensors:
    """Removes any prefix, such as `net.`, that a wrapper module has added to every name."""
    scopes = zip(*(name.split(".")[:-1] for name in tensors), strict=False)
    shared = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, scopes)))
    return {name.split(".", shared)[-1]: tensor for name, tensor in tensors.items()}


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
