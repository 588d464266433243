"""Finds out what an image processor of transformers does, by showing it a few images.

Each class reads the same settings in its own way, so the settings only suggest what to compare.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image

from robust_vit_jax.models.family import Untold
from robust_vit_jax.models.preprocessing import Preprocessing, to_pillow
from robust_vit_jax.weights.inputs import Inputs

_SHAPES = (83, 61), (300, 457)  # One is enlarged and upright, and the other shrunk and wide.
_TOLERANCE = 0.5 / 255
_UNLIKE_OURS = "is more than a resize and a central crop"


def measured(processor: Any, channels: int) -> tuple[Inputs, bool]:
    """Returns the `Inputs` that reproduce a processor, and whether it turns RGB into BGR."""

    def processed(pixels: np.ndarray) -> np.ndarray:
        return np.moveaxis(
            np.asarray(processor(to_pillow(pixels))["pixel_values"][0], float), 0, -1
        )

    def of_colour(*colour: int) -> np.ndarray:
        result = processed(np.full((*_SHAPES[0], channels), colour[:channels], np.uint8))
        return np.asarray(result[result.shape[0] // 2, result.shape[1] // 2])

    black, white = of_colour(0, 0, 0), of_colour(255, 255, 255)
    bgr = channels == 3 and of_colour(255, 0, 0)[0] == black[0]
    order = slice(None, None, -1 if bgr else 1)
    std = 1 / (white - black)[order]
    mean = -black[order] * std
    normalization: Any = tuple(tuple(float(f"{x + 0:.7g}") for x in part) for part in (mean, std))
    if processor.do_normalize and not processor.do_rescale and np.any(mean) and max(mean) < 1 / 255:
        normalization = Untold(
            "whether its image processor, which does not rescale, was given pixels up to 1 or 255",
            "its own, divided by 255 in the second case",
        )

    random = np.random.default_rng(0)
    probes = [random.integers(256, size=(*shape, channels), dtype=np.uint8) for shape in _SHAPES]
    results = [processed(probe)[..., order] * std + mean for probe in probes]
    if [result.shape for result in results] == [probe.shape for probe in probes]:
        return Inputs(normalization=normalization), bgr
    size, *others = {side for result in results for side in result.shape[:2]}
    if others:
        return Inputs(None, None, normalization, "makes images oblong"), bgr
    for candidate in _candidates(processor, size):
        ours = [candidate.apply(probe, size) / 255 for probe in probes]
        if np.allclose(ours, results, rtol=0, atol=_TOLERANCE):
            return Inputs(size, candidate, normalization), bgr
    return Inputs(size, None, normalization, _UNLIKE_OURS), bgr


def _candidates(processor: Any, size: int) -> Iterator[Preprocessing]:
    stated = dict(processor.size or {})
    side = stated.get("shortest_edge") or stated.get("height") or size
    share = getattr(processor, "crop_pct", None) or 1
    interpolation = Image.Resampling(processor.resample).name.lower()
    for resized in dict.fromkeys((side, int(side / share), int(256 / 224 * side))):
        for resize in ("square", "shorter_side") if resized >= size else ():
            yield Preprocessing(resize, interpolation, resized, "down")
