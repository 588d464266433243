"""Writes the model card, which is an export's README.md."""

import dataclasses
import re

from ml_collections import ConfigDict

from robust_vit_jax.evaluation.markdown import describe_checkpoint, to_markdown
from robust_vit_jax.evaluation.report import CheckpointFacts, Report
from robust_vit_jax.models.classifier import Classifier, parameter_count
from robust_vit_jax.models.provenance import TRAINING_IMAGES
from robust_vit_jax.models.vit import TIMM_VIT_EPS
from robust_vit_jax.storage.files import to_json
from robust_vit_jax.text import format_length, verbatim

_HEADER = """\
---
library_name: timm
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
_OTHER_STEM = """\
timm has no argument for this model's {stem}, so its own loader stops at the
weights of `{layer}`. `RobustModel` replaces that layer before it loads them, and
`RobustModel().model` is the timm network."""
_STEMS = {
    "cifar": _OTHER_STEM.format(stem="3×3 first convolution", layer="conv1"),
    "conv": _OTHER_STEM.format(stem="convolutional stem", layer="patch_embed.proj"),
}


@dataclasses.dataclass(frozen=True)
class History:
    """How a work directory's model was trained. `report` is None unless it is about that model."""

    config: ConfigDict
    origin: CheckpointFacts
    warnings: list[str]
    report: Report | None
    precisions: list[str]


def model_card(model: Classifier, history: History | None) -> str:
    """Returns the model card as Markdown. `history` is None if the training is not on record."""
    size, _, channels = model.input_shape
    parts = [
        _HEADER,
        f"# {model.name}",
        f"An image classifier with {model.num_classes:,} classes and {parameter_count(model):,} "
        f"parameters, exported by robust_vit_jax. Its preprocessing is a "
        f"{model.preprocessing.describe(size)}. `config.json` has the class names and the "
        "normalisation.",
        "## Use",
        _WRAPPER.format(channels=channels, size=size),
        _STEMS.get(getattr(model.network, "stem", ""), _TIMM),
    ]
    if (eps := getattr(model.network, "norm_eps", TIMM_VIT_EPS)) != TIMM_VIT_EPS:
        parts.append(
            f"That loader leaves LayerNorm's ε at {TIMM_VIT_EPS:g}, which moves the logits "
            f"slightly. `RobustModel` sets this model's {eps:g}."
        )
    parts += ["## Recipe", *(_recipe(history) if history else ["Not recorded."])]
    parts += [f"**Warning:** {warning}" for warning in model.provenance.warnings]
    if model.provenance.training_images is not None:
        parts.append(
            f"`{TRAINING_IMAGES}` holds a digest of each training image, by which an evaluation "
            "knows them. Whoever has an image can tell from it whether that was trained on, so "
            "leave the file out if that is private."
        )
    if history and history.report:
        parts.append(re.sub("(?m)^#", "##", to_markdown(history.report).rstrip()))
    else:
        parts += ["## Robustness report", "No evaluation of these weights is on record."]
    return "\n\n".join(parts) + "\n"


def _recipe(history: History) -> list[str]:
    config = history.config
    warnings = [f"**Warning:** {warning}" for warning in history.warnings]
    start = verbatim(config.model.pretrained) if config.model.pretrained else "scratch"
    if history.origin["kind"] == "pretrained":
        return [f"These are the weights of {start}, without further training.", *warnings]
    threat = f" against {config.threat.norm} ε = {format_length(config.threat.eps)}"
    own = f", and the user's own objective {verbatim(config.objective)}" * bool(config.objective)
    return [
        f"Trained from {start} on {verbatim(config.data.name)} with the method `{config.method}`"
        f"{'' if config.method == 'natural' else threat}{own}. Checkpoint: "
        f"{describe_checkpoint(history.origin)}. Precision: "
        f"{', '.join(history.precisions) or 'not recorded'}.",
        *warnings,
        # JSON escapes line breaks, so no text of the user's can close the fence.
        f"```json\n{to_json(config.to_dict())}```",
    ]
