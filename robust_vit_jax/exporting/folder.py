"""Writes an export's files, and keeps those that it replaces."""

import filecmp
import itertools
from importlib import resources
from pathlib import Path

import numpy as np
import safetensors.numpy

from robust_vit_jax.classifier import Classifier
from robust_vit_jax.console import log
from robust_vit_jax.errors import UserError
from robust_vit_jax.exporting.card import History, model_card
from robust_vit_jax.exporting.timm_format import state_dict, timm_config, with_timms_constants
from robust_vit_jax.files import staging_folder, to_json
from robust_vit_jax.provenance import TRAINING_IMAGES
from robust_vit_jax.weights.formats import EXPORT_METADATA
from robust_vit_jax.weights.read import is_export

_WRAPPER = "robust_model.py"
_FILES = ("config.json", "model.safetensors", "README.md", _WRAPPER, TRAINING_IMAGES)


def write_export(model: Classifier, history: History | None, folder: Path) -> Path:
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Choose a folder for the export.")
    earlier = [name for name in _FILES if (folder / name).exists()]
    if earlier and not is_export(folder):
        raise UserError(
            f"{folder} is not an export, and its {earlier[0]} would be replaced. Move that away, "
            "or choose another folder."
        )
    model = with_timms_constants(model)
    texts = {
        "config.json": to_json(timm_config(model)),
        "README.md": model_card(model, history),
        _WRAPPER: resources.files(__package__).joinpath(_WRAPPER).read_text("utf-8"),
    }
    folder.mkdir(parents=True, exist_ok=True)
    with staging_folder(folder, _FILES) as new:
        # Not save_file, which leaves the file readable by its owner alone.
        weights = safetensors.numpy.save(state_dict(model), metadata=EXPORT_METADATA)
        (new / "model.safetensors").write_bytes(weights)
        for name, text in texts.items():
            (new / name).write_bytes(text.encode())
        if model.provenance.training_images is not None:
            np.save(new / TRAINING_IMAGES, model.provenance.training_images)
        same, _, _ = filecmp.cmpfiles(new, folder, earlier, shallow=False)
        changed = [name for name in earlier if name not in same]
        if changed:
            _set_aside(folder, earlier if "model.safetensors" in changed else changed)
        for file in sorted(new.iterdir()):
            file.replace(folder / file.name)
    return folder


def _set_aside(folder: Path, names: list[str]) -> None:
    folder = folder.absolute()
    places = (Path(f"{folder}.earlier") / str(number) for number in itertools.count(1))
    place = next(place for place in places if not place.exists())
    place.mkdir(parents=True)
    for name in names:
        (folder / name).rename(place / name)
    log.info("Moved the earlier %s to %s.", ", ".join(names), place)
