"""Fits pretrained tensors to a network.

Each tensor is loaded unchanged, or is resized, dropped or initialised afresh for a logged reason.
"""

import collections
import dataclasses
import math
import re
from typing import Any

import jax
import numpy as np
from flax import traverse_util

from robust_vit_jax.errors import UserError
from robust_vit_jax.models.catalog import FAMILIES
from robust_vit_jax.models.conv_stem import CONV_STEM
from robust_vit_jax.models.family import Pretrained, Tensors
from robust_vit_jax.models.network import Network, Transformer, initialize
from robust_vit_jax.runtime.console import log
from robust_vit_jax.weights import names

_UNUSED = {
    r"\.num_batches_tracked$": "BatchNorm's counters, which its averages do not use",
    r"\.(relative_position_index|attn_mask)$": "indices and masks, which follow from the sizes",
    r"^pooler\.": "the pooler, which no classifier reads",
    r"^pre_logits\.": "the pre-logits layer, which goes with the old head",
}
_PATCH_KERNEL = "patch_embed.proj.weight"


@dataclasses.dataclass
class Changes:
    """The tensors that were resized (`adapted`) or initialised afresh (`new`), by reason."""

    adapted: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    new: dict[str, list[str]] = dataclasses.field(default_factory=dict)


def fit_weights(
    pretrained: Pretrained, network: Network, *, keep_head: bool, key: jax.Array
) -> tuple[dict[str, Any], Changes]:
    """Returns the network's variables from a checkpoint, and what had to change in them.

    `key` initialises a new head or stem.
    """
    tensors, links, changes = dict(pretrained.tensors), names.links(network), Changes()
    shapes = {name: names.timm_shape(parts) for name, parts in links.items()}
    notes = _drop_unused(tensors)

    if not keep_head:
        head = FAMILIES[network.family].head
        heads = [name for name in shapes if name.startswith((f"{head}.", "head_"))]
        changes.new[f"Head: new, for {network.num_classes} classes"] = heads
    elif "head_dist.bias" in shapes and "head_dist.bias" not in tensors:
        notes |= _spread_over_two_heads(tensors)
    stem = "conv1.weight"
    if stem in shapes and stem in tensors and tensors[stem].shape[2:] != shapes[stem][2:]:
        size = shapes[stem][2]
        changes.new[f"Stem: a new {size}×{size} convolution replaces the old one"] = [stem]
    conv_stem = [name for name in shapes if name.startswith(CONV_STEM)]
    if conv_stem and _PATCH_KERNEL in tensors:
        for name in (_PATCH_KERNEL, "patch_embed.proj.bias"):
            tensors.pop(name, None)
        changes.new["Stem: new convolutions replace the patch kernel"] = conv_stem
    new = {name: links[name] for group in changes.new.values() for name in group}
    tensors |= _initial_tensors(network, new, key)

    for name, shape in shapes.items():
        if name not in tensors:
            raise _misfit(f"{pretrained.source} has no tensor {name}")
        if tensors[name].shape != shape:
            tensors[name] = _adapt(name, tensors[name], shape, network, changes)
        if tensors[name].shape != shape:
            found = pretrained.tensors[name].shape
            raise _misfit(f"{name} in {pretrained.source} has shape {found}, not {shape}")
    if extra := tensors.keys() - shapes.keys():
        raise _misfit(
            f"{pretrained.source} has {len(extra)} tensors that the model has no place for, such "
            f"as {min(extra)}"
        )

    notes = {**changes.adapted, **changes.new, **notes}
    unchanged = len(shapes.keys() - {name for group in notes.values() for name in group})
    log.info("Weights: %d tensors loaded as they are from %s.", unchanged, pretrained.source)
    if keep_head:
        log.info("Head: kept, with its %d classes.", network.num_classes)
    for reason, group in notes.items():
        listed = group if len(group) <= 2 else [f"{group[0]} and {len(group) - 1} more"]
        log.info("%s (%s).", reason, ", ".join(listed))
    return jax.device_put(names.from_timm(network, tensors)), changes


def _misfit(cause: str) -> UserError:
    return UserError(f"{cause}. Choose weights made for this model.")


def _drop_unused(tensors: Tensors) -> dict[str, list[str]]:
    """Deletes the tensors that no network reads, and returns their names by reason."""
    dropped = collections.defaultdict(list)
    for pattern, reason in _UNUSED.items():
        for name in [name for name in tensors if re.search(pattern, name)]:
            del tensors[name]
            dropped[f"Dropped {reason}"].append(name)
    return dropped


def _spread_over_two_heads(tensors: Tensors) -> dict[str, list[str]]:
    """Turns one head into two whose average gives the same logits, and returns a note for the log.

    transformers' DeiT may read only its class token, whereas a distilled `ViT` averages two heads.
    """
    for kind in ("weight", "bias"):
        tensors[f"head_dist.{kind}"] = np.zeros_like(tensors[f"head.{kind}"])
        tensors[f"head.{kind}"] = 2 * tensors[f"head.{kind}"]
    reason = "Head: doubled and averaged with a distillation head of zeros, for the same logits"
    return {reason: [name for name in tensors if name.startswith("head")]}


def _initial_tensors(
    network: Network, links: dict[str, list[names.Link]], key: jax.Array
) -> Tensors:
    """Returns random initial values for the tensors in `links`, in timm's layout."""

    def selected(key: jax.Array) -> dict[tuple[str, ...], jax.Array]:
        arrays = traverse_util.flatten_dict(initialize(network, key))
        return {link.path: arrays[link.path] for parts in links.values() for link in parts}

    arrays = jax.device_get(jax.jit(selected)(key)) if links else {}
    return {name: names.join(parts, arrays) for name, parts in links.items()}


def _adapt(
    name: str, tensor: np.ndarray, shape: tuple[int, ...], network: Network, changes: Changes
) -> np.ndarray:
    """Returns the tensor resized to `shape`, or unchanged if there is no sound way to resize it."""
    old = tensor.shape
    if name in (f"{FAMILIES[network.family].first_conv}.weight", f"{CONV_STEM}.0.weight"):
        tensor = fit_patch_kernel(fit_channels(tensor, shape[1]), shape[2])
        part = "Patch kernel" if name == _PATCH_KERNEL else "Stem"
        reason = f"{part}: summed from {old[1:]} to {shape[1:]}"
    elif name == "pos_embed":
        assert isinstance(network, Transformer)
        kept = shape[1] - network.grid**2
        tensor = fit_positions(tensor, network.grid, kept)
        reason = f"Positions: resized from {old[1] - kept} to {network.grid**2} patches"
    elif name.endswith("position_bias_table") and math.isqrt(old[0]) ** 2 == old[0]:
        tensor = fit_position_table(tensor, math.isqrt(shape[0]))
        before, after = ((math.isqrt(rows) + 1) // 2 for rows in (old[0], shape[0]))
        reason = f"Relative-position tables: resized from a window of {before} to one of {after}"
    else:
        return tensor
    changes.adapted.setdefault(reason, []).append(name)
    return tensor


def fit_channels(kernel: np.ndarray, channels: int) -> np.ndarray:
    """Fits kernel[out, in, h, w] to one channel by summing over its input channels.

    A greyscale image then gives what its copy in every channel gave.
    """
    if channels == kernel.shape[1]:
        return kernel
    if channels != 1:
        raise _misfit(f"The weights are for {kernel.shape[1]} channels, not {channels}")
    return np.asarray(kernel.sum(axis=1, keepdims=True))


def fit_patch_kernel(kernel: np.ndarray, patch_size: int) -> np.ndarray:
    """Shrinks kernel[width, channels, patch, patch] to `patch_size` by summing square blocks.

    A small patch then gives what the old kernel gave for that patch with its pixels repeated.
    """
    width, channels, old_size, _ = kernel.shape
    if old_size % patch_size:
        raise UserError(
            f"Weights for patch size {old_size} cannot be fitted to patch size {patch_size}. "
            f"Choose a patch_size that divides {old_size}."
        )
    block = old_size // patch_size
    blocks = kernel.reshape(width, channels, patch_size, block, patch_size, block)
    return np.asarray(blocks.sum(axis=(3, 5)))


def fit_positions(positions: np.ndarray, grid: int, kept: int) -> np.ndarray:
    """Resizes the grid in positions[1, kept + patches, width], and keeps the entries before it."""
    old_grid, width = math.isqrt(positions.shape[1] - kept), positions.shape[2]
    patches = positions[0, kept:].reshape(old_grid, old_grid, width)
    resized = jax.image.resize(patches, (grid, grid, width), "bilinear", antialias=False)
    return np.concatenate([positions[:, :kept], np.asarray(resized).reshape(1, -1, width)], axis=1)


def fit_position_table(table: np.ndarray, span: int) -> np.ndarray:
    """Resizes Swin's relative-position table from [old_span², heads] to [span², heads].

    Each offset between two tokens keeps its bias. A new, longer offset takes the bias of the
    nearest old one.
    """
    old_span = math.isqrt(len(table))
    rows = np.clip(np.arange(span) + (old_span - span) // 2, 0, old_span - 1)
    return table.reshape(old_span, old_span, -1)[rows][:, rows].reshape(span**2, -1)
