"""The named sizes, and a network's description in plain values."""

import dataclasses
import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

from robust_vit_jax.errors import UserError, unknown
from robust_vit_jax.models.convit import ConViT
from robust_vit_jax.models.custom import CUSTOM, Custom, custom_fields, custom_from_fields
from robust_vit_jax.models.network import Network
from robust_vit_jax.models.resnet import ResNet
from robust_vit_jax.models.swin import Swin
from robust_vit_jax.models.vit import ViT

NETWORKS: dict[str, Network] = {
    "vit_small": ViT(width=384, depth=12, heads=6),
    "vit_base": ViT(width=768, depth=12, heads=12),
    "vit_large": ViT(width=1024, depth=24, heads=16),
    # The paper's ViT-S: what timm called vit_small_patch16_224 until 2021.
    "vit_small_legacy": ViT(
        width=768,
        depth=8,
        heads=8,
        mlp_ratio=3.0,
        norm_eps=1e-5,
        qkv_bias=False,
        attention_scale=768**-0.5,
    ),
    "deit_tiny": ViT(width=192, depth=12, heads=3),
    "deit_small": ViT(width=384, depth=12, heads=6),
    "convit_tiny": ConViT(width=192, heads=4),
    "convit_small": ConViT(width=432, heads=9),
    "convit_base": ConViT(width=768, heads=16),
    "swin_tiny": Swin(width=96, heads=3, stages=(2, 2, 6, 2)),
    "swin_small": Swin(width=96, heads=3, stages=(2, 2, 18, 2)),
    "swin_base": Swin(width=128, heads=4, stages=(2, 2, 18, 2)),
    "resnet18": ResNet(stages=(2, 2, 2, 2), bottleneck=False),
    "resnet50": ResNet(),
    "wide_resnet50_2": ResNet(widen=2),
    # The name for a size of one's own; its defaults are the quickstart's.
    "vit": ViT(width=64, depth=3, heads=4, mlp_ratio=2.0),
}
_FAMILIES = {network.family: type(network) for network in NETWORKS.values()}


def make_network(name: str, **sizes: Any) -> Network:
    """The named network with each of `sizes` that is not None in place of its own."""
    if name not in NETWORKS:
        raise unknown("model name", name, NETWORKS)
    named = NETWORKS[name]
    given = {size: value for size, value in sizes.items() if value is not None}
    for size in given.keys() - network_fields(named):
        twin = {"depth": "stages", "stages": "depth"}.get(size, "")
        cure = f"Set {twin} instead" if hasattr(named, twin) else "Leave it out"
        raise UserError(f"{name} has no {size}. {cure}.")
    network = named.clone(**{size: _checked(size, value) for size, value in given.items()})
    network.check_sizes()
    return network


def network_fields(network: Network) -> dict[str, Any]:
    """What `network_from_fields` needs besides the family."""
    if isinstance(network, Custom):
        return custom_fields(network)
    return {
        field.name: getattr(network, field.name)
        for field in dataclasses.fields(network)
        if field.name not in ("parent", "name", "arithmetic", "remat")
    }


def network_from_fields(family: str, fields: Mapping[str, Any], module: Any = None) -> Network:
    """`module` is the user's own, which a custom network needs."""
    if family == CUSTOM:
        return custom_from_fields(fields, module)
    if module is not None:
        raise UserError("This model is one of the package's own. Leave out module.")
    # JSON has turned tuples into lists, which a network could not be hashed with.
    values: Any = {name: tuple(v) if isinstance(v, list) else v for name, v in fields.items()}
    return _FAMILIES[family](**values)


def _checked(size: str, value: Any) -> Any:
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
