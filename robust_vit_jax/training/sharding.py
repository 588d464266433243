"""Shards the training step over the devices, and compiles it."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from robust_vit_jax.models.network import is_kernel
from robust_vit_jax.runtime.devices import batch_sharding, compiler_options, replicated
from robust_vit_jax.runtime.memory import check_fits, release_freed_memory
from robust_vit_jax.training.state import TrainState
from robust_vit_jax.training.step import StepSettings, train_step


def state_shardings(state: TrainState, mesh: Mesh, shard_parameters: bool) -> Any:
    """Returns the sharding of each array in the state.

    With `shard_parameters`, each kernel and its optimiser moments are split along one of their last
    two axes, if the device count divides it. Everything else is replicated.
    """

    def sharding(path: tuple[Any, ...], leaf: jax.Array) -> NamedSharding:
        if shard_parameters and is_kernel(path):
            for axis in (leaf.ndim - 1, leaf.ndim - 2):
                if leaf.shape[axis] % mesh.size == 0:
                    return NamedSharding(mesh, PartitionSpec(*[None] * axis, "data"))
        return replicated(mesh)

    return jax.tree_util.tree_map_with_path(sharding, state)


def jit_train_step(mesh: Mesh, shardings: Any = None) -> jax.stages.Wrapped:
    """Returns `train_step` jitted, with the batch split over the mesh and the state donated."""
    copied, split = replicated(mesh), batch_sharding(mesh)
    state = copied if shardings is None else shardings
    sharded = any(not sharding.is_fully_replicated for sharding in jax.tree.leaves(state))

    @functools.wraps(train_step)
    def on_the_mesh(*arguments: Any) -> Any:
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):  # See `with_gathered_kernel`.
            return train_step(*arguments)

    return jax.jit(
        on_the_mesh if sharded else train_step,
        in_shardings=(state, split, split, copied),
        out_shardings=(state, copied),
        donate_argnums=0,
    )


def trace_step(mesh: Mesh, state: TrainState, settings: StepSettings) -> jax.stages.Traced:
    """Traces the training step. The state and the step settings may hold arrays or only shapes."""
    step = jit_train_step(mesh, state_shardings(state, mesh, settings.shard_parameters))
    pixels = jax.ShapeDtypeStruct((settings.batch_size, *state.model.input_shape), jnp.uint8)
    labels = jax.ShapeDtypeStruct((settings.batch_size,), jnp.int32)
    return step.trace(state, pixels, labels, settings)


def compile_step(mesh: Mesh, state: TrainState, settings: StepSettings) -> jax.stages.Compiled:
    """Compiles the training step, and checks that it fits in the devices' memory."""
    step = trace_step(mesh, state, settings).lower().compile(compiler_options(mesh))
    release_freed_memory()
    check_fits(step, mesh)
    return step


def compile_steps(
    mesh: Mesh, state: TrainState, settings: StepSettings, steps: range
) -> Callable[[int, TrainState, jax.Array, jax.Array], tuple[TrainState, Any]]:
    """Compiles the programs that those steps need, and returns a function that takes one step.

    The function's arguments are the step's number from 0, the state and the batch. The accelerator
    layout has a second program for the steps after the warm-up, without ARD and PRM.
    """
    variants, switch = {False: settings}, math.inf
    if state.model.network.arithmetic.for_accelerator:
        variants[True], switch = settings.after_warmup(), settings.warmup.steps - 1
    needed = sorted({step >= switch for step in (*steps[:1], *steps[-1:])})
    programs = {late: compile_step(mesh, state, variants[late]) for late in needed}
    return lambda step, *arguments: programs[step >= switch](*arguments, variants[step >= switch])
