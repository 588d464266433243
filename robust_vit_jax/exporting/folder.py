"""Writes a model as timm's state dict and config.json, with its model card and PyTorch module."""

import os
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from robust_vit_jax.errors import UserError
from robust_vit_jax.exporting.card import History, model_card
from robust_vit_jax.exporting.onnx_file import (
    ONNX_FILE,
    ONNX_WEIGHTS,
    has_exporters_notes,
    write_onnx,
)
from robust_vit_jax.models.catalog import FAMILIES
from robust_vit_jax.models.classifier import Classifier, variables
from robust_vit_jax.models.family import Tensors
from robust_vit_jax.models.network import Transformer
from robust_vit_jax.models.provenance import TRAINING_IMAGES, Provenance, write_training_images
from robust_vit_jax.runtime.console import log
from robust_vit_jax.storage.files import to_json
from robust_vit_jax.storage.replacing import replacing_files
from robust_vit_jax.weights.formats import EXPORT_METADATA
from robust_vit_jax.weights.names import to_timm
from robust_vit_jax.weights.read import EXPORT_SECTION, export_section, is_export, private_record

_WRAPPER = "robust_model.py"
_CONFIG, _WEIGHTS = "config.json", "model.safetensors"
# The config marks the folder as an export, so it is first. Without the last, nothing loads.
_FILES = (_CONFIG, "README.md", _WRAPPER, TRAINING_IMAGES, ONNX_WEIGHTS, ONNX_FILE, _WEIGHTS)


def write_export(
    model: Classifier,
    provenance: Provenance,
    history: History | None,
    folder: Path,
    onnx: bool,
    reserved: bool = False,
) -> Path:
    """Writes an export into `folder`, and returns it. Only an earlier export is replaced.

    `reserved` says that the folder is only ever used for exports, so it may hold a part of one.
    """
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Choose a folder for the export.")
    earlier = [name for name in _FILES if (folder / name).exists()]
    if earlier and not is_export(folder) and (_CONFIG in earlier or not reserved):
        raise UserError(
            f"{folder} is not an export, and its {earlier[0]} would be replaced. Move that away, "
            "or choose another folder."
        )
    original, model = model, _with_timm_constants(model)
    section = export_section(model, provenance)
    texts = {
        _CONFIG: to_json(_timm_config(model) | {EXPORT_SECTION: section}),
        "README.md": model_card(model, provenance, history),
        _WRAPPER: resources.files(__package__).joinpath(_WRAPPER).read_text("utf-8"),
    }
    obsolete = [TRAINING_IMAGES, ONNX_WEIGHTS, ONNX_FILE]
    if ONNX_FILE in earlier and not onnx:
        same = _CONFIG in earlier and (folder / _CONFIG).read_bytes() == texts[_CONFIG].encode()
        if same and not has_exporters_notes(folder / ONNX_FILE):
            obsolete = [TRAINING_IMAGES]
    endings, prefix = {name: f"/{name}" for name in _FILES}, f"{os.path.abspath(folder)}.earlier/"
    with replacing_files(folder, endings, prefix, main=_WEIGHTS, obsolete=obsolete) as new:
        # safetensors' save_file would leave the file readable only by its owner.
        weights = safetensors.numpy.save(_state_dict(model), metadata=EXPORT_METADATA)
        (new / _WEIGHTS).write_bytes(weights)
        for name, text in texts.items():
            (new / name).write_bytes(text.encode())
        if onnx:
            write_onnx(original, section, new)
    if provenance.training_images is not None:
        _keep_privately(provenance.training_images, private_record(folder / _WEIGHTS))
    return folder


def _keep_privately(digests: np.ndarray, file: Path) -> None:
    try:
        write_training_images(file, digests)
    except OSError as error:
        log.info("Only the work directory keeps the record of the training images: %s.", error)


def _with_timm_constants(model: Classifier) -> Classifier:
    """Returns the same function, from a network that timm's arguments can describe."""
    family = FAMILIES[model.network.family]
    network, params = family.with_timm_constants(model.network, model.params)
    return model.replace(network=network, params=params)


def _state_dict(model: Classifier) -> Tensors:
    """Returns timm's state dict, with the counters that PyTorch's BatchNorm expects."""
    tensors = to_timm(model.network, variables(model))
    layers = [name.removesuffix("running_var") for name in tensors if name.endswith("running_var")]
    return tensors | {f"{layer}num_batches_tracked": np.zeros((), np.int64) for layer in layers}


def _timm_config(model: Classifier) -> dict[str, Any]:
    """Returns timm's part of an export's config.json."""
    network, preprocessing = model.network, model.preprocessing
    size = network.image_size
    resized = preprocessing.resized_size or size
    # timm resizes to ⌊size / crop_pct⌋, and a rounding error must not make that one pixel less.
    crop = size / (resized if size / (size / resized) >= resized else resized + 1e-6)
    family, distilled = FAMILIES[network.family], getattr(network, "distilled", False)
    architecture, arguments = family.timm_model(model.name, network)
    sizes = {"in_chans": network.channels, "num_classes": network.num_classes}
    return {
        "architecture": architecture,
        "num_classes": network.num_classes,
        "model_args": sizes | arguments,
        "pretrained_cfg": {
            "input_size": [network.channels, size, size],
            "fixed_input_size": isinstance(network, Transformer),
            "interpolation": preprocessing.interpolation,
            "crop_pct": crop,
            "crop_mode": "squash" if preprocessing.resize == "square" else "center",
            "mean": list(model.mean),
            "std": list(model.std),
            "num_classes": network.num_classes,
            "first_conv": family.first_conv,
            "classifier": ["head", "head_dist"] if distilled else family.head,
        },
        "label_names": list(model.class_names),
    }
