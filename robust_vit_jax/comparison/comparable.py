"""Refuses results that do not belong in one column, and says how to evaluate runs alike."""

import itertools
import shlex
from collections.abc import Iterable, Iterator, Sequence

from robust_vit_jax.comparison.pairing import differ_unexplained, same_images, source_of
from robust_vit_jax.comparison.runs import Run, describe_threat, most_attacked_first, normalised
from robust_vit_jax.config.derived import eval_step_size
from robust_vit_jax.config.resolve import flatten
from robust_vit_jax.data.dataset import ARRAYS
from robust_vit_jax.errors import UserError
from robust_vit_jax.evaluation.attack_names import is_own, steps_of, title
from robust_vit_jax.evaluation.report import Report, is_attacked
from robust_vit_jax.text import exact_length, printable
from robust_vit_jax.threat import NORMS, format_threat

# Each has what must be equal, its two values, and whether a new evaluation can make it so.
_Conditions = Iterator[tuple[str, object, object, bool]]


def check_comparable(runs: Sequence[Run]) -> None:
    """Checks that the runs share a test set, a threat and, for PGD and CW, a step size."""
    # Every pair is checked, since a report with no attack or no classes agrees with any other.
    for other, run in itertools.combinations(most_attacked_first(runs), 2):
        of_images = () if same_images(other, run) else _image_conditions(other, run)
        for what, theirs, ours, curable in (*of_images, *_attack_conditions(other, run)):
            if theirs != ours:
                cure = "Compare them in separate tables."
                # A run whose report has left its own threat model is the one to return to it.
                odd, example = (other, run) if _has_left(other, run) else (run, other)
                if curable:
                    command = evaluate_like(odd, example, odd.accuracy, example.threats)
                    cure = f"Compare them in separate tables, or evaluate alike: {command}"
                raise UserError(
                    printable(
                        f"{other.path} and {run.path} cannot share a table, because {what} is "
                        f"{theirs} in the first and {ours} in the second. {cure}"
                    )
                )


def _has_left(run: Run, other: Run) -> bool:
    """Returns whether `run` was trained under the threat of the other's report, but not its own."""
    if not (run.saved_config and is_attacked(other.report)):
        return False
    ours, theirs = (format_threat(**each.report["threat"]) for each in (run, other))
    return ours != theirs == format_threat(**run.config.threat)


def _image_conditions(first: Run, second: Run) -> _Conditions:
    one, two = first.report, second.report
    configured = bool(first.saved_config and second.saved_config)
    has_sources = bool(source_of(first) and source_of(second))
    curable = configured and has_sources
    if configured:
        yield "the dataset", one["data"]["name"], two["data"]["name"], False
        # A report does not say whether this seed sampled its test set, so assume that it did.
        seeds = first.config.data.split_seed, second.config.data.split_seed
        yield "data.split_seed, which draws test sets and their samples,", *seeds, False
    if has_sources and source_of(first) != source_of(second):
        folders = [run.image_folder or source_of(run) for run in (first, second)]
        yield "the folder of images", folders[0], folders[1], curable
    if configured:
        totals = one["data"]["test_examples"], two["data"]["test_examples"]
        yield "the size of the whole test set", *totals, first.image_folder != ""
        subsets = [normalised(report["data"]["subset"]) or "not set" for report in (one, two)]
        yield "eval.subset", subsets[0], subsets[1], curable
    yield "the number of images evaluated", one["examples"], two["examples"], curable
    if configured or has_sources:  # With arrays, rv.evaluate calls the classes as its model does.
        # The sizes of the classes show a change of files under the same path.
        ours, theirs = ({c["class"]: c["examples"] for c in r["per_class"]} for r in (one, two))
        for name in ours | theirs if ours and theirs else ():
            sizes = ours.get(name, 0), theirs.get(name, 0)
            yield f"the number of test images of class {name!r}", *sizes, curable
    if has_sources and first.images and second.images:
        listed = sorted(first.images.described()), sorted(second.images.described())
        yield from (("a test image", *pair, False) for pair in zip(*listed, strict=False))
    if not has_sources and differ_unexplained(first, second):
        what = "the digest of the test images, with their order and their labels,"
        yield what, one["images_digest"][:12], two["images_digest"][:12], False


def _attack_conditions(first: Run, second: Run) -> _Conditions:
    one, two = first.report, second.report
    if not all(is_attacked(report) or report["curve"] for report in (one, two)):
        return  # Natural accuracy does not depend on the threat.
    yield "the kind of attack", _kind_of_attack(one), _kind_of_attack(two), False
    if is_attacked(one) and is_attacked(two):
        yield "the threat", describe_threat(**one["threat"]), describe_threat(**two["threat"]), True
    yield "the norm", one["threat"]["norm"], two["threat"]["norm"], False
    shared = [threat for name, threat in first.threats.items() if name in second.threats]
    known = min(len(first.image_shape), len(second.image_shape))
    shapes = ["×".join(map(str, run.image_shape[:known])) for run in (first, second)]
    for norm in (threat["norm"] for threat in (one["threat"], *shared)):
        if norm not in NORMS or not NORMS[norm].per_pixel:
            what = f"data.image_size, on which the strength of an {norm} threat depends,"
            yield what, shapes[0], shapes[1], False
    for name in first.accuracy:
        if name in second.accuracy and steps_of(name):
            steps = exact_length(one["step_size"]), exact_length(two["step_size"])
            yield f"the step size of {title(name)}", *steps, True


def _kind_of_attack(report: Report) -> str:
    kind = "targeted" if "target_success" in report else "untargeted"
    return f"{kind}, transferred from {report['source']}," if "source" in report else kind


def evaluate_like(run: Run, example: Run, columns: Iterable[str], threats: Iterable[str]) -> str:
    """Returns the command that evaluates `run` for those columns, as `example` was evaluated.

    Every threat model in the run's report stays in the new one, beside the further `threats`.
    """
    theirs, names = example.report, [name for name in columns if name != "natural"]
    before = [format_threat(**run.report["threat"]), *run.threats] if len(run.accuracy) > 1 else []
    further = dict.fromkeys([*threats, *before] if names else [])
    further.pop(format_threat(**theirs["threat"]), None)
    norm, eps = theirs["threat"]["norm"], exact_length(theirs["threat"]["eps"])
    step_size = exact_length(theirs["step_size"])
    if not run.saved_config or run.config.data.name == ARRAYS:
        attacks = (f"{{{name!r}: FUNCTION}}" if is_own(name) else repr(name) for name in names)
        arguments = [f"{norm=}", f"eps={eps}", f"attacks=[{', '.join(attacks)}]"]
        arguments += [f"step_size={step_size}"] if any(map(steps_of, names)) else []
        arguments += [f"threats={','.join(further)!r}"] if further else []
        workdir = "NEW_FOLDER" if run.saved_config else repr(run.path)
        return printable(f"rv.evaluate(MODEL, DATA, {', '.join(arguments)}, workdir={workdir})")
    saved = flatten(run.config)
    saved["threat.eps"] = exact_length(saved["threat.eps"])
    saved["eval.step_size"] = exact_length(eval_step_size(run.config, theirs["threat"]["eps"]))
    saved["eval.checkpoint"] = run.planned_checkpoint
    # Two runs may reach the same images by different settings, and then each keeps its own.
    tested = example if example.saved_config and not same_images(run, example) else run
    data, count = tested.report["data"], tested.report["examples"]
    wanted = {
        "data.dir": tested.image_folder or saved["data.dir"],
        "threat.norm": norm,
        "threat.eps": eps,
        # The user fills in the file of an own attack, since a report does not say where it is.
        "eval.attacks": ",".join(f"FILE.py:{name}" if is_own(name) else name for name in names),
        "eval.threats": ",".join(further),
        "eval.step_size": step_size if any(map(steps_of, names)) else saved["eval.step_size"],
        "eval.subset": normalised(data["subset"]),
        "eval.limit": count if count < data["test_examples"] else 0,
    }
    if (kind := run.report["checkpoint"]["kind"]) != "pretrained":
        wanted["eval.checkpoint"] = kind
    flags = [f"--config.{key}={value}" for key, value in wanted.items() if value != saved[key]]
    return printable(shlex.join(["robust-vit", f"--workdir={run.path}", "--mode=eval", *flags]))
