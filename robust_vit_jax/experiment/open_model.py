"""Opens the model of an evaluation: one of our networks if it is one, or else as it was made."""

import inspect
from typing import Any

from ml_collections import ConfigDict

from robust_vit_jax.arrays import is_torch
from robust_vit_jax.attacks.inputs import Model
from robust_vit_jax.attacks.pytorch import TorchModel
from robust_vit_jax.config.code_files import Reference, as_reference, load_functions, running
from robust_vit_jax.data.dataset import Dataset, Split
from robust_vit_jax.errors import UserError
from robust_vit_jax.experiment.build_data import RunData
from robust_vit_jax.experiment.head_rows import head_rows
from robust_vit_jax.experiment.outside_model import (
    OutsideModel,
    as_external,
    fit_outside_model,
    numbered,
)
from robust_vit_jax.experiment.select_model import SelectedModel, select_model
from robust_vit_jax.external.model import External
from robust_vit_jax.external.opening import from_module, is_onnx, open_external
from robust_vit_jax.models.catalog import AUTO
from robust_vit_jax.models.classifier import Classifier
from robust_vit_jax.models.family import Unsupported, Untold
from robust_vit_jax.runs.run import Run
from robust_vit_jax.text import printable
from robust_vit_jax.weights.questions import (
    HOW_LARGE,
    HOW_TO_NORMALIZE,
    NORMALIZATION,
    Questions,
    questions,
)


def open_program(config: ConfigDict) -> External | None:
    """Opens `model.pretrained` if it is a function or an ONNX file, before any image is read.

    One of our models says how to read colours, and the config takes that unless the user set it.
    """
    source = config.model.pretrained
    if reference := as_reference(source):
        if config.model.architecture:
            raise UserError("A function builds its own model. Leave out model.architecture.")
        external = _from_function(reference)
    elif is_onnx(source):
        external = open_external(source, config.model.architecture)
    else:
        return None
    if (own := external.inputs.preprocessing) and own.background:
        for name, value in vars(own.colours).items():
            if f"data.{name}" in config.derived:
                config.data[name] = value
    return external


def open_model(
    run: Run, data: RunData, module: Any, program: External | None
) -> SelectedModel[Classifier] | SelectedModel[OutsideModel]:
    """Returns the result of `open_program`, the run's checkpoint, or else `model.pretrained`."""
    config, dataset, source = run.config, data.dataset, run.config.model.pretrained
    if not (program or config.model.architecture):
        try:
            return select_model(run, dataset, module)
        except Unsupported:
            if config.model.name != AUTO:
                raise
    external = program or _from_files(config, dataset)
    if "data.image_size" in config.derived and not run.saved:
        config.data.image_size = 0  # The default size is one to train at.
    model = fit_outside_model(printable(source), external, config, dataset, _whole_test_set(data))
    origin: Any = {"kind": "pretrained"}
    return SelectedModel(model, model.provenance, None, origin, [], labels=model.labels)


def _whole_test_set(data: RunData) -> Split:
    """Returns the images that a model is tested on if it was not trained on this data."""
    dataset = data.dataset
    return data.test_subset((dataset.all_for_testing() if dataset.sampled_test else dataset).test)


def _from_files(config: ConfigDict, dataset: Dataset) -> External:
    try:
        return open_external(config.model.pretrained, config.model.architecture)
    except Questions as error:  # Bare tensors state nothing else either.
        asked, data = dict(error.asked), config.data
        if not data.image_size:
            asked["image_size"] = HOW_LARGE
        if not (data.mean and data.std):
            asked[NORMALIZATION] = HOW_TO_NORMALIZE
        names = numbered(len(dataset.class_names))
        if not data.classes and isinstance(
            rows := head_rows(dataset, "", False, names, False), Untold
        ):
            asked["data.classes"] = rows
        raise questions(error.source, asked, by_config=True) from error


def _from_function(reference: Reference) -> External:
    """Calls the user's function, and checks that it returns a model."""
    name, model = printable(str(reference)), load_functions([reference])[reference]
    if not (isinstance(model, Classifier | TorchModel) or is_torch(model, "nn.Module")):
        if not _can_call(model):
            raise UserError(
                f"{name} takes arguments. Name a function that takes none, and returns the model."
            )
        with running(reference):
            model = model()
    if is_torch(model, "nn.Module"):
        return from_module(model)
    if not callable(model) or isinstance(model, type):
        what = "None" if model is None else f"a value of type {type(model).__name__}"
        raise UserError(
            f"{name} returns {what}, which is no model. End it with `return model`: a "
            "torch.nn.Module, or a function from NHWC images in [0, 1] to logits."
        )
    return as_external(model, printable(f"{reference.path.name}:{reference.name}"))


def _can_call(function: Model) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return False
    return True
