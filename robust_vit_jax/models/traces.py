"""Recognises a user's code by the operations that JAX traces from it.

A trace includes the code's constants, defaults, closure and helpers. It leaves out comments, names
and the place where the code was defined.
"""

import hashlib
import importlib.metadata
import re
from collections.abc import Callable, Iterator
from typing import Any, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from robust_vit_jax import __version__
from robust_vit_jax.errors import UserError
from robust_vit_jax.models.custom import Custom, describe_module
from robust_vit_jax.models.naming import digest
from robust_vit_jax.models.network import variable_shapes
from robust_vit_jax.runtime.console import log

_SETTINGS = ("jax_enable_x64", "jax_default_matmul_precision", "jax_default_prng_impl")


class Trace(TypedDict):
    """A hash of the operations, which is comparable only within the same `environment`."""

    operations: str
    environment: str


def trace(function: Callable[..., Any], *arguments: Any) -> Trace:
    lines = "\n".join(_lines(jax.make_jaxpr(function)(*arguments)))
    versions = [importlib.metadata.version(name) for name in ("jax", "flax", "optax")]
    settings = [str(jax.config.values[name]) for name in _SETTINGS]
    devices = jax.default_backend(), jax.device_count(), jax.sharding.get_abstract_mesh().axis_names
    return {
        "operations": hashlib.sha256(lines.encode()).hexdigest(),
        "environment": " ".join([__version__, *versions, *map(str, devices), *settings]),
    }


def module_trace(network: Custom) -> Trace:
    """Traces a user's module in both modes, with its gradient, which it may define itself."""

    def total(images: jax.Array, variables: Any, skip: Any, key: jax.Array) -> Any:
        options: Any = {"train": True, "rngs": {"dropout": key}, "mutable": "batch_stats"}
        logits, updated = network.apply(variables, images, **options)
        return jnp.sum(logits + network.apply(variables, images, skip)), updated

    side = network.image_size
    images = jax.ShapeDtypeStruct((2, side, side, network.channels), jnp.float32)
    skip, key = np.zeros(network.num_blocks, bool), jax.eval_shape(lambda: jax.random.key(0))
    both = jax.value_and_grad(total, argnums=(0, 1), has_aux=True)
    return trace(both, images, variable_shapes(network), skip, key)


def check_same_module(network: Custom, stored: Trace) -> None:
    """Refuses a module that computes another function than the one that was trained."""
    found, title = module_trace(network), describe_module(network.module)
    if found["operations"] == stored["operations"]:
        return
    if found["environment"] == stored["environment"]:
        raise UserError(
            f"{title} has been edited since this run was trained, and computes something else. "
            "Restore its code, or train in another work directory."
        )
    log.warning(
        "The libraries or the devices have changed since %s was trained, so only its layers could "
        "be checked, and not its code.",
        title,
    )


def _lines(value: Any) -> Iterator[str]:
    """Describes a jaxpr, or an operation's parameter, in the same way in every process."""
    if isinstance(value, core.ClosedJaxpr | core.Jaxpr):
        yield from _lines(list(getattr(value, "consts", ())))
        yield from _operations(getattr(value, "jaxpr", value))
    elif isinstance(value, tuple | list):
        yield f"{len(value)} items"
        for item in value:
            yield from _lines(item)
    elif isinstance(value, set | frozenset):
        yield from sorted(map(repr, value))
    elif hasattr(value, "__array__") and not isinstance(value, type):
        is_key = jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
        yield digest([np.asarray(jax.random.key_data(value) if is_key else value)])
    elif isinstance(value, str | int | float | np.dtype):
        yield repr(value)
    elif not (callable(value) or hasattr(value, "call_wrapped")):  # Those say where they are from.
        yield re.sub(r"0x[0-9a-f]+", "", repr(value))


def _operations(jaxpr: Any) -> Iterator[str]:
    numbers = {variable: n for n, variable in enumerate([*jaxpr.constvars, *jaxpr.invars])}

    def operands(variables: Any) -> Iterator[str]:
        for x in variables:
            yield from (
                _lines(np.asarray(x.val)) if isinstance(x, core.Literal) else [f"%{numbers[x]}"]
            )

    for equation in jaxpr.eqns:
        if not equation.outvars:  # It only prints.
            continue
        yield equation.primitive.name
        yield from operands(equation.invars)
        yield from _lines([item for item in sorted(equation.params.items()) if item[0] != "name"])
        for variable in equation.outvars:
            numbers[variable] = len(numbers)
    yield from operands(jaxpr.outvars)
