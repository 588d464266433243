"""Runs the matrix products and convolutions of any JAX function on tensor cores."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxpr_as_fun

T = TypeVar("T")
# These take a program for one device's part of the arrays, which cannot be traced from outside.
_OPAQUE = ("shard_map", "pallas_call")


def in_bfloat16(function: Callable[[], T]) -> T:
    """Computes `function()`, with the float32 operands of its products rounded to bfloat16.

    Sums and all else stay in float32, and so does a product that asks for a higher precision
    itself. The function should take its own gradients, so that the backward pass is rounded too.
    """
    with jax.default_matmul_precision("bfloat16"):
        program, shapes = jax.make_jaxpr(function, return_shape=True)()
    return _run(_rewritten(_rounded, program), shapes)


def in_split_bfloat16(function: Callable[[], T]) -> T:
    """Computes `function()`, with each float32 matmul as three of bfloat16.

    Each operand is split into a rounded part and the remainder, which keeps 16 of its 24 bits.
    Convolutions stay as they are.
    """
    program, shapes = jax.make_jaxpr(function, return_shape=True)()
    return _run(_rewritten(_split, program), shapes)


def _run(program: ClosedJaxpr, shapes: Any) -> Any:
    return jax.tree.unflatten(jax.tree.structure(shapes), jaxpr_as_fun(program)())


def _rewritten(rewrite: Callable[[JaxprEqn], JaxprEqn], value: Any) -> Any:
    """Rewrites each float32 product in a program, or in the programs among its parameters."""
    inner = functools.partial(_rewritten, rewrite)
    if isinstance(value, Jaxpr):  # This comes first, as a newer JAX makes the two classes one.
        return value.replace(eqns=list(map(inner, value.eqns)))
    if isinstance(value, ClosedJaxpr):
        return value.replace(jaxpr=inner(value.jaxpr))
    if not isinstance(value, JaxprEqn):
        return tuple(map(inner, value)) if type(value) is tuple else value
    if value.primitive.name in ("dot_general", "conv_general_dilated"):
        operands: list[Any] = [variable.aval for variable in value.invars]
        return rewrite(value) if all(x.dtype == jnp.float32 for x in operands) else value
    if value.primitive.name in _OPAQUE:
        return value
    return value.replace(params={name: inner(param) for name, param in value.params.items()})


def _split(equation: JaxprEqn) -> JaxprEqn:
    if equation.primitive.name != "dot_general":
        return equation
    algorithm = jax.lax.DotAlgorithmPreset.BF16_BF16_F32_X3
    return equation.replace(params={**equation.params, "precision": algorithm})


def _rounded(equation: JaxprEqn) -> JaxprEqn:
    if equation.params["precision"] not in (None, (jax.lax.Precision.DEFAULT,) * 2):
        return equation
    operands = [variable.aval for variable in equation.invars]
    (call,) = jax.make_jaxpr(jax.jit(functools.partial(_product, equation)))(*operands).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)


def _product(equation: JaxprEqn, *operands: jax.Array) -> jax.Array:
    # A GPU has no convolution from bfloat16 to float32, and would widen the operands again.
    result = jnp.dtype(jnp.float32 if equation.primitive.name == "dot_general" else jnp.bfloat16)
    params = {**equation.params, "preferred_element_type": result}
    product = equation.primitive.bind(*(x.astype(jnp.bfloat16) for x in operands), **params)
    return jnp.asarray(product, equation.outvars[0].aval.dtype)  # type: ignore[attr-defined]
