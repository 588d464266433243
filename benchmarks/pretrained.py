"""Compares imported models with their own libraries on photos, each through its own preprocessing.

    python benchmarks/pretrained.py FOLDER [--models HUB_NAME ...]

FOLDER holds the photos, at any depth. Exits with 1 if a model agrees on fewer than 99% of them.
"""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import timm
import torch
import transformers
from PIL import Image

import robust_vit_jax as rv
from robust_vit_jax.data.decode import SUFFIXES

MODELS = (
    "google/vit-base-patch16-224",
    "microsoft/swin-tiny-patch4-window7-224",
    "microsoft/resnet-50",
    "timm/resnet50.a1_in1k",
    "timm/resnet18.a1_in1k",
    "timm/convnext_tiny.fb_in1k",
)
BATCH = 14


def reference(source: str) -> Callable[[list[Image.Image]], torch.Tensor]:
    """From photos to logits, as the model's own page says to."""
    if source.startswith("timm/"):
        model = timm.create_model(f"hf-hub:{source}", pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        return lambda photos: model(torch.stack([transform(photo) for photo in photos]))
    processor = transformers.AutoImageProcessor.from_pretrained(source)
    model = transformers.AutoModelForImageClassification.from_pretrained(source).eval()
    return lambda photos: model(**processor(photos, return_tensors="pt")).logits


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    arguments = parser.parse_args()
    files = sorted(f for f in arguments.folder.rglob("*") if f.suffix.lower() in SUFFIXES)
    if not files:
        parser.error(f"{arguments.folder} holds no photos.")

    rows, worst = [], 1.0
    for source in arguments.models:
        ours, theirs = rv.create_model("auto", pretrained=source), reference(source)
        same, error = 0, 0.0
        for start in range(0, len(files), BATCH):
            photos = [Image.open(file) for file in files[start : start + BATCH]]
            logits = np.asarray(ours(np.stack([ours.preprocess(photo) for photo in photos])))
            with torch.no_grad():
                expected = theirs([photo.convert("RGB") for photo in photos]).numpy()
            same += int((logits.argmax(axis=-1) == expected.argmax(axis=-1)).sum())
            error = max(error, np.abs(logits - expected).max())
        rows.append(f"| `{source}` | {same} of {len(files)} | {error:.1e} |")
        worst = min(worst, same / len(files))
    print("| Weights | Same top-1 class | Largest logit difference |", "|---|--:|--:|", sep="\n")
    print(*rows, sep="\n")
    return int(worst < 0.99)


if __name__ == "__main__":
    sys.exit(main())
