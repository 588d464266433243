"""The names by which an evaluation's attacks are chosen and reported."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from robust_vit_jax.attacks._pgd import Pgd
from robust_vit_jax.attacks.losses import loss_number
from robust_vit_jax.attacks.own_signature import SIGNATURE, OwnAttack
from robust_vit_jax.attacks.stages import (
    COMPONENTS,
    VERSIONS,
    Stage,
    component,
    ensemble,
    radius_search,
)
from robust_vit_jax.errors import UserError, unknown
from robust_vit_jax.text import printable, verbatim

DEFAULT_ATTACKS = ("pgd20", "autoattack_adaptive")
DEFAULT_CURVE_ATTACKS = ("autoattack_adaptive",)
RADIUS_SEARCH = "radius"
ENSEMBLES = {f"autoattack_{version}".removesuffix("_standard"): version for version in VERSIONS}
ENSEMBLES[RADIUS_SEARCH] = "radiussearch"
_LOSSES = {"pgd": "cross_entropy", "cw": "margin"}
_PGD_OR_CW = re.compile(r"(pgd|cw)([1-9]\d{0,5})")
_TITLES = {
    "natural": "Natural",
    "worst_case": "Worst case",
    "union": "Union",
    "apgd": "APGD",
    "square": "Square",
    "short_square": "Short square",
    "minimum_norm": "Minimum norm",
    RADIUS_SEARCH: "Radius search",
}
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


def parse_own_attacks(attacks: Any) -> tuple[list[str], dict[str, OwnAttack]]:
    """Returns the names of all attacks, and the function of each that is the user's own.

    Those come as a mapping from names to functions, alone or in a list among other names.
    """
    names: list[str] = []
    own: dict[str, OwnAttack] = {}
    for item in attacks if isinstance(attacks, list | tuple) else [attacks]:
        if callable(item):
            raise UserError('An attack of your own needs a name, as in attacks={"mine": f}.')
        if not isinstance(item, Mapping):
            names += parse_attacks(item)
            continue
        for name, function in item.items():
            if not callable(function):
                raise UserError(
                    f"The attack {name!r} is no function. {SIGNATURE} To run a built-in attack "
                    'too, give a list such as ["pgd20", {"mine": f}].'
                )
            check_own_name(name, own)
            names.append(name)
            own[name] = function
    return list(dict.fromkeys(names)), own


def check_own_name(name: Any, taken: Collection[str]) -> None:
    """Refuses a name for a user's attack that a reader of the report could take for another."""
    if not (isinstance(name, str) and name.strip() and printable(name) == name):
        raise UserError(f"{name!r} cannot name an attack. Give one line of text.")
    if name in taken or not is_own(name):
        raise UserError(f"{name} already names a column of the report. Give your attack another.")


def is_own(name: str) -> bool:
    """Checks that a name is no spelling of one of our attacks, or of another column."""
    plain, *titles = (re.sub(r"[-_ ()]", "", each.lower()) for each in (name, *_TITLES))
    return not (_PGD_OR_CW.fullmatch(plain) or plain in _SPELLINGS or plain in titles)


def steps_of(name: str) -> int | None:
    """Returns the number of steps of a PGD or CW attack, and None for any other name."""
    match = _PGD_OR_CW.fullmatch(name)
    return int(match[2]) if match else None


def stages_of(name: str, norm: str, step_size: float, randomized: bool) -> list[Stage]:
    """Returns the stages of the attack with that canonical name. Only an ensemble has several."""
    if match := _PGD_OR_CW.fullmatch(name):
        return [Stage(name, Pgd(int(match[2]), step_size, loss_number(_LOSSES[match[1]])))]
    if name == RADIUS_SEARCH:
        return radius_search(norm, randomized)
    if name in ENSEMBLES:
        return ensemble(ENSEMBLES[name], norm, randomized)
    return [component(name, norm)]


def title(name: str) -> str:
    """Returns an attack's name as papers print it, such as PGD-20 for `pgd20`.

    The name of a user's own attack stays as it is, and is that user's text.
    """
    if match := _PGD_OR_CW.fullmatch(name):
        return f"{match[1].upper()}-{match[2]}"
    if name in _TITLES:
        return _TITLES[name]
    if name in ENSEMBLES:
        return "AutoAttack" if name == "autoattack" else f"AutoAttack ({ENSEMBLES[name]})"
    return name.upper().replace("_", "-") if name in COMPONENTS else name


def markdown_title(name: str) -> str:
    """Returns the title as Markdown that a user's name cannot break out of."""
    plain = re.fullmatch(r"[a-zA-Z\d]+([ _-][a-zA-Z\d]+)*", name)
    return title(name) if plain else verbatim(name)
