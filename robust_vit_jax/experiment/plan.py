"""`--mode=plan`: tells whether a config fits a GPU, and the least time that it can take there.

It needs no GPU and no data, and reads weights only to learn the architecture of `model.name=auto`.
"""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from ml_collections import ConfigDict

from robust_vit_jax.attacks.capacity import bytes_per_image, images_that_fit
from robust_vit_jax.attacks.precision import chosen_precision
from robust_vit_jax.attacks.protocol import Victim
from robust_vit_jax.attacks.stages import component
from robust_vit_jax.config.checks import check_divides, check_trainable
from robust_vit_jax.config.derived import (
    configured_network,
    evaluation_batch_size,
    further_threats,
    held_out_count,
    steps_per_epoch,
    uses_labels,
)
from robust_vit_jax.config.own_code import TRAINING_KEYS, attack_entries
from robust_vit_jax.config.resolve import flatten, parse, resolve
from robust_vit_jax.data.sources import load_dataset
from robust_vit_jax.evaluation.attack_names import stages_of
from robust_vit_jax.experiment.build_data import expected_split
from robust_vit_jax.experiment.build_model import configured_model, settle_config
from robust_vit_jax.experiment.build_source import configured_reading
from robust_vit_jax.experiment.build_step import build_step_settings, for_training
from robust_vit_jax.experiment.user_code import NO_USER_CODE, UserCode
from robust_vit_jax.models.classifier import Classifier, parameter_count
from robust_vit_jax.models.network import variable_shapes
from robust_vit_jax.planning.compiler import call_with_compiler, compile_only_mesh
from robust_vit_jax.planning.gpus import Gpu
from robust_vit_jax.planning.iterations import Iterations
from robust_vit_jax.planning.program import ProgramCost, program_cost
from robust_vit_jax.runs.workdir import PLAN, open_workdir
from robust_vit_jax.runtime.console import log
from robust_vit_jax.runtime.devices import fastest_precision, replicated
from robust_vit_jax.runtime.memory import GIB
from robust_vit_jax.threat import Threat
from robust_vit_jax.training.sharding import trace_step
from robust_vit_jax.training.step import initial_state

_MEMORY_FRACTION = 0.75  # This is the default of XLA_PYTHON_CLIENT_MEM_FRACTION.
_MAX_MEMORY_FRACTION = 0.95
_SHOWN = ("apgd_ce", "square")


class StageCost(NamedTuple):
    """One iteration of a stage, and their number for an image that resists, if that is fixed."""

    name: str
    iteration: ProgramCost
    iterations: int | None


@dataclasses.dataclass(frozen=True)
class EvaluationCost:
    """The cost of an evaluation. Each device needs `memory` bytes to attack `images` at a time.

    `programs` has the text of an iteration of APGD and of Square, whichever attacks are chosen.
    """

    memory: int
    images: int
    stages: list[StageCost]
    programs: dict[str, str]


class Workload(NamedTuple):
    """The sizes of a dataset. They are `assumed` if it is neither known nor available."""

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


def _workload(config: ConfigDict) -> Workload:
    """Counts the images to train on and to test. It may list a folder, but downloads nothing."""
    data = config.data
    whole = _PUBLISHED.get(data.name, _ASSUMED)
    if data.name == "digits" or (data.name == "folder" and Path(data.dir).expanduser().exists()):
        reading = configured_reading(config)._replace(labelled=uses_labels(config))
        found = load_dataset(data.name, data.dir, data.split_seed, reading)
        whole = Workload(*expected_split(config, found), len(found.class_names), found.channels)
    else:
        available = min(whole.train, data.train_limit or whole.train)
        whole = whole._replace(train=available - held_out_count(config, available))
    return whole._replace(test=min(whole.test, config.eval.limit or whole.test))


def abstract_model(config: ConfigDict, **fields: Any) -> Classifier:
    """Returns the config's model with shapes in place of weights. `fields` go to the network."""
    name, network = config.model.name, configured_network(config)
    if network is None:
        model, _, _ = configured_model(config, **fields)
        name, network = model.name, model.network
    network = network.clone(**fields)
    facts: Any = {"name": name, "mean": (0.5,), "std": (0.5,), "class_names": ()}
    return Classifier(network=network, **facts, **variable_shapes(network))


def step_cost(
    config: ConfigDict,
    model: Classifier,
    mesh: Mesh,
    code: UserCode = NO_USER_CODE,
    *,
    in_warmup: bool = False,
) -> ProgramCost:
    """Compiles the training step, by default that after the warm-up, and returns its cost."""
    # Any number of steps per epoch will do, since it changes only a few constants.
    settings = build_step_settings(config, 100, mesh, code, model.network)
    settings = settings if in_warmup else settings.after_warmup()

    def trace(model: Classifier) -> jax.stages.Traced:
        state = jax.eval_shape(initial_state, model, settings)
        return trace_step(mesh, state, jax.eval_shape(lambda: settings))

    return program_cost(trace, for_training(model, config, mesh), mesh)


def _evaluation_cost(
    config: ConfigDict, model: Classifier, mesh: Mesh, limit: float, reserved: int
) -> EvaluationCost:
    """Returns the cost at the batch size that fits in `limit` bytes, of which some are reserved."""
    model = model.replace(network=model.network.clone(remat=config.remat))
    weights = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(model))
    placed = jax.tree.map(lambda leaf: leaf.update(sharding=replicated(mesh)), Victim(model))
    per_image = bytes_per_image(placed, model.input_shape, mesh)
    wanted = -(-evaluation_batch_size(config) // mesh.size)
    images = images_that_fit(wanted, per_image, int(limit - reserved - weights))
    iterations = Iterations(model, mesh, images * mesh.size, config.eval.precision)
    main, stages = Threat(**config.threat), []
    for threat in (main, *further_threats(config)):
        for name in _built_in_attacks(config):
            for stage in stages_of(name, threat.norm, float(threat.eps) / 4, randomized=False):
                count = stage.runs(model.num_classes) * stage.attack.iterations
                title = stage.name if threat is main else f"{stage.name}, {threat.norm}"
                cost = iterations.cost(stage, threat)
                stages.append(StageCost(title, cost, count if stage.has_fixed_length else None))
    programs = {n: iterations.cost(component(n, main.norm), main).program for n in _SHOWN}
    return EvaluationCost(reserved + weights + images * per_image, images, stages, programs)


def _built_in_attacks(config: ConfigDict) -> list[str]:
    """Returns the evaluation's attacks whose cost is known."""
    return [entry for entry in attack_entries(config.eval.attacks) if isinstance(entry, str)]


@dataclasses.dataclass(frozen=True)
class Plan:
    """What a run would cost on some GPUs. Its times are lower bounds, in seconds."""

    config: ConfigDict
    gpu: Gpu
    mesh: Mesh
    data: Workload
    model: Classifier
    step: ProgramCost
    evaluation: EvaluationCost

    @property
    def limit(self) -> float:
        """The bytes that JAX takes on each device by default."""
        return _MEMORY_FRACTION * self.gpu.memory

    @property
    def steps(self) -> int:
        return int(self.config.epochs * steps_per_epoch(self.config, self.data.train))

    @property
    def evaluation_seconds(self) -> tuple[float, float]:
        """The time of the stages of fixed length, as bounded by FLOPs and by memory traffic.

        It assumes that half the images withstand all attacks, and that the rest are free.
        """
        batches = self.data.test / 2 / (self.evaluation.images * self.mesh.size)
        total = np.zeros(2)
        for _, iteration, count in self.evaluation.stages:
            total += batches * (count or 0) * np.array(iteration.seconds(self.gpu))
        return total[0], total[1]


def make_plan(config: ConfigDict, gpu: Gpu, devices: int) -> Plan:
    """Returns the costs of the run on that many GPUs. Call it in `call_with_compiler`."""
    mesh, data = compile_only_mesh(gpu, devices), _workload(config)
    precisions = {
        "precision": fastest_precision(mesh) if config.precision == "auto" else config.precision,
        "eval.precision": chosen_precision(config.eval.precision, None, mesh),
    }
    config = parse(flatten(config) | precisions)
    model = abstract_model(config, num_classes=data.classes, channels=data.channels)
    settle_config(config, model)
    check_trainable(config, model.network, steps_per_epoch(config, data.train))
    code = NO_USER_CODE.with_files(config, TRAINING_KEYS)
    code.check_trainable(config, model)
    log.info("Compiling for the %s. A large model takes a few minutes.", gpu.title)
    step = step_cost(config, model, mesh, code)
    # Held-out images are evaluated between epochs, while the training state is in memory.
    reserved = step.resident if config.data.holdout else 0
    evaluation = _evaluation_cost(config, model, mesh, _MEMORY_FRACTION * gpu.memory, reserved)
    return Plan(config, gpu, mesh, data, model, step, evaluation)


def plan_run(
    base: ConfigDict, overrides: Mapping[str, Any], workdir: str, gpu: Gpu, devices: int
) -> str:
    """Returns a description of the plan. It writes only compiled programs to the directory."""
    given = {**flatten(base), **overrides}
    if given.get("data.name") == "folder" and not given.get("data.dir"):
        overrides = {**overrides, "data.dir": "a folder that is yet to come"}
    config = resolve(base, overrides, training=True)
    NO_USER_CODE.with_files(config, TRAINING_KEYS).check_given(config)
    check_divides(config, devices)
    with open_workdir(workdir) as folder:
        description, programs = call_with_compiler(_plan_in_words, config, gpu, devices)
        for name, program in programs.items():
            folder.write(f"{PLAN}/{name}.hlo", program)
    return f"{description}\n\nThe compiled step, and one iteration of two attacks: {folder}/{PLAN}"


def _plan_in_words(config: ConfigDict, gpu: Gpu, devices: int) -> tuple[str, dict[str, str]]:
    """Returns the plan's description and its programs, from the compiler's process."""
    plan = make_plan(config, gpu, devices)
    return _describe(plan), {"train_step": plan.step.program, **plan.evaluation.programs}


def figure(number: float) -> str:
    """Formats a number to three significant digits or, from 100 up, as a whole number."""
    if number >= 100:
        return f"{number:,.0f}"
    return np.format_float_positional(number, 3, fractional=False, trim="-")


def duration(seconds: float) -> str:
    """Formats a time in the largest unit, from milliseconds to hours, that it reaches."""
    units = {"h": 3600, "min": 60, "s": 1, "ms": 0.001}
    unit = next((unit for unit in units if seconds >= units[unit]), "ms")
    return f"{figure(seconds / units[unit])} {unit}"


def _describe(plan: Plan) -> str:
    config, gpu, data, step = plan.config, plan.gpu, plan.data, plan.step
    by_flops, by_bytes = step.seconds(gpu)
    images = f"{data.train:,} images to train on, {data.test:,} to test, {data.classes:,} classes"
    if data.assumed:
        images += ", all assumed: the data is not at hand"
    verdict = " It does not fit." if plan.evaluation.memory > plan.limit else ""
    lines = {
        "Model": f"{plan.model.name}, {parameter_count(plan.model):,} parameters, in "
        f"{config.precision}, at a batch of {config.batch_size}",
        "Data": images,
        "Devices": f"{plan.mesh.size} × {gpu.title}, with {figure(gpu.memory / GIB)} GiB each, of "
        f"which JAX takes {figure(plan.limit / GIB)}",
        "Training": f"{figure(step.memory / GIB)} GiB on each device. {_describe_fit(plan)}",
        "Evaluation": f"{figure(plan.evaluation.memory / GIB)} GiB on each device, which attacks "
        f"{plan.evaluation.images:,} images at a time.{verdict}",
        "A step": f"{figure(step.flops / 1e12)} TFLOP and {figure(step.traffic.bytes / 1e9)} GB in "
        f"{step.traffic.kernels:,} kernels on each device:\nat least {duration(by_flops)} from "
        f"FLOPs, and {duration(by_bytes)} from bytes",
        "The run": f"{plan.steps:,} steps: at least {duration(plan.steps * by_flops)} from FLOPs, "
        f"and {duration(plan.steps * by_bytes)} from bytes",
        "Attacks": _describe_stages(plan),
    }
    table = "\n".join(
        f"{name:<11} " + text.replace("\n", "\n" + " " * 12) for name, text in lines.items()
    )
    return (
        f"{table}\n\nThese are the compiler's counts at the GPU's peak rates, and no timings. They "
        "leave out compiling,\ninput, held-out images and the exchange between devices. Bytes "
        "ignore the caches, which help a\nsmall batch, and memory ignores cuDNN's scratch space."
    )


def _describe_stages(plan: Plan) -> str:
    stages = plan.evaluation.stages
    if not stages:
        return "none whose cost is known"
    lines = [f"one iteration, with eval.precision={plan.config.eval.precision}, takes at least"]
    for name, iteration, count in stages:
        by_flops, by_bytes = map(duration, iteration.seconds(plan.gpu))
        times = f"{count:,} times" if count else "as often as an image needs"
        size = figure(iteration.traffic.bytes / 1e9)
        lines.append(f"{name}: {by_flops} from FLOPs, and {by_bytes} from {size} GB, {times}")
    if any(stage.iterations for stage in stages):
        by_flops, by_bytes = map(duration, plan.evaluation_seconds)
        lines.append("If half of the test images withstand them, those of fixed length take")
        lines.append(f"at least {by_flops} from FLOPs, and {by_bytes} from bytes")
    return "\n".join(lines)


def _describe_fit(plan: Plan) -> str:
    if plan.step.memory <= plan.limit:
        return "It fits."
    cures = [f"a larger --config.accumulation than {plan.config.accumulation}"]
    if not plan.config.remat:
        cures.append("--config.remat")
    if plan.mesh.size > 1 and not plan.config.shard_parameters:
        cures.append("--config.shard_parameters")
    if plan.step.memory <= _MAX_MEMORY_FRACTION * plan.gpu.memory:
        cures.append(f"XLA_PYTHON_CLIENT_MEM_FRACTION={_MAX_MEMORY_FRACTION} in the environment")
    return "\n".join(["It does not fit. Try one or more of:", *cures])
