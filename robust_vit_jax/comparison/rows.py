"""Groups the seeds of each experiment into a named row."""

import collections
import dataclasses
import itertools
import os
from collections.abc import Sequence
from pathlib import PurePath

from robust_vit_jax.comparison.runs import Run
from robust_vit_jax.config.keys import KEYS, changeable_keys, format_value
from robust_vit_jax.config.resolve import default_config, flatten
from robust_vit_jax.errors import UserError
from robust_vit_jax.text import printable

_PREFERRED_KEYS = ("model.name", "method")


@dataclasses.dataclass(frozen=True)
class Row:
    """The runs of one experiment, which differ only in their seeds.

    `unmentioned` lists the keys that vary between the rows, but that a generated name leaves out.
    """

    name: str
    runs: list[Run]
    unmentioned: list[str]


def make_rows(runs: Sequence[Run]) -> list[Row]:
    """Groups the runs by experiment, and returns the rows in the order of their first runs."""
    by_experiment: dict[tuple[str, ...], list[Run]] = {}
    for run in runs:
        by_experiment.setdefault(tuple(_experiment(run).values()), []).append(run)
    groups = list(by_experiment.values())
    trained = [_experiment(group[0]) for group in groups if group[0].trains]
    keys = _distinguishing_keys(trained)
    others = [key for key in KEYS if key not in keys and len({x.get(key) for x in trained}) > 1]
    sources = collections.Counter(_source(group[0]) for group in groups if not group[0].trains)
    rows = []
    for group in groups:
        _check_seeds(group)
        run, name = group[0], _given_name(group)
        if name:
            rows.append(Row(name, group, []))
        elif run.trains:
            rows.append(Row(printable(_name_by_keys(_experiment(run), keys)), group, others))
        else:
            name = _source(run)
            if sources[name] > 1:
                name = f"{name} in {run.path}" if run.saved_config else run.path
            rows.append(Row(printable(name), group, []))
    _check_names(rows)
    return rows


def _name_by_keys(experiment: dict[str, str], keys: list[str]) -> str:
    """Names a training run by those of the keys that it sets, or else by its model and method."""
    shown = [key for key in keys if experiment[key]] or _PREFERRED_KEYS
    return ", ".join(f"{key}={experiment[key]}" for key in shown)


def _source(run: Run) -> str:
    """Returns the end of an audit's MODEL, or of the directory that `rv.evaluate` wrote."""
    if not run.saved_config:
        return os.path.basename(os.path.abspath(run.path))
    path = PurePath(run.config.model.pretrained)
    return "/".join(path.parts[1 if path.is_absolute() else 0 :][-2:]) or str(path)


def _experiment(run: Run) -> dict[str, str]:
    """Returns the keys that identify a run's experiment, with values as on the command line.

    The seed is left out, and keys that do not affect the result are reset to their defaults.
    Any other evaluation stands alone, since its model's file may have changed under one name.
    """
    if not run.trains:
        return {"the work directory": os.path.realpath(run.path)}
    config, changeable = run.config, changeable_keys(run.config, training=True)
    defaults = default_config()
    values = {
        key: defaults[key] if key in changeable else value
        for key, value in flatten(config).items()
        if key != "seed"
    }
    # These keys may change on resume, and yet the result depends on them.
    values["epochs"] = config.epochs
    values["data.dir"] = run.training_folder
    values["data.extra_images"] = config.data.extra_images
    kind = run.report["checkpoint"]["kind"] if run.final_report else run.planned_checkpoint
    values["eval.checkpoint"] = kind
    return {key: format_value(key, values[key]) for key in KEYS if key in values}


def _distinguishing_keys(experiments: list[dict[str, str]]) -> list[str]:
    """Returns just enough keys to tell the experiments apart.

    Two models alone may differ in half a dozen keys, which would make a name too long.
    """

    def count_distinct(keys: list[str]) -> int:
        return len({tuple(each.get(key) for key in keys) for each in experiments})

    keys: list[str] = []
    # The weights come early, since several other keys follow from them.
    for key in (*_PREFERRED_KEYS, "model.pretrained", *KEYS):
        if count_distinct([*keys, key]) > count_distinct(keys):
            keys.append(key)
    return keys


def _check_seeds(group: list[Run]) -> None:
    for one, two in itertools.combinations(group, 2):
        if not one.trains:
            raise UserError(f"{one.path} is given twice. Leave one out.")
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
            keys = [key for key in ours if theirs.get(key, ours[key]) != ours[key]]
            changes = "; ".join(f"{key} is {theirs[key]!r} and {ours[key]!r}" for key in keys)
            raise UserError(
                f"{one.path} and {two.path} are both named {first.name!r}, but are different "
                f"experiments{changes and ': '}{changes}. Give each its own name."
            )
