"""`--mode=plan`: whether a config fits a GPU, and the least time that it can take there.

It needs no GPU, no weights and no data.
"""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from ml_collections import ConfigDict

from robust_vit_jax.attacks.capacity import bytes_per_image, images_that_fit
from robust_vit_jax.attacks.protocol import Attack, Context, Jobs, Victim
from robust_vit_jax.config.checks import check_divides
from robust_vit_jax.config.derived import configured_network, evaluation_batch_size, held_out_count
from robust_vit_jax.config.resolve import flatten, resolve
from robust_vit_jax.data.sources import load_dataset
from robust_vit_jax.evaluation.attack_names import parse_attacks, stages_of
from robust_vit_jax.experiment.build_step import build_step_settings, for_training
from robust_vit_jax.experiment.resume import checked_config
from robust_vit_jax.models.classifier import Classifier, parameter_count
from robust_vit_jax.models.network import variable_shapes
from robust_vit_jax.planning.compiler import compile_only_mesh, with_compiler
from robust_vit_jax.planning.counts import Traffic, count_flops, count_traffic
from robust_vit_jax.planning.gpus import Gpu
from robust_vit_jax.runs.workdir import STEP_PROGRAM, open_workdir
from robust_vit_jax.runtime.console import log
from robust_vit_jax.runtime.devices import compiler_options, replicated
from robust_vit_jax.runtime.memory import GIB, needed_bytes
from robust_vit_jax.threat import Threat
from robust_vit_jax.training.sharding import trace_step
from robust_vit_jax.training.step import initial_state

_JAX_SHARE = 0.75  # of a GPU's memory, unless XLA_PYTHON_CLIENT_MEM_FRACTION says otherwise
_LARGEST_SHARE = 0.95


@dataclasses.dataclass(frozen=True)
class StepCost:
    """On each device. `resident` is the part of `memory` that stays between steps."""

    memory: int
    resident: int
    flops: float
    traffic: Traffic
    program: str


@dataclasses.dataclass(frozen=True)
class EvaluationCost:
    """`memory` and `images` are of each device; `flops` of an image that is never broken."""

    memory: int
    images: int
    flops: float


class Workload(NamedTuple):
    train: int
    test: int
    classes: int
    channels: int = 3
    assumed: bool = False


_PUBLISHED = {
    "cifar10": Workload(50_000, 10_000, 10),
    "cifar100": Workload(50_000, 10_000, 100),
    "imagenette/full-size": Workload(12_894, 500, 10),
    "imagenet2012": Workload(1_281_167, 50_000, 1000),
}
_ASSUMED = Workload(100_000, 10_000, 1000, assumed=True)


def workload(config: ConfigDict) -> Workload:
    """The images that are trained on and evaluated. It lists a folder, and downloads nothing."""
    data = config.data
    whole = _PUBLISHED.get(data.name, _ASSUMED)
    if data.name == "digits" or (data.name == "folder" and Path(data.dir).expanduser().is_dir()):
        found = load_dataset(data.name, data.dir, data.split_seed, training=True)
        whole = Workload(len(found.train), len(found.test), len(found.class_names), found.channels)
    available = min(whole.train, data.train_limit or whole.train)
    return whole._replace(
        train=available - held_out_count(config, available),
        test=min(whole.test, config.eval.limit or whole.test),
    )


def model_of_shapes(config: ConfigDict, **fields: Any) -> Classifier:
    """The config's model, with shapes in place of weights. `fields` are the network's."""
    network = configured_network(config).clone(**fields)
    facts: Any = {"name": config.model.name, "mean": (0.5,), "std": (0.5,), "class_names": ()}
    return Classifier(network=network, **facts, **variable_shapes(network))


def step_cost(
    config: ConfigDict, model: Classifier, mesh: Mesh, *, in_warmup: bool = False
) -> StepCost:
    # The length of an epoch changes a few constants, and nothing that is counted.
    settings = build_step_settings(config, 100, mesh)
    settings = settings if in_warmup else settings.after_warmup()
    state = jax.eval_shape(initial_state, for_training(model, config, mesh), settings)
    traced = trace_step(mesh, state, jax.eval_shape(lambda: settings))
    step = traced.lower().compile(compiler_options(mesh))
    analysis: Any = step.memory_analysis()
    program, flops = str(step.as_text()), count_flops(traced) / mesh.size
    resident = analysis.argument_size_in_bytes
    return StepCost(needed_bytes(step), resident, flops, count_traffic(program), program)


def ways_to_fit(
    config: ConfigDict, model: Classifier, mesh: Mesh, cost: StepCost, limit: float
) -> list[tuple[dict[str, Any], int]]:
    """Keys under which a step of that `cost` fits, the cheapest first, each with its memory."""
    each = config.batch_size // mesh.size
    finer = [parts for parts in range(config.accumulation + 1, each + 1) if each % parts == 0]

    def cost_with(keys: dict[str, Any]) -> StepCost:
        return step_cost(resolve(config, keys), model, mesh) if keys else cost

    def fewest_parts(keys: dict[str, Any]) -> tuple[dict[str, Any], int] | None:
        found, parts = cost_with(keys), config.accumulation
        while found.memory > limit:
            # At best, the working memory shrinks with the parts. Compiling tells if it does.
            working, left = parts * (found.memory - found.resident), limit - found.resident
            if not (parts := next((n for n in finer if working <= n * left), 0)):
                return None
            keys = keys | {"accumulation": parts}
            found = cost_with(keys)
        return keys, found.memory

    savers: list[dict[str, Any]] = [{}] if config.remat else [{}, {"remat": True}]
    ways = list(filter(None, map(fewest_parts, savers)))
    if not (ways or config.shard_parameters) and mesh.size > 1:
        ways = list(filter(None, [fewest_parts(savers[-1] | {"shard_parameters": True})]))
    return ways


def evaluation_cost(
    config: ConfigDict, model: Classifier, mesh: Mesh, limit: float, beside: int
) -> EvaluationCost:
    """With as many images at a time as an evaluation would take, beside that many other bytes."""
    model = model.replace(network=model.network.clone(remat=config.remat))
    weights = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(model))
    placed = jax.tree.map(lambda leaf: leaf.update(sharding=replicated(mesh)), Victim(model))
    each = bytes_per_image(placed, model.input_shape, mesh)
    wanted = -(-evaluation_batch_size(config) // mesh.size)
    images = images_that_fit(wanted, each, int(limit - beside - weights))
    threat = Threat(config.threat.norm, config.threat.eps)
    flops: float = sum(
        stage.runs(model.num_classes)
        * stage.attack.iterations
        * _iteration_flops(stage.attack, model, threat)
        for name in parse_attacks(config.eval.attacks)
        for stage in stages_of(name, config.threat.eps / 4, randomized=False)
    )
    return EvaluationCost(beside + weights + images * each, images, flops)


def _iteration_flops(attack: Attack, model: Classifier, threat: Threat) -> float:
    def iteration(model: Classifier, image: jax.Array, number: jax.Array) -> Any:
        key = jax.random.key(0)
        context = Context(Victim(model), threat, Jobs(image, number, number, number, number), key)
        return attack.step(context, attack.start(context), number, key)

    image = jax.ShapeDtypeStruct((1, *model.input_shape), jnp.float32)
    return count_flops(
        jax.jit(iteration).trace(model, image, jax.ShapeDtypeStruct((1,), jnp.int32))
    )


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
        folder.write(STEP_PROGRAM, program)
    return f"{words}\n\nThe step after the warm-up: {folder}/{STEP_PROGRAM}"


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
