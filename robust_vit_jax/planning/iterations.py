"""Compiles one iteration of an evaluation's stages for a GPU, as an evaluation would run it."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding

from robust_vit_jax.attacks.compiled import fresh_slots, iterate
from robust_vit_jax.attacks.goal import Jobs
from robust_vit_jax.attacks.precision import in_precision
from robust_vit_jax.attacks.protocol import Context, Victim
from robust_vit_jax.attacks.stages import Stage
from robust_vit_jax.models.classifier import Classifier, with_rounded_kernels
from robust_vit_jax.models.tuning import for_attacks
from robust_vit_jax.planning.program import ProgramCost, program_cost
from robust_vit_jax.runtime.devices import batch_sharding, replicated
from robust_vit_jax.threat import Threat


class Iterations:
    """The cost of iterations on `size` images at a time. The model needs only its shapes."""

    def __init__(self, model: Classifier, mesh: Mesh, size: int, precision: str) -> None:
        self._model, self._mesh, self._size = model, mesh, size
        self._precision = precision
        self._costs: dict[Any, ProgramCost] = {}

    def cost(self, stage: Stage, threat: Threat) -> ProgramCost:
        # Stages that differ only in numbers, such as their loss, share a program.
        kind = jax.tree.structure((stage.attack, threat))
        if kind not in self._costs:
            self._costs[kind] = self._compile(stage, threat)
        return self._costs[kind]

    def _compile(self, stage: Stage, threat: Threat) -> ProgramCost:
        mesh, precision = self._mesh, stage.precision(self._precision)
        model = self._model.replace(network=for_attacks(self._model.network, mesh, precision))
        model = jax.eval_shape(with_rounded_kernels, model)

        def trace(model: Classifier) -> jax.stages.Traced:
            victim = in_precision(Victim(model), model, precision)
            shared = stage.attack, victim, threat, jax.random.key(0)
            attack, victim, placed_threat, key = _placed(shared, replicated(mesh))
            context = Context(victim, placed_threat, self._jobs(), key)
            slots = _placed(jax.eval_shape(fresh_slots, attack, context), batch_sharding(mesh))
            program = jax.jit(iterate, donate_argnames="slots", out_shardings=batch_sharding(mesh))
            return program.trace(attack, context, slots, key)

        return program_cost(trace, model, mesh)

    def _jobs(self) -> Any:
        images = jax.ShapeDtypeStruct((self._size, *self._model.input_shape), jnp.float32)
        numbers, clearance = (jax.ShapeDtypeStruct((self._size,), t) for t in ("int32", "float32"))
        return _placed(Jobs._make([images, *[numbers] * 4, clearance]), batch_sharding(self._mesh))


def _placed(tree: Any, sharding: NamedSharding) -> Any:
    return jax.tree.map(lambda x: x.update(sharding=sharding), jax.eval_shape(lambda x: x, tree))
