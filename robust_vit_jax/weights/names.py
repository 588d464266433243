"""Converts between a network's variables and timm's state dict, in both directions."""

import collections
import re
from typing import Any, NamedTuple

import numpy as np
from flax import traverse_util

from robust_vit_jax.models.catalog import FAMILIES
from robust_vit_jax.models.family import Rules, Tensors
from robust_vit_jax.models.network import STACKED, Network, Transformer, variable_shapes

_Shape = tuple[int, ...]
_FUSED = ("query", "key", "value")  # timm joins them in this order.
_SHARED: Rules = (
    (r"^embed/", "patch_embed/proj/"),
    (r"^class_token", "cls_token"),
    (r"^positions", "pos_embed"),
    (r"attention/(query|key|value)", "attention/qkv"),
    (r"attention/out", "attention/proj"),
    (r"attention/", "attn/"),
    (r"/(kernel|scale)$", "/weight"),
    (r"/", "."),
)


class Link(NamedTuple):
    """How one of the network's arrays, or one block of a stacked array, maps to timm's layout.

    Attributes:
        path: the array's path in the variables.
        block: the block's index in a stacked array, or () for the whole array.
        view: the shape to which it is reshaped first.
        axes: the permutation by which it is then transposed.
    """

    path: tuple[str, ...]
    block: int | tuple[()]
    view: tuple[int, ...]
    axes: tuple[int, ...]


def rename(name: str, rules: Rules) -> str:
    """Applies each of the substitutions to a name, in order."""
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name


def links(network: Network) -> dict[str, list[Link]]:
    """Returns, for each of timm's tensors, the arrays that it joins along its first axis."""
    rules = (*FAMILIES[network.family].name_rules(network), *_SHARED)
    found = collections.defaultdict(list)
    shapes = traverse_util.flatten_dict(variable_shapes(network))
    for path in sorted(shapes, key=lambda p: _FUSED.index(p[-2]) if p[-2] in _FUSED else 0):
        (_, scope, *rest), shape = path, shapes[path].shape
        if STACKED.fullmatch(scope):
            for block in range(shape[0]):
                link = Link(path, block, *_layout(network, path, shape[1:]))
                found[rename("/".join([scope, str(block), *rest]), rules)].append(link)
        else:
            link = Link(path, (), *_layout(network, path, shape))
            found[rename("/".join([scope, *rest]), rules)].append(link)
    return dict(found)


def timm_shape(parts: list[Link]) -> tuple[int, ...]:
    """Returns the shape of the timm tensor that joins those arrays."""
    first, *rest = (parts[0].view[axis] for axis in parts[0].axes)
    return len(parts) * first, *rest


def to_timm(network: Network, variables: Any) -> Tensors:
    """Returns a network's variables as timm's state dict."""
    arrays = {path: np.asarray(x) for path, x in traverse_util.flatten_dict(variables).items()}
    return {name: join(parts, arrays) for name, parts in links(network).items()}


def join(parts: list[Link], arrays: dict[tuple[str, ...], np.ndarray]) -> np.ndarray:
    """Builds one of timm's tensors from the arrays that its links name."""
    pieces = [
        arrays[path][block].reshape(view).transpose(axes) for path, block, view, axes in parts
    ]
    # safetensors would save the bytes of a transposed array in the wrong order.
    return np.ascontiguousarray(np.concatenate(pieces))


def from_timm(network: Network, tensors: Tensors) -> dict[str, Any]:
    """Returns timm's state dict as a network's variables. It is the inverse of `to_timm`."""
    shapes = traverse_util.flatten_dict(variable_shapes(network))
    arrays = {path: np.empty(leaf.shape, np.float32) for path, leaf in shapes.items()}
    for name, parts in links(network).items():
        for link, piece in zip(parts, np.split(tensors[name], len(parts)), strict=True):
            target = arrays[link.path][link.block]
            target[...] = piece.transpose(np.argsort(link.axes)).reshape(target.shape)
    return {"batch_stats": {}, **traverse_util.unflatten_dict(arrays)}


def _layout(network: Network, path: tuple[str, ...], shape: _Shape) -> tuple[_Shape, _Shape]:
    """Returns the `view` and the `axes` of the link for an array of that path and shape."""
    if path[-2:] == ("embed", "kernel") and isinstance(network, Transformer):
        side = 1 if getattr(network, "stem", "") == "conv" else network.patch_size
        shape = (side, side, shape[0] // side**2, network.width)
    if path[-1] in ("kernel", "position_weights"):
        return shape, (3, 2, 0, 1) if len(shape) == 4 else (1, 0)
    if path[-1] == "positions" or path[-1].endswith("_token"):
        shape = (1, 1, *shape)[-3:]
    return shape, tuple(range(len(shape)))
