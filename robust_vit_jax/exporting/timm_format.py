"""A model as timm's state dict and config.json."""

import math
from typing import Any

import numpy as np
from flax import traverse_util

from robust_vit_jax.classifier import Classifier, describe_model, variables
from robust_vit_jax.models.convit import ConViT
from robust_vit_jax.models.network import Network, Transformer
from robust_vit_jax.models.resnet import ResNet
from robust_vit_jax.models.swin import Swin
from robust_vit_jax.models.vit import ViT
from robust_vit_jax.weights.architecture import HEADS, TIMM_VIT_EPS
from robust_vit_jax.weights.formats import Tensors
from robust_vit_jax.weights.names import to_timm
from robust_vit_jax.weights.read import EXPORT_SECTION, EXPORT_VERSION


def with_timms_constants(model: Classifier) -> Classifier:
    """The same function, from a ViT with timm's attention scale and no larger an ε than timm's.

    Neither is an argument that timm's config.json can hold, so both move into the weights. The
    scale goes into the queries. LayerNorm with ε on x is LayerNorm with c²·ε on c·x, so all that
    writes to the residual stream is multiplied by c. A smaller ε stays: transformers' 1e-12 would
    take a c of 1,000, which overflows float16.
    """
    network = model.network
    if not isinstance(network, ViT):
        return model
    eps = min(network.norm_eps, TIMM_VIT_EPS)
    writers = ("embed", "class_token", "distillation_token", "positions", "out", "fc2")
    factors = dict.fromkeys(writers, (eps / network.norm_eps) ** 0.5)
    if network.attention_scale:
        factors["query"] = network.attention_scale * (network.width // network.heads) ** 0.5

    def scaled(path: tuple[Any, ...], leaf: Any) -> Any:
        factor = math.prod(factors.get(name, 1) for name in path)
        return leaf if factor == 1 else leaf * factor

    return model.replace(
        params=traverse_util.path_aware_map(scaled, model.params),
        network=network.clone(norm_eps=eps, attention_scale=None),
    )


def state_dict(model: Classifier) -> Tensors:
    tensors = to_timm(model.network, variables(model))
    layers = [name.removesuffix("running_var") for name in tensors if name.endswith("running_var")]
    return tensors | {f"{layer}num_batches_tracked": np.zeros((), np.int64) for layer in layers}


def timm_config(model: Classifier) -> dict[str, Any]:
    network, preprocessing = model.network, model.preprocessing
    size, has_patches = network.image_size, isinstance(network, Transformer)
    resized = preprocessing.resized_size or size
    # timm resizes to ⌊size / crop_pct⌋, which rounding must not take one lower.
    crop = size / (resized if size / (size / resized) >= resized else resized + 1e-6)
    distilled = getattr(network, "distilled", False)
    return {
        "architecture": _architecture(model.name, network),
        "num_classes": network.num_classes,
        "model_args": _arguments(network),
        "pretrained_cfg": {
            "input_size": [network.channels, size, size],
            "fixed_input_size": has_patches,
            "interpolation": preprocessing.interpolation,
            "crop_pct": crop,
            "crop_mode": "squash" if preprocessing.resize == "square" else "center",
            "mean": list(model.mean),
            "std": list(model.std),
            "num_classes": network.num_classes,
            "first_conv": "patch_embed.proj" if has_patches else "conv1",
            "classifier": ["head", "head_dist"] if distilled else HEADS[network.family],
        },
        "label_names": list(model.class_names),
        EXPORT_SECTION: {"format_version": EXPORT_VERSION, **describe_model(model)},
    }


def _architecture(name: str, network: Network) -> str:
    """timm's nearest name. `model_args` overrides its sizes."""
    if isinstance(network, ViT):
        name = name.removesuffix("_legacy") if name != "vit" else "vit_base"
        if network.distilled:
            name = f"{name if name.startswith('deit') else 'deit_base'}_distilled"
        return f"{name}_patch16_224"
    return f"{name}_patch4_window7_224" if isinstance(network, Swin) else name


def _arguments(network: Network) -> dict[str, Any]:
    arguments: dict[str, Any] = {"in_chans": network.channels, "num_classes": network.num_classes}
    if isinstance(network, ResNet):
        widths = [network.width * 2**stage for stage in range(len(network.stages))]
        return {**arguments, "layers": list(network.stages), "channels": widths}
    assert isinstance(network, Transformer)
    arguments |= {
        "img_size": network.image_size,
        "patch_size": network.patch_size,
        "embed_dim": network.width,
        "num_heads": network.heads,
        "mlp_ratio": network.mlp_ratio,
    }
    if isinstance(network, ViT):
        arguments |= {"depth": network.depth, "qkv_bias": network.qkv_bias}
    elif isinstance(network, ConViT):
        arguments |= {"depth": network.depth, "local_up_to_layer": network.depth - 2}
        arguments["embed_dim"] //= network.heads  # This one of timm's counts a head's width.
    elif isinstance(network, Swin):
        heads = [network.heads * 2**stage for stage in range(len(network.stages))]
        arguments |= {"depths": list(network.stages), "window_size": network.window_size}
        arguments["num_heads"] = heads
    return arguments
