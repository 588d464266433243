"""Makes a classifier from pretrained weights, of the network that was asked for or of their own."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from robust_vit_jax.errors import UserError, first_line
from robust_vit_jax.models.catalog import AUTO, FAMILIES, family_with
from robust_vit_jax.models.classifier import Classifier, make_classifier, per_channel
from robust_vit_jax.models.family import Pretrained, Sizes, Unsupported, Untold, unsupported
from robust_vit_jax.models.network import Network, Transformer
from robust_vit_jax.models.preprocessing import (
    HALVES,
    IMAGENET,
    Colours,
    Normalization,
    Preprocessing,
    stated_colours,
)
from robust_vit_jax.models.provenance import Provenance
from robust_vit_jax.runtime.console import log
from robust_vit_jax.weights.architecture import family_of, trained_fields
from robust_vit_jax.weights.entries import Rivals
from robust_vit_jax.weights.fit import Changes, fit_weights
from robust_vit_jax.weights.inputs import Inputs, trained_inputs
from robust_vit_jax.weights.matching import matching_network
from robust_vit_jax.weights.questions import (
    HOW_CLIP_NORMALIZES,
    HOW_LARGE,
    HOW_TO_NORMALIZE,
    NORMALIZATION,
    how_to_resize,
    questions,
)
from robust_vit_jax.weights.read import EXPORT_SECTION

_Rows = Sequence[int | None]
_FEWEST_PATCHES = 4  # Along one side.


class Request(NamedTuple):
    """The model that a user asks for.

    Attributes:
        sizes: the network's fields that they gave.
        head_rows: takes the class names of a head that can be kept, and whether they are real names
            and not numbers. It returns the row to copy for each requested class, with None for a
            new row, or else a question for `data.classes`. Without it, or without `num_classes`, a
            head is kept whole if it has the right size.
        ask_image_size: whether to ask for an image size that neither they nor the weights give.
        small_patch_size: unless 0, a named model's patch size where the weights' own does not suit
            the image. Under `auto`, patches that do not divide the image are then asked for.
        resize_given: whether the caller decides how images are resized. If not, a preprocessing
            that cannot be done is a question for `data.resize`.
        needs_head: if not, weights that have no head get one of a single logit.
    """

    name: str
    sizes: Sizes
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    new_head: bool = False
    head_rows: Callable[[Sequence[str], bool], _Rows | Untold] | None = None
    ask_image_size: bool = False
    small_patch_size: int = 0
    resize_given: bool = True
    needs_head: bool = True


class _Known(NamedTuple):
    """What a checkpoint shows. `trained_size` is the side of its images, if it tells that."""

    fields: Sizes
    untold: dict[str, Untold]
    inputs: Inputs
    trained_size: int | None


class _Fitted(NamedTuple):
    """A network with its weights."""

    name: str
    network: Network
    variables: dict[str, Any]
    changes: Changes


def pretrained_model(
    request: Request, weights: Pretrained, key: jax.Array
) -> tuple[Classifier, Provenance, Changes]:
    """Returns the requested model, its origin, and how the weights had to be changed."""
    asked = {"pretrained": weights.undecided} if weights.undecided else {}
    # The fit comes first, so that nobody answers questions about weights that cannot be loaded.
    try:
        known = _examine(weights)
        name, network, variables, changes = _fit(request, weights, known, asked, key)
    except UserError as error:
        # Another of the file's networks may fit, unless these are only parts of a foreign one.
        has_rivals = isinstance(weights.undecided, Rivals) and family_with(weights.tensors)
        if weights.undecided and (has_rivals or not isinstance(error, Unsupported)):
            raise questions(weights.source, {"pretrained": weights.undecided}) from error
        raise
    inputs, copied = known.inputs, [row for row in changes.rows if row is not None]
    normalization = _normalization(request, weights, inputs, bool(copied), asked)
    obstacle = _obstacle(known, network)
    if obstacle and not request.resize_given:
        asked["data.resize"] = how_to_resize(obstacle)
    if asked:
        raise questions(weights.source, asked)

    if request.name == AUTO:
        choices = FAMILIES[network.family].choices
        words = "".join(f", {field}={getattr(network, field)}" for field in choices)
        log.info("Architecture: %s%s.", name, words)
    log.info("%s", "\n".join(changes.account))
    if "pos_embed" in weights.tensors and not (inputs.image_size or weights.resizes_positions):
        log.info("Positions: taken as a square grid, for %d pixels a side.", known.trained_size)
    _note_image_size(changes, weights, network, known)

    model = make_classifier(name, network, variables, request.mean, request.std)
    for field, values in zip(("mean", "std"), normalization, strict=True):
        if getattr(request, field) is None:
            model = model.replace(**{field: per_channel(field, values, network.channels)})
    model = model.replace(preprocessing=_preprocessing(weights, inputs, network))
    has_names = len(inputs.class_names) == known.fields.get("num_classes")
    if keeps_names := has_names and len(copied) == len(changes.rows):
        model = model.replace(class_names=tuple(inputs.class_names[row] for row in copied))
    departures = *inputs.provenance.departures, *_departures(model, known, changes, obstacle)
    named = inputs.provenance.names_classes and keeps_names
    return model, inputs.provenance._replace(departures=departures, names_classes=named), changes


def _examine(weights: Pretrained) -> _Known:
    family = family_of(weights)
    try:
        fields = trained_fields(weights)
        shown = None if weights.resizes_positions else fields.get("image_size")
        inputs = trained_inputs(weights, shown)
    except UserError:
        raise
    except (LookupError, ValueError, TypeError, AttributeError, ArithmeticError) as error:
        raise unsupported(
            f"{weights.title} has tensors or JSON files that no {family.title} of ours has "
            f"({type(error).__name__}: {first_line(error)})"
        ) from error
    untold = {field: value for field, value in fields.items() if isinstance(value, Untold)}
    found = {field: value for field, value in fields.items() if field not in untold}
    trained_size = shown or inputs.image_size
    found["image_size"] = trained_size or found.get("image_size")
    return _Known(found, untold, inputs, trained_size)


def _fit(
    request: Request, weights: Pretrained, known: _Known, asked: dict[str, Untold], key: jax.Array
) -> _Fitted:
    """Fits the weights to the requested network, and adds to `asked` what that leaves open."""
    found, given = known.fields, _with_patch_size(request, known, asked)
    if not (request.needs_head or "num_classes" in found):
        given = {"num_classes": 1, **given}
    name, network, untold = matching_network(request.name, given, weights, found)
    asked |= {field: q for field, q in (known.untold | untold).items() if field not in given}
    if request.ask_image_size and not (known.trained_size or "image_size" in given):
        asked["image_size"] = HOW_LARGE
    rows = _head_rows(request, known, network, asked)
    whole = list(rows) == list(range(found.get("num_classes", 0)))
    if not asked.keys() & {"image_size", "patch_size"}:  # Until then, the sizes only stand in.
        FAMILIES[network.family].check_import(weights, network, found, given, whole)
    fitted = fit_weights(weights, network, keep_head=whole, key=key, rows=None if whole else rows)
    if "num_classes" not in {**found, **given}:
        raise UserError(
            f"{weights.source} has no classification head that can be kept. Train first to get a "
            "new head, or in Python give num_classes."
        )
    return _Fitted(name, network, fitted[0], dataclasses.replace(fitted[1], rows=rows))


def _with_patch_size(request: Request, known: _Known, asked: dict[str, Untold]) -> Sizes:
    """Returns the user's sizes, with another patch size if the weights' own does not suit them."""
    given, found, small = request.sizes, known.fields, request.small_patch_size
    size, own = given.get("image_size", found["image_size"]), found.get("patch_size")
    if not (small and own and size) or "patch_size" in given or size == known.trained_size:
        return given
    side = given.get("enlarged_size") or max(size, found.get("enlarged_size", 0))
    # A convolutional stem fits no other patches.
    if request.name != AUTO and found.get("stem") != "conv":
        if side % own == 0 and side // own >= _FEWEST_PATCHES:
            return given
        log.info(
            "Patches: %d pixels, as the weights' %d do not suit a side of %d.", small, own, side
        )
        return given | {"patch_size": small}
    if side % own == 0 or found.get("stem") == "conv":
        return given
    divisors = ", ".join(str(n) for n in range(2, side) if side % n == 0) or "1"
    asked["patch_size"] = Untold(
        f"which patches suit {side} pixels a side, which its own of {own} do not divide",
        f"one of {divisors}",
    )
    return given | {"image_size": own * _FEWEST_PATCHES, "enlarged_size": own * _FEWEST_PATCHES}


def _head_rows(
    request: Request, known: _Known, network: Network, asked: dict[str, Untold]
) -> _Rows:
    """Returns the old head's row for each of the network's classes, or None for a new one."""
    count, inputs = known.fields.get("num_classes"), known.inputs
    new = [None] * network.num_classes
    same_pooling = known.fields.get("pooling") == getattr(network, "pooling", None)
    if request.new_head or not (count and same_pooling):
        return new
    if request.head_rows:
        named = inputs.provenance.names_classes and len(inputs.class_names) == count
        names = inputs.class_names if named else tuple(map(str, range(count)))
        rows = request.head_rows(names, named)
        if isinstance(rows, Untold):
            asked["data.classes"] = rows
        elif "num_classes" in request.sizes:
            return rows
    return range(count) if count == network.num_classes else new


def _normalization(
    request: Request, weights: Pretrained, inputs: Inputs, has_head: bool, asked: dict[str, Untold]
) -> Normalization:
    """Returns the mean and std that apply where the user gives none, or else asks for them."""
    stated = inputs.normalization
    if stated and not isinstance(stated, Untold):
        return stated
    if request.mean is None or request.std is None:
        # A head may have been trained by other code, with another normalisation.
        if weights.layout == "dinov2" and not (stated or has_head):
            log.info("Normalisation: ImageNet's, as in the code of DINOv2's authors.")
            return IMAGENET
        usual = HOW_CLIP_NORMALIZES if weights.layout == "open_clip" else HOW_TO_NORMALIZE
        asked[NORMALIZATION] = stated or usual
    return HALVES


def _preprocessing(weights: Pretrained, inputs: Inputs, network: Network) -> Preprocessing:
    """Returns the weights' own preprocessing, or at another size just how they read colours."""
    own = inputs.preprocessing or Preprocessing()
    is_ours = EXPORT_SECTION in weights.config
    colours = stated_colours(own.background, own.bit_depth) if is_ours else Colours()
    # A crop that suits large photos would spoil the 32×32 images that such weights get fitted to.
    resizing = own if inputs.image_size == network.image_size else Preprocessing()
    return resizing.with_colours(colours)


def _obstacle(known: _Known, network: Network) -> str:
    """Returns why the weights do not get their stated preprocessing at their own size, if so."""
    inputs = known.inputs
    if known.trained_size not in (None, network.image_size):
        return ""
    if inputs.preprocessing and inputs.image_size != network.image_size:
        return f"ends at {inputs.image_size} pixels a side, and not at {network.image_size}"
    return inputs.obstacle


def _note_image_size(
    changes: Changes, weights: Pretrained, network: Network, known: _Known
) -> None:
    """Makes `changes.adapted` say whether the weights see images of another size than their own."""
    found = known.fields
    same_patches = isinstance(network, Transformer) and network.patch_size == found["patch_size"]
    if same_patches and weights.resizes_positions:
        changes.adapted = {k: v for k, v in changes.adapted.items() if "pos_embed" not in v}
    trained = found.get("enlarged_size") or known.trained_size
    if trained not in (None, network.side) and not changes.adapted:
        changes.adapted[f"Images: {network.side} pixels a side, not {trained}"] = []


def _departures(model: Classifier, known: _Known, changes: Changes, obstacle: str) -> list[str]:
    """Returns a warning for each way in which the model was told to differ from the checkpoint."""
    departures, channels = [], model.network.channels
    found, normalization = known.fields, known.inputs.normalization
    if normalization and not isinstance(normalization, Untold) and channels == found["channels"]:
        stated = [per_channel("mean or std", part, channels) for part in normalization]
        if not np.allclose(stated, [model.mean, model.std], atol=1e-3):
            departures.append(
                f"The weights state the mean {stated[0]} and the standard deviation {stated[1]}, "
                f"but were given {model.mean} and {model.std}. Leave out mean and std to use the "
                "stated values."
            )
    # A stem with new tensors is in the log, and has to be trained.
    for field in ("activation", "shortcut", "norm_eps", *(() if changes.new else ("stem",))):
        if field in found and found[field] != (used := getattr(model.network, field)):
            departures.append(
                f"The weights are for {field}={found[field]}, but were given {used}. Leave out "
                f"{field} to use their own."
            )
    if obstacle:
        departures.append(f"The weights' own preprocessing {obstacle}, so it is not used.")
    return departures
