"""Lays the training step out over the devices."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from robust_vit_jax.models.network import is_kernel
from robust_vit_jax.runtime.devices import compiler_options, replicated, split_by_example
from robust_vit_jax.runtime.memory import check_fits, release_freed_memory
from robust_vit_jax.training.state import TrainState
from robust_vit_jax.training.step import StepSettings, train_step


def state_shardings(state: TrainState, mesh: Mesh, shard_parameters: bool) -> Any:
    """Each kernel and its moments are cut along one of its last two axes, or else are copied."""

    def sharding(path: tuple[Any, ...], leaf: jax.Array) -> NamedSharding:
        if shard_parameters and is_kernel(path):
            for axis in (leaf.ndim - 1, leaf.ndim - 2):
                if leaf.shape[axis] % mesh.size == 0:
                    return NamedSharding(mesh, PartitionSpec(*[None] * axis, "data"))
        return replicated(mesh)

    return jax.tree_util.tree_map_with_path(sharding, state)


def jit_train_step(mesh: Mesh, shardings: Any = None) -> jax.stages.Wrapped:
    """`train_step` with the batch split over the mesh. It consumes the state that it is given."""
    whole, split = replicated(mesh), split_by_example(mesh)
    state = whole if shardings is None else shardings
    sharded = any(not sharding.is_fully_replicated for sharding in jax.tree.leaves(state))

    @functools.wraps(train_step)
    def on_the_mesh(*arguments: Any) -> Any:
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):  # See `with_whole_kernel`.
            return train_step(*arguments)

    return jax.jit(
        on_the_mesh if sharded else train_step,
        in_shardings=(state, split, split, whole),
        out_shardings=(state, whole),
        donate_argnums=0,
    )


def trace_step(mesh: Mesh, state: TrainState, settings: StepSettings) -> jax.stages.Traced:
    """The state and the recipe may be arrays, or their shapes."""
    step = jit_train_step(mesh, state_shardings(state, mesh, settings.shard_parameters))
    pixels = jax.ShapeDtypeStruct((settings.batch_size, *state.model.input_shape), jnp.uint8)
    labels = jax.ShapeDtypeStruct((settings.batch_size,), jnp.int32)
    return step.trace(state, pixels, labels, settings)


def compile_step(mesh: Mesh, state: TrainState, settings: StepSettings) -> jax.stages.Compiled:
    step = trace_step(mesh, state, settings).lower().compile(compiler_options(mesh))
    release_freed_memory()
    check_fits(step, mesh)
    return step


def compile_steps(
    mesh: Mesh, state: TrainState, settings: StepSettings, steps: range
) -> Callable[[int, TrainState, jax.Array, jax.Array], tuple[TrainState, Any]]:
    """A function that takes any of those steps, given its number from 0, the state and the batch.

    The accelerator's layout has a second program for after the warm-up, without ARD and PRM.
    """
    variants, switch = {False: settings}, math.inf
    if state.model.network.arithmetic.for_accelerator:
        variants[True], switch = settings.after_warmup(), settings.warmup.steps - 1
    needed = sorted({step >= switch for step in (*steps[:1], *steps[-1:])})
    programs = {late: compile_step(mesh, state, variants[late]) for late in needed}
    return lambda step, *arguments: programs[step >= switch](*arguments, variants[step >= switch])
