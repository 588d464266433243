"""Chooses the library that runs a model, and imports no other."""

import importlib.util
from typing import Any

from robust_vit_jax.errors import UserError
from robust_vit_jax.external.model import External
from robust_vit_jax.text import printable
from robust_vit_jax.weights.read import read_checkpoint


def is_onnx(source: str) -> bool:
    return source.lower().endswith(".onnx")


def open_external(source: str, architecture: str = "") -> External:
    """Opens an ONNX file, or the weights of a model of timm, torchvision or transformers.

    `architecture` is `timm:NAME` or `torchvision:NAME`, for weights that do not state theirs. No
    code from the model's files is run.
    """
    if is_onnx(source):
        if architecture:
            raise UserError("An ONNX file holds its architecture. Leave out model.architecture.")
        _require(source, "onnx", "onnxruntime", "onnx2pytorch", "torch")
        from robust_vit_jax.external.onnx_file import open_onnx

        return open_onnx(source)
    checkpoint = read_checkpoint(source)
    # A model of timm that transformers has saved has both keys.
    if "model_type" in checkpoint.config and not (
        architecture or "architecture" in checkpoint.config
    ):
        _require(source, "torch", "torchvision", "transformers")
        from robust_vit_jax.external.transformers_model import open_transformers

        return open_transformers(checkpoint)
    _require(source, "torch", "torchvision", "timm")
    from robust_vit_jax.external.state_dict import open_state_dict

    return open_state_dict(checkpoint, architecture)


def from_module(module: Any) -> External:
    """Returns the record of a `torch.nn.Module`, with what timm or transformers noted on it."""
    from robust_vit_jax.external.torch_module import users_module

    return users_module(module)


def _require(source: str, *libraries: str) -> None:
    if missing := [name for name in libraries if importlib.util.find_spec(name) is None]:
        raise UserError(
            f"{printable(source)} is none of our networks, and needs more libraries. Run pip "
            f"install {' '.join(missing)}."
        )
