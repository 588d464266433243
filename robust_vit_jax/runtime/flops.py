"""Counts the FLOPs of a traced function."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.interpreters.partial_eval import dce_jaxpr

_Weight = Callable[[Any], float]


def count_flops(traced: jax.stages.Traced, weight: _Weight = lambda equation: 1) -> float:
    """Returns the FLOPs of a function's matmuls, convolutions and attention, over all devices.

    A loop of unknown length counts once, and a conditional counts as its cheapest branch, or as an
    accelerator's. Each product's FLOPs are multiplied by the `weight` of its equation.
    """
    jaxpr = traced.jaxpr.jaxpr
    used, _ = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    return _jaxpr_flops(used, weight)


def _jaxpr_flops(jaxpr: Any, weight: _Weight) -> float:
    return sum(_equation_flops(equation, weight) for equation in jaxpr.eqns)


def _equation_flops(equation: Any, weight: _Weight) -> float:
    if own := _product_flops(equation):
        return weight(equation) * own
    name, params = equation.primitive.name, equation.params
    values = [*params.values(), *params.get("branches", ())]
    inner = [_jaxpr_flops(value, weight) for value in values if hasattr(value, "eqns")]
    if name == "cond":  # Among the branches for platforms, the default is the last.
        return inner[-1] if params.get("branches_platforms") else min(inner)
    repeats = params["mesh"].size if name == "shard_map" else params.get("length", 1)
    return float(repeats * sum(inner))


def _product_flops(equation: Any) -> float:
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
    return 0
