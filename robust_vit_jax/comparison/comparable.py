"""Refuses results that do not belong in one column."""

import shlex
from collections.abc import Iterable, Iterator, Sequence

from robust_vit_jax.comparison.results import exact_length
from robust_vit_jax.comparison.runs import Run
from robust_vit_jax.config import evaluation_step, flatten
from robust_vit_jax.data.sources import ARRAYS
from robust_vit_jax.errors import UserError
from robust_vit_jax.evaluation.attack_names import steps_of, title


def check_comparable(runs: Sequence[Run]) -> None:
    """A table has one test set and one threat, and a column of PGD or CW has one step size."""
    evaluated = most_attacked_first(runs)
    for place, run in enumerate(evaluated):
        # Every pair, since a report with no attack or no classes agrees with any.
        for other in evaluated[:place]:
            for what, theirs, ours, curable in _conditions(other, run):
                if theirs != ours:
                    cure = "Compare them in separate tables"
                    if curable and run.config.data.name != ARRAYS:
                        cure += f", or evaluate alike: {evaluate_like(run, other, run.accuracy)}"
                    else:
                        cure += "."
                    raise UserError(
                        f"{other.path} and {run.path} cannot share a table, because {what} is "
                        f"{theirs} in the first and {ours} in the second. {cure}"
                    )


def most_attacked_first(runs: Iterable[Run]) -> list[Run]:
    """Those with a result. The first is the dearest to evaluate again, so it sets the example."""
    return sorted((run for run in runs if run.result), key=lambda run: -len(run.accuracy))


def _conditions(first: Run, second: Run) -> Iterator[tuple[str, object, object, bool]]:
    """What must be equal, its two values, and whether another evaluation can make it so."""
    one, two = first.result, second.result
    assert one is not None
    assert two is not None
    yield "the dataset", one.dataset, two.dataset, False
    # A report does not say whether this seed drew its test set, so assume that it did.
    seeds = first.config.data.split_seed, second.config.data.split_seed
    yield "data.split_seed, which draws test sets and their samples,", *seeds, False
    yield "the folder of images", one.folder, two.folder, True
    yield "the size of the whole test set", one.test_examples, two.test_examples, one.folder != ""
    yield "eval.subset", one.subset or "not set", two.subset or "not set", True
    yield "the number of images evaluated", one.examples, two.examples, True
    if one.class_sizes and two.class_sizes:  # They show a change of files under the same path.
        for name in one.class_sizes | two.class_sizes:
            sizes = one.class_sizes.get(name, 0), two.class_sizes.get(name, 0)
            yield f"the number of test images of class {name!r}", *sizes, True
    if min(len(one.accuracy), len(two.accuracy)) == 1:
        return  # No threat bears on natural accuracy.
    threats = describe_threat(one.norm, one.eps), describe_threat(two.norm, two.eps)
    yield "the threat", *threats, True
    if one.norm == "l2":
        sizes = first.config.data.image_size, second.config.data.image_size
        yield "data.image_size, on which the strength of an l2 threat depends,", *sizes, False
    for name in one.accuracy:
        if name in two.accuracy and steps_of(name):
            steps = exact_length(one.step_size), exact_length(two.step_size)
            yield f"the step size of {title(name)}", *steps, True


def describe_threat(norm: str, eps: float) -> str:
    return f"{norm} at ε = {exact_length(eps)}"


def evaluate_like(run: Run, example: Run, columns: Iterable[str]) -> str:
    """The command that evaluates `run` for those columns, as `example` was evaluated."""
    theirs, ours = example.result, run.result
    assert theirs is not None
    assert ours is not None
    saved = flatten(run.config)
    saved["threat.eps"] = exact_length(saved["threat.eps"])
    saved["eval.step_size"] = exact_length(evaluation_step(run.config, theirs.eps))
    saved["eval.checkpoint"] = planned_checkpoint(run)
    wanted = {
        "data.dir": theirs.folder or saved["data.dir"],
        "threat.norm": theirs.norm,
        "threat.eps": exact_length(theirs.eps),
        "eval.attacks": ",".join(name for name in columns if name != "natural"),
        "eval.step_size": exact_length(theirs.step_size),
        "eval.subset": theirs.subset,
        "eval.limit": theirs.examples if theirs.examples < theirs.test_examples else 0,
    }
    if ours.checkpoint != "pretrained":
        wanted["eval.checkpoint"] = ours.checkpoint
    flags = [f"--config.{key}={value}" for key, value in wanted.items() if value != saved[key]]
    return shlex.join(["robust-vit", f"--workdir={run.path}", "--mode=eval", *flags])


def planned_checkpoint(run: Run) -> str:
    """The kind that its `config.json` evaluates."""
    if run.config.eval.checkpoint != "auto":
        return str(run.config.eval.checkpoint)
    return "best" if run.config.data.holdout else "last"
