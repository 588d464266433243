"""The public function `rv.evaluate`, which evaluates a model on arrays, batches or files."""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

import jax
import numpy as np

from robust_vit_jax.arrays import as_array
from robust_vit_jax.attacks.callbacks import module_errors
from robust_vit_jax.attacks.capacity import mesh_for
from robust_vit_jax.attacks.inputs import (
    Model,
    Problem,
    as_problem,
    as_step_size,
    check_counts,
    checked_targets,
    examined,
)
from robust_vit_jax.attacks.own_signature import OwnAttack
from robust_vit_jax.attacks.precision import chosen_precision
from robust_vit_jax.attacks.programs import one_call
from robust_vit_jax.attacks.protocol import Victim
from robust_vit_jax.attacks.pytorch import TorchModel
from robust_vit_jax.errors import UserError
from robust_vit_jax.evaluation.attack_names import (
    DEFAULT_ATTACKS,
    DEFAULT_CURVE_ATTACKS,
    RADIUS_SEARCH,
    parse_own_attacks,
)
from robust_vit_jax.evaluation.evaluator import Evaluator
from robust_vit_jax.evaluation.given import Given, given_arrays, given_batches
from robust_vit_jax.evaluation.outputs import evaluate_into
from robust_vit_jax.evaluation.report import Origins
from robust_vit_jax.evaluation.victims import checked_model
from robust_vit_jax.models.classifier import Classifier
from robust_vit_jax.models.provenance import provenance_of
from robust_vit_jax.runtime.accelerator import require_accelerator
from robust_vit_jax.runtime.console import announcing_compilations, warn
from robust_vit_jax.runtime.memory import explain_out_of_memory
from robust_vit_jax.storage.files import Folder, as_workdir
from robust_vit_jax.threat import checked_threat, parse_threats

Attacks = str | Mapping[str, OwnAttack] | Sequence[str | Mapping[str, OwnAttack]]


@announcing_compilations()
def evaluate(
    model: Model,
    data: str | os.PathLike[str] | Iterable[Any] | jax.typing.ArrayLike | None = None,
    labels: jax.typing.ArrayLike | None = None,
    *,
    eps: float,
    norm: str = "linf",
    attacks: Attacks = DEFAULT_ATTACKS,
    step_size: float | None = None,
    batch_size: int = 64,
    seed: int = 0,
    curve: Sequence[float] = (),
    workdir: str | os.PathLike[str] | None = None,
    save_adversarial: bool = False,
    curve_attacks: Attacks = DEFAULT_CURVE_ATTACKS,
    precision: str = "auto",
    targets: jax.typing.ArrayLike | None = None,
    source: Model | None = None,
    allow_training_images: bool = False,
    threats: str | Sequence[str | tuple[str, float]] | Mapping[str, float] = (),
    options: Mapping[str, Any] | None = None,
    images: jax.typing.ArrayLike | None = None,
) -> dict[str, Any]:
    """Measures a model's natural accuracy, and its robust accuracy under each attack.

    Args:
        model: any JAX function from images to logits, or the result of `from_torch`; see
            `attacks.pgd`. A function that JAX cannot trace gets NumPy arrays, and only Square.
        data: a path, in any layout of docs/data.md; or batches of (images, labels), such as a
            `DataLoader`; or float[examples, ...] in [0, 1], with the channels last, and `labels`.
        labels: int[examples], the true classes of an array of images.
        eps: the radius ε, for pixels in [0, 1].
        norm: the norm that ε bounds, `linf`, `l2` or `l1`.
        attacks: names such as `pgd20,cw20,pgd100,autoattack`. Empty measures natural accuracy only.
            `radius` finds the radius at which each image breaks, as `robust-vit audit` does.
            The report's `worst_case` counts the images that survive them all. Give attacks of your
            own as in `["pgd20", {"mine": f}]`, where `f` is called as `attacks.pgd` is.
        step_size: the step size of PGD and CW; eps / 4 by default.
        batch_size: the number of images to attack at a time on this host. It is rounded up to a
            multiple of the devices, and lowered on a CPU or if it does not fit.
        seed: the seed of the attacks.
        curve: further radii, at which to measure accuracy against ε.
        workdir: a folder for the report and its figures, in which an interrupted call resumes.
        save_adversarial: whether to write the adversarial images to `adversarial.npz` there.
        curve_attacks: the attacks to run at the radii of `curve`. Each skips the images that it
            broke at a smaller radius.
        precision: that of the attacks' passes: `float32`, `tensorfloat32`, `float16`, `bfloat16`,
            or `auto` to use an accelerator's tensor cores. Every verdict is in float32, and a run
            that comes near to success is repeated in it.
        targets: int[examples], classes to aim the attacks at, or one class for all. The report
            then gives the rate of success as `target_success`.
        source: another model with the same classes. The attacks are made on it, with no early
            stop, and `model` only classifies the results.
        allow_training_images: whether to accept images that a loaded model was trained on.
        threats: further threat models, such as `l2:0.5,l1:12`. The report then has their `union`.
        options: config keys that say how to read a path, such as `{"data.classes": "sorted"}`.
        images: another name for `data`.

    Returns:
        The report, as a dictionary laid out like `report.json`. Accuracies are percentages. A
        notebook shows it as `report.html` would.

    Example:
        >>> import jax, numpy as np, robust_vit_jax as rv
        >>> def model(x):  # Class 1 if the image is brighter than 0.5, and class 0 if not.
        ...     return (x.mean(axis=(1, 2, 3))[:, None] - 0.5) * np.array([-10, 10])
        >>> images, labels = np.full((2, 4, 4, 1), 0.55), np.array([1, 1])
        >>> images[1] = 0.9
        >>> rv.evaluate(model, images, labels, eps=0.1, attacks="pgd20")["accuracy"]
        {'natural': 100.0, 'pgd20': 50.0}
    """
    require_accelerator()
    given = _given(model, data, images, labels, options, allow_training_images, workdir)
    problem = as_problem(model, given.images, given.labels, jax.random.key(seed), eps, norm)
    x, victims = problem.images, [problem.victim]
    if source is not None:
        victims.append(_checked_source(source, model, problem))
    step_size = float(as_step_size(step_size, eps))
    check_counts(batch_size=batch_size)
    radii = np.atleast_1d(curve).tolist()
    for radius in radii:
        checked_threat(norm, radius, x[0].size, "curve")
    if save_adversarial and workdir is None:
        raise UserError("save_adversarial has no folder to write to. Give workdir.")
    (names, own), (on_curve, own_on_curve) = map(parse_own_attacks, (attacks, curve_attacks))
    if twice := [name for name in own if own_on_curve.get(name, own[name]) is not own[name]]:
        raise UserError(f"{twice[0]} names two functions. Give the one on the curve another name.")
    if (further := parse_threats(threats, x[0].size)) and not names:
        raise UserError("threats have no attack to run. Name one in attacks, such as pgd20.")
    if radii and not on_curve:
        raise UserError("curve has no attack to run. Name one in curve_attacks, such as pgd20.")
    if RADIUS_SEARCH in (*names, *on_curve) and not (targets is None and source is None):
        raise UserError(
            "The attack radius finds the nearest mistake of the model itself, so it takes neither "
            "targets nor source. Leave those out, or use autoattack_adaptive with a curve."
        )
    model = checked_model(model, problem.victim, x)
    if isinstance(source, TorchModel):
        source = source.in_float32(x.shape[1:])
    mesh = mesh_for(*victims)
    evaluator = Evaluator(
        problem.threat,
        names,
        step_size,
        int(seed),
        mesh,
        batch_size,
        radii,
        save_adversarial,
        precision=chosen_precision(precision, model if source is None else source, mesh),
        curve_attacks=on_curve,
        source=source,
        threats=further,
        own=own | own_on_curve,
    )
    folder = None
    if workdir is not None:
        folder = Folder(os.fspath(workdir), as_workdir(workdir))
        folder.local.mkdir(parents=True, exist_ok=True)
    cure = f"Lower batch_size, which is {batch_size}."
    if any(victim.external for victim in victims):
        cure += " If JAX shares PyTorch's GPU, call rv.from_torch before any use of JAX."
    with given.open(problem) as (examples, y, overlap, warnings):
        if targets is not None:
            aims = checked_targets(as_array(targets), y, problem.classes)
            examples = dataclasses.replace(examples, targets=aims)
        origins: Origins = {} if overlap is None else {"tested_training_images": overlap}
        if isinstance(path := images if data is None else data, str | os.PathLike):
            origins["images_path"] = os.fspath(path)
        warnings = [*warnings, *provenance_of(model).warnings]
        with explain_out_of_memory("evaluate", cure), module_errors(), one_call():
            report = evaluate_into(folder, evaluator, model, examples, origins, warnings)
    warn(report["warnings"])
    return cast(dict[str, Any], report)


def _given(
    model: Model,
    data: Any,
    images: Any,
    labels: Any,
    options: Mapping[str, Any] | None,
    allowed: bool,
    workdir: str | os.PathLike[str] | None,
) -> Given:
    """Tells which kind of data the caller gave, and starts to read it."""
    if (data is None) == (images is None):
        raise UserError("Give the test set once: as data, or as images and labels.")
    data = images if data is None else data
    if isinstance(data, str | os.PathLike):
        if labels is not None:
            raise UserError("The files at a path give their own labels. Leave out labels.")
        from robust_vit_jax.experiment.given_path import given_path  # Grain is slow to import.

        return given_path(model, data, options or {}, allowed, workdir)
    if options:
        raise UserError("options say how to read a path, and data is none. Leave them out.")
    if labels is not None:
        return given_arrays(model, data, labels, allowed)
    if hasattr(data, "dtype"):
        raise UserError("The images have no labels. Call rv.evaluate(model, images, labels).")
    return given_batches(model, data, allowed)


def _checked_source(source: Model, model: Model, problem: Problem) -> Victim:
    """Checks that images made on `source` can be transferred to the model."""
    try:
        victim, classes = examined(source, problem.images)
    except UserError as error:
        raise UserError(f"The source must take the same images as the model. {error}") from error
    if classes != problem.classes:
        raise UserError(
            f"The source has {classes} classes, and the model {problem.classes}. Give a source "
            "that was trained on the same classes, or make it return the logits of those alone."
        )
    if isinstance(source, Classifier) and isinstance(model, Classifier):
        unnamed = tuple(map(str, range(classes)))
        pairs = zip(source.class_names, model.class_names, strict=True)
        differing = [(index, *pair) for index, pair in enumerate(pairs) if pair[0] != pair[1]]
        if differing and unnamed not in (source.class_names, model.class_names):
            index, theirs, ours = differing[0]
            raise UserError(
                f"Class {index} is {theirs!r} in the source, but {ours!r} in the model. If only "
                "their names differ, give source=lambda x: source(x)."
            )
    return victim
