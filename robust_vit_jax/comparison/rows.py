"""Gathers the seeds of each experiment in a row, and names the rows."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

from robust_vit_jax.comparison.comparable import planned_checkpoint
from robust_vit_jax.comparison.results import exact_length, image_folder
from robust_vit_jax.comparison.runs import Run
from robust_vit_jax.config import flatten
from robust_vit_jax.config_keys import KEYS
from robust_vit_jax.console import printable
from robust_vit_jax.errors import UserError
from robust_vit_jax.training.workdir import free_keys

_MOST_TELLING = ("model.name", "method")


@dataclasses.dataclass(frozen=True)
class Row:
    """`unmentioned` are keys in which it differs from other rows, though its name does not say."""

    name: str
    runs: list[Run]
    unmentioned: list[str]


def make_rows(runs: Sequence[Run]) -> list[Row]:
    """In the order of their first runs."""
    groups: dict[tuple[str, ...], list[Run]] = {}
    for run in runs:
        groups.setdefault(tuple(_experiment(run).values()), []).append(run)
    experiments = [_experiment(group[0]) for group in groups.values()]
    varying = [key for key in experiments[0] if len({each[key] for each in experiments}) > 1]
    rows = []
    for experiment, group in zip(experiments, groups.values(), strict=True):
        _check_seeds(group)
        if name := _given_name(group):
            rows.append(Row(name, group, []))
        else:
            keys = _telling_keys(experiments)
            name = ", ".join(f"{key}={experiment[key]}" for key in keys)
            rows.append(Row(printable(name), group, [key for key in varying if key not in keys]))
    _check_names(rows)
    return rows


def _experiment(run: Run) -> dict[str, str]:
    """Each key but the seed, as on the command line. Any that leaves the result alone is reset."""
    config, free = run.config, free_keys(run.config, training=True)
    values = {
        key: KEYS[key].default if key.startswith(free) else value
        for key, value in flatten(config).items()
        if key != "seed"
    }
    # A run may change these as it goes on, but its result depends on them.
    values["epochs"] = config.epochs
    values["data.dir"] = image_folder(config.data.name, config.data.dir)
    values["data.extra_images"] = config.data.extra_images
    values["eval.checkpoint"] = run.result.checkpoint if run.result else planned_checkpoint(run)
    return {key: _written(key, values[key]) for key in KEYS if key in values}


def _written(key: str, value: Any) -> str:
    if key in ("threat.eps", "attack.step_size"):
        return exact_length(value)
    if isinstance(value, tuple):
        return ",".join(_written(key, item) for item in value)
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return str(value).lower() if isinstance(value, bool) else str(value)


def _telling_keys(experiments: list[dict[str, str]]) -> list[str]:
    """Just enough to tell all apart: two models alone may differ in half a dozen keys."""

    def kinds(keys: list[str]) -> int:
        return len({tuple(each[key] for key in keys) for each in experiments})

    keys: list[str] = []
    for key in (*_MOST_TELLING, *experiments[0]):
        if kinds([*keys, key]) > kinds(keys):
            keys.append(key)
    return keys or list(_MOST_TELLING)


def _check_seeds(group: list[Run]) -> None:
    for one, two in itertools.combinations(group, 2):
        if one.config.seed == two.config.seed:
            raise UserError(
                f"{one.path} and {two.path} are the same experiment with the same seed, "
                f"{one.config.seed}, which would count twice. Leave one out."
            )


def _given_name(group: list[Run]) -> str:
    named = [run for run in group if run.name]
    for one, two in itertools.pairwise(named):
        if one.name != two.name:
            raise UserError(
                f"{one.path} and {two.path} are seeds of one experiment, but are named "
                f"{one.name!r} and {two.name!r}. Give them one name."
            )
    return named[0].name if named else ""


def _check_names(rows: list[Row]) -> None:
    for first, second in itertools.combinations(rows, 2):
        if first.name == second.name:
            one, two = first.runs[0], second.runs[0]
            theirs, ours = _experiment(one), _experiment(two)
            changes = [
                f"{key} is {theirs[key]!r} and {ours[key]!r}"
                for key in ours
                if theirs[key] != ours[key]
            ]
            raise UserError(
                f"{one.path} and {two.path} are both named {first.name!r}, but are different "
                f"experiments: {'; '.join(changes)}. Give each its own name."
            )
