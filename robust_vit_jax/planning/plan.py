"""`--mode=plan`: whether a config fits a GPU, and the least time that it can take there."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from jax.sharding import Mesh
from ml_collections import ConfigDict

from robust_vit_jax.classifier import Classifier, parameter_count
from robust_vit_jax.config import flatten, resolve
from robust_vit_jax.console import log
from robust_vit_jax.files import write_whole
from robust_vit_jax.memory import GIB
from robust_vit_jax.planning.compiler import compile_only_mesh, with_compiler
from robust_vit_jax.planning.costs import (
    EvaluationCost,
    StepCost,
    evaluation_cost,
    model_of_shapes,
    step_cost,
    ways_to_fit,
)
from robust_vit_jax.planning.gpus import Gpu
from robust_vit_jax.planning.workload import Workload, workload
from robust_vit_jax.storage import open_workdir
from robust_vit_jax.training.combinations import check_divides
from robust_vit_jax.training.start import checked_config

_PROGRAM = "plan/train_step.hlo"
_JAX_SHARE = 0.75  # of a GPU's memory, unless XLA_PYTHON_CLIENT_MEM_FRACTION says otherwise
_LARGEST_SHARE = 0.95


@dataclasses.dataclass(frozen=True)
class Plan:
    """Times are lower bounds, in seconds."""

    config: ConfigDict
    gpu: Gpu
    mesh: Mesh
    data: Workload
    model: Classifier
    step: StepCost
    evaluation: EvaluationCost

    @property
    def limit(self) -> float:
        return _JAX_SHARE * self.gpu.memory

    @property
    def steps(self) -> int:
        return int(self.config.epochs * (self.data.train // self.config.batch_size))

    @property
    def peak(self) -> float:
        narrow = self.config.precision == "bfloat16"
        return self.gpu.bfloat16_peak if narrow else self.gpu.float32_peak

    @property
    def step_seconds(self) -> tuple[float, float]:
        """From FLOPs, and from bytes."""
        return self.step.flops / self.peak, self.step.traffic.bytes / self.gpu.bandwidth

    @property
    def evaluation_seconds(self) -> float:
        """If half of the test images withstand every attack, and the others cost nothing."""
        return self.data.test / 2 * self.evaluation.flops / self.gpu.float32_peak / self.mesh.size

    def ways_to_fit(self) -> list[tuple[dict[str, Any], int]]:
        return ways_to_fit(self.config, self.model, self.mesh, self.step, self.limit)


def make_plan(config: ConfigDict, gpu: Gpu, devices: int) -> Plan:
    """Needs `with_compiler`."""
    config = resolve(config, {"precision": "bfloat16"} if config.precision == "auto" else {})
    mesh, data = compile_only_mesh(gpu, devices), workload(config)
    model = model_of_shapes(config, num_classes=data.classes, channels=data.channels)
    log.info("Compiling for the %s. A large model takes a few minutes.", gpu.title)
    step = step_cost(config, model, mesh)
    # Held-out images are evaluated between epochs, beside the state of training.
    beside = step.resident if config.data.holdout else 0
    evaluation = evaluation_cost(config, model, mesh, _JAX_SHARE * gpu.memory, beside)
    return Plan(config, gpu, mesh, data, model, step, evaluation)


def plan_run(
    base: ConfigDict, overrides: Mapping[str, Any], workdir: str, gpu: Gpu, devices: int
) -> str:
    """The plan in words. It writes the step's program to the work directory, and nothing else."""
    given = {**flatten(base), **overrides}
    if given.get("data.name") == "folder" and not given.get("data.dir"):
        given["data.dir"] = "a folder that is yet to come"
    config = checked_config(given, training=True)
    check_divides(config, devices)
    with open_workdir(workdir) as folder:
        words, program = with_compiler(_plan_in_words, config, gpu, devices)
        (folder / _PROGRAM).parent.mkdir(parents=True, exist_ok=True)
        write_whole(folder / _PROGRAM, program)
    return f"{words}\n\nThe step after the warm-up: {folder}/{_PROGRAM}"


def _plan_in_words(config: ConfigDict, gpu: Gpu, devices: int) -> tuple[str, str]:
    plan = make_plan(config, gpu, devices)
    return _describe(plan), plan.step.program


def figure(number: float) -> str:
    """To three significant digits, or as a whole number."""
    return (
        f"{number:,.0f}"
        if number >= 100
        else np.format_float_positional(number, 3, fractional=False, trim="-")
    )


def duration(seconds: float) -> str:
    units = {"h": 3600, "min": 60, "s": 1, "ms": 0.001}
    unit = next((unit for unit in units if seconds >= units[unit]), "ms")
    return f"{figure(seconds / units[unit])} {unit}"


def _describe(plan: Plan) -> str:
    config, gpu, data, step = plan.config, plan.gpu, plan.data, plan.step
    by_flops, by_bytes = plan.step_seconds
    images = f"{data.train:,} images to train on, {data.test:,} to test, {data.classes:,} classes"
    lines = {
        "Model": f"{config.model.name}, {parameter_count(plan.model):,} parameters, in "
        f"{config.precision}, at a batch of {config.batch_size}",
        "Data": images + ", all assumed: the data is not at hand" * data.assumed,
        "Devices": f"{plan.mesh.size} × {gpu.title}, with {figure(gpu.memory / GIB)} GiB each, of "
        f"which JAX takes {figure(plan.limit / GIB)}",
        "Training": f"{figure(step.memory / GIB)} GiB on each device. {_describe_fit(plan)}",
        "Evaluation": f"{figure(plan.evaluation.memory / GIB)} GiB on each device, which attacks "
        f"{plan.evaluation.images:,} images at a time."
        + " It does not fit."
        * (plan.evaluation.memory > plan.limit),
        "A step": f"{figure(step.flops / 1e12)} TFLOP and {figure(step.traffic.bytes / 1e9)} GB in "
        f"{step.traffic.kernels:,} kernels on each device:\nat least {duration(by_flops)} from "
        f"FLOPs, and {duration(by_bytes)} from bytes",
        "The run": f"{plan.steps:,} steps: at least {duration(plan.steps * by_flops)} from FLOPs, "
        f"and {duration(plan.steps * by_bytes)} from bytes",
        "Its report": f"at least {duration(plan.evaluation_seconds)} from FLOPs in float32, if "
        f"half of the test images withstand\n{config.eval.attacks or 'no attack'}",
    }
    table = "\n".join(
        f"{name:<11} " + text.replace("\n", "\n" + " " * 12) for name, text in lines.items()
    )
    return (
        f"{table}\n\nThese are the compiler's counts at the GPU's peak rates, and no timings. They "
        "leave out compiling,\ninput, held-out images and the exchange between devices. Bytes "
        "ignore the caches, which help a\nsmall batch, and memory ignores cuDNN's scratch space."
    )


def _describe_fit(plan: Plan) -> str:
    if plan.step.memory <= plan.limit:
        return "It fits."
    log.info("The step does not fit. Compiling it with other settings.")
    cures = [
        " ".join(f"--config.{key}={value}".lower() for key, value in keys.items())
        + f", in {figure(memory / GIB)} GiB"
        for keys, memory in plan.ways_to_fit()
    ]
    if plan.step.memory <= _LARGEST_SHARE * plan.gpu.memory:
        cures.append(f"XLA_PYTHON_CLIENT_MEM_FRACTION={_LARGEST_SHARE} in the environment")
    if not cures:
        return "It does not fit under any settings. Take a smaller model or a larger GPU."
    return "\n".join(["It does not fit. It would with any of:", *cures])
