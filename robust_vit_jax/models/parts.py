"""The parts of a network, by which fine-tuning freezes weights and decays the learning rate.

In order, the parts are `stem`, `block1`, `block2` and so on, the last `norm`, and `head`. The parts
of a user's module are its top-level layers.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from robust_vit_jax.errors import UserError
from robust_vit_jax.models.custom import Custom
from robust_vit_jax.models.network import STACKED, Network, variable_shapes


def _parts_of(network: Network, scope: str) -> list[str]:
    """Returns the part that a top-level scope belongs to, or that of each block that it stacks."""
    if isinstance(network, Custom):
        return [scope]
    body = network.body
    if scope not in body:
        return ["head" if scope.startswith("head") else "norm" if scope == "norm" else "stem"]
    first = 1 + sum(list(body.values())[: list(body).index(scope)])
    return [f"block{first + index}" for index in range(max(body[scope], 1))]


def _layers(network: Network, params: Any) -> Any:
    """Returns the parameters by top-level scope. A user's module lies one level down."""
    return params["module"] if isinstance(network, Custom) else params


def part_names(network: Network) -> list[str]:
    """Returns the names of a network's parts, from its input to its output."""
    scopes = _layers(network, variable_shapes(network)["params"])
    if isinstance(network, Custom):
        return list(scopes)
    blocks = [f"block{index + 1}" for index in range(sum(network.body.values()))]
    return ["stem", *blocks, *["norm"] * ("norm" in scopes), "head"]


def named_parts(network: Network, names: Sequence[str]) -> tuple[str, ...]:
    """Returns the parts that the names of `optimizer.freeze` stand for, or raises a UserError."""
    if not names:
        return ()
    parts = part_names(network)
    groups = {part: [part] for part in parts}
    offered = ", ".join(parts)
    if not isinstance(network, Custom):
        blocks, stages = [p for p in parts if p.startswith("block")], getattr(network, "stages", ())
        groups |= {"blocks": blocks, "backbone": parts[:-1]}
        for stage, depth in enumerate(stages):
            groups[f"stage{stage + 1}"] = blocks[sum(stages[:stage]) :][:depth]
        for name in names:
            span = re.fullmatch(r"block(\d+)-(\d+)", name)
            if span and 1 <= int(span[1]) <= int(span[2]) <= len(blocks):
                groups[name] = blocks[int(span[1]) - 1 : int(span[2])]
        ranges = [f"block1 to {blocks[-1]}", *[f"stage1 to stage{len(stages)}"] * bool(stages)]
        offered = ", ".join(["stem", *ranges, "blocks", *parts[1 + len(blocks) :], "backbone"])
        offered += f", or a range such as block1-{len(blocks)}"
    for name in names:
        if name not in groups:
            raise UserError(
                f"optimizer.freeze: the model has no part {name!r}. Choose from: {offered}."
            )
    chosen = tuple(part for part in parts if any(part in groups[name] for name in names))
    if len(chosen) == len(parts):
        raise UserError(
            "optimizer.freeze leaves nothing to train. Leave out a part, such as the head."
        )
    return chosen


def is_frozen(network: Network, scope: str) -> bool:
    """Returns whether training leaves that top-level scope as it is, BatchNorm's statistics too."""
    return set(_parts_of(network, scope)) <= set(network.frozen)


def map_by_part(
    network: Network,
    params: Any,
    value_of: Callable[[str], Any],
    function: Callable[[jax.Array, np.ndarray], jax.Array],
) -> Any:
    """Returns `function(array, values)` for each array, where `values` broadcasts against it.

    `values` holds `value_of` the array's part or, for a stacked array, of each block's part.
    """
    custom = isinstance(network, Custom)

    def apply(path: tuple[Any, ...], array: jax.Array) -> jax.Array:
        scope = path[1 if custom else 0].key
        values = np.array([value_of(part) for part in _parts_of(network, scope)])
        stacked = not custom and STACKED.fullmatch(scope)
        return function(array, values.reshape((-1, *[1] * (array.ndim - 1)) if stacked else ()))

    return jax.tree.map_with_path(apply, params)


def without_frozen_gradients(network: Network, params: Any) -> Any:
    """Returns the same parameters, with no gradient to those of the frozen parts."""

    def stopped(array: jax.Array, frozen: np.ndarray) -> jax.Array:
        fixed = jax.lax.stop_gradient(array)
        # Without `where`, the compiler drops the backward pass to this array.
        return fixed if frozen.all() else jnp.where(frozen, fixed, array) if frozen.any() else array

    if not network.frozen:
        return params
    return map_by_part(network, params, lambda part: part in network.frozen, stopped)


def learning_rate_factors(network: Network, layer_decay: float) -> dict[str, float]:
    """Returns each part's factor on the learning rate, which is 0 if the part is frozen.

    The head and the last norm have 1, and each earlier part has `layer_decay` times the factor of
    the next (Bao et al., 2022, arXiv 2106.08254).
    """
    parts = part_names(network)
    decayed = [part for part in parts if part not in ("norm", "head")]
    factors = {part: layer_decay ** (len(decayed) - index) for index, part in enumerate(decayed)}
    return {part: 0.0 if part in network.frozen else factors.get(part, 1.0) for part in parts}
