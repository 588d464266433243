"""Stand-ins for the harmless objects that training scripts pickle beside their weights.

PyTorch's restricted loader builds these in place of the real classes, so that neither NumPy's
unpickling nor any other library's sees the file.
"""

import argparse
import collections
import re
from typing import Any

import numpy as np


class _Dtype:
    """The description of a NumPy type, such as `f8`, and its byte order."""

    def __init__(self, code: str, *_: Any) -> None:
        self.code, self.order = code, "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.order = state[1]

    def decode(self, data: Any) -> np.ndarray | None:
        """Returns the values in `data`, or None unless they are plain numbers or text."""
        plain = isinstance(data, bytes) and re.fullmatch(r"[biufU][1-9]\d*", self.code)
        return np.frombuffer(data, self.order + self.code) if plain else None


class _Array:
    """A NumPy array, which can only be read as a flat list."""

    def __init__(self, *_: Any) -> None:
        self.values: np.ndarray | None = None

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        *_, dtype, _, data = state
        self.values = dtype.decode(data)

    def tolist(self) -> Any:
        return None if self.values is None else self.values.tolist()


def _scalar(dtype: _Dtype, data: Any = None) -> Any:
    values = dtype.decode(data)
    return None if values is None else values.item()


def _nothing(*_: Any) -> None:
    """Stands for a value that says nothing about the model."""


def _dictionary(*_: Any) -> dict[Any, Any]:
    return {}


def _list(*_: Any) -> list[Any]:
    return []


class _Text(str):
    """Stands for a subclass of `str`."""


_LIGHTNING = ("lightning.fabric", "lightning_fabric"), ("lightning.pytorch", "pytorch_lightning")
_NAMES: dict[Any, list[str]] = {
    _Dtype: ["numpy.dtype"],
    _Array: ["numpy.ndarray", *(f"numpy.{c}.multiarray._reconstruct" for c in ("core", "_core"))],
    _scalar: [f"numpy.{core}.multiarray.scalar" for core in ("core", "_core")],
    _nothing: [
        "builtins.bytes",  # Only an empty array's data is pickled as a call of this.
        *(f"builtins.{name}" for name in ("range", "list", "dict", "int", "float")),
        *(f"datetime.{name}" for name in ("datetime", "date", "timedelta", "timezone")),
        *(f"pathlib{m}.{kind}Path" for m in ("", "._local") for kind in ("Posix", "Windows")),
    ],
    _dictionary: ["collections.defaultdict"],
    _list: ["collections.deque"],
    _Text: ["torch.torch_version.TorchVersion"],
    argparse.Namespace: ["argparse.Namespace", "types.SimpleNamespace"],
    collections.OrderedDict: [
        *(f"{package}.utilities.data.AttributeDict" for package in _LIGHTNING[0]),
        *(f"{package}.utilities.parsing.AttributeDict" for package in _LIGHTNING[1]),
    ],
}
# These are the pairs that `torch.serialization.safe_globals` takes.
STAND_INS: list[Any] = [(stand_in, name) for stand_in, names in _NAMES.items() for name in names]
