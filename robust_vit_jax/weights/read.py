"""Reads a checkpoint from the Hugging Face Hub, a folder or a file."""

import hashlib
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from robust_vit_jax.errors import UserError, explain_read_errors
from robust_vit_jax.models.classifier import Classifier, describe_model, variables
from robust_vit_jax.models.family import Pretrained, Tensors
from robust_vit_jax.models.provenance import TRAINING_IMAGES, Provenance, read_training_images
from robust_vit_jax.runtime.cache import cache_folder
from robust_vit_jax.runtime.console import log
from robust_vit_jax.storage.files import read_json
from robust_vit_jax.weights import hub
from robust_vit_jax.weights.entries import find_model
from robust_vit_jax.weights.foreign import google_heads
from robust_vit_jax.weights.formats import read_tensors
from robust_vit_jax.weights.names import to_timm
from robust_vit_jax.weights.open_clip import as_timms

EXPORT_SECTION = "robust_vit_jax"  # This package's part of an export's config.json has this key.
EXPORT_VERSION = 3
_SUFFIXES = (".safetensors", ".npz", ".pth", ".pt", ".bin", ".pth.tar", ".ckpt")


class Checkpoint(NamedTuple):
    """All that a weights file and the JSON files beside it hold, before the model is picked out."""

    source: str
    file: Path
    entries: dict[str, Tensors]
    config: dict[str, Any]
    preprocessor: dict[str, Any]
    training_images: np.ndarray | None


def read_pretrained(source: str) -> Pretrained:
    """Reads a checkpoint as the weights of one of our networks."""
    return pick_model(read_checkpoint(source))


def read_checkpoint(source: str) -> Checkpoint:
    """Reads a checkpoint and its JSON files, given a file, `FILE:ENTRY`, a folder or a Hub name."""
    with explain_read_errors("the weights", "Check that path."):
        file = _locate(_without_entry(source)[0])
        contents = read_tensors(file)
        if heads := google_heads(contents.entries.get("", {})):
            config: dict[str, Any] = {"num_attention_heads": heads}
            preprocessor = {"image_mean": [0.5], "image_std": [0.5]}  # Google's pixels are ±1.
        else:
            config, preprocessor = _json_beside(file)
        seen = None
        if isinstance(section := config.get(EXPORT_SECTION), dict):
            config[EXPORT_SECTION] = upgrade(section, source)
            seen = recorded_training_images(file)
        elif contents.is_export:
            raise UserError(
                f"{source} is an export without its config.json, which says what the tensors "
                "compute. Put the two in a folder of their own."
            )
    # Settings that are saved with the tensors are more reliable than a file beside them.
    for key, value in contents.config.items():
        both = isinstance(value, dict) and isinstance(config.get(key), dict)
        config[key] = config[key] | value if both else value
    return Checkpoint(source, file, contents.entries, config, preprocessor, seen)


def pick_model(checkpoint: Checkpoint, marker: str = "") -> Pretrained:
    """Returns a checkpoint's model. For `marker`, see `find_model`."""
    source, _, entries, config, preprocessor, seen = checkpoint
    # A whole CLIP describes its image tower there.
    if isinstance(config.get("vision_config"), dict):
        config = config | config["vision_config"]
    model = find_model(entries, *_without_entry(source), marker)
    for name, tensor in model.tensors.items():
        if not (model.undecided or np.isfinite(tensor).all()):
            raise UserError(f"{name} in {source} holds NaN or infinity. Choose other weights.")
    weights = Pretrained(source, model.tensors, config, preprocessor, seen, *model[1:])
    return weights if marker else as_timms(weights)


def read_config(source: str) -> dict[str, Any]:
    """Returns the config.json of a checkpoint, if it has one, without downloading the weights."""
    with explain_read_errors("the weights", "Check that path."):
        if name := hub_name(source):
            file = hub.fetch(name, hub.CONFIG)
            return read_json(file) if file else {}
        file = _locate(_without_entry(source)[0])
        return read_json(file.with_name(hub.CONFIG)) if file.name in hub.WEIGHT_FILES else {}


def _json_beside(file: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the model's and the image processor's settings, unless they may be another file's."""
    folder = file.parent
    # Many folders hold one model twice, for open_clip and for another library.
    is_open_clip = file.name in hub.OPEN_CLIP_FILES or (
        (folder / hub.OPEN_CLIP_CONFIG).is_file() and not (folder / hub.CONFIG).is_file()
    )
    config = hub.OPEN_CLIP_CONFIG if is_open_clip else hub.CONFIG
    names = [n for n in (config, hub.PREPROCESSOR, hub.PROCESSOR) if (folder / n).is_file()]
    if names and file.name not in hub.WEIGHT_FILES:
        if _weights_files(folder) != [file]:
            log.info("Ignored %s, which may describe other weights there.", " and ".join(names))
            return {}, {}
        log.info("Settings: from %s, beside the folder's only weights.", " and ".join(names))
    nested = read_json(folder / hub.PROCESSOR).get("image_processor")  # transformers prefers this.
    preprocessor = nested if isinstance(nested, dict) else read_json(folder / hub.PREPROCESSOR)
    return read_json(folder / config), preprocessor


def recorded_training_images(weights: Path) -> np.ndarray | None:
    """Returns the record of an export's training images, from it, this machine or its run."""
    export = weights.absolute().parent
    files = [export / TRAINING_IMAGES, private_record(weights)]
    files += [export.parent / TRAINING_IMAGES] if export.name == "export" else []
    return next((read_training_images(file) for file in files if file.exists()), None)


def private_record(weights: Path) -> Path:
    """Returns where this machine keeps the record that an export with those weights leaves out."""
    with weights.open("rb") as file:
        return cache_folder() / "exports" / f"{hashlib.file_digest(file, 'sha256').hexdigest()}.npy"


def export_section(model: Classifier, provenance: Provenance) -> dict[str, Any]:
    """Returns this package's part of an export's config.json."""
    version = {"format_version": EXPORT_VERSION}
    return {**version, **describe_model(model), "provenance": provenance.published().to_dict()}


def upgrade(section: dict[str, Any], source: str) -> dict[str, Any]:
    """Returns a stored `export_section` with every field that is written today."""
    version = section.get("format_version")
    if isinstance(version, int) and version > EXPORT_VERSION:
        raise UserError(
            f"{source} has format version {version}, and this release reads up to "
            f"{EXPORT_VERSION}. Upgrade robust_vit_jax."
        )
    return {**section, "provenance": upgrade_provenance(section.get("provenance") or {})}


def upgrade_provenance(stored: dict[str, Any]) -> dict[str, Any]:
    """Returns the `provenance` of an export or a checkpoint with the fields of today."""
    # Earlier releases stored sentences under `guesses`, and some of those quote a path.
    return {**Provenance().to_dict(), "private_warnings": stored.get("guesses", []), **stored}


def as_pretrained(model: Classifier, provenance: Provenance, source: str) -> Pretrained:
    """Returns a model in memory as the checkpoint that its export would be."""
    tensors = to_timm(model.network, variables(model))
    config = {EXPORT_SECTION: {**describe_model(model), "provenance": provenance.to_dict()}}
    return Pretrained(source, tensors, config, {}, provenance.training_images)


def is_export(folder: Path) -> bool:
    """Returns whether the folder holds an export that this package wrote."""
    return EXPORT_SECTION in read_json(folder / hub.CONFIG)


def _without_entry(source: str) -> tuple[str, str]:
    """Splits `FILE:ENTRY`. Any other source comes back whole, with an empty entry."""
    place, _, entry = source.rpartition(":")
    is_split = (
        place and not Path(source).expanduser().exists() and Path(place).expanduser().exists()
    )
    return (place, entry) if is_split else (source, "")


def _locate(source: str) -> Path:
    """Returns the path of the weights file, after downloading it if `source` is a Hub name."""
    path = Path(source).expanduser()
    if path.is_dir():
        return _in_folder(path)
    if path.exists():
        is_shard = re.search(r"-\d{5}-of-\d{5}\.", path.name)
        return _in_folder(path.parent) if is_shard else path
    if name := hub_name(source):
        return hub.download(name)
    raise UserError(
        f"The pretrained weights {source} do not exist. Give a file, a folder, or a Hugging Face "
        "Hub name such as google/vit-base-patch16-224 or timm/resnet50.a1_in1k."
    )


def hub_name(source: str) -> str:
    """Returns the name on the Hub that the source stands for, or nothing if it is a path."""
    name = re.sub(r"^hf[-_]hub:", "", source)
    is_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not name.endswith((*_SUFFIXES, ".onnx"))
    return name if is_name and not Path(source).expanduser().exists() else ""


def _in_folder(folder: Path) -> Path:
    for name in hub.WEIGHT_FILES:
        if (folder / name).exists():
            return folder / name
    files = _weights_files(folder)
    if len(files) != 1:
        raise UserError(
            f"The folder {folder} has no {hub.WEIGHT_FILES[0]}, and {len(files)} other weights "
            "files. Name the one file that holds the whole model."
        )
    return files[0]


def _weights_files(folder: Path) -> list[Path]:
    return [file for file in folder.glob("[!.]*") if file.name.endswith(_SUFFIXES)]
