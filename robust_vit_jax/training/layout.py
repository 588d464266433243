"""Chooses the layout, the precision and the attention that a model is trained with."""

import dataclasses

from jax.sharding import Mesh
from ml_collections import ConfigDict

from robust_vit_jax.classifier import Classifier
from robust_vit_jax.console import log
from robust_vit_jax.devices import fastest_precision, platform_of
from robust_vit_jax.hosts import gather
from robust_vit_jax.models.arithmetic import Arithmetic
from robust_vit_jax.models.attention_guard import attention_fault
from robust_vit_jax.models.custom import CUSTOM
from robust_vit_jax.models.fused_attention import FusedAttention
from robust_vit_jax.models.network import Network, Transformer


def chosen_layout(config: ConfigDict, mesh: Mesh) -> str:
    if config.layout != "auto":
        return str(config.layout)
    return "cpu" if platform_of(mesh) == "cpu" else "accelerator"


def chosen_precision(config: ConfigDict, mesh: Mesh) -> str:
    if config.model.name == CUSTOM:
        return "float32"
    if config.precision != "auto":
        return str(config.precision)
    # A CPU is given that layout to do as an accelerator would, however slowly.
    if platform_of(mesh) == "cpu" and config.layout == "accelerator":
        return "bfloat16"
    return fastest_precision()


def for_training(model: Classifier, config: ConfigDict, mesh: Mesh) -> Classifier:
    """The model as the step on those devices runs it. They need not exist."""
    arithmetic = Arithmetic(chosen_precision(config, mesh), chosen_layout(config, mesh))
    if arithmetic.activations == "bfloat16":
        fused = _fused_attention(model.network, mesh)
        arithmetic = dataclasses.replace(arithmetic, fused_attention=fused)
    return model.replace(network=model.network.clone(arithmetic=arithmetic, remat=config.remat))


def guarded(model: Classifier, config: ConfigDict, mesh: Mesh) -> Classifier:
    """Without its fused attention, and with a warning, unless that works in every process."""
    network, fused = model.network, model.network.arithmetic.fused_attention
    if not isinstance(fused, FusedAttention):
        return model
    on_one_device = dataclasses.replace(fused, mesh=None)
    part = config.batch_size // config.accumulation // mesh.size
    fault = next(filter(None, gather(attention_fault(network, on_one_device, part))), None)
    if fault is None:
        return model
    log.warning(
        "Fused attention is not used on this device, since %s. The plain attention takes its "
        "place, which needs more time and memory.",
        fault,
    )
    plain = dataclasses.replace(network.arithmetic, fused_attention=None)
    return model.replace(network=network.clone(arithmetic=plain))


def _fused_attention(network: Network, mesh: Mesh) -> FusedAttention | None:
    if not isinstance(network, Transformer):
        return None
    if platform_of(mesh) == "cpu":
        return FusedAttention("xla", mesh.abstract_mesh)
    head_width = network.width // network.heads
    if platform_of(mesh) == "gpu" and head_width % 8 == 0 and head_width <= 128:
        return FusedAttention("cudnn", mesh.abstract_mesh)
    return None
