"""Runs our AutoAttack and the reference on the same weights and images: accuracy and time.

    python benchmarks/autoattack.py WORKDIR [--images 500] [--attacks standard apgd-ce ...]

WORKDIR is a finished run. The images are its test images, then its held-out ones, then, if those
are too few, its training images. The reference is pyautoattack on the run's export, with no
gradients of the weights. Our times include compilation, with no cache.
"""

import argparse
import functools
import logging
import runpy
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
import pyautoattack
import torch
from ml_collections import ConfigDict

import robust_vit_jax as rv
from robust_vit_jax.cli.process import split_cpu
from robust_vit_jax.config.derived import configured_network
from robust_vit_jax.experiment.build_data import build_data
from robust_vit_jax.models.preprocessing import to_pillow
from robust_vit_jax.runs.workdir import open_workdir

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


def read_images(
    config: ConfigDict, model: rv.Classifier, count: int
) -> tuple[np.ndarray, np.ndarray]:
    config.eval.limit = count
    data = build_data(config)
    splits = (data.test, data.holdout, data.train)
    places = [(split, place) for split in splits for place in range(len(split))][:count]
    examples = [split[place] for split, place in places]
    images = np.stack([model.preprocess(to_pillow(image)) for image, _ in examples])
    return images, np.array([label for _, label in examples])


def pytorch_model(model: rv.Classifier) -> torch.nn.Module:
    with tempfile.TemporaryDirectory() as folder:
        module = runpy.run_path(str(rv.export(model, folder) / "robust_model.py"))["RobustModel"]()
    return module.requires_grad_(False).to(DEVICE)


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
    parser.add_argument("workdir", type=Path)
    parser.add_argument("--images", type=int, default=500)
    parser.add_argument("--attacks", nargs="+", choices=OURS, default=list(OURS))
    parser.add_argument("--norm", choices=("linf", "l2"), help="the run's by default")
    parser.add_argument("--eps", type=float, help="the run's by default")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--batch-size", type=int, default=64, help="the most that ours may take")
    flags = parser.parse_args()
    with open_workdir(flags.workdir) as folder:
        config = folder.saved_config()
    split_cpu(flags.batch_size, configured_network(config))  # As the command does.
    jax.config.update("jax_enable_compilation_cache", False)
    torch.backends.cudnn.allow_tf32 = False
    logging.getLogger("auto-attack").setLevel(logging.ERROR)

    threat, model = config.threat, rv.load(flags.workdir)
    norm, eps = flags.norm or threat.norm, flags.eps or threat.eps
    images, labels = read_images(config, model, flags.images)
    module, y = pytorch_model(model), torch.tensor(labels)
    x = torch.tensor(images).permute(0, 3, 1, 2).contiguous()
    batch_size = fastest_batch(module, x)

    def accuracy(adversarial: np.ndarray) -> float:
        """PyTorch judges both."""
        delta = (adversarial - images).reshape(len(labels), -1)
        assert np.linalg.norm(delta, np.inf if norm == "linf" else 2, axis=1).max() <= eps + 1e-5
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
            reference.attacks_to_run = [name]  # With the settings of standard.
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
