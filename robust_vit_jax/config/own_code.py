"""The keys whose values may name a user's own loss, attack or model."""

from collections.abc import Sequence
from typing import Any

from ml_collections import ConfigDict

from robust_vit_jax.config.code_files import Reference, as_reference
from robust_vit_jax.errors import UserError
from robust_vit_jax.evaluation.attack_names import check_own_name, parse_attacks

FROM_PYTHON = "python:"  # `attack.name` starts with this if the function was given to `rv.train`.
TRAINING_KEYS = ("objective", "attack.name")
EVALUATION_KEYS = ("eval.attacks", "eval.curve_attacks")


def references_in(key: str, value: Any) -> list[Reference]:
    """Returns the functions in files that a key's parsed value names."""
    if key not in (*TRAINING_KEYS, *EVALUATION_KEYS, "model.pretrained"):
        return []
    entries = value.split(",") if key in EVALUATION_KEYS else [value]
    return list(filter(None, map(as_reference, entries)))


def is_own_attack(name: str) -> bool:
    """Returns whether a value of `attack.name` is a user's function."""
    return name.startswith(FROM_PYTHON) or as_reference(name) is not None


def attack_entries(value: str | Sequence[str]) -> list[str | Reference]:
    """Parses a list of evaluation attacks, each a built-in name or `FILE.py:NAME`."""
    entries: list[str | Reference] = []
    for written in value.split(",") if isinstance(value, str) else value:
        if callable(written):
            raise UserError("A config holds no function. Name it as FILE.py:NAME.")
        if (reference := as_reference(str(written))) is None:
            entries += parse_attacks([written])
        elif "," in reference.file:
            raise UserError(f"The path {reference.file!r} has a comma. Rename or move the file.")
        else:
            check_own_name(reference.name, ())
            entries.append(reference)
    return list(dict.fromkeys(entries))


def attack_columns(value: str) -> list[str]:
    """Returns the name that each of those evaluation attacks has in a report."""
    return [entry if isinstance(entry, str) else entry.name for entry in attack_entries(value)]


def evaluation_keys(config: ConfigDict) -> Sequence[str]:
    """Returns the keys whose attacks an evaluation runs."""
    return EVALUATION_KEYS if config.eval.curve else EVALUATION_KEYS[:1]
