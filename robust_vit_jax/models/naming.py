"""Names for a user's objects that are the same in every process and after an upgrade."""

import dataclasses
import functools
import hashlib
import re
from typing import Any

import jax
import numpy as np


def stable_name(value: Any) -> str:
    """Returns a `repr` with functions by name, arrays by their contents, and no addresses."""
    if isinstance(value, functools.partial):
        return _format_call(
            stable_name(value.func), value.args, dict(sorted(value.keywords.items()))
        )
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        # Flax adds these two to every module.
        names = (f.name for f in dataclasses.fields(value) if f.name not in ("parent", "name"))
        return _format_call(
            type(value).__name__, (), {name: getattr(value, name) for name in names}
        )
    if isinstance(value, tuple | list):
        return _format_call("", value, {})
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return repr(value.item()) if value.ndim == 0 else f"array {digest(value)}"
    if callable(value):
        return str(getattr(value, "__name__", type(value).__name__))
    return " ".join(re.sub(r" at 0x\w+", "", repr(value)).split())


def digest(tree: Any) -> str:
    """Returns a short hash of the bytes of a pytree's leaves."""
    total = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        total.update(np.asarray(leaf).tobytes())
    return total.hexdigest()[:12]


def _format_call(name: str, arguments: Any, keywords: dict[str, Any]) -> str:
    parts = [*map(stable_name, arguments), *(f"{k}={stable_name(v)}" for k, v in keywords.items())]
    return f"{name}({', '.join(parts)})"
