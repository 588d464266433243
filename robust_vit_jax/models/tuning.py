"""Sets a network's arithmetic for the devices that it runs on, in training and in attacks."""

import dataclasses

from jax.sharding import Mesh

from robust_vit_jax.models.arithmetic import Arithmetic
from robust_vit_jax.models.attention_guard import fused_attention_problem
from robust_vit_jax.models.fused_attention import FusedAttention
from robust_vit_jax.models.network import Network, Transformer
from robust_vit_jax.runtime.console import log
from robust_vit_jax.runtime.devices import fastest_precision, platform_of
from robust_vit_jax.runtime.hosts import gather


def for_devices(network: Network, mesh: Mesh, precision: str, layout: str) -> Network:
    """Returns the network in that precision and layout, with fused attention where it applies."""
    arithmetic = Arithmetic(precision, layout)
    if arithmetic.activations != "float32":
        arithmetic = Arithmetic(precision, layout, _fused_attention(network, mesh, precision))
    return network.clone(arithmetic=arithmetic)


def for_attacks(network: Network, mesh: Mesh, precision: str) -> Network:
    """Returns the network as the attacks of an evaluation run it in that precision."""
    # A CPU takes the accelerator's layout too, so that it shows what an accelerator would. With
    # float32 arrays, that layout would only compile for longer and need a copy of the weights.
    layout = "cpu" if Arithmetic(precision).operands == "float32" else "accelerator"
    return for_devices(network, mesh, precision, layout)


def verified(network: Network, batch_per_device: int, alone: bool = False) -> Network:
    """Checks fused attention. If it fails, warns and uses plain attention.

    Unless this process works `alone`, a failure in any process counts for all.
    """
    fused = network.arithmetic.fused_attention
    if not isinstance(fused, FusedAttention):
        return network
    on_one_device = dataclasses.replace(fused, mesh=None)
    fault = fused_attention_problem(network, on_one_device, batch_per_device)
    faults = [fault] if alone else gather(fault)
    if not any(faults):
        return network
    log.warning(
        "Fused attention is not used on this device, since %s. Plain attention is used instead, "
        "which needs more time and memory.",
        next(filter(None, faults)),
    )
    return network.clone(arithmetic=dataclasses.replace(network.arithmetic, fused_attention=None))


def _fused_attention(network: Network, mesh: Mesh, precision: str) -> FusedAttention | None:
    """Returns the fused attention that suits the network and the devices, if there is one."""
    if not isinstance(network, Transformer):
        return None
    if platform_of(mesh) == "cpu":  # JAX's attention has no float16 there.
        return None if precision == "float16" else FusedAttention("xla", mesh.abstract_mesh)
    head_width = network.width // network.heads
    has_kernel = platform_of(mesh) == "gpu" and fastest_precision(mesh) == "bfloat16"
    if has_kernel and head_width % 8 == 0 and head_width <= 128:
        return FusedAttention("cudnn", mesh.abstract_mesh)
    return None
