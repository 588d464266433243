"""The memory and the work of a config's training step and evaluation, with no weights or data."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from ml_collections import ConfigDict

from robust_vit_jax.attacks.capacity import bytes_per_image, images_that_fit
from robust_vit_jax.attacks.protocol import Attack, Jobs, Scene, Victim
from robust_vit_jax.classifier import Classifier
from robust_vit_jax.config import configured_network, evaluation_batch_size, resolve
from robust_vit_jax.devices import compiler_options, replicated
from robust_vit_jax.evaluation.attack_names import parse_attacks, stages_of
from robust_vit_jax.memory import needed_bytes
from robust_vit_jax.models.network import variable_shapes
from robust_vit_jax.planning.flops import count_flops
from robust_vit_jax.planning.traffic import Traffic, count_traffic
from robust_vit_jax.threat import Threat
from robust_vit_jax.training.assembly import make_recipe
from robust_vit_jax.training.layout import for_training
from robust_vit_jax.training.loop import initial_state
from robust_vit_jax.training.parallel import trace_step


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


def model_of_shapes(config: ConfigDict, **fields: Any) -> Classifier:
    """The config's model, with shapes in place of weights. `fields` are the network's."""
    network = configured_network(config).clone(**fields)
    facts: Any = {"name": config.model.name, "mean": (0.5,), "std": (0.5,), "class_names": ()}
    return Classifier(network=network, **facts, **variable_shapes(network))


def step_cost(
    config: ConfigDict, model: Classifier, mesh: Mesh, *, in_warmup: bool = False
) -> StepCost:
    # The length of an epoch changes a few constants, and nothing that is counted.
    recipe = make_recipe(config, 100, mesh)
    recipe = recipe if in_warmup else recipe.after_warmup()
    state = jax.eval_shape(initial_state, for_training(model, config, mesh), recipe)
    traced = trace_step(config, mesh, state, jax.eval_shape(lambda: recipe))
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
        * stage.attack.ticks
        * _tick_flops(stage.attack, model, threat)
        for name in parse_attacks(config.eval.attacks)
        for stage in stages_of(name, config.threat.eps / 4, randomized=False)
    )
    return EvaluationCost(beside + weights + images * each, images, flops)


def _tick_flops(attack: Attack, model: Classifier, threat: Threat) -> float:
    def tick(model: Classifier, image: jax.Array, number: jax.Array) -> Any:
        key = jax.random.key(0)
        scene = Scene(Victim(model), threat, Jobs(image, number, number, number, number), key)
        return attack.step(scene, attack.start(scene), number, key)

    image = jax.ShapeDtypeStruct((1, *model.input_shape), jnp.float32)
    return count_flops(jax.jit(tick).trace(model, image, jax.ShapeDtypeStruct((1,), jnp.int32)))
