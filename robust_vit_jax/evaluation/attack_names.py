"""The names by which an evaluation's attacks are chosen and reported."""

import re
from collections.abc import Sequence

from robust_vit_jax.attacks._pgd import Pgd
from robust_vit_jax.attacks.losses import loss_number
from robust_vit_jax.attacks.stages import COMPONENTS, VERSIONS, Stage, component, ensemble
from robust_vit_jax.errors import UserError, unknown

DEFAULT_ATTACKS = ("pgd20", "autoattack_adaptive")
DEFAULT_CURVE_ATTACKS = ("autoattack_adaptive",)
ENSEMBLES = {f"autoattack_{version}".removesuffix("_standard"): version for version in VERSIONS}
_LOSSES = {"pgd": "cross_entropy", "cw": "margin"}
_PGD_OR_CW = re.compile(r"(pgd|cw)([1-9]\d{0,5})")
_SPELLINGS = {
    **{name.replace("_", ""): name for name in (*ENSEMBLES, *COMPONENTS)},
    **{version: name for name, version in ENSEMBLES.items()},
    "autoattackstandard": "autoattack",
    "aa": "autoattack",
}


def parse_attacks(names: str | Sequence[str]) -> list[str]:
    """Returns the attacks' canonical names, given a list or a string like `PGD-20,autoattack`."""
    attacks = []
    for written in names.split(",") if isinstance(names, str) else names:
        name = re.sub(r"[-_]", "", str(written).strip().lower())
        if _PGD_OR_CW.fullmatch(name) or name in _SPELLINGS:
            attacks.append(_SPELLINGS.get(name, name))
        elif name not in ("", "natural"):
            error = unknown("attack", name, ("pgd20", "cw20", "pgd100", *ENSEMBLES, *COMPONENTS))
            raise UserError(f"{error} pgd and cw take any number of steps.")
    return list(dict.fromkeys(attacks))


def steps_of(name: str) -> int | None:
    """Returns the number of steps of a PGD or CW attack, and None for any other name."""
    match = _PGD_OR_CW.fullmatch(name)
    return int(match[2]) if match else None


def stages_of(name: str, norm: str, step_size: float, randomized: bool) -> list[Stage]:
    """Returns the stages of the attack with that canonical name. Only an ensemble has several."""
    if match := _PGD_OR_CW.fullmatch(name):
        return [Stage(name, Pgd(int(match[2]), step_size, loss_number(_LOSSES[match[1]])))]
    if name in ENSEMBLES:
        return ensemble(ENSEMBLES[name], norm, randomized)
    return [component(name, norm)]


def title(name: str) -> str:
    """Returns an attack's name as papers print it, such as PGD-20 for `pgd20`."""
    if match := _PGD_OR_CW.fullmatch(name):
        return f"{match[1].upper()}-{match[2]}"
    if name in ENSEMBLES:
        return "AutoAttack" if name == "autoattack" else f"AutoAttack ({ENSEMBLES[name]})"
    if name in (*COMPONENTS, "apgd") and name != "square":
        return name.upper().replace("_", "-")
    return name.capitalize().replace("_", " ")
