"""Runs the matrix products and convolutions of any JAX function in bfloat16."""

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
    return jax.tree.unflatten(jax.tree.structure(shapes), jaxpr_as_fun(_rounded(program))())


def _rounded(value: Any) -> Any:
    """Rounds the products in a program, or in the programs among an equation's parameters."""
    if isinstance(value, ClosedJaxpr):
        return value.replace(jaxpr=_rounded(value.jaxpr))
    if isinstance(value, Jaxpr):
        return value.replace(eqns=[_rounded_equation(equation) for equation in value.eqns])
    return tuple(map(_rounded, value)) if type(value) is tuple else value


def _rounded_equation(equation: JaxprEqn) -> JaxprEqn:
    name, params = equation.primitive.name, equation.params
    if name in _OPAQUE:
        return equation
    if name not in ("dot_general", "conv_general_dilated"):
        return equation.replace(params={key: _rounded(value) for key, value in params.items()})
    operands: list[Any] = [variable.aval for variable in equation.invars]
    ordinary = params["precision"] in (None, (jax.lax.Precision.DEFAULT,) * 2)
    if not ordinary or any(operand.dtype != jnp.float32 for operand in operands):
        return equation
    (call,) = jax.make_jaxpr(jax.jit(functools.partial(_product, equation)))(*operands).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)


def _product(equation: JaxprEqn, *operands: jax.Array) -> jax.Array:
    # A GPU has no convolution from bfloat16 to float32, and would widen the operands again.
    result = jnp.dtype(jnp.float32 if equation.primitive.name == "dot_general" else jnp.bfloat16)
    params = {**equation.params, "preferred_element_type": result}
    product = equation.primitive.bind(*(x.astype(jnp.bfloat16) for x in operands), **params)
    return jnp.asarray(product, equation.outvars[0].aval.dtype)  # type: ignore[attr-defined]
