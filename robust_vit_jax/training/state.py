"""What changes from step to step, and how a checkpoint holds it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from robust_vit_jax.models.classifier import Classifier, variables

# Each item of a checkpoint, by the field of an optimiser's state that it holds.
_MOMENTS = {"trace": "momentum", "mu": "momentum", "nu": "second_moment"}
_LIVE = "live_"


class TrainState(NamedTuple):
    step: jax.Array  # steps complete
    model: Classifier
    opt_state: optax.OptState
    skipped: jax.Array  # of those steps, for a loss or gradient that was not finite
    skips_in_a_row: jax.Array
    average: Classifier | None = None  # the model's moving average, if one is kept

    @property
    def result(self) -> Classifier:
        """The model to evaluate and to export."""
        return self.model if self.average is None else self.average


def advance(
    state: TrainState,
    descend: Callable[[], tuple[Classifier, optax.OptState]],
    finite: jax.Array,
    ema_decay: float,
) -> TrainState:
    """The state after a step. One that was not finite moves the schedule on, and nothing else."""
    step = state.step + 1

    def moved() -> tuple[Classifier, optax.OptState, Classifier | None]:
        model, opt_state = descend()
        if state.average is None:
            return model, opt_state, None
        # A low decay at first, or a short run would end near its initial weights.
        decay = jnp.minimum(ema_decay, step / (step + 9))
        return model, opt_state, optax.incremental_update(model, state.average, 1 - decay)

    unmoved = state.model, state.opt_state, state.average
    if state.model.network.arithmetic.for_accelerator:  # At a branch, a GPU waits for its host.
        model, opt_state, average = optax.tree.where(finite, moved(), unmoved)
    else:  # A branch updates in place. To choose between two results, a CPU would copy the state.
        model, opt_state, average = jax.lax.cond(finite, moved, lambda: unmoved)
    opt_state = _with_fields(opt_state, step, {})
    in_a_row = jnp.where(finite, 0, state.skips_in_a_row + 1)
    return TrainState(step, model, opt_state, state.skipped + ~finite, in_a_row, average)


def to_items(state: TrainState) -> dict[str, Any]:
    items = variables(state.result)
    if state.average is not None:
        items |= {_LIVE + name: tree for name, tree in variables(state.model).items()}
    items |= {_MOMENTS[field]: tree for field, tree in _moments(state.opt_state).items()}
    return {name: tree for name, tree in items.items() if tree}


def from_items(
    model: Classifier, opt_state: optax.OptState, step: int, skipped: int, items: Mapping[str, Any]
) -> TrainState:
    """Returns the state that a checkpoint holds, given its model and its other items.

    `opt_state` is the optimiser's initial state, into which the stored moments go.
    """
    moments = {field: items[_MOMENTS[field]] for field in _moments(opt_state)}
    opt_state = _with_fields(opt_state, jnp.int32(step), moments)
    # With a moving average, the checkpoint's model is that average.
    live = {name: items[_LIVE + name] for name in variables(model) if _LIVE + name in items}
    counts, average = (jnp.int32(skipped), jnp.int32(0)), model if live else None
    return TrainState(jnp.int32(step), model.replace(**live), opt_state, *counts, average)


# optax's tree_get and tree_set would also find a user's layers that are named like these fields.
def _is_part(node: Any) -> bool:
    return isinstance(node, optax.TraceState | optax.ScaleByAdamState | optax.ScaleByScheduleState)


def _moments(opt_state: optax.OptState) -> dict[str, Any]:
    parts = jax.tree.leaves(opt_state, is_leaf=_is_part)
    return {f: getattr(part, f) for part in parts for f in part._fields if f in _MOMENTS}


def _with_fields(opt_state: optax.OptState, step: jax.Array, moments: dict[str, Any]) -> Any:
    def replaced(part: Any) -> Any:
        fields = {"count": jnp.copy(step), **moments}
        return part._replace(**{name: fields[name] for name in part._fields if name in fields})

    return jax.tree.map(replaced, opt_state, is_leaf=_is_part)
