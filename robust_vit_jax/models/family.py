"""The record that describes a model family, and helpers for writing one.

Weights are imported and exported through timm's names and layout, so a family says how its network
corresponds to timm's. CONTRIBUTING.md shows how to add one.
"""

import dataclasses
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from robust_vit_jax.errors import UserError
from robust_vit_jax.models.network import Network
from robust_vit_jax.models.preprocessing import Normalization

Tensors = dict[str, np.ndarray]
Sizes = dict[str, Any]
# Rules are regular-expression substitutions, applied one after another.
Rules = Sequence[tuple[str, str | Callable[[re.Match[str]], str]]]
# The transformer families have these `supported_settings` in common.
TRANSFORMER_SETTINGS = {
    "hidden_act": "gelu",
    "act_layer": "gelu",
    "norm_layer": "layernorm",
    "global_pool": "token",
}


class Untold(NamedTuple):
    """Stands for a field that a checkpoint does not show, so that the user must give it."""

    question: str
    answers: str


class Unsupported(UserError):
    """The error for weights that none of our networks computes, though another library may."""


def unsupported(cause: str) -> Unsupported:
    """Returns the error for weights of an architecture that this package does not have."""
    return Unsupported(
        f"{cause}. docs/models.md lists the architectures that can be loaded. To evaluate any "
        "other, use robust-vit audit, or in Python wrap it with rv.from_torch."
    )


@dataclasses.dataclass(frozen=True)
class Pretrained:
    """A checkpoint's tensors in timm's layout, and what the JSON files beside them say.

    Attributes:
        source: the path or Hub name that the user gave.
        config: the contents of config.json, and any settings that are saved with the tensors.
        preprocessor: the settings of transformers' image processor.
        training_images: see `Provenance`.
        layout: whose names the tensors had in the file; see `weights/foreign.py`.
        normalization: that of a normalising layer among the file's tensors.
        undecided: the question of which tensors are the model. Until then, `tensors` stand in.
    """

    source: str
    tensors: Tensors
    config: dict[str, Any]
    preprocessor: dict[str, Any]
    training_images: np.ndarray | None = None
    layout: str = "timm"
    normalization: Normalization | None = None
    undecided: Untold | None = None

    @property
    def title(self) -> str:
        """The source, and the architecture if the checkpoint names one, for messages."""
        named = self.config.get("architecture") or self.config.get("model_type")
        return f"{self.source}, a {named}," if named else self.source

    @property
    def resizes_positions(self) -> bool:
        """Whether these are a DINOv2's, whose own library resizes the positions to any image."""
        in_transformers = self.layout == "transformers" and "blocks.0.ls1.gamma" in self.tensors
        return self.layout == "dinov2" or in_transformers

    @property
    def stated_sides(self) -> tuple[int, ...]:
        """The height and width of the network's images, or one side, if the settings state any."""
        config, processed = self.config, self.preprocessor.get("size")
        if self.preprocessor.get("do_center_crop"):
            processed = self.preprocessor.get("crop_size")
        stated = (
            (config.get("model_args") or {}).get("img_size")
            or config.get("image_size")
            or (config.get("pretrained_cfg") or config).get("input_size")
            or (isinstance(processed, dict) and [processed.get(s) for s in ("height", "width")])
        )
        return tuple(int(side) for side in np.ravel(stated)[-2:] if side)

    def count_numbered(self, prefix: str) -> int:
        """Counts the distinct numbers that follow the pattern `prefix` in the tensors' names."""
        matches = (re.match(rf"{prefix}(\d+)\.", name) for name in self.tensors)
        return len({match[1] for match in matches if match})

    def patch_embedding_sizes(self) -> Sizes:
        """Returns the network's fields that the patch embedding's kernel shows."""
        width, channels, patch_size, other = self.tensors["patch_embed.proj.weight"].shape
        if other != patch_size:
            raise unsupported(f"{self.title} has oblong patches, of {patch_size}×{other} pixels")
        return {"width": width, "channels": channels, "patch_size": patch_size}

    def mlp_ratio(self, block: str) -> float:
        """Returns a ratio r for which ⌊r · width⌋ is the hidden width of that block's MLP."""
        hidden, width = self.tensors[f"{block}.mlp.fc1.weight"].shape
        return float(
            hidden / width if int(hidden / width * width) == hidden else (hidden + 0.5) / width
        )

    def image_size(self, patch_size: int, extra_tokens: int) -> int:
        """Returns the side of the images that the position embeddings are for."""
        patches = self.tensors["pos_embed"].shape[1] - extra_tokens
        # The count alone cannot tell: a grid of 2×8 has as many patches as one of 4×4.
        oblong = len({side // patch_size for side in self.stated_sides}) > 1
        if not is_square(patches) or (oblong and not self.resizes_positions):
            raise unsupported(f"{self.title} has no square grid of position embeddings")
        return patch_size * math.isqrt(patches)


def is_square(number: int) -> bool:
    return number > 0 and math.isqrt(number) ** 2 == number


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    """All that the package needs to know of a family besides its network.

    Attributes:
        title: the family's name in messages.
        networks: the network for each value of `model.name`. All are of one class.
        markers: names of tensors that all its checkpoints have. Of several families whose markers
            a checkpoint has, the one with the most markers is chosen.
        read_sizes: returns the network's fields as far as a checkpoint and its settings show them.
            A field that the user must give is `Untold`. The import finds `num_classes` by itself.
        timm_names: a pattern of the names, in timm, of the architectures that the network computes.
        supported_settings: for each setting of timm or transformers that can change the function
            without changing the tensors, a pattern of the values that the network computes.
        name_rules: returns the substitutions that turn a parameter's path, such as
            `embed/kernel`, into timm's name. The shared rules in `weights/names.py` follow them.
        head: timm's name for the classification layer.
        first_conv: timm's name for the layer that reads the pixels.
        timm_model: from the model's name and its network, returns the architecture and the
            arguments for `timm.create_model`, apart from `in_chans` and `num_classes`.
        timm_lacks: names what timm's loader cannot build of a network, or returns "". The class in
            `exporting/robust_model.py` must then build it.
        choices: for each field that is a word, such as `stem`, the values that the network takes.
        adopted_fields: fields that are taken from a checkpoint, unless the user gives them. Other
            sizes must match the model's, unless the weights can be resized.
        check_import: takes the checkpoint, the network, the checkpoint's sizes and the user's, and
            whether the head is kept whole. It raises a UserError if the import would compute
            another function, and logs any default that it relies on.
        with_timm_constants: from the network and its parameters, returns an equivalent pair that
            timm's arguments can describe.
    """

    title: str
    networks: Mapping[str, Network]
    markers: tuple[str, ...]
    read_sizes: Callable[[Pretrained, dict[str, Any]], Sizes]
    timm_names: str
    supported_settings: Mapping[str, str]
    name_rules: Callable[[Any], Rules]
    head: str
    first_conv: str
    timm_model: Callable[[str, Any], tuple[str, Sizes]]
    timm_lacks: Callable[[Any], str] = lambda _: ""
    choices: Mapping[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    adopted_fields: tuple[str, ...] = ()
    check_import: Callable[[Pretrained, Any, Sizes, Sizes, bool], None] = lambda *_: None
    with_timm_constants: Callable[[Any, Any], tuple[Network, Any]] = lambda *pair: pair
