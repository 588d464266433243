"""Trains the quickstart with each recipe, and prints a Markdown table of the results.

python benchmarks/recipes.py [--out runs/recipes]
"""

import argparse
import logging
from pathlib import Path
from typing import Any

import numpy as np

import robust_vit_jax as rv
from robust_vit_jax.config.resolve import resolve
from robust_vit_jax.data.sources import load_digits

_ADAMW = {"optimizer.name": "adamw", "optimizer.lr": 0.003, "optimizer.weight_decay": 0.05}
RECIPES: list[dict[str, Any]] = [
    {},
    _ADAMW,
    {"optimizer.schedule": "cosine", "optimizer.warmup_epochs": 2},
    {"optimizer.schedule": "cyclic"},
    {"label_smoothing": 0.1},
    {"warmup.eps_epochs": 10},
    {"ema_decay": 0.99},
    {"attack.name": "apgd", "attack.steps": 2},
    {"model.stem": "conv"},
    {"attack.name": "nfgsm", "attack.steps": 1},
    {"awp.gamma": 0.01},
    {"data.extra_images": "blends.npz", "data.extra_share": 0.3},
    {"threat.norm": "l2", "threat.eps": 0.5, "attack.step_size": 0.25},
    {"threat.norm": "l2", "threat.eps": 0.5, "attack.step_size": 0.25, "method": "natural"},
]


def write_blends(file: Path) -> None:
    """In place of a generator's images: means of two training digits of one class."""
    pixels, labels = map(np.array, zip(*load_digits(0).train, strict=True))
    random = np.random.default_rng(0)
    selected = random.integers(len(labels), size=5000)
    partners = [random.choice(np.flatnonzero(labels == labels[one])) for one in selected]
    np.savez(file, image=pixels[selected] // 2 + pixels[partners] // 2, label=labels[selected])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("runs/recipes"))
    out = parser.parse_args().out
    logging.getLogger("robust_vit_jax").setLevel(logging.ERROR)
    out.mkdir(parents=True, exist_ok=True)
    write_blends(out / "blends.npz")
    base = {"data.holdout": 0, "eval.attacks": "pgd20,autoattack_fast"}
    print("| Keys | Natural | PGD-20 | AutoAttack `fast` |\n|---|--:|--:|--:|")
    for number, keys in enumerate(RECIPES):
        files = (
            {"data.extra_images": out / keys["data.extra_images"]}
            if "data.extra_images" in keys
            else {}
        )
        config = resolve(rv.load_config("configs/quickstart.py"), base | keys | files)
        accuracy = rv.train(config, out / str(number))["accuracy"]
        shown = " ".join(f"`{key}={value}`" for key, value in keys.items()) or "none"
        figures = " | ".join(
            f"{accuracy[name]:.1f}" for name in ("natural", "pgd20", "autoattack_fast")
        )
        print(f"| {shown} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
