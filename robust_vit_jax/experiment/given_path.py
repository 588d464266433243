"""Makes a test set of the path that `rv.evaluate` is given, by the rules of `--mode=eval`."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from robust_vit_jax.attacks.inputs import Model, Problem
from robust_vit_jax.config.resolve import flatten, resolve
from robust_vit_jax.data.grey import in_channels
from robust_vit_jax.errors import UserError, unknown
from robust_vit_jax.evaluation.given import Given, Opened
from robust_vit_jax.evaluation.overlap import ALLOW_IN_PYTHON
from robust_vit_jax.experiment.build_data import (
    describe_reading,
    split_source,
    with_kept_photos,
)
from robust_vit_jax.experiment.build_examples import build_examples
from robust_vit_jax.experiment.build_source import read_source
from robust_vit_jax.experiment.outside_model import as_external, fit_outside_model
from robust_vit_jax.experiment.overlap import Tested, by_record
from robust_vit_jax.models.catalog import AUTO
from robust_vit_jax.models.classifier import Classifier
from robust_vit_jax.models.preprocessing import stated_colours
from robust_vit_jax.models.provenance import provenance_of
from robust_vit_jax.runtime.console import log

_SIZE_KEYS = ("data.image_size", "data.resize", "data.resized_size", "data.interpolation")
_KEYS = (
    *("data.layout", "data.label_column", "data.split_column", "data.literal_labels"),
    *("data.classes", "data.skip_files", "data.background", "data.bit_depth", *_SIZE_KEYS),
    *("eval.limit", "eval.subset", "data.split_seed"),
)
_NOTE = (
    "In rv.evaluate, the path stands for data.dir. Give other keys as in "
    "options={'data.classes': 'sorted'}."
)


def given_path(
    model: Model,
    path: str | os.PathLike[str],
    options: Mapping[str, Any],
    allowed: bool,
    workdir: str | os.PathLike[str] | None,
) -> Given:
    """Lists the images, and matches their size and their classes to the model."""
    config = _config(model, path, options, allowed)
    try:
        source = read_source(config, training=False, workdir=os.path.expanduser(workdir or ""))
        data = split_source(config, source)
        if whole := data.dataset.sampled_test:
            data = dataclasses.replace(data, dataset=data.dataset.all_for_testing())
        external = as_external(model, "")
        takes = fit_outside_model("The model", external, config, data.dataset, data.test)
        dataset, labels = in_channels(data.dataset, takes.input_shape[2]), takes.labels
        data = dataclasses.replace(data, dataset=with_kept_photos(dataset, takes))
        examples = build_examples(data, takes, data.test, data.dataset.test, labels)
        (first,) = examples.read(np.arange(1), 1)
    except UserError as error:
        error.add_note(_NOTE)
        raise
    notes = describe_reading(config, dataclasses.replace(dataset, validation=None))
    preprocessing = takes.preprocessing.describe(takes.input_shape[0])
    log.info("Data: %s.", "; ".join(filter(None, (preprocessing, notes))))

    @contextlib.contextmanager
    def open_path(problem: Problem) -> Iterator[Opened]:
        tested, record = Tested(data), provenance_of(model)
        if record.training_images is not None:
            # The record has a second digest for each image that was resized.
            resized = data.test[0][0].shape != takes.input_shape
            trained = len(record.training_images) // (2 if resized else 1)
            trim = whole and not allowed
            tested = by_record(config, data, takes, record, trim, trained, ALLOW_IN_PYTHON)
        test, among = tested.data.test, tested.data.dataset.test
        assert test.labels is not None
        examples = build_examples(tested.data, takes, test, among, labels)
        every_label = np.array(labels)[test.labels[test.indices]]
        yield Opened(examples, every_label, tested.overlap, tested.warnings)

    return Given(*first, open_path)


def _config(
    model: Model, path: str | os.PathLike[str], options: Mapping[str, Any], allowed: bool
) -> ConfigDict:
    # To a config, the caller's model is a set of pretrained weights whose sizes it does not know.
    values = {"model.name": AUTO, "model.pretrained": "given", "data.image_size": 0}
    values |= {"data.name": "folder", "data.dir": path, "eval.allow_training_images": allowed}
    if isinstance(model, Classifier):
        colours = stated_colours(model.preprocessing.background, model.preprocessing.bit_depth)
        values |= {"data.background": colours.background, "data.bit_depth": colours.bit_depth}
    for key in (options := flatten(options)):
        if key not in _KEYS:
            raise unknown("option", key, _KEYS)
        if key in _SIZE_KEYS and isinstance(model, Classifier):
            raise UserError(f"A Classifier states its size and its preprocessing. Leave out {key}.")
        if key in _SIZE_KEYS and not options.get("data.image_size"):
            raise UserError(f"{key} has no size to resize to. Give data.image_size too.")
    return resolve(values, options)
