"""Compiles one program of a model for a GPU, and counts its work."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from robust_vit_jax.models.classifier import Classifier
from robust_vit_jax.planning.counts import Traffic, count_traffic
from robust_vit_jax.planning.gpus import Gpu
from robust_vit_jax.planning.stand_in import (
    STAND_IN_OPTIONS,
    compiles_cudnn_attention,
    with_stand_in,
)
from robust_vit_jax.runtime.devices import compiler_options
from robust_vit_jax.runtime.flops import count_flops
from robust_vit_jax.runtime.memory import needed_bytes


@dataclasses.dataclass(frozen=True)
class ProgramCost:
    """The cost of one run of a program on each device, and the compiled program as text.

    `memory` is in bytes, of which `resident` stay allocated between runs. Of the `flops`, those
    that use tensor cores take `bfloat16_flops` there, and the rest are `float32_flops`.
    """

    memory: int
    resident: int
    flops: float
    bfloat16_flops: float
    float32_flops: float
    traffic: Traffic
    program: str

    def seconds(self, gpu: Gpu) -> tuple[float, float]:
        """Returns the time as bounded by the FLOPs, and as bounded by the memory traffic."""
        by_flops = self.bfloat16_flops / gpu.bfloat16_peak + self.float32_flops / gpu.float32_peak
        return by_flops, self.traffic.bytes / gpu.bandwidth


def program_cost(
    trace: Callable[[Classifier], jax.stages.Traced], model: Classifier, mesh: Mesh
) -> ProgramCost:
    traced, options = trace(model), compiler_options(mesh)
    weights = (lambda _: 1, _bfloat16_products, lambda equation: not _bfloat16_products(equation))
    flops, fast, slow = (count_flops(traced, weight) / mesh.size for weight in weights)
    if model.network.arithmetic.fused_attention and not compiles_cudnn_attention(mesh):
        traced = trace(model.replace(network=with_stand_in(model.network, mesh)))
        options |= STAND_IN_OPTIONS
    compiled = traced.lower().compile(options)
    analysis: Any = compiled.memory_analysis()
    text, resident = str(compiled.as_text()), analysis.argument_size_in_bytes
    traffic = count_traffic(text)
    return ProgramCost(needed_bytes(compiled), resident, flops, fast, slow, traffic, text)


def _bfloat16_products(equation: Any) -> int:
    """Returns how many products of bfloat16 a matmul, convolution or attention is made of."""
    if equation.params.get("precision") == jax.lax.DotAlgorithmPreset.BF16_BF16_F32_X3:
        return 3
    return int(equation.invars[0].aval.dtype == jnp.bfloat16)
