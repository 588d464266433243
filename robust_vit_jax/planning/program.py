"""Compiles one program of a model for a GPU, and counts its work."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh

from robust_vit_jax.attacks.protocol import PRECISIONS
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

    `memory` is in bytes, of which `resident` stay allocated between runs. `flops_in` has the FLOPs
    of each precision.
    """

    memory: int
    resident: int
    flops_in: dict[str, float]
    traffic: Traffic
    program: str

    @property
    def flops(self) -> float:
        return sum(self.flops_in.values())

    def seconds(self, gpu: Gpu) -> tuple[float, float]:
        """Returns the time as bounded by the FLOPs, and as bounded by the memory traffic."""
        by_flops = sum(flops / gpu.peak(name) for name, flops in self.flops_in.items())
        return by_flops, self.traffic.bytes / gpu.bandwidth


def program_cost(
    trace: Callable[[Classifier], jax.stages.Traced], model: Classifier, mesh: Mesh
) -> ProgramCost:
    traced, options = trace(model), compiler_options(mesh)
    flops = {
        name: count_flops(traced, functools.partial(_computes_in, name)) / mesh.size
        for name in PRECISIONS
    }
    if model.network.arithmetic.fused_attention and not compiles_cudnn_attention(mesh):
        traced = trace(model.replace(network=with_stand_in(model.network, mesh)))
        options |= STAND_IN_OPTIONS
    compiled = traced.lower().compile(options)
    analysis: Any = compiled.memory_analysis()
    text, resident = str(compiled.as_text()), analysis.argument_size_in_bytes
    traffic = count_traffic(text)
    return ProgramCost(needed_bytes(compiled), resident, flops, traffic, text)


def _computes_in(precision: str, equation: Any) -> bool:
    """Checks whether a matmul, convolution or attention has that precision on a GPU."""
    if (operands := str(equation.invars[0].aval.dtype)) in ("float16", "bfloat16"):
        return precision == operands
    exact = jax.lax.Precision.HIGHEST in (equation.params.get("precision") or ())
    return precision == ("float32" if exact else "tensorfloat32")
