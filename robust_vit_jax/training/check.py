"""`--mode=check`: what the data holds, and a picture of one batch."""

from collections.abc import Sequence

import numpy as np

from robust_vit_jax.classifier import Classifier
from robust_vit_jax.console import printable
from robust_vit_jax.data.loader import UNREADABLE_SHARE, too_many_unreadable, training_batches
from robust_vit_jax.data.survey import decoding_warnings, in_both, survey
from robust_vit_jax.errors import UserError
from robust_vit_jax.evaluation.figures import draw_batch
from robust_vit_jax.storage import Workdir
from robust_vit_jax.training.experiment import Experiment

BATCH_FIGURE = "figures/batch.png"
_CLASSES_SHOWN = 30


def inspect_data(experiment: Experiment) -> tuple[str, UserError | None]:
    """A description of the images that the run would use, and what in them would stop it."""
    dataset = experiment.dataset
    splits = {"train": experiment.train, "held out": experiment.holdout, "test": experiment.test}
    if experiment.extra:
        splits["extra"] = experiment.extra.split
    found = {
        name: survey(split, f"the {name} images", dataset.medium == "bucket")
        for name, split in splits.items()
        if len(split)
    }
    counts = {
        name: np.bincount(part.labels, minlength=len(dataset.class_names))
        for name, part in found.items()
    }
    unreadable = [f"{e.name} ({e.reason})" for part in found.values() for e in part.unreadable]

    def name_of(split: str, index: int) -> str:
        name = splits[split].name
        return name(index) if name else f"image {index}"

    def shared(first: str, second: str) -> list[str]:
        pairs = in_both(found[first], found[second])
        return [f"{name_of(second, ours)} = {name_of(first, theirs)}" for ours, theirs in pairs]

    seen = [name for name in found if name != "test"]
    parts = [
        _class_table(dataset.class_names, counts),
        _imbalance(dataset.class_names, counts["train"]),
        _listed("Unreadable images", unreadable),
        _listed(
            "Test images that are training images too",
            [pair for name in seen for pair in shared(name, "test")],
        ),
        _listed("Ignored files", dataset.ignored, most=20),
    ]
    if "extra" in found and "held out" in found:
        twice = shared("extra", "held out")
        parts.insert(-1, _listed("Held-out images that are extra images too", twice))
    for title, kind in (("Transparent", "transparent"), ("Nearly black", "dark")):
        if names := [name_of(s, i) for s in found for i in getattr(found[s], kind).tolist()]:
            parts.append(_listed(f"{title} images", names, most=20))
    parts += [
        f"Warning: {warning}"
        for name, part in found.items()
        for warning in decoding_warnings(part, splits[name], name)
    ]
    evaluated = [found[name] for name in ("held out", "test") if name in found]
    stopping = [reason for part in evaluated for reason in part.unreadable]
    problem = None
    if stopping:
        problem = UserError(f"{stopping[0]} An evaluation needs every one of its images.")
    elif any(too_many_unreadable(len(found[name].unreadable), len(splits[name])) for name in seen):
        problem = UserError(
            f"More than {UNREADABLE_SHARE:.0%} of the training images are unreadable. Repair or "
            "remove them."
        )
    return "\n\n".join(parts), problem


def save_batch_figure(experiment: Experiment, model: Classifier, workdir: Workdir) -> None:
    config, augmentation = experiment.config, experiment.augmentation(model)
    ((pixels, labels),) = training_batches(
        experiment.train,
        augmentation,
        batch_size=config.batch_size,
        seed=config.seed,
        steps=range(1),
        extra=experiment.extra,
    )
    workdir.local.mkdir(parents=True, exist_ok=True)
    names = [experiment.dataset.class_names[label] for label in labels]
    draw_batch(pixels, names, workdir / BATCH_FIGURE)


def _class_table(names: Sequence[str], counts: dict[str, np.ndarray]) -> str:
    shown = np.arange(len(names))
    if len(names) > _CLASSES_SHOWN:
        by_size = np.argsort(-counts["train"], kind="stable")
        shown = np.concatenate([by_size[: _CLASSES_SHOWN // 2], by_size[-_CLASSES_SHOWN // 2 :]])

    def row(label: object, cells: Sequence[str], name: str) -> str:
        return f"{label:>5}" + "".join(f"{cell:>11}" for cell in cells) + f"  {printable(name)}"

    lines = [row("Label", [split.capitalize() for split in counts], "Class")]
    for label in shown.tolist():
        lines.append(row(label, [f"{count[label]:,}" for count in counts.values()], names[label]))
    if len(shown) < len(names):
        lines.insert(1 + len(shown) // 2, f"      … {len(names) - len(shown):,} classes between")
    totals = [f"{count.sum():,}" for count in counts.values()]
    return "\n".join([*lines, row("All", totals, f"{len(names):,} classes")])


def _imbalance(names: Sequence[str], counts: np.ndarray) -> str:
    largest, smallest = (
        printable(names[int(label)]) for label in (counts.argmax(), counts.argmin())
    )
    if not counts.min():
        return f"Imbalance: {smallest} has no image to train on."
    if counts.min() == counts.max():
        return "Imbalance: none."
    return (
        f"Imbalance: {largest} has {counts.max() / counts.min():.2f} times the training images of "
        f"{smallest}, and {counts.max() / counts.sum():.1%} of all."
    )


def _listed(title: str, items: Sequence[str], most: int | None = None) -> str:
    lines = [f"{title}: {len(items):,}", *(f"  {printable(item)}" for item in items[:most])]
    return "\n".join(lines + ["  …"] * (len(lines) <= len(items)))
