"""One contender in `accelerator.py`'s timing of the attacks: ours, or pyautoattack.

The network has random weights, and a bias that keeps every image in class 0. Images that resist are
nearly all of an evaluation's cost, and here no contender can gain by luck.
"""

import logging
import time
from typing import Any

import jax
import numpy as np

import robust_vit_jax as rv

EPS, _LEAD = 4 / 255, 20.0
_run: dict[str, Any] = {}
jax.config.update("jax_enable_compilation_cache", False)


def set_up(name: str, sizes: dict[str, Any], count: int, contender: str) -> None:
    model = rv.create_model(name, **sizes)
    head = model.params["head"] | {"bias": model.params["head"]["bias"].at[0].set(_LEAD)}
    model = model.replace(params=model.params | {"head": head})
    images = np.random.default_rng(0).random((count, *model.input_shape), np.float32)
    _run.update(model=model, images=images, labels=np.zeros(count, int))
    if contender != "native":
        import torch
        from subjects import exported

        torch.backends.cudnn.benchmark = True
        _run["device"] = "cuda" if torch.cuda.is_available() else "cpu"
        _run["module"] = exported(model).to(_run["device"])
        _run["model"] = rv.from_torch(_run["module"])


def ours(attack: str) -> tuple[float, float, float]:
    """Returns the accuracy, and the seconds of a first call, which compiles, and of a second."""
    seconds = []
    for _ in range(2):
        started, data = time.perf_counter(), (_run["images"], _run["labels"])
        report = rv.evaluate(_run["model"], *data, eps=EPS, attacks=attack, batch_size=len(data[0]))
        seconds.append(time.perf_counter() - started)
    return report["accuracy"][attack], seconds[0], seconds[1]


def reference() -> tuple[float, float, float]:
    """As `ours`, in PyTorch's default precision. A first pass lets cuDNN choose its kernels."""
    import pyautoattack
    import torch

    logging.getLogger("auto-attack").setLevel(logging.ERROR)
    module, device = _run["module"], _run["device"]
    x = torch.tensor(_run["images"], device=device).permute(0, 3, 1, 2).contiguous()
    y = torch.tensor(_run["labels"], device=device)
    module(x.clone().requires_grad_()).sum().backward()
    attack, started = pyautoattack.AutoAttack(module, eps=EPS, device=device), time.perf_counter()
    _, predicted = attack.run_standard_evaluation(x, y, batch_size=len(x))
    accuracy = 100 * (predicted == y).double().mean().item()
    seconds = time.perf_counter() - started
    return accuracy, seconds, seconds
