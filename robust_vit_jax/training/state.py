"""The training state, which changes from step to step, and its conversion to checkpoint items."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from robust_vit_jax.models.classifier import Classifier, variables

# This maps each field of an optimiser's state to the checkpoint item that stores it.
_MOMENTS = {"trace": "momentum", "mu": "momentum", "nu": "second_moment"}
_LIVE, INITIAL = "live_", "initial_"  # These come before the names of a model's collections.


class TrainState(NamedTuple):
    """Everything that changes from one training step to the next.

    Attributes:
        step: the number of completed steps.
        model: the model that is being trained.
        opt_state: the optimiser's state.
        skipped: how many steps were skipped because their loss or gradient was not finite.
        skips_in_a_row: how many of the latest steps were skipped in a row.
        average: the model's exponential moving average (EMA), if one is kept.
        initial: the model before the first step, if it is kept.
    """

    step: jax.Array
    model: Classifier
    opt_state: optax.OptState
    skipped: jax.Array
    skips_in_a_row: jax.Array
    average: Classifier | None = None
    initial: Classifier | None = None

    @property
    def result(self) -> Classifier:
        """The model to evaluate and to export: the moving average if there is one."""
        return self.model if self.average is None else self.average


def advance(
    state: TrainState,
    descend: Callable[[], tuple[Classifier, optax.OptState]],
    finite: jax.Array,
    ema_decay: float,
) -> TrainState:
    """Returns the state after a step, whose new model and optimiser state `descend` computes.

    A step that was not `finite` is skipped: it advances only the counters and the schedules.
    """
    step = state.step + 1

    def updated() -> tuple[Classifier, optax.OptState, Classifier | None]:
        model, opt_state = descend()
        if state.average is None:
            return model, opt_state, None
        # The decay starts low, or the average of a short run would stay near the initial weights.
        decay = jnp.minimum(ema_decay, step / (step + 9))
        return model, opt_state, optax.incremental_update(model, state.average, 1 - decay)

    unchanged = state.model, state.opt_state, state.average
    if state.model.network.arithmetic.for_accelerator:  # A branch makes a GPU wait for its host.
        model, opt_state, average = optax.tree.where(finite, updated(), unchanged)
    else:  # On a CPU, a branch updates in place, whereas `where` would copy the state.
        model, opt_state, average = jax.lax.cond(finite, updated, lambda: unchanged)
    opt_state = _with_fields(opt_state, step, {})
    in_a_row = jnp.where(finite, 0, state.skips_in_a_row + 1)
    skipped = state.skipped + ~finite
    return TrainState(step, model, opt_state, skipped, in_a_row, average, state.initial)


def to_items(state: TrainState) -> dict[str, Any]:
    """Returns the pytrees that a checkpoint stores for this state, by their names."""
    items = variables(state.result)
    if state.average is not None:
        items |= {_LIVE + name: tree for name, tree in variables(state.model).items()}
    if state.initial is not None:
        items |= {INITIAL + name: tree for name, tree in variables(state.initial).items()}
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
    live, initial = (_stored_model(model, items, prefix) for prefix in (_LIVE, INITIAL))
    counts, average = (jnp.int32(skipped), jnp.int32(0)), model if live else None
    return TrainState(jnp.int32(step), live or model, opt_state, *counts, average, initial)


def _stored_model(like: Classifier, items: Mapping[str, Any], prefix: str) -> Classifier | None:
    found = {name: items[prefix + name] for name in variables(like) if prefix + name in items}
    return like.replace(**found) if found else None


def _is_optax_state(node: Any) -> bool:
    """Checks whether a node is one of the optax states that hold a step count or moments.

    optax's `tree_get` and `tree_set` would also find a user's layers that are named like those
    fields.
    """
    return isinstance(node, optax.TraceState | optax.ScaleByAdamState | optax.ScaleByScheduleState)


def _moments(opt_state: optax.OptState) -> dict[str, Any]:
    """Returns the optimiser's moments, by the names of their optax fields."""
    nodes = jax.tree.leaves(opt_state, is_leaf=_is_optax_state)
    return {f: getattr(node, f) for node in nodes for f in node._fields if f in _MOMENTS}


def _with_fields(opt_state: optax.OptState, step: jax.Array, moments: dict[str, Any]) -> Any:
    """Returns the optimiser's state with its step counts and those moments replaced."""

    def replaced(node: Any) -> Any:
        fields = {"count": jnp.copy(step), **moments}
        return node._replace(**{name: fields[name] for name in node._fields if name in fields})

    return jax.tree.map(replaced, opt_state, is_leaf=_is_optax_state)
