"""Writes the model card, which is an export's README.md.

A card is published, so it quotes no stored text: it has only the facts that `public` lets pass.
"""

import dataclasses
import math
import re

from ml_collections import ConfigDict

from robust_vit_jax.evaluation.details import describe_checkpoint
from robust_vit_jax.evaluation.markdown import to_markdown
from robust_vit_jax.evaluation.report import CheckpointFacts, Report
from robust_vit_jax.evaluation.report_upgrade import UNKNOWN_DIGEST
from robust_vit_jax.evaluation.sections import sections
from robust_vit_jax.evaluation.verdict import verdict
from robust_vit_jax.exporting.public import (
    public_dataset,
    public_report,
    public_settings,
    public_weights,
)
from robust_vit_jax.exporting.robustbench import robustbench_section
from robust_vit_jax.models.catalog import FAMILIES
from robust_vit_jax.models.classifier import Classifier, describe_preprocessing, parameter_count
from robust_vit_jax.models.provenance import Provenance
from robust_vit_jax.storage.files import to_json
from robust_vit_jax.text import format_length, verbatim

_HEADER = """\
---
library_name: {library}
pipeline_tag: image-classification
---"""
_WRAPPER = """\
With this folder on Python's path, `RobustModel` is the module that RobustBench and AutoAttack take:

```python
import torch
from robust_model import RobustModel

model = RobustModel()
logits = model(torch.rand(1, {channels}, {size}, {size}))  # NCHW pixels in [0, 1]
```"""
_TIMM = """\
timm's own loader gives the bare network, which takes normalised pixels:

```python
import timm

model = timm.create_model("local-dir:.", pretrained=True).eval()
```"""
_NOT_IN_TIMM = """\
timm's own loader cannot build this model's {lack}. `RobustModel` does, and
`RobustModel().model` holds the weights."""
_FLAGS = {
    "not_finite": "Some logits or gradients were NaN or infinite",
    "training_mode": "The model was in training mode",
    "randomized": "The model gives other logits at each call",
    "batch_dependent": "An image's logits depend on the rest of its batch",
    "probabilities": "The model returns probabilities in place of logits",
    "repaired": "The gradient was masked, and the attacks followed a repaired one",
    "no_gradient": "The model has no gradient",
    "zero_gradients": "Many gradients were zero",
    "square": "Square broke images on which the gradient attacks had failed",
    "more_steps_are_weaker": "PGD was weaker with more steps",
    "pgd_is_far_weaker": "PGD was far weaker than AutoAttack",
    "unchecked": "The evaluation did not look for masked gradients",
}


@dataclasses.dataclass(frozen=True)
class History:
    """How a work directory's model was trained. `report` is None unless it is about that model."""

    config: ConfigDict
    origin: CheckpointFacts
    unfinished: bool
    report: Report | None
    precisions: list[str]


def model_card(model: Classifier, provenance: Provenance, history: History | None) -> str:
    """Returns the model card as Markdown. `history` is None if the training is not on record."""
    size, _, channels = model.input_shape
    classes = model.num_classes
    kind = f"An image classifier with {classes:,} classes and" if classes > 1 else "A backbone with"
    parts = [
        _HEADER.format(library="pytorch" if _timm_lacks(model) else "timm"),
        f"# {model.name}",
        f"{kind} {parameter_count(model):,} "
        f"parameters, exported by robust_vit_jax. Its preprocessing is a "
        f"{describe_preprocessing(model)}. `config.json` has the class names and the "
        "normalisation.",
        "## Use",
        _WRAPPER.format(channels=channels, size=size),
        *_timm_section(model),
        *robustbench_section(model, history.config if history else None),
    ]
    parts += ["## Recipe", *(_recipe(history) if history else ["Not recorded."])]
    if provenance.warnings:
        parts.append(
            "**Warning:** The import of the original weights gave warnings, so this model may not "
            "compute what they did."
        )
    if history and history.report:
        parts.append(_report_section(model, history.report, history.config))
    else:
        parts += ["## Robustness report", "No evaluation of these weights is on record."]
    return "\n\n".join(parts) + "\n"


def _timm_lacks(model: Classifier) -> str:
    """Returns the part of the model that timm's own loader cannot build, if there is one."""
    network = model.network
    enlarges = "enlarging of its input" if network.side != network.image_size else ""
    return FAMILIES[network.family].timm_lacks(network) or enlarges


def _timm_section(model: Classifier) -> list[str]:
    """Returns how timm's own loader opens the model, or why it cannot."""
    if lack := _timm_lacks(model):
        return [_NOT_IN_TIMM.format(lack=lack)]
    eps, timms = (getattr(model.network, name, None) for name in ("norm_eps", "timm_norm_eps"))
    if eps == timms:
        return [_TIMM]
    return [
        _TIMM,
        f"That loader leaves LayerNorm's ε at {timms:g}, which moves the logits slightly. "
        f"`RobustModel` sets this model's {eps:g}.",
    ]


def _recipe(history: History) -> list[str]:
    config = history.config
    name = public_weights(config.model.pretrained)
    weights = f"the weights of {verbatim(name)}" if name else "pretrained weights"
    if history.origin["kind"] == "pretrained":
        return [f"These are {weights}, without further training."]
    threat = f" against {config.threat.norm} ε = {format_length(config.threat.eps)}"
    parts = {"objective": config.objective, "attack": config.attack.name == "own"}
    own = "".join(f", and the author's own {part}" for part, used in parts.items() if used)
    extra = " and extra images" if config.data.extra_images else ""
    return [
        f"Trained from {weights if config.model.pretrained else 'scratch'} on "
        f"{_dataset(config.data.name)}{extra} with the method `{config.method}`"
        f"{'' if config.method == 'natural' else threat}{own}. Checkpoint: "
        f"{describe_checkpoint(history.origin)}. Precision: "
        f"{', '.join(history.precisions) or 'not recorded'}.",
        *(["**Warning:** Training is unfinished."] if history.unfinished else []),
        f"```json\n{to_json(public_settings(config))}```",
    ]


def _dataset(name: str) -> str:
    return verbatim(public) if (public := public_dataset(name)) else "the author's own images"


def _report_section(model: Classifier, report: Report, config: ConfigDict) -> str:
    public = public_report(report, model.class_names)
    public["method"], public["warnings"] = config.method, _caveats(report)
    public["image_shape"], data = list(model.input_shape), report["data"]
    tested = (
        f"It was tested on {'a chosen subset of ' if data['subset'] else ''}"
        f"{_dataset(data['name'])}, whose test set has {data['test_examples']:,} images."
    )
    public["verdict"] = (
        f"{verdict(public, math.prod(model.input_shape))} {tested}"
        if public["per_class"]
        else tested
    )
    return re.sub("(?m)^#", "##", to_markdown(sections(public)).rstrip())


def _caveats(report: Report) -> list[str]:
    """Returns the card's warnings about a report. The report's own may name the user's files."""
    caveats = [
        f"{_FLAGS.get(flag, 'A check of the gradients failed')} ({verbatim(flag)}), so the "
        "accuracy under attack may be too high."
        for flag in report["flags"]
    ]
    if count := report.get("tested_training_images"):
        caveats.append(
            f"The model was trained on or chosen by {count:,} of the test images, so these figures "
            "flatter it."
        )
    if report["model"]["digest"] == UNKNOWN_DIGEST:
        caveats.append("The report was matched with these weights only by its checkpoint's step.")
    if count := len(report["warnings"]):
        caveats.append(
            f"The full report has {count} warning{'s' if count > 1 else ''}, whose text is not "
            "published here because it can name files."
        )
    return caveats
