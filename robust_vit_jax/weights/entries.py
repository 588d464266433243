"""Finds the model among all that a file holds: copies, averages, losses and wrappers.

A tensor's full name is its entry in the file and then its name there, as in `state_dict.model.fc`.
A scope is the start of such names, with its final dot.
"""

import re
from typing import NamedTuple

from robust_vit_jax.errors import UserError
from robust_vit_jax.models.catalog import family_with
from robust_vit_jax.models.family import Tensors, Untold
from robust_vit_jax.models.preprocessing import Normalization
from robust_vit_jax.runtime.console import log
from robust_vit_jax.weights.foreign import in_timm_layout, network_scopes, without_normalizer
from robust_vit_jax.weights.open_clip import without_text

# No logit depends on losses, metrics, an average's counters, or the heads of self-supervision.
_FOR_TRAINING = re.compile(
    r"(^|\.)((\w+_)?(loss(es)?|criteri(on|a)|metrics?|acc(uracy)?|f1|auroc)(_\w+)?|attacker|"
    r"(dino|ibot)_head)\.|(^|\.)(tp|fp|tn|fn|confmat|(class|loss|pos)_weights?|n_averaged)$"
)
_PLAIN = ("state_dict", "model_state_dict", "model")
# Of two entries, the library that writes them loads the first: timm, and then Lightning.
_OUTRANKS = {
    **dict.fromkeys(("state_dict_ema", "model_ema"), _PLAIN),
    "state_dict": ("current_model_state", "callbacks"),
}
_LINEAR_HEADS = ("head", "linear_head", "classifier", "fc")


class Rivals(Untold):
    """The question of which of a file's networks is the model."""


class Model(NamedTuple):
    """A file's model, with the fields of `Pretrained` that have these names."""

    tensors: Tensors
    layout: str
    normalization: Normalization | None
    undecided: Untold | None


def find_model(entries: dict[str, Tensors], file: str, wanted: str, marker: str = "") -> Model:
    """Returns the model in a file's entries. `wanted` is the user's name for it, or empty.

    `marker` names a tensor of a network that is none of ours, whose tensors then keep their names.
    """
    tensors = _by_full_name(entries)
    marked = [name.removesuffix(marker) for name in tensors if f".{name}".endswith(f".{marker}")]
    scopes = (marked if marker else network_scopes(tensors)) or [wanted and f"{wanted}."]
    candidates = _named(scopes, wanted, file) if wanted else _by_convention(scopes, entries)
    scope = candidates[0]
    for rival in set(scopes) - {scope}:
        branch = _branch(rival, scope)
        tensors = {
            name: tensor
            for name, tensor in tensors.items()
            if not name.startswith(branch) or (name.startswith(scope) and len(scope) > len(branch))
        }
    tensors, normalization = without_normalizer(tensors)
    count, tensors = len(tensors), tensors if marker else without_text(tensors, scope)
    own = _within(tensors, scope)
    own, layout = (own, "") if marker else in_timm_layout(own)
    # A layer after a CLIP may read its features, their projection, or that at unit length.
    is_clip = layout == "open_clip" or len(tensors) < count

    # What lies outside the part that the user named is no part of the model.
    part = scope[: f".{scope}".find(f".{wanted}.") + len(wanted) + 1] if wanted else ""
    beside = {n: t for n, t in tensors.items() if n.startswith(part) and not n.startswith(scope)}
    undecided: Untold | None = None
    if len(candidates) > 1:
        undecided = Rivals("which of its networks is the model", _choices(file, candidates))
    elif not is_clip and (head := _added_head(beside, own, layout)):
        log.info("Head: %s is taken to read the network's output.", min(beside).rpartition(".")[0])
        own |= head
    elif beside:
        undecided = Untold(
            f"whether tensors such as {min(beside)}, beside its network, are part of the model",
            f"{_choices(file, [scope])} if they are not, and otherwise use rv.from_torch",
        )
    elif len(scopes) > 1 and not wanted:
        others = _choices(file, [other for other in scopes if other != scope])
        log.info("Model: %s, which its library loads. You can also name %s.", scope[:-1], others)
    return Model(own, layout, normalization, undecided)


def _by_full_name(entries: dict[str, Tensors]) -> Tensors:
    """Returns the tensors that may be part of a model, without those that only training reads."""
    kept, dropped = {}, []
    for entry, group in entries.items():
        has_layers = any(n.endswith("weight") and t.ndim > 1 for n, t in group.items())
        for name, tensor in group.items():
            full_name = f"{entry}.{name}" if entry else name
            if (has_layers or len(entries) == 1) and not _FOR_TRAINING.search(name):
                kept[full_name] = tensor
            else:
                dropped.append(full_name)
    if dropped:
        log.info("Dropped %d tensors that only training reads (%s).", len(dropped), min(dropped))
    return kept


def _named(scopes: list[str], wanted: str, file: str) -> list[str]:
    """Returns the scopes that the user's name fits best."""
    exact = [scope for scope in scopes if scope.strip(".") == wanted.strip(".")]
    first = [scope for scope in scopes if scope.startswith(f"{wanted}.")]
    if found := exact or first or [scope for scope in scopes if f".{wanted}." in scope]:
        return found
    raise UserError(f"{file} has no network under {wanted}. Give {_choices(file, scopes)}.")


def _by_convention(scopes: list[str], entries: dict[str, Tensors]) -> list[str]:
    """Returns the scopes, without those that the file's own library passes over."""
    passed = [
        f"{loser}."
        for entry, losers in _OUTRANKS.items()
        if entry in entries and any(scope.startswith(f"{entry}.") for scope in scopes)
        for loser in losers
    ]
    scopes = [scope for scope in scopes if not scope.startswith(tuple(passed))]
    # DINO evaluates its teacher. In other distillation the student is the product.
    names = (f"{entry}.{name}" for entry, group in entries.items() for name in group)
    if any(re.search(r"\bdino_(head|loss)\.", name) for name in names):
        return [scope for scope in scopes if ".teacher." in f".{scope}"] or scopes
    return scopes


def _branch(rival: str, scope: str) -> str:
    """Returns the widest scope that holds `rival` and not `scope`, or `rival` if it holds both."""
    starts = (rival[: dot.end()] for dot in re.finditer(r"\.", rival))
    return next((start for start in starts if not scope.startswith(start)), rival)


def _added_head(beside: Tensors, own: Tensors, layout: str) -> Tensors:
    """Returns a lone linear layer beside a network that has no head, as that network's head."""
    family, scope = family_with(own), min(beside, default="").rpartition(".")[0]
    layer = _within(beside, f"{scope}.")
    is_linear = len(beside) == 2 and set(layer) == {"weight", "bias"} and layer["weight"].ndim == 2
    # A model of transformers has several outputs, of which the layer may read any.
    if not (family and is_linear) or layout.startswith("transformers"):
        return {}
    if scope.rpartition(".")[2] not in _LINEAR_HEADS or f"{family.head}.weight" in own:
        return {}
    return {f"{family.head}.{name}": tensor for name, tensor in layer.items()}


def _within(tensors: Tensors, scope: str) -> Tensors:
    return {name.removeprefix(scope): t for name, t in tensors.items() if name.startswith(scope)}


def _choices(file: str, scopes: list[str]) -> str:
    return " or ".join(f"{file}:{scope[:-1] or '.'}" for scope in scopes)
