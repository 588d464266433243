"""Times the attacks' own work in an iteration, beside pyautoattack's, on a module that is free.

    python benchmarks/own_work.py [--size 224] [--batch-size 64] [--rounds 3] [--attacks apgd-ce]

Both attack the same PyTorch module under L∞, ours through `rv.from_torch`. The module notes when it
is called, so the times leave out compiling and starting, and include all between two passes.
"""

import argparse
import functools
import logging
import statistics
import time
from typing import Any

import jax
import numpy as np
import pyautoattack
import torch

import robust_vit_jax as rv

DEVICE, EPS = "cuda" if torch.cuda.is_available() else "cpu", 4 / 255
# Each attack's iterations, and the module's calls in one.
ATTACKS = {"apgd-ce": (40, 1), "fab-t": (16, 2), "square": (80, 1)}


class Free(torch.nn.Module):
    """Always predicts class 0, from one column of pixels, and notes when it gets a whole batch."""

    def __init__(self, batch_size: int) -> None:
        super().__init__()
        self.register_buffer("slopes", -torch.arange(10.0))
        self.batch_size, self.calls = batch_size, list[float]()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if len(x) == self.batch_size:
            self.calls.append(time.perf_counter())
        return (1 + x[:, 0, :, 0].mean(1, keepdim=True)) * self.slopes


def ours(name: str, module: Free, x: torch.Tensor, iterations: int) -> None:
    attack = {
        "apgd-ce": functools.partial(rv.attacks.apgd, steps=iterations),
        "fab-t": functools.partial(rv.attacks.fab, steps=iterations, targets=1),
        "square": functools.partial(rv.attacks.square, queries=iterations),
    }[name]
    images, labels = x.permute(0, 2, 3, 1).cpu().numpy(), np.zeros(len(x), int)
    attack(rv.from_torch(module), images, labels, key=jax.random.key(0), eps=EPS, batch_size=len(x))


def theirs(name: str, module: Free, x: torch.Tensor, iterations: int) -> None:
    reference = pyautoattack.AutoAttack(module, eps=EPS, seed=0, device=DEVICE)
    reference.apgd.n_iter = reference.fab.n_iter = reference.square.n_queries = iterations
    reference.fab.targeted, reference.fab.n_target_classes, reference.fab.n_restarts = True, 1, 1
    attack = {"apgd-ce": reference.apgd, "fab-t": reference.fab, "square": reference.square}[name]
    attack.perturb(x, torch.zeros(len(x), dtype=torch.long, device=DEVICE))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--attacks", nargs="+", choices=ATTACKS, default=list(ATTACKS))
    flags = parser.parse_args()
    logging.getLogger("auto-attack").setLevel(logging.ERROR)
    x = torch.rand(flags.batch_size, 3, flags.size, flags.size, device=DEVICE)
    module = Free(len(x)).to(DEVICE)

    def milliseconds(run: Any, name: str) -> float:
        (iterations, calls), module.calls = ATTACKS[name], []
        run(name, module, x, iterations)
        assert len(module.calls) >= iterations * calls, "The attack ended early."
        timed = iterations - 4  # This leaves out the calls before and after the iterations.
        return 1000 * (module.calls[-3] - module.calls[-3 - timed * calls]) / timed

    print("| Attack | Ours, ms | Reference, ms | Speed |\n|---|--:|--:|--:|")
    for name in flags.attacks:
        rounds = [[milliseconds(run, name) for run in (ours, theirs)] for _ in range(flags.rounds)]
        own, reference = map(statistics.median, zip(*rounds, strict=True))
        print(f"| {name} | {own:,.1f} | {reference:,.1f} | {reference / own:.1f}× |", flush=True)


if __name__ == "__main__":
    main()
