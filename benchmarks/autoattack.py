"""Runs our AutoAttack and the reference on the same weights and images: accuracy and time.

    python benchmarks/autoattack.py NETWORK [--images 500] [--attacks standard apgd-ce ...]
        [--folder FOLDER] [--from-torch]

NETWORK is a finished work directory, or the name of a published network in FOLDER. The reference is
pyautoattack on the network in PyTorch, with no gradients of the weights. With --from-torch, ours
attacks that same module at the same batch size. Our times include compilation, with no cache.
"""

import argparse
import functools
import logging
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
import pyautoattack
import torch
from published_networks import NETWORKS
from subjects import load_subject

import robust_vit_jax as rv
from robust_vit_jax.cli.process import tune_for_cpu
from robust_vit_jax.config.derived import configured_network
from robust_vit_jax.runs.workdir import open_workdir
from robust_vit_jax.threat import NORMS

OURS = {
    "standard": rv.attacks.autoattack,
    "fast": functools.partial(rv.attacks.autoattack, version="fast"),
    "apgd-ce": rv.attacks.apgd,
    "apgd-dlr": functools.partial(rv.attacks.apgd, loss="dlr"),
    "apgd-t": functools.partial(rv.attacks.apgd, targeted=True),
    "fab": rv.attacks.fab,
    "fab-t": functools.partial(rv.attacks.fab, targeted=True),
    "square": rv.attacks.square,
}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def fastest_batch(module: torch.nn.Module, x: torch.Tensor) -> int:
    """The reference gets the batch size at which this machine runs its model fastest."""

    def seconds_an_image(size: int) -> float:
        batch, times = x[:size].to(DEVICE), []
        for _ in range(7):
            started = time.perf_counter()
            with torch.no_grad():
                module(batch).sum().item()
            torch.autograd.grad(module(batch.requires_grad_()).sum(), batch)[0].sum().item()
            times.append(time.perf_counter() - started)
        return min(times) / len(batch)

    return min((32, 64, 125, 250, 500), key=seconds_an_image)


def timed(function: Callable[[], np.ndarray]) -> tuple[np.ndarray, float]:
    started = time.perf_counter()
    return function(), time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("network")
    parser.add_argument("--folder", type=Path, default=Path("published"))
    parser.add_argument("--from-torch", action="store_true")
    parser.add_argument("--images", type=int, default=500)
    parser.add_argument("--attacks", nargs="+", choices=OURS, default=list(OURS))
    parser.add_argument("--norm", choices=NORMS, help="the network's by default")
    parser.add_argument("--eps", type=float, help="the network's by default")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--batch-size", type=int, default=64, help="the most that ours may take")
    flags = parser.parse_args()
    if flags.network not in NETWORKS and not flags.from_torch:
        with open_workdir(flags.network) as folder:  # The command splits the CPU too.
            tune_for_cpu(flags.batch_size, configured_network(folder.saved_config()))
    jax.config.update("jax_enable_compilation_cache", False)
    torch.backends.cudnn.allow_tf32 = False
    logging.getLogger("auto-attack").setLevel(logging.ERROR)

    _, model, module, images, labels, threat, _ = load_subject(
        flags.network, flags.folder, flags.images
    )
    norm, eps = flags.norm or threat.norm, flags.eps or threat.eps
    module, y = module.to(DEVICE), torch.tensor(labels)
    x = torch.tensor(images).permute(0, 3, 1, 2).contiguous()
    batch_size = fastest_batch(module, x)
    if flags.from_torch:
        model, flags.batch_size = rv.from_torch(module), batch_size

    def accuracy(adversarial: np.ndarray) -> float:
        """PyTorch judges both."""
        delta = (adversarial - images).reshape(len(labels), -1)
        assert np.linalg.norm(delta, float(norm[1:]), axis=1).max() <= eps + 1e-5 * max(1, eps)
        batches = torch.tensor(adversarial).permute(0, 3, 1, 2).split(batch_size)
        predicted = torch.cat([module(batch.to(DEVICE)).argmax(1).cpu() for batch in batches])
        return 100 * (predicted == y).double().mean().item()

    def ours(name: str, seed: int) -> np.ndarray:
        jax.clear_caches()
        settings = {"eps": eps, "norm": norm, "batch_size": flags.batch_size}
        return np.asarray(OURS[name](model, images, labels, key=jax.random.key(seed), **settings))

    def theirs(name: str, seed: int) -> np.ndarray:
        settings = {"norm": norm.capitalize(), "eps": eps, "seed": seed, "device": DEVICE}
        reference = pyautoattack.AutoAttack(module, **settings)
        if name != "standard":
            reference.attacks_to_run = [name]  # It gets our restarts and targets, under L1 too.
            reference.apgd.n_restarts, reference.apgd_targeted.n_target_classes = 1, 9
        found, _ = reference.run_standard_evaluation(x, y, batch_size=batch_size)
        return found.permute(0, 2, 3, 1).numpy()

    print(f"{len(labels)} images, {norm} ε = {eps:.4g}, natural accuracy {accuracy(images):.1f}%")
    print(f"{jax.device_count()} × {jax.devices()[0].device_kind}; reference batch {batch_size}\n")
    print("| Attack | Seed | Ours, % | Reference, % | Ours, s | Reference, s | Speed |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name in flags.attacks:
        for seed in flags.seeds:
            found, seconds = timed(functools.partial(ours, name, seed))
            row = [f"{accuracy(found):.1f}", "", f"{seconds:.0f}", "", ""]
            if name != "fast":  # The reference has no such version.
                found, reference = timed(functools.partial(theirs, name, seed))
                row[1], row[3] = f"{accuracy(found):.1f}", f"{reference:.0f}"
                row[4] = f"{reference / seconds:.2f}×"
            print(f"| {name} | {seed} | {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
