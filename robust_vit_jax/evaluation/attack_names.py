"""The names by which an evaluation's attacks are chosen and reported."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from robust_vit_jax.errors import UserError, unknown

DEFAULT_ATTACKS = ("pgd20", "cw20", "pgd100")
_LOSSES = {"pgd": "cross_entropy", "cw": "margin"}


class NamedAttack(NamedTuple):
    name: str
    loss: str
    steps: int


def parse_attacks(names: str | Sequence[str]) -> list[NamedAttack]:
    """Attacks from `pgd20,cw20` or from a sequence of such names."""
    attacks = {}
    for written in names.split(",") if isinstance(names, str) else names:
        name = str(written).strip().lower().replace("-", "")
        if match := re.fullmatch(r"(pgd|cw)([1-9]\d{0,5})", name):
            attacks[name] = NamedAttack(name, _LOSSES[match[1]], int(match[2]))
        elif name not in ("", "natural"):
            raise UserError(f"{unknown('attack', name, DEFAULT_ATTACKS)} Any step count works.")
    return list(attacks.values())


def title(name: str) -> str:
    """`pgd20` as papers print it: PGD-20."""
    match = re.fullmatch(r"([a-z]+)(\d+)", name)
    return f"{match[1].upper()}-{match[2]}" if match else name.capitalize()
