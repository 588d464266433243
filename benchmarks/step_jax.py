"""Our side of `train_step.py`: the step that `robust-vit` compiles, on one accelerator or a CPU."""

import functools
import os
import resource
import timeit
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import robust_vit_jax as rv
from robust_vit_jax.cli.process import tune_for_cpu
from robust_vit_jax.config.derived import configured_network, model_sizes
from robust_vit_jax.config.resolve import resolve
from robust_vit_jax.experiment.build_step import (
    build_step_settings,
    for_training,
    with_verified_attention,
)
from robust_vit_jax.models.arithmetic import PRECISIONS, Arithmetic, matmul
from robust_vit_jax.runtime import devices
from robust_vit_jax.runtime.accelerator import share_gpu_memory
from robust_vit_jax.training.sharding import compile_step
from robust_vit_jax.training.step import StepSettings, initial_state

share_gpu_memory()  # PyTorch needs some too.
_run: dict[Any, Any] = {}


def describe() -> tuple[str, str]:
    device = jax.devices()[0]
    facts = f"{device.device_kind}, {os.cpu_count()} cores, JAX {jax.__version__}"
    return device.platform, f"{facts} in {devices.fastest_precision(devices.local_mesh())}"


def abilities() -> tuple[str, int]:
    """The precision that training takes, and the bytes that JAX may use on an accelerator."""
    memory = jax.devices()[0].memory_stats() or {}
    return devices.fastest_precision(devices.local_mesh()), memory.get("bytes_limit", 0)


def quickstart(keys: dict[str, Any], workdir: str) -> dict[str, Any]:
    keys = {"layout": "accelerator", "eval.attacks": "pgd20,autoattack", **keys}
    return rv.train(resolve(rv.load_config("configs/quickstart.py"), keys), workdir)


def matmul_peaks() -> dict[str, float]:
    side = 2048 if jax.default_backend() == "cpu" else 8192
    product, peaks = jax.jit(matmul, static_argnums=(0, 3)), {}
    for precision in PRECISIONS:
        a = jax.random.normal(jax.random.key(0), (side, side), precision)

        def once(a: jax.Array = a, precision: str = precision) -> None:
            product("ni,io->no", a, a, Arithmetic(precision)).block_until_ready()

        peaks[precision] = 2 * side**3 / min(timeit.repeat(once, number=1, repeat=10))
    return peaks


def set_up(name: str, image_size: int, patch_size: int, batch_size: int, steps: int = 10) -> None:
    keys = {"model.name": name, "model.patch_size": patch_size, "data.image_size": image_size}
    # A small rate, so that random labels cannot make it diverge.
    keys |= {"batch_size": batch_size, "optimizer.lr": 1e-3, "attack.steps": steps}
    if name.startswith("resnet"):
        keys |= {"model.stem": "cifar", "warmup.epochs": 0}
    configs = {method: resolve({"method": method}, keys) for method in ("at", "trades")}
    tune_for_cpu(batch_size, configured_network(configs["at"]))
    mesh = devices.make_mesh(None if jax.default_backend() == "cpu" else 1)
    all_settings = {
        method: build_step_settings(config, 1000, mesh) for method, config in configs.items()
    }
    model = rv.create_model(name, num_classes=10, **model_sizes(configs["at"]))
    model = with_verified_attention(for_training(model, configs["at"], mesh), configs["at"], mesh)
    random = np.random.default_rng(0)
    pixels = random.integers(256, size=(batch_size, *model.input_shape), dtype=np.uint8)
    _run.clear()
    _run.update(
        state=jax.device_put(initial_state(model, all_settings["at"]), devices.replicated(mesh)),
        settings=devices.replicate(all_settings, mesh),
        batch=devices.from_local_rows(mesh, (pixels, np.arange(batch_size, dtype=np.int32) % 10)),
        compile=functools.partial(compile_step, mesh),
        count=0,
    )


def _settings(method: str, p: float) -> StepSettings:
    settings = _run["settings"][method]
    own_program = _run["state"].model.network.arithmetic.for_accelerator and not p
    return settings.after_warmup() if own_program else settings


def compiled(method: str, p: float = 0.0) -> jax.stages.Compiled:
    settings = _settings(method, p)
    if (key := (method, settings.warmup)) not in _run:
        _run[key] = _run["compile"](_run["state"], settings)
    return _run[key]


def compile_for(method: str, p: float) -> None:
    compiled(method, p)


def step(method: str, p: float) -> float:
    settings, state = _run["settings"][method], _run["state"]
    _run["count"] += 1  # For other draws each time.
    number = jnp.int32(round(settings.warmup.steps * (1 - p)) + _run["count"])
    program, settings = compiled(method, p), _settings(method, p)
    state = state._replace(step=jax.device_put(number, state.step.sharding))
    _run["state"], metrics = jax.block_until_ready(program(state, *_run["batch"], settings))
    return float(metrics["loss"])


def peak_bytes() -> int:
    on_device = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    return on_device or 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
