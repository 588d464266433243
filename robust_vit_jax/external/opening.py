from typing import Any

from robust_vit_jax.external.model import External


def is_onnx(source: str) -> bool:
    return False


def from_module(module: Any) -> External:
    raise NotImplementedError


def open_external(source: str, architecture: str = "") -> External:
    raise NotImplementedError
