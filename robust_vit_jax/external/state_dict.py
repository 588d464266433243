"""Loads a state dict, strictly, into an architecture of timm or torchvision."""

import dataclasses
import re
from typing import Any

import torch
from timm.data import resolve_input_data_config
from timm.models import get_model_input_config

from robust_vit_jax.external.architectures import (
    ANY_CLASSES,
    Architecture,
    parse_architecture,
    with_shapes,
)
from robust_vit_jax.external.model import External
from robust_vit_jax.external.refusals import cannot_open, misfit, refusal
from robust_vit_jax.external.torch_module import described, for_attacks, stated_inputs
from robust_vit_jax.models.family import Pretrained, Tensors, Untold
from robust_vit_jax.text import printable
from robust_vit_jax.weights.inputs import Inputs
from robust_vit_jax.weights.questions import questions
from robust_vit_jax.weights.read import Checkpoint, pick_model

# Only training reads BatchNorm's counters and the auxiliary heads of an Inception.
_UNREAD = re.compile(r"^(AuxLogits|aux[12])\.|(^|\.)num_batches_tracked$")
_RENORMALIZED = Untold(
    "whether it had transform_input, which torchvision switches on with its pretrained weights",
    "0.5 and 0.5 if it had that and was given ImageNet's, and otherwise those that it was given",
)
_LISTED = 8


def open_state_dict(checkpoint: Checkpoint, architecture: str) -> External:
    """Opens the checkpoint as the architecture that the user names, or else as its own."""
    stated = str(checkpoint.config.get("architecture", ""))
    # A training script saves the name without the library.
    named = (Architecture(library, stated) for library in ("timm", "torchvision"))
    choices = [parse_architecture(architecture)] if architecture else [a for a in named if a.exists]
    if not choices:
        raise questions(checkpoint.source, {"model.architecture": _which(checkpoint, stated)})
    causes = []
    for choice in choices:
        module, weights = _sized(choice, checkpoint)
        if not (differences := _misfit(module, weights.tensors)):
            return _loaded(choice, module, weights)
        causes.append(f"as {choice}, {differences}")
    fitting = " or ".join(_fitting(checkpoint)[:_LISTED])
    cure = f"Set model.architecture to {fitting}" if fitting else ""
    raise refusal(checkpoint.source, causes[0], cure)


def _sized(architecture: Architecture, checkpoint: Checkpoint) -> tuple[Any, Pretrained]:
    """Returns a module with as many classes and channels as the tensors have, and those tensors."""
    config = checkpoint.config

    def build(**changes: Any) -> Any:
        try:
            size = (config.get("pretrained_cfg") or config).get("input_size")
            saved = {key: config[key] for key in ("bn_eps",) if config.get(key)}
            return architecture.build(saved | (config.get("model_args") or {}) | changes, size)
        except Exception as error:  # A library may raise anything on a file's settings.
            raise cannot_open(
                checkpoint.source, f"{architecture} with its settings", error
            ) from error

    module = build(num_classes=ANY_CLASSES)
    weights = pick_model(checkpoint, _marker(module))
    changes = {"num_classes": ANY_CLASSES}
    for name, wanted in module.named_parameters():
        shape = weights.tensors[name].shape if name in weights.tensors else ()
        if shape and wanted.shape[:1] == (ANY_CLASSES,):
            changes["num_classes"] = shape[0]
        elif len(shape) == wanted.ndim == 4 and wanted.shape[1] == 3 != shape[1]:
            changes["in_chans"] = shape[1]
    # timm saves the pooling beside its arguments, and the tensors do not show it.
    pooling, built = config.get("global_pool"), getattr(module, "global_pool", None)
    if pooling and pooling != getattr(built, "pool_type", built):
        changes["global_pool"] = pooling
    del module
    return build(**changes), weights


def _loaded(architecture: Architecture, module: Any, weights: Pretrained) -> External:
    if weights.undecided:
        raise questions(weights.source, {"pretrained": weights.undecided})
    with torch.no_grad():
        for name, tensor in module.state_dict().items():
            if not _UNREAD.search(name):
                tensor.copy_(torch.tensor(weights.tensors[name]))
    inputs, channels = _inputs(module, weights)
    if architecture.may_renormalize:
        inputs = dataclasses.replace(inputs, normalization=_RENORMALIZED)
    name = f"{architecture.name} ({architecture.library})"
    return described(for_attacks(module), name, inputs, channels)


def _inputs(module: Any, weights: Pretrained) -> tuple[Inputs, int]:
    """Returns what the files state, with the size that the module is fixed to, and its channels."""
    if not hasattr(module, "pretrained_cfg"):
        return stated_inputs(weights), 3
    channels, height, width = size = resolve_input_data_config(module)["input_size"]
    stated = weights.config.get("pretrained_cfg") or {}
    if "input_size" in stated:  # The arguments may have changed it.
        config = weights.config | {"pretrained_cfg": stated | {"input_size": size}}
        weights = dataclasses.replace(weights, config=config)
    is_fixed = get_model_input_config(module)["fixed_input_size"]
    fixed = height if is_fixed and height == width else None
    inputs = stated_inputs(weights, fixed)
    return dataclasses.replace(inputs, image_size=inputs.image_size or fixed), channels


def _marker(module: Any) -> str:
    """Returns the longest name of a weight, which cannot be the end of another of its names."""
    return str(max((name for name, _ in module.named_parameters()), key=len))


def _misfit(module: Any, tensors: Tensors) -> str:
    wanted = {name: t.shape for name, t in module.state_dict().items() if not _UNREAD.search(name)}
    # Earlier versions of timm saved some tables that a module now computes by itself.
    computed = {name for name, _ in module.named_buffers()}
    extra = [name for name in tensors.keys() - wanted.keys() - computed if not _UNREAD.search(name)]
    shapes = {name: tensors[name].shape for name in wanted.keys() & tensors.keys()}
    misshapen = [name for name, shape in shapes.items() if not _fits(shape, wanted[name])]
    return misfit(wanted.keys() - tensors.keys(), misshapen, extra)


def _fits(shape: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    pairs = zip(shape, wanted, strict=False)
    return len(shape) == len(wanted) and all(b in (a, ANY_CLASSES) for a, b in pairs)


def _fitting(checkpoint: Checkpoint) -> list[str]:
    """Returns the architectures that have just the tensors of one of the checkpoint's networks."""
    tensors = {f".{n}": t for group in checkpoint.entries.values() for n, t in group.items()}
    found = []
    for architecture, module in with_shapes({tensor.shape for tensor in tensors.values()}):
        marker = _marker(module)
        scope = next((n.removesuffix(marker) for n in tensors if n.endswith(f".{marker}")), ".")
        own = {n.removeprefix(scope): t for n, t in tensors.items() if n.startswith(scope)}
        if not _misfit(module, own):
            found.append(str(architecture))
    return found


def _which(checkpoint: Checkpoint, stated: str) -> Untold:
    question = "which architecture it has"
    if stated:
        question += f" (the installed timm and torchvision have no {printable(stated)})"
    if fitting := _fitting(checkpoint):
        others = " or another of its kind" if len(fitting) > _LISTED else ""
        return Untold(question, f"{' or '.join(fitting[:_LISTED])}{others}, which its tensors fit")
    changed = "if you changed any layer, such as its head, give the model as FILE.py:FUNCTION"
    return Untold(question, f"timm:NAME or torchvision:NAME, but {changed}")
