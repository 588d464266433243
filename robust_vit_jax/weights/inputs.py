"""What a checkpoint says about the images and the classes that it was trained on."""

import dataclasses
import math
from typing import Any

import numpy as np
from PIL import Image

from robust_vit_jax.errors import UserError
from robust_vit_jax.models.classifier import without_weights
from robust_vit_jax.models.family import Pretrained
from robust_vit_jax.models.preprocessing import Normalization, Preprocessing
from robust_vit_jax.models.provenance import Provenance
from robust_vit_jax.weights.read import EXPORT_SECTION

# Where the defaults of transformers' image processors differ from those of its ViT's.
_PROCESSORS: dict[str, dict[str, Any]] = {
    "ConvNext": {"resample": 3, "crop_pct": 0.875},
    "DeiT": {"resample": 3, "do_center_crop": True, "crop_size": 224},
}
_UNKNOWN_STEPS = ("do_flip_channel_order", "rescale_offset", "include_top", "do_color_quantize")


@dataclasses.dataclass(frozen=True)
class Inputs:
    """None or empty where the checkpoint is silent. `preprocessing` ends at `image_size`."""

    image_size: int | None = None
    preprocessing: Preprocessing | None = None
    normalization: Normalization | None = None
    class_names: tuple[str, ...] = ()
    provenance: Provenance = Provenance()  # noqa: RUF009


def trained_inputs(pretrained: Pretrained) -> Inputs:
    config = pretrained.config
    if EXPORT_SECTION in config:
        model = without_weights(config[EXPORT_SECTION])
        normalization = model.mean, model.std
        if _from_timm(config["pretrained_cfg"]).normalization != normalization:
            raise UserError(
                f"The config.json of {pretrained.source} states two different normalisations, one "
                "for timm and one for us. Undo the edit, or export the model again."
            )
        facts = normalization, model.class_names, model.provenance
        return Inputs(model.input_shape[0], model.preprocessing, *facts)
    for step in _UNKNOWN_STEPS:
        if pretrained.preprocessor.get(step):
            raise UserError(
                f"The image processor of {pretrained.source} has {step}, which ours does not do. "
                "Choose other weights."
            )
    # timm once had no section for these.
    timm = config.get("pretrained_cfg") or (config if {"mean", "input_size"} & set(config) else {})
    inputs = _from_timm(timm) if timm else _from_transformers(pretrained.preprocessor)
    names = config.get("id2label") or config.get("label_names") or ()
    if isinstance(names, dict):
        names = [names[index] for index in sorted(names, key=int)]
    named = bool(names) and list(names) != [f"LABEL_{index}" for index in range(len(names))]
    stated = config.get("image_size") or (config.get("model_args") or {}).get("img_size")
    size = inputs.image_size or _side(stated)
    provenance = dataclasses.replace(inputs.provenance, names_classes=named)
    return Inputs(
        size, inputs.preprocessing, inputs.normalization, tuple(map(str, names)), provenance
    )


def _from_timm(config: dict[str, Any]) -> Inputs:
    stated = "mean" in config and "std" in config
    normalization = _normalization(config["mean"], config["std"]) if stated else None
    if "input_size" not in config:
        unused = "The weights state a crop_pct but no image size, so images are not cropped."
        return Inputs(
            normalization=normalization, provenance=Provenance((unused,) * ("crop_pct" in config))
        )
    size, mode = _side(config["input_size"][1:]), config.get("crop_mode", "center")
    resize = {"center": "shorter_side", "squash": "square"}.get(mode)
    resized = size and math.floor(size / config.get("crop_pct", 0.875))
    name = config.get("interpolation", "bicubic").replace("random", "bilinear")
    found = _inputs(resize, Image.Resampling[name.upper()], resized, size, "even", normalization)
    if not (missing := [key for key in ("crop_pct", "interpolation") if key not in config]):
        return found
    guess = f"The weights state no {' or '.join(missing)}, so timm's default is taken."
    return dataclasses.replace(found, provenance=Provenance((*found.provenance.guesses, guess)))


def _from_transformers(config: dict[str, Any]) -> Inputs:
    processor = str(config.get("image_processor_type") or config.get("feature_extractor_type"))
    defaults = next((d for name, d in _PROCESSORS.items() if processor.startswith(name)), {})
    if processor.startswith(("ViT", *_PROCESSORS)):
        defaults = {"image_mean": 0.5, "image_std": 0.5, **defaults}
    config = {**defaults, **{key: value for key, value in config.items() if value is not None}}
    normalization: Normalization | None = None
    if config.get("do_normalize") is False:
        normalization = (0.0,), (1.0,)
    elif "image_mean" in config:
        normalization = _normalization(config["image_mean"], config["image_std"])
    factor = config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1
    if normalization and not math.isclose(factor, 1 / 255):
        normalization = _normalization(*(np.divide(part, 255 * factor) for part in normalization))
    elif not math.isclose(factor, 1 / 255):
        raise ValueError("its image processor scales the pixels, and names no mean")
    if "size" not in config or config.get("do_resize") is False:
        return Inputs(normalization=normalization)

    size = resized = _side(config["size"])
    by_edge = isinstance(config["size"], dict) and config["size"].get("shortest_edge")
    resize = "shorter_side" if by_edge else "square"
    if config.get("crop_pct") and size:  # ResNets use ConvNeXt's processor.
        resize = "shorter_side" if size < 384 else "square"
        resized = int(size / config["crop_pct"]) if size < 384 else size
    elif config.get("do_center_crop"):
        size = _side(config["crop_size"])
    interpolation = Image.Resampling(config.get("resample", 2))
    return _inputs(resize, interpolation, resized, size, "down", normalization)


def _normalization(mean: Any, std: Any) -> Normalization:
    return tuple(map(float, np.atleast_1d(mean))), tuple(map(float, np.atleast_1d(std)))


def _side(size: Any) -> int | None:
    """The side of a square, from a number, a list or a dictionary of them; None for no square."""
    sides = set(np.ravel(list(size.values()) if isinstance(size, dict) else size)) - {None}
    return int(sides.pop()) if len(sides) == 1 else None


def _inputs(
    resize: str | None,
    interpolation: Image.Resampling,
    resized: int | None,
    size: int | None,
    rounding: str,
    normalization: Normalization | None,
) -> Inputs:
    if not (resize and resized and size) or resized < size:
        departure = (
            "The weights' own preprocessing pads images or makes them oblong, which ours cannot. "
            "They are resized to a square."
        )
        return Inputs(size, None, normalization, provenance=Provenance((departure,)))
    return Inputs(
        size, Preprocessing(resize, interpolation.name.lower(), resized, rounding), normalization
    )
