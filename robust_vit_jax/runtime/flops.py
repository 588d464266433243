"""Counts the FLOPs of a traced function."""

import math
from typing import Any

import jax
from jax.interpreters.partial_eval import dce_jaxpr


def count_flops(traced: jax.stages.Traced) -> float:
    """Returns the FLOPs of a function's matmuls, convolutions and attention, over all devices.

    A loop of unknown length counts once, and a conditional counts as its cheapest branch.
    """
    jaxpr = traced.jaxpr.jaxpr
    used, _ = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    return _jaxpr_flops(used)


def _jaxpr_flops(jaxpr: Any) -> float:
    return sum(map(_equation_flops, jaxpr.eqns))


def _equation_flops(equation: Any) -> float:
    name, params = equation.primitive.name, equation.params
    inputs = [variable.aval for variable in equation.invars]
    if name == "dot_general":
        (summed, _), _ = params["dimension_numbers"]
        terms = math.prod(inputs[0].shape[axis] for axis in summed)
        return float(2 * terms * equation.outvars[0].aval.size)
    if name == "conv_general_dilated":
        kernel, features = inputs[1], params["dimension_numbers"].rhs_spec[0]
        # The gradient of a strided convolution spreads its input out with zeros, at no cost.
        terms = kernel.size / kernel.shape[features] / math.prod(params["lhs_dilation"])
        return float(2 * terms * equation.outvars[0].aval.size)
    if name.startswith("dot_product_attention"):
        products = 4 if "bwd" in name else 2
        return float(2 * products * inputs[0].size * inputs[1].shape[1])
    values = [*params.values(), *params.get("branches", ())]
    inner = [_jaxpr_flops(value) for value in values if hasattr(value, "eqns")]
    if name == "cond":
        return min(inner)
    repeats = params["mesh"].size if name == "shard_map" else params.get("length", 1)
    return float(repeats * sum(inner))
