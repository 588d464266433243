"""Builds the architectures of timm and torchvision by name, with random weights."""

import contextlib
import inspect
import re
import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import timm
import torch
import torchvision

from robust_vit_jax.errors import UserError, unknown

# These two take another normalisation if they began as torchvision's pretrained weights.
_INCEPTIONS = ("googlenet", "inception_v3")
# With these, timm would read a file, download one, or return no logits.
_NOT_OF_THE_NETWORK = {*inspect.signature(timm.create_model).parameters, "features_only"}
ANY_CLASSES = 1013  # No layer but a head has this many outputs.
_TRIAL_WEIGHTS = 8  # timm builds a few layers only to see which arguments they take.


class Architecture(NamedTuple):
    """A name in a library's registry. A name of timm's may end in the tag of some weights."""

    library: str
    name: str

    def __str__(self) -> str:
        return f"{self.library}:{self.name}"

    @property
    def exists(self) -> bool:
        if self.library == "torchvision":
            return self.name in _names(self.library)
        # timm takes other names for a place on the Hub or on disk.
        return bool(re.fullmatch(r"\w+(\.[\w-]+)?", self.name) and timm.is_model(self.name))

    @property
    def may_renormalize(self) -> bool:
        return self.library == "torchvision" and self.name in _INCEPTIONS

    def build(self, arguments: Mapping[str, Any], input_size: Any = None) -> torch.nn.Module:
        """Returns the module. Only timm takes other `arguments` than `num_classes`."""
        with warnings.catch_warnings(action="ignore"):
            if self.library == "torchvision":
                plain = {"aux_logits": False, "init_weights": False} if self.may_renormalize else {}
                classes = arguments["num_classes"]
                return torchvision.models.get_model(self.name, num_classes=classes, **plain)
            if forbidden := _NOT_OF_THE_NETWORK & set(arguments):
                raise ValueError(f"{min(forbidden)} is no argument of a network")
            overlay = {"input_size": tuple(input_size)} if input_size else None
            return timm.create_model(self.name, pretrained_cfg_overlay=overlay, **arguments)


def parse_architecture(text: str) -> Architecture:
    """Returns the architecture that a user names as `LIBRARY:NAME`."""
    library, _, name = text.partition(":")
    if library not in ("timm", "torchvision"):
        raise UserError(
            f"model.architecture={text!r} names no library. Give timm:NAME or torchvision:NAME."
        )
    if not (architecture := Architecture(library, name)).exists:
        raise unknown(f"{library} architecture", name, _names(library))
    return architecture


def with_shapes(shapes: Collection[tuple[int, ...]]) -> Iterator[tuple[Architecture, Any]]:
    """Yields each architecture that may have weights of just those shapes, and an empty module."""

    def check(module: Any, name: str, weight: Any) -> None:
        # Giving up at the first wrong layers makes the search take seconds, and not minutes.
        if weight is not None and weight.shape not in shapes and ANY_CLASSES not in weight.shape:
            wrong.append(name)
        if len(wrong) > _TRIAL_WEIGHTS:
            raise LookupError(name)

    on_each_weight = torch.nn.modules.module.register_module_parameter_registration_hook
    for library in ("timm", "torchvision"):
        for architecture in (Architecture(library, name) for name in _names(library)):
            module, wrong = None, list[str]()
            # A few architectures need values to be built, and are passed over.
            with contextlib.suppress(Exception), torch.device("meta"), on_each_weight(check):
                module = architecture.build({"num_classes": ANY_CLASSES})
            if module is not None:
                yield architecture, module


def _names(library: str) -> list[str]:
    if library == "timm":
        return list(timm.list_models())
    return list(torchvision.models.list_models(torchvision.models))
