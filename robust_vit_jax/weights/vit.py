"""ViT weights from timm's or transformers' layout to ours."""

import math
import re
from typing import Any

import jax
import numpy as np
from flax import traverse_util

from robust_vit_jax.console import log
from robust_vit_jax.errors import UserError
from robust_vit_jax.models.vit import ViT
from robust_vit_jax.weights.read import Pretrained
from robust_vit_jax.weights.resize import fit_patch_kernel, fit_positions

Tensors = dict[str, np.ndarray]

_TRANSFORMERS_TO_TIMM = (
    (r"^vit\.", ""),
    (r"^embeddings\.cls_token", "cls_token"),
    (r"^embeddings\.position_embeddings", "pos_embed"),
    (r"^embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^encoder\.layer\.", "blocks."),
    (r"attention\.attention\.", "attn."),
    (r"attention\.output\.dense", "attn.proj"),
    (r"layernorm_before", "norm1"),
    (r"layernorm_after", "norm2"),
    (r"intermediate\.dense", "mlp.fc1"),
    (r"output\.dense", "mlp.fc2"),
    (r"^layernorm", "norm"),
    (r"^classifier", "head"),
)
_BLOCK_LAYERS = {
    "norm1": "norm1",
    "attention/query": "attn.query",
    "attention/key": "attn.key",
    "attention/value": "attn.value",
    "attention/out": "attn.proj",
    "norm2": "norm2",
    "mlp/fc1": "mlp.fc1",
    "mlp/fc2": "mlp.fc2",
}


def describe(pretrained: Pretrained) -> dict[str, Any]:
    """The fields of `ViT` that the checkpoint was trained with; num_classes only with a head."""
    tensors, config = _tensors(pretrained), pretrained.config
    if config.get("hidden_act", "gelu") != "gelu":
        raise UserError(
            f"{pretrained.source} uses {config['hidden_act']}. Choose a ViT with exact GELU."
        )
    kernel, positions = tensors.get("patch_embed.proj.weight"), tensors.get("pos_embed")
    grid = math.isqrt(positions.shape[1] - 1) if positions is not None else 0
    if kernel is None or positions is None or positions.shape[1] != 1 + grid**2:
        raise UserError(
            f"{pretrained.source} is not a ViT with one class token. Choose a ViT, or a DeiT "
            "without distillation, as timm or transformers saves it."
        )
    found = {
        "width": kernel.shape[0],
        "depth": len({name.split(".")[1] for name in tensors if name.startswith("blocks.")}),
        "heads": config.get("num_attention_heads"),
        "channels": kernel.shape[1],
        "patch_size": kernel.shape[2],
        "image_size": kernel.shape[2] * grid,
        "norm_eps": config.get("layer_norm_eps"),
        "num_classes": len(tensors["head.bias"]) if "head.bias" in tensors else None,
    }
    return {field: value for field, value in found.items() if value is not None}


def load_params(pretrained: Pretrained, network: ViT, fresh: Any) -> Any:
    """Parameters like `fresh`, from which only a head that the checkpoint lacks is taken."""
    tensors, source = _tensors(pretrained), pretrained.source
    _fit(tensors, network, fresh["head"])

    def take(name: str, shape: tuple[int, ...]) -> np.ndarray:
        if name not in tensors:
            raise UserError(f"{source} has no tensor {name}. Choose weights made for this model.")
        tensor = _in_our_layout(name, tensors.pop(name))
        if tensor.shape != shape:
            raise UserError(
                f"{name} in {source} has shape {tensor.shape}, where the model has {shape}. "
                "Choose weights made for this model."
            )
        return tensor

    params = {}
    for path, leaf in traverse_util.flatten_dict(fresh, sep="/").items():
        if path.startswith("blocks/"):
            names = [_timm_name(path, block) for block in range(network.depth - 1)]
            params[path] = np.stack([take(name, leaf.shape[1:]) for name in names])
        else:
            params[path] = take(_timm_name(path, network.depth - 1), leaf.shape)
    if tensors:
        raise UserError(
            f"{source} has {len(tensors)} tensors that the model has no place for, such as "
            f"{min(tensors)}. Choose weights made for this model."
        )
    return jax.device_put(traverse_util.unflatten_dict(params, sep="/"))


def _tensors(pretrained: Pretrained) -> Tensors:
    """The tensors under timm's names, with its fused qkv cut into query, key and value."""
    tensors: Tensors = {}
    for name, tensor in pretrained.tensors.items():
        for pattern, replacement in _TRANSFORMERS_TO_TIMM:
            name = re.sub(pattern, replacement, name)
        if ".qkv." in name:
            names = [name.replace("qkv", part) for part in ("query", "key", "value")]
            tensors.update(zip(names, np.array_split(tensor, 3), strict=True))
        else:
            tensors[name] = tensor
    return tensors


def _fit(tensors: Tensors, network: ViT, fresh_head: Any) -> None:
    kernel, positions = tensors["patch_embed.proj.weight"], tensors["pos_embed"]
    if kernel.shape[1:3] != (network.channels, network.patch_size):
        fitted = fit_patch_kernel(kernel, network.patch_size, network.channels)
        tensors["patch_embed.proj.weight"] = fitted
        log.info("Patch kernel: summed from %s to %s.", kernel.shape[1:], fitted.shape[1:])
    if positions.shape[1] != 1 + network.grid**2:
        tensors["pos_embed"] = fit_positions(positions, network.grid)
        log.info(
            "Positions: resized from %d to %d patches.", positions.shape[1] - 1, network.grid**2
        )
    if len(tensors.get("head.bias", ())) == network.num_classes:
        log.info("Head: kept, with its %d classes.", network.num_classes)
    else:
        tensors["head.weight"] = np.asarray(fresh_head["kernel"]).T
        tensors["head.bias"] = np.asarray(fresh_head["bias"])
        log.info("Head: new, for %d classes.", network.num_classes)
        for name in [name for name in tensors if name.startswith(("pooler.", "pre_logits."))]:
            del tensors[name]
            log.info("%s: dropped with the old head.", name)


def _timm_name(path: str, block: int) -> str:
    if path in ("class_token", "positions"):
        return "cls_token" if path == "class_token" else "pos_embed"
    layer, kind = path.rsplit("/", 1)
    if "/" in layer:
        layer = f"blocks.{block}.{_BLOCK_LAYERS[layer.split('/', 1)[1]]}"
    layer = "patch_embed.proj" if layer == "embed" else layer
    return f"{layer}.{'bias' if kind == 'bias' else 'weight'}"


def _in_our_layout(name: str, tensor: np.ndarray) -> np.ndarray:
    if name == "cls_token":
        return tensor.reshape(-1)
    if name == "pos_embed":
        return tensor[0]
    if name == "patch_embed.proj.weight":
        return tensor.transpose(2, 3, 1, 0).reshape(-1, len(tensor))
    return tensor.T
