"""Compares the radius search with adaptive AutoAttack on published robust networks.

    python benchmarks/radius.py FOLDER [--networks wong_mnist runs/quickstart ...] [--images N]
        [--multiples 0.5 1.5] [--seed N]

FOLDER holds the networks; see published_networks.py. Each cell counts the images that are robust on
the search's curve, and then under `autoattack_adaptive` at that radius. The costs are those of the
whole attack `radius`, as multiples of `autoattack_adaptive`'s at ε, once both are compiled. The
exit status is 1 if the curve at ε is over one image too high, or if a cost is over 3.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import robust_vit_jax as rv
from robust_vit_jax.evaluation.image_rows import IMAGES, parse_csv

_ADAPTIVE = "autoattack_adaptive"


class Measured(NamedTuple):
    """Each image's radius, with the passes and the CPU-seconds that they took in all."""

    radii: np.ndarray
    passes: int
    seconds: float


def measure(model: Any, images: Any, labels: Any, attack: str, **settings: Any) -> Measured:
    with tempfile.TemporaryDirectory() as folder:
        started = time.process_time()
        report = rv.evaluate(model, images, labels, attacks=attack, workdir=folder, **settings)
        seconds = time.process_time() - started
        radii = [row.radius for row in parse_csv((Path(folder) / IMAGES).read_bytes())]
    return Measured(np.array(radii), sum(report["passes"][attack].values()), seconds)


def main() -> int:
    from published_networks import NETWORKS  # These two load PyTorch.
    from subjects import load_subject

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--networks", nargs="+", default=list(NETWORKS))
    parser.add_argument("--images", type=int, default=200, help="the most for each network")
    parser.add_argument("--multiples", nargs="+", type=float, default=[0.5, 1.5], help="of ε")
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()

    multiples, failed = sorted({1, *flags.multiples}), False
    header = ["Network", "Images", *(f"{k:g}ε" for k in multiples), "Passes", "Time"]
    print(f"| {' | '.join(header)} |\n|---|" + "--:|" * (len(header) - 1), flush=True)
    for name in flags.networks:
        _, model, _, images, labels, threat, _ = load_subject(name, flags.folder, flags.images)
        # A run's training images fill up a small test set; only attacks are compared.
        settings = {"norm": threat.norm, "seed": flags.seed, "allow_training_images": True}
        eps = threat.eps
        for attack in ("radius", _ADAPTIVE):  # Only a whole run compiles every batch size.
            measure(model, images, labels, attack, eps=eps, **settings)
        search = measure(model, images, labels, "radius", eps=eps, **settings)
        peers = {
            k: measure(model, images, labels, _ADAPTIVE, eps=k * eps, **settings) for k in multiples
        }
        counts = {k: [np.sum(x.radii > k * eps) for x in (search, peers[k])] for k in multiples}
        costs = search.passes / peers[1].passes, search.seconds / peers[1].seconds
        cells = [f"{ours} / {theirs}" for ours, theirs in counts.values()]
        cells += [f"{cost:.2f}×" for cost in costs]
        print(f"| {name} | {len(labels):,} | {' | '.join(cells)} |", flush=True)
        failed |= counts[1][0] > counts[1][1] + 1 or max(costs) > 3
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
