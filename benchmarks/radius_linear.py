"""Compares the radius search with the exact radii of linear models.

    python benchmarks/radius_linear.py [--classes 2 3 10 200] [--images N]

The classes' slopes differ in size, so the nearest boundary is often not that of the second logit,
and half of the pixels are 0 or 1. The exit status is 1 if a radius is below the exact one, or if
the median is over 2% above it.
"""

import argparse
import itertools
import sys

import jax
import numpy as np
from radius import measure
from scipy.optimize import brentq, linprog

_SHAPE = (4, 4, 3)


def exact_radii(weights: np.ndarray, logits: np.ndarray, x: np.ndarray, norm: str) -> np.ndarray:
    """Returns the distance within [0, 1] from one image to each class's boundary with its own."""
    label, weights = logits.argmax(), weights.astype(np.float64)
    planes = zip(weights.T - weights[:, label], logits[label] - logits, strict=True)
    return np.array([_distance(slope, gap, x.ravel(), norm) for slope, gap in planes])


def _distance(slope: np.ndarray, gap: float, x: np.ndarray, norm: str) -> float:
    """Reaches the plane slope·δ = gap by linear programming or, under L2, by duality."""
    room, slope, size = np.where(slope > 0, 1 - x, x), np.abs(slope), len(x)
    if slope @ room <= gap:
        return np.inf
    if norm == "l2":
        scale = brentq(lambda t: slope @ np.minimum(t * slope, room) - gap, 0, 1e9)
        return np.linalg.norm(np.minimum(scale * slope, room))
    if norm == "l1":
        return linprog(np.ones(size), [-slope], [-gap], bounds=[(0, r) for r in room]).fun
    rows = np.block([[np.eye(size), -np.ones((size, 1))], [-slope, 0]])
    bounds = [(0, r) for r in (*room, 1)]
    return linprog(np.eye(size + 1)[-1], rows, [0] * size + [-gap], bounds=bounds).fun


def _linear(weights: np.ndarray, x: np.ndarray) -> np.ndarray:
    return (x.reshape(len(x), -1) - 0.5) @ weights


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--classes", nargs="+", type=int, default=[2, 3, 10, 200])
    parser.add_argument("--images", type=int, default=30)
    flags = parser.parse_args()

    print("| Norm | Classes | Not the second logit | Least | Median | Most |\n|---|" + "--:|" * 5)
    failed = False
    for norm, classes in itertools.product(("linf", "l2", "l1"), flags.classes):
        random = np.random.default_rng(classes)
        images = random.uniform(-0.5, 1.5, (flags.images, *_SHAPE)).clip(0, 1).astype(np.float32)
        sizes = random.lognormal(0, 0.7, classes)
        weights = (sizes * random.standard_normal((images[0].size, classes))).astype(np.float32)
        logits = _linear(weights.astype(np.float64), images.astype(np.float64))
        pairs = zip(logits, images, strict=True)
        exact = np.array([exact_radii(weights, z, x, norm) for z, x in pairs])
        model = jax.tree_util.Partial(_linear, weights)
        radii = measure(model, images, logits.argmax(axis=1), "radius", eps=0, norm=norm).radii
        ratios = np.percentile(radii / exact.min(axis=1), [0, 50, 100])
        others = np.mean(exact.argmin(axis=1) != logits.argsort(axis=1)[:, -2])
        cells = " | ".join(f"{ratio:.4f}" for ratio in ratios)
        print(f"| {norm} | {classes} | {others:.0%} | {cells} |", flush=True)
        failed |= not (ratios[0] >= 1 and ratios[1] <= 1.02)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
