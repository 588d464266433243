"""Fits pretrained tensors to a network.

Each tensor is loaded unchanged, or is resized, dropped or initialised afresh for a logged reason.
"""

import collections
import dataclasses
import math
import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from flax import traverse_util

from robust_vit_jax.errors import UserError
from robust_vit_jax.models.catalog import FAMILIES
from robust_vit_jax.models.conv_stem import CONV_STEM
from robust_vit_jax.models.family import Pretrained, Tensors, is_square, unsupported
from robust_vit_jax.models.network import Network, Transformer, initialize
from robust_vit_jax.weights import names, resizing

_UNUSED = {
    r"\.num_batches_tracked$": "BatchNorm's counters, which its averages do not use",
    r"\.(relative_position_index|attn_mask|position_ids)$": "indices and masks, which sizes imply",
    r"^pooler\.": "the pooler, which no classifier reads",
    r"^(head\.)?pre_logits\.": "the pre-logits layer, which goes with the old head",
    r"^mask_token$": "the mask token, which only pre-training uses",
    r"^(text_model|(text|visual)_projection|logit_scale)\b": "what CLIP needs only for text",
    r"^unread_norm\.": "the last LayerNorm, which this classifier does not read",
    r"^(sub_block1|model_preact_hl\d)\.": "layers that the network holds but never calls",
}
_PATCH_KERNEL = "patch_embed.proj.weight"


@dataclasses.dataclass
class Changes:
    """The tensors that were resized (`adapted`) or initialised afresh (`new`), by reason.

    `account` has the lines for the log, which cover every tensor. `rows` has, for each class, the
    row of the old head that it got, or None.
    """

    adapted: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    new: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    account: list[str] = dataclasses.field(default_factory=list)
    rows: Sequence[int | None] = ()


def fit_weights(
    pretrained: Pretrained,
    network: Network,
    *,
    keep_head: bool,
    key: jax.Array,
    rows: Sequence[int | None] | None = None,
) -> tuple[dict[str, Any], Changes]:
    """Returns the network's variables from a checkpoint, and what had to change in them.

    `key` initialises a new head or stem. In place of `keep_head`, `rows` may give for each
    class the row of the old head to copy, or None for a new row.
    """
    tensors, links, changes = dict(pretrained.tensors), names.links(network), Changes()
    shapes = {name: names.timm_shape(parts) for name, parts in links.items()}
    notes = _drop_unused(tensors)

    head = FAMILIES[network.family].head
    heads = [name for name in shapes if name.startswith((f"{head}.", "head_"))]
    copied = {new: old for new, old in enumerate(rows or ()) if old is not None}
    if (keep_head or copied) and "head_dist.bias" in shapes and "head_dist.bias" not in tensors:
        notes |= _spread_over_two_heads(tensors)
    if copied:
        tensors |= _with_rows(tensors, network, {name: links[name] for name in heads}, copied, key)
    elif not keep_head:
        changes.new[f"Head: new, for {network.num_classes} classes"] = heads
    stem = "conv1.weight"
    if stem in shapes and stem in tensors and tensors[stem].shape[2:] != shapes[stem][2:]:
        size = shapes[stem][2]
        changes.new[f"Stem: a new {size}×{size} convolution replaces the old one"] = [stem]
    for prefix in ("patch_embed.proj.", "stem."):
        ours, theirs = ([n for n in group if n.startswith(prefix)] for group in (shapes, tensors))
        if ours and (f"{prefix}stem.0.weight" in ours) != (f"{prefix}stem.0.weight" in theirs):
            for name in theirs:
                del tensors[name]
            changes.new["Stem: a new one replaces that of another kind"] = ours
    new = {name: links[name] for group in changes.new.values() for name in group}
    tensors |= _initial_tensors(network, new, key)
    if copied:
        fresh = network.num_classes - len(copied)
        reason = f"Head: kept the rows of {len(copied)} classes, with new rows for {fresh}"
        (changes.new if fresh else notes)[reason] = heads

    for name, shape in shapes.items():
        if name not in tensors:
            raise unsupported(f"{pretrained.title} has no tensor {name}, which the model needs")
        if tensors[name].shape != shape:
            tensors[name] = _adapt(name, pretrained, shape, network, changes)
        if tensors[name].shape != shape:
            found = pretrained.tensors[name].shape
            raise unsupported(f"{name} in {pretrained.title} has shape {found}, not {shape}")
    if extra := tensors.keys() - shapes.keys():
        raise unsupported(
            f"{pretrained.title} has {len(extra)} tensors that the model has no place for, such "
            f"as {min(extra)}"
        )

    notes = {**changes.adapted, **changes.new, **notes}
    unchanged = len(shapes.keys() - {name for group in notes.values() for name in group})
    changes.account = [f"Weights: {unchanged} tensors loaded as they are from {pretrained.source}."]
    if keep_head:
        changes.account.append(f"Head: kept, with its {network.num_classes} classes.")
    for reason, group in notes.items():
        listed = group if len(group) <= 2 else [f"{group[0]} and {len(group) - 1} more"]
        changes.account.append(f"{reason} ({', '.join(listed)}).")
    return jax.device_put(names.from_timm(network, tensors)), changes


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


def _with_rows(
    tensors: Tensors,
    network: Network,
    links: dict[str, list[names.Link]],
    copied: dict[int, int],
    key: jax.Array,
) -> Tensors:
    """Returns new heads, in which each row that `copied` lists is a row of the old ones."""
    heads = _initial_tensors(network, links, key)
    for name, head in heads.items():
        if name not in tensors or tensors[name].shape[1:] != head.shape[1:]:
            raise UserError(f"The weights' {name} does not fit the model. Set model.new_head=true.")
        head[list(copied)] = tensors[name][list(copied.values())]
    return heads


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
    name: str, pretrained: Pretrained, shape: tuple[int, ...], network: Network, changes: Changes
) -> np.ndarray:
    """Returns the tensor resized to `shape`, or unchanged if there is no sound way to resize it."""
    tensor = pretrained.tensors[name]
    old, first_conv = tensor.shape, FAMILIES[network.family].first_conv
    if name == _PATCH_KERNEL:
        tensor = resizing.fit_patch_kernel(resizing.fit_channels(tensor, shape[1]), shape[2])
        reason = f"Patch kernel: resized from {old[1:]} to {shape[1:]}"
    elif name in (f"{first_conv}.weight", f"{CONV_STEM}.0.weight", "stem.stem.0.weight"):
        tensor = resizing.fit_channels(tensor, shape[1])
        reason = f"Stem: summed from {old[1:]} to {shape[1:]}"
    elif name == "pos_embed":
        assert isinstance(network, Transformer)
        kept, method = shape[1] - network.grid**2, resizing.position_filter(pretrained)
        tensor = resizing.fit_positions(tensor, network.grid, kept, method)
        before, after = (f"{side}×{side}" for side in (math.isqrt(old[1] - kept), network.grid))
        reason = f"Positions: resized from {before} to {after} patches, {method}"
    elif name.endswith("position_bias_table") and is_square(old[0]):
        tensor = resizing.fit_position_table(tensor, math.isqrt(shape[0]))
        was, now = ((math.isqrt(rows) + 1) // 2 for rows in (old[0], shape[0]))
        reason = f"Relative-position tables: resized from a window of {was} to one of {now}"
    else:
        return tensor
    changes.adapted.setdefault(reason, []).append(name)
    return tensor
