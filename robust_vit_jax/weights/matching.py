"""Matches a checkpoint's fields with a named network, or under `auto` finds the name."""

import math
from typing import Any

import numpy as np

from robust_vit_jax.errors import UserError
from robust_vit_jax.models.catalog import AUTO, FAMILIES, NETWORKS, all_fields, with_sizes
from robust_vit_jax.models.family import Family, Pretrained, Sizes, Untold, unsupported
from robust_vit_jax.models.network import Network, Transformer
from robust_vit_jax.runtime.console import log
from robust_vit_jax.weights.architecture import family_of
from robust_vit_jax.weights.read import EXPORT_SECTION

# Weights can be fitted to other values of these fields, so the checkpoint's are only defaults.
FITTED = (
    *("num_classes", "image_size", "enlarged_size"),
    *("patch_size", "channels", "window_size", "stem"),
)
# Narrower ViTs of one size come with different heads: MoCo's ViT-S has 12, and DeiT's 6.
_SETTLED_WIDTH = 768


def matching_network(
    name: str, given: Sizes, weights: Pretrained, found: Sizes
) -> tuple[str, Network, dict[str, Untold]]:
    """Returns the model's name, its network, and any field that the user has yet to give.

    `given` holds the user's fields, and `found` the checkpoint's.
    """
    is_auto = name == AUTO
    name, network = _identify(weights, found) if is_auto else (name, NETWORKS[name])
    untold: dict[str, Untold] = {}
    if is_auto and not isinstance(network, Transformer):  # A config may have a patch size.
        given = {field: value for field, value in given.items() if field != "patch_size"}
    name_tells = not (is_auto or name == "vit" or "width" in given)
    lacks_heads = isinstance(network, Transformer) and "heads" not in {**found, **given}
    if lacks_heads and not name_tells:
        network, untold = _with_heads(network, name if is_auto and name != "vit" else "", weights)
    name = name or network.generic_name
    return name, _reconciled(name, network, given, weights, found), untold


def _with_heads(network: Any, name: str, weights: Pretrained) -> tuple[Network, dict[str, Untold]]:
    """Returns the network with the heads of the published `name`, or else a question for them."""
    if name and (network.width >= _SETTLED_WIDTH or weights.layout == "dinov2"):
        log.info("Heads: %d, as in every published %s.", network.heads, name)
        return network, {}
    usual = f", which is {network.heads} in a published {name}" if name else ""
    question = Untold("how many attention heads it has", f"their number{usual}")
    return network.clone(heads=1), {"heads": question}  # One head stands in until the answer.


def _differences(network: Network, found: Sizes) -> list[str]:
    """Returns the fields in which the network differs from a checkpoint, and cannot adopt it."""

    def differs(field: str) -> bool:
        values = found[field], getattr(network, field)
        if field == "mlp_ratio":  # Several ratios round to the same hidden width.
            return len({math.floor(ratio * found["width"]) for ratio in values}) > 1
        return not np.array_equal(*values)

    free = FITTED + FAMILIES[network.family].adopted_fields
    return [field for field in found if field not in free and differs(field)]


def _matches(family: Family, found: Sizes) -> list[str]:
    """Returns the names of the family's networks that a checkpoint's fields agree with."""
    return [name for name, named in family.networks.items() if not _differences(named, found)]


def _identify(weights: Pretrained, found: Sizes) -> tuple[str, Network]:
    """Returns the network that a checkpoint's fields describe, after its name if it has one."""
    family = family_of(weights)
    stated = str(weights.config.get("architecture") or weights.config.get("model_type"))

    def distance(name: str) -> tuple[int, bool]:
        fields = all_fields(family.networks[name]).items()
        return sum(found.get(f, v) != v for f, v in fields), not stated.startswith(name[:4])

    name = min(_matches(family, found), key=distance, default="")
    fields = {field: value for field, value in found.items() if field not in FITTED}
    network = family.networks[name or next(iter(family.networks))].clone(**fields)
    if 0 in found.get("stages", ()):
        raise unsupported(f"{weights.title} resembles a {family.title}, but has other stages")
    if EXPORT_SECTION in weights.config:
        name = weights.config[EXPORT_SECTION]["model"]["name"]
    return name, network


def _reconciled(
    name: str, base: Network, given: Sizes, weights: Pretrained, found: Sizes
) -> Network:
    """Returns `base` with the checkpoint's fields and then the user's, if the two can agree."""
    family, wanted = family_of(weights), FAMILIES[base.family]
    cure = f"As the model, choose {' or '.join([*_matches(family, found), AUTO])}"
    if wanted is not family:
        raise UserError(
            f"{weights.source} is a {family.title}, but {name} is a {wanted.title}. {cure}."
        )
    requested = with_sizes(name, base, {f: given[f] for f in given if f not in FITTED})
    for field in _differences(requested, found):
        raise UserError(
            f"{weights.source} has {field} {found[field]}, but {name} has {field} "
            f"{getattr(requested, field)}. {f'Leave out {field}' if field in given else cure}."
        )
    adopted = {field: found[field] for field in family.adopted_fields if field in found}
    defaults: dict[str, Any] = {field: found.get(field) for field in FITTED}
    if (defaults["enlarged_size"] or 0) <= given.get("image_size", 0):
        defaults["enlarged_size"] = None
    return with_sizes(name, base.clone(**adopted), defaults | given)
