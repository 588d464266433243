"""Reads a PyTorch-layout checkpoint from the Hugging Face Hub, a folder or a file."""

import contextlib
import dataclasses
import json
import re
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import safetensors
from huggingface_hub import errors as hub_errors

from robust_vit_jax.errors import UserError, first_line

_WEIGHTS = "model.safetensors"
_CONFIG = "config.json"
_PREPROCESSOR = "preprocessor_config.json"
_FILE_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".npz")


@dataclasses.dataclass(frozen=True)
class Pretrained:
    """Tensors by their names in the file, and what the JSON files beside it say."""

    source: str
    tensors: dict[str, np.ndarray]
    config: dict[str, Any]
    preprocessor: dict[str, Any]

    @property
    def normalization(self) -> tuple[list[float], list[float]] | None:
        if self.preprocessor.get("do_normalize") is False:
            return [0.0], [1.0]
        if "image_mean" in self.preprocessor:
            return self.preprocessor["image_mean"], self.preprocessor["image_std"]
        timm = self.config.get("pretrained_cfg", {})
        return (timm["mean"], timm["std"]) if "mean" in timm else None

    @property
    def class_names(self) -> list[str]:
        by_index = self.config.get("id2label", {})
        return [by_index[i] for i in sorted(by_index, key=int)] or self.config.get(
            "label_names", []
        )


def read_pretrained(source: str) -> Pretrained:
    path = Path(source).expanduser()
    if not path.exists():
        path = _download(source)
    file = path / _WEIGHTS if path.is_dir() else path
    if not file.exists():
        raise UserError(f"The folder {source} has no {_WEIGHTS}. Name the weights file itself.")
    try:
        with safetensors.safe_open(file, framework="numpy") as opened:
            names = opened.keys()
            tensors = {name: opened.get_tensor(name).astype(np.float32) for name in names}
    except (safetensors.SafetensorError, OSError) as error:
        raise UserError(
            f"{file} is not a whole safetensors file ({first_line(error)}). Download it again, or "
            "convert it to that format."
        ) from error
    return Pretrained(
        source, tensors, *(_read_json(file.parent / name) for name in (_CONFIG, _PREPROCESSOR))
    )


def _download(name: str) -> Path:
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) or name.endswith(_FILE_SUFFIXES):
        raise UserError(
            f"The pretrained weights {name} do not exist. Give a file, a folder, or a Hugging Face "
            "Hub name such as google/vit-base-patch16-224."
        )
    try:
        weights = Path(huggingface_hub.hf_hub_download(name, _WEIGHTS))
        config = _read_json(Path(huggingface_hub.hf_hub_download(name, _CONFIG)))
        if "pretrained_cfg" not in config:  # timm keeps its preprocessing there.
            with contextlib.suppress(hub_errors.RemoteEntryNotFoundError):
                huggingface_hub.hf_hub_download(name, _PREPROCESSOR)
    except hub_errors.LocalEntryNotFoundError as error:
        raise UserError(
            f"{name} is not in the local cache, and the Hugging Face Hub did not serve it. Check "
            "the name and the connection, or download it elsewhere and give the folder."
        ) from error
    except hub_errors.EntryNotFoundError as error:
        raise UserError(f"{name} lacks {_WEIGHTS} or {_CONFIG}. Choose another.") from error
    except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError) as error:
        raise UserError(
            f"{name} is neither a folder nor an open model on the Hugging Face Hub. Check the "
            "name; for a private or gated model, set HF_TOKEN."
        ) from error
    except Exception as error:  # The Hub's HTTP library, and so its errors, varies by release.
        raise UserError(f"Downloading {name} failed ({first_line(error)}). Try again.") from error
    return weights.parent


def _read_json(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is not a JSON object ({error}). Download it again.") from error
