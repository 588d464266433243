"""The list of model families, and the conversion of a network to and from plain values."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

from robust_vit_jax.errors import UserError, unknown
from robust_vit_jax.models import convit, resnet, swin, vit
from robust_vit_jax.models.custom import CUSTOM, Custom, custom_fields, custom_from_fields
from robust_vit_jax.models.family import Family
from robust_vit_jax.models.network import Network

_RECORDS = (vit.FAMILY, convit.FAMILY, swin.FAMILY, resnet.FAMILY)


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
            _ = network.num_blocks, network.tokens  # Each raises if the class does not define it.
            networks[name] = network
    return families, networks


FAMILIES, NETWORKS = index_families(_RECORDS)


def make_network(name: str, **sizes: Any) -> Network:
    """Returns the named network, with each of `sizes` that is not None replacing its default."""
    if name not in NETWORKS:
        raise unknown("model name", name, NETWORKS)
    named = NETWORKS[name]
    given = {size: value for size, value in sizes.items() if value is not None}
    for size in given.keys() - network_fields(named):
        similar = {"depth": "stages", "stages": "depth"}.get(size, "")
        cure = f"Set {similar} instead" if hasattr(named, similar) else "Leave it out"
        raise UserError(f"{name} has no {size}. {cure}.")
    network = named.clone(**{size: _checked(size, value) for size, value in given.items()})
    network.check_sizes()
    return network


def network_fields(network: Network) -> dict[str, Any]:
    """Returns the values that `network_from_fields` needs, besides the family, to rebuild it."""
    if isinstance(network, Custom):
        return custom_fields(network)
    return {
        field.name: getattr(network, field.name)
        for field in dataclasses.fields(network)
        if field.name not in ("parent", "name", "arithmetic", "remat")
    }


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
    if size == "stem":
        return value
    cast, kind = (float, "number") if size == "mlp_ratio" else (int, "whole number")
    if isinstance(value, str) or not (0 < value < math.inf and cast(value) == value):
        raise UserError(f"The model's {size} is {value!r}. Give a positive {kind}.")
    return cast(value)
