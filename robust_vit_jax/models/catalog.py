"""The list of model families, and the conversion of a network to and from plain values."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

from robust_vit_jax.errors import UserError, unknown
from robust_vit_jax.models import convit, convnext, preact_resnet, resnet, swin, vit_family
from robust_vit_jax.models.custom import CUSTOM, Custom, custom_fields, custom_from_fields
from robust_vit_jax.models.family import Family
from robust_vit_jax.models.network import Network

AUTO = "auto"  # As a model's name, this stands for the architecture of the pretrained weights.
_RECORDS = (
    vit_family.FAMILY,
    convit.FAMILY,
    swin.FAMILY,
    convnext.FAMILY,
    resnet.FAMILY,
    preact_resnet.FAMILY,
)
_NOT_STORED = ("parent", "name", "arithmetic", "remat", "frozen")


def index_families(records: Iterable[Family]) -> tuple[dict[str, Family], dict[str, Network]]:
    """Returns the records by family name, and the networks by model name.

    It refuses a network that lacks a piece, or that takes the name of another.
    """
    families: dict[str, Family] = {}
    networks: dict[str, Network] = {}
    for record in records:
        for name, network in record.networks.items():
            family = getattr(type(network), "family", "")
            if not family or families.setdefault(family, record) is not record or name in networks:
                raise TypeError(f"{name} needs a `family` and a model name that no other one has.")
            # Each of these raises if the class does not define it.
            _ = network.num_blocks, network.tokens, network.body
            networks[name] = network
    return families, networks


FAMILIES, NETWORKS = index_families(_RECORDS)


def family_with(tensors: Mapping[str, Any]) -> Family | None:
    """Returns the family whose markers are among tensors in timm's layout, if any."""
    matches = [family for family in FAMILIES.values() if tensors.keys() >= set(family.markers)]
    return max(matches, key=lambda family: len(family.markers), default=None)


def all_choices(field: str) -> tuple[str, ...]:
    """Returns the words that any family takes for a field such as `stem`."""
    words = (word for family in FAMILIES.values() for word in family.choices.get(field, ()))
    return tuple(dict.fromkeys(words))


def make_network(name: str, **sizes: Any) -> Network:
    """Returns the named network, with each of `sizes` that is not None replacing its default."""
    if name not in NETWORKS:
        raise unknown("model name", name, NETWORKS)
    return with_sizes(name, NETWORKS[name], sizes)


def with_sizes(name: str, network: Network, sizes: Mapping[str, Any]) -> Network:
    """Returns the network with each of `sizes` that is not None, after checking them."""
    given = {size: value for size, value in sizes.items() if value is not None}
    family = FAMILIES[network.family]
    for size in given.keys() - all_fields(network):
        similar = {"depth": "stages", "stages": "depth"}.get(size, "")
        cure = f"Set {similar} instead" if hasattr(network, similar) else "Leave it out"
        raise UserError(f"{name} has no {size}. {cure}.")
    for size, value in given.items():
        if size not in family.choices:
            given[size] = _checked(size, value)
        elif value not in family.choices[size]:
            raise unknown(f"{size} for a {family.title}", str(value), family.choices[size])
    network = network.clone(**given)
    if network.side < network.image_size:
        raise UserError(
            f"enlarged_size={network.side} is less than the image size {network.image_size}. "
            "Raise it, or leave it out."
        )
    network.check_sizes()
    return network


def all_fields(network: Network) -> dict[str, Any]:
    """Returns the fields that decide which function a network computes."""
    names = (field.name for field in dataclasses.fields(network))
    return {name: getattr(network, name) for name in names if name not in _NOT_STORED}


def network_fields(network: Network) -> dict[str, Any]:
    """Returns the values that `network_from_fields` needs, besides the family, to rebuild it."""
    if isinstance(network, Custom):
        return custom_fields(network)
    fields = all_fields(network)
    for field in dataclasses.fields(network):
        if field.metadata.get("optional") and fields[field.name] == field.default:
            del fields[field.name]
    return fields


def network_from_fields(family: str, fields: Mapping[str, Any], module: Any = None) -> Network:
    """Rebuilds a network from its stored fields. A custom network needs the user's `module`."""
    if family == CUSTOM:
        return custom_from_fields(fields, module)
    if module is not None:
        raise UserError("This model is built in, so it needs no Flax module. Leave out module.")
    if family not in FAMILIES:
        raise UserError(f"This release has no model family {family!r}. Upgrade robust_vit_jax.")
    # JSON has turned tuples into lists, which would make the network unhashable.
    values: Any = {name: tuple(v) if isinstance(v, list) else v for name, v in fields.items()}
    return type(next(iter(FAMILIES[family].networks.values())))(**values)


def _checked(size: str, value: Any) -> Any:
    """Checks the value of one size, and returns it in the type of the network's field."""
    if size == "stages":
        if isinstance(value, str | Real) or not len(value):
            raise UserError(f"stages is {value!r}. Give each stage's blocks, as in (2, 2, 6, 2).")
        return tuple(_checked("number of blocks in a stage", blocks) for blocks in value)
    cast, kind = (float, "number") if size in ("mlp_ratio", "norm_eps") else (int, "whole number")
    if isinstance(value, str) or not (0 < value < math.inf and cast(value) == value):
        raise UserError(f"The model's {size} is {value!r}. Give a positive {kind}.")
    return cast(value)
