"""`--mode=predict`: classifies image files, and prints a line of CSV for each as it goes."""

import contextlib
import csv
import io
import itertools
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np
from ml_collections import ConfigDict

from robust_vit_jax.config.derived import evaluation_batch_size
from robust_vit_jax.data.dataset import UnreadableImage
from robust_vit_jax.data.decode import FORMATS, decode, read_file
from robust_vit_jax.data.listing import scan
from robust_vit_jax.data.loader import read_in_groups
from robust_vit_jax.errors import UserError
from robust_vit_jax.evaluation.details import describe_checkpoint
from robust_vit_jax.experiment.select_model import check_has_head, select_model
from robust_vit_jax.models.classifier import Classifier
from robust_vit_jax.runs.run import open_run
from robust_vit_jax.runtime.console import log, show, warn
from robust_vit_jax.runtime.memory import explain_out_of_memory
from robust_vit_jax.text import printable, spreadsheet_text


def predict_run(config: ConfigDict, workdir: str, images: str) -> None:
    """Prints the likeliest class of the image, or of each image in the folder at any depth."""
    files = _list_files(images)
    with explain_out_of_memory("predict", "Lower eval.batch_size."):
        with open_run(config, workdir, "predict") as run:
            selected = select_model(run)
        check_has_head(selected.model, selected.trained)
        log.info("Checkpoint: %s.", describe_checkpoint(selected.origin))
        warn(selected.warnings)
        size = min(evaluation_batch_size(config), len(files))
        classified = _classify(selected.model, files, size)
    if not classified:
        raise UserError(f"No image in {images} can be read. Give any of {', '.join(FORMATS)}.")
    if classified < len(files):
        log.warning("%d of the %d files could not be read.", len(files) - classified, len(files))


def _classify(model: Classifier, files: list[str], size: int) -> int:
    """Prints the rows of `size` files at a time, and returns how many could be read."""

    def read(group: list[str]) -> list[tuple[str, np.ndarray | UnreadableImage]]:
        return [(file, _model_input(model, file)) for file in group]

    classified = 0
    with contextlib.closing(read_in_groups(files, read)) as groups:
        images = itertools.chain.from_iterable(groups)
        while batch := dict(itertools.islice(images, size)):
            for file, error in batch.items():
                if isinstance(error, UnreadableImage):
                    log.warning("Cannot read %s (%s).", printable(file), printable(error.reason))
            inputs = {file: x for file, x in batch.items() if isinstance(x, np.ndarray)}
            if inputs:
                header = [] if classified else [["file", "label", "probability"]]
                _print_rows([*header, *_rows(model, inputs, size)])
                classified += len(inputs)
    return classified


def _list_files(images: str) -> list[str]:
    path = Path(images).expanduser()
    if not os.path.lexists(path):
        raise UserError(f"--images={images} does not exist. Give an image file, or a local folder.")
    files = [entry.path for entry, _ in scan(path)] if path.is_dir() else [str(path)]
    if not files:
        raise UserError(f"The folder {path} has no images. Give one that has.")
    return files


def _model_input(model: Classifier, file: str) -> np.ndarray | UnreadableImage:
    if os.path.exists(file) and not os.path.isfile(file):  # Reading a pipe would never end.
        return UnreadableImage(file, "it is not a file")
    size, _, channels = model.input_shape
    try:
        data = read_file(file).data
        pixels = decode(data, file, grey=channels == 1, colours=model.preprocessing.colours)
    except UnreadableImage as error:
        return error
    return model.preprocessing.apply(pixels, size) / np.float32(255)


def _rows(model: Classifier, inputs: dict[str, np.ndarray], size: int) -> list[list[str]]:
    """Returns the row of each file. Every batch is padded to `size`, so that it compiles once."""
    batch = np.resize(np.stack(list(inputs.values())), (size, *model.input_shape))
    probabilities = np.asarray(jax.nn.softmax(model(batch)))
    return [
        [spreadsheet_text(file), spreadsheet_text(model.class_names[p.argmax()]), f"{p.max():.4f}"]
        for file, p in zip(inputs, probabilities, strict=False)
    ]


def _print_rows(rows: Sequence[Sequence[str]]) -> None:
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(rows)
    show(text.getvalue().removesuffix("\n"), sys.stdout)
