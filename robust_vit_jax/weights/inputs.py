"""Reads what a checkpoint says about the images and the classes that it was trained on."""

import dataclasses
import math
from typing import Any

import numpy as np
from PIL import Image

from robust_vit_jax.errors import UserError
from robust_vit_jax.models.classifier import is_for_bytes, model_from_description
from robust_vit_jax.models.family import Pretrained, Untold, unsupported
from robust_vit_jax.models.preprocessing import CLIP, RAW, Normalization, Preprocessing
from robust_vit_jax.models.provenance import Provenance
from robust_vit_jax.runtime.console import log
from robust_vit_jax.weights.read import EXPORT_SECTION

# In transformers, these image processors have other defaults than the ViT's processor.
_LIKE_CLIP = {"resample": 3, "do_center_crop": True, "crop_size": 224, "default_to_square": False}
_PROCESSORS: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("CLIP", "Bit"), _LIKE_CLIP | {"image_mean": CLIP[0], "image_std": CLIP[1]}),
    "ConvNext": {"resample": 3, "crop_pct": 0.875},
    "DeiT": {"resample": 3, "do_center_crop": True, "crop_size": 224},
}
_UNKNOWN_STEPS = ("do_flip_channel_order", "rescale_offset", "include_top", "do_color_quantize")


@dataclasses.dataclass(frozen=True)
class Inputs:
    """The input and the classes that a checkpoint states. What it omits is None or empty.

    Attributes:
        preprocessing: what produces images of `image_size`.
        normalization: an `Untold` if what the checkpoint states can be read in two ways.
        obstacle: why a stated preprocessing cannot be done, as a clause about it.
        provenance: that of an export. Of other weights it says only whether they name classes.
    """

    image_size: int | None = None
    preprocessing: Preprocessing | None = None
    normalization: Normalization | Untold | None = None
    obstacle: str = ""
    class_names: tuple[str, ...] = ()
    provenance: Provenance = dataclasses.field(default_factory=Provenance)


def trained_inputs(pretrained: Pretrained, shown_size: int | None) -> Inputs:
    """Returns the `Inputs` that the JSON files of an export, timm or transformers state.

    `shown_size` is the image size that the tensors show, if any.
    """
    config = pretrained.config
    if EXPORT_SECTION in config:
        model = model_from_description(config[EXPORT_SECTION])
        own = model.mean, model.std
        timms = config.get("pretrained_cfg")
        if timms and _timms_normalization(timms) != own:
            raise UserError(
                f"The config.json of {pretrained.source} states two different normalisations, one "
                "for timm and one for us. Undo the edit, or export the model again."
            )
        stored = config[EXPORT_SECTION]["provenance"]
        facts = model.class_names, Provenance.from_dict(stored, pretrained.training_images)
        return Inputs(model.input_shape[0], model.preprocessing, own, "", *facts)
    for step in _UNKNOWN_STEPS:
        if pretrained.preprocessor.get(step):
            raise unsupported(
                f"The image processor of {pretrained.source} has {step}, which is not supported"
            )
    # Older versions of timm keep these settings at the top level.
    timm = config.get("pretrained_cfg") or (config if {"mean", "input_size"} & set(config) else {})
    inputs = _from_timm(timm, shown_size) if timm else _from_transformers(pretrained.preprocessor)
    normalization = _settled(inputs.normalization, pretrained.normalization)
    names = config.get("id2label") or config.get("label_names") or ()
    if isinstance(names, dict):
        names = [names[index] for index in sorted(names, key=int)]
    named = bool(names) and list(names) != [f"LABEL_{index}" for index in range(len(names))]
    # The size of a DINOv2 is only that of its positions, and not that of its images.
    stated = None if pretrained.resizes_positions else _side(pretrained.stated_sides)
    facts = tuple(map(str, names)), Provenance(names_classes=named)
    size = inputs.image_size or stated
    return Inputs(size, inputs.preprocessing, normalization, inputs.obstacle, *facts)


def _settled(
    stated: Normalization | Untold | None, layer: Normalization | None
) -> Normalization | Untold | None:
    """Returns the normalisation, given the settings' and that of a layer within the checkpoint."""
    if layer and is_for_bytes(*layer):
        log.info("The weights' normalising layer takes pixels up to 255, so it is divided by that.")
        layer = _normalization(*(np.divide(part, 255) for part in layer))
    if stated is None or isinstance(stated, Untold):
        return stated or layer
    if layer:
        scales = (1, 255) if is_for_bytes(*stated) else (1,)
        harmless = [RAW, *([np.multiply(part, scale) for part in layer] for scale in scales)]
        if any(_agree(stated, other) for other in harmless):
            return layer
        return Untold(
            f"whether images get its settings' normalisation {stated}, its layer's {layer} or both",
            "all that is applied to pixels from 0 to 1",
        )
    if is_for_bytes(*stated):
        mean, std = (",".join(f"{value / 255:.4g}" for value in part) for part in stated)
        return Untold(
            f"why its mean {stated[0]} and std {stated[1]} suit pixels up to 255, when its "
            "settings are for pixels up to 1",
            f"{mean} and {std} if it was trained on pixels up to 255",
        )
    return stated


def _agree(first: Any, second: Any) -> bool:
    return all(np.allclose(a, b, 1e-3, 1e-3) for a, b in zip(first, second, strict=True))


def _timms_normalization(config: dict[str, Any]) -> Normalization | None:
    stated = "mean" in config and "std" in config
    return _normalization(config["mean"], config["std"]) if stated else None


def _from_timm(config: dict[str, Any], shown_size: int | None) -> Inputs:
    normalization = _timms_normalization(config)
    if "input_size" in config:
        size = _side(config["input_size"][1:])
    elif "crop_pct" in config and shown_size:
        size = shown_size
    else:
        obstacle = "crops to a size that is not stated" if "crop_pct" in config else ""
        return Inputs(normalization=normalization, obstacle=obstacle)
    resize = {"center": "shorter_side", "squash": "square"}.get(config.get("crop_mode", "center"))
    resized = math.floor(size / config.get("crop_pct", 0.875)) if size else 0
    name = config.get("interpolation", "bicubic").replace("random", "bilinear")
    interpolation = Image.Resampling[name.upper()].name.lower()
    if missing := [key for key in ("crop_pct", "interpolation") if key not in config]:
        log.info("The weights state no %s, so timm's default is taken.", " or ".join(missing))
    return _inputs(size, Preprocessing(resize or "", interpolation, resized, "even"), normalization)


def _from_transformers(config: dict[str, Any]) -> Inputs:
    processor = str(config.get("image_processor_type") or config.get("feature_extractor_type"))
    defaults = next((d for name, d in _PROCESSORS.items() if processor.startswith(name)), {})
    if processor.startswith(("ViT", *_PROCESSORS)):
        defaults = {"image_mean": 0.5, "image_std": 0.5, **defaults}
    config = {**defaults, **{key: value for key, value in config.items() if value is not None}}
    normalization: Normalization | None = None
    if config.get("do_normalize") is False:
        normalization = RAW
    elif "image_mean" in config:
        normalization = _normalization(config["image_mean"], config["image_std"])
    factor = config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1
    stated: Normalization | Untold | None = normalization
    if normalization and factor == 1 and any(normalization[0]) and not is_for_bytes(*normalization):
        stated = Untold(
            "whether its image processor, which does not rescale, was given pixels up to 1 or 255",
            f"its own {normalization[0]} and {normalization[1]}, divided by 255 in the second case",
        )
    elif normalization and not math.isclose(factor, 1 / 255):
        stated = _normalization(*(np.divide(part, 255 * factor) for part in normalization))
    elif not math.isclose(factor, 1 / 255):
        raise ValueError("its image processor scales the pixels, and names no mean")
    if "size" not in config or config.get("do_resize") is False:
        return Inputs(normalization=stated)

    size = resized = _side(config["size"])
    if isinstance(config["size"], dict):
        by_edge = config["size"].get("shortest_edge")
    else:
        by_edge = defaults.get("default_to_square") is False
    resize = "shorter_side" if by_edge else "square"
    if config.get("crop_pct") and size:  # ResNets use ConvNeXt's processor.
        resize = "shorter_side" if size < 384 else "square"
        resized = int(size / config["crop_pct"]) if size < 384 else size
    elif config.get("do_center_crop"):
        size = _side(config["crop_size"])
    interpolation = Image.Resampling(config.get("resample", 2)).name.lower()
    return _inputs(size, Preprocessing(resize, interpolation, resized or 0, "down"), stated)


def _normalization(mean: Any, std: Any) -> Normalization:
    return tuple(map(float, np.atleast_1d(mean))), tuple(map(float, np.atleast_1d(std)))


def _side(size: Any) -> int | None:
    """Returns the side of a square size given as a number, list or dict, or None if not square."""
    sides = set(np.ravel(list(size.values()) if isinstance(size, dict) else size)) - {None}
    return int(sides.pop()) if len(sides) == 1 else None


def _inputs(
    size: int | None, stated: Preprocessing, normalization: Normalization | Untold | None
) -> Inputs:
    """Returns `Inputs` with the stated preprocessing, or else with its obstacle."""
    if stated.resize and stated.resized_size and size and stated.resized_size >= size:
        return Inputs(size, stated, normalization)
    return Inputs(size, None, normalization, "pads images or makes them oblong")
