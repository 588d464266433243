"""Writes an export's PyTorch module as ONNX, and checks that file against the model."""

import contextlib
import importlib.util
import json
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from robust_vit_jax.errors import UserError, first_line
from robust_vit_jax.models.classifier import Classifier, describe_preprocessing
from robust_vit_jax.runtime.console import log
from robust_vit_jax.weights.read import EXPORT_SECTION

ONNX_FILE = "model.onnx"
ONNX_WEIGHTS = f"{ONNX_FILE}.data"  # One file holds 2 GB at most, so PyTorch puts more in this.
_OPSET = 20  # PyTorch's default rises with its version, and a user's runtime may not.
_LIBRARIES = ("torch", "timm", "onnx", "onnxscript", "onnxruntime")
_TOLERANCE = 1e-3  # This is a share of the largest logit. Rounding explains far less.


def check_onnx_libraries() -> None:
    if missing := [name for name in _LIBRARIES if importlib.util.find_spec(name) is None]:
        raise UserError(
            f"An export to ONNX needs more libraries. Run pip install {' '.join(missing)}."
        )


def write_onnx(model: Classifier, section: dict[str, Any], folder: Path) -> None:
    """Adds `model.onnx` to a folder that holds the model's export to PyTorch.

    The file gets the `export_section` too, so that it states all that an audit needs by itself.
    """
    import torch

    from robust_vit_jax.exporting.robust_model import RobustModel

    images = np.random.default_rng(0).random((3, *model.input_shape), np.float32)
    example, batch = (
        torch.tensor(images[:2]).permute(0, 3, 1, 2).contiguous(),
        torch.export.Dim("batch"),
    )
    try:
        with _quiet_exporter():
            program = torch.onnx.export(
                RobustModel(folder),
                (example,),
                input_names=["images"],
                output_names=["logits"],
                dynamic_shapes=({0: batch},),
                opset_version=_OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise UserError(
            f"PyTorch cannot export this model to ONNX ({first_line(error)[:200]}). Upgrade torch "
            "and onnxscript, or leave out the format."
        ) from error
    _clear_notes(program.model)
    program.model.metadata_props["class_names"] = json.dumps(model.class_names)
    program.model.metadata_props["preprocessing"] = describe_preprocessing(model)
    program.model.metadata_props[EXPORT_SECTION] = json.dumps(section)
    program.save(folder / ONNX_FILE, external_data=False)
    _check_logits(model, folder / ONNX_FILE, images)


def has_exporters_notes(file: Path) -> bool:
    """Returns whether an ONNX file has any of the notes that `_clear_notes` removes."""
    return b"pkg.torch" in file.read_bytes()


def _clear_notes(model: Any) -> None:
    """Removes all of the exporter's free text, such as stack traces with the user's paths."""
    parts = [model]
    for graph in (*model.graphs(), *model.functions.values()):
        parts += [graph, *graph.inputs, *getattr(graph, "initializers", {}).values()]
        parts += [part for node in graph for part in (node, *node.outputs)]
    for part in parts:
        part.metadata_props.clear()
        part.doc_string = None


def _check_logits(model: Classifier, file: Path, images: np.ndarray) -> None:
    """Compares the file's logits with the model's, at other batch sizes than it was traced at."""
    import onnxruntime

    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    expected, nchw = (
        np.asarray(model.with_precision("float32")(images)),
        images.transpose(0, 3, 1, 2),
    )
    errors = [session.run(None, {"images": nchw[:n]})[0] - expected[:n] for n in (1, len(images))]
    error = np.abs(np.concatenate(errors)).max()
    if not error <= _TOLERANCE * np.abs(expected).max():
        raise UserError(
            f"The logits of the ONNX file differ from the model's by {error:.2g}, so nothing was "
            "written. Upgrade torch, onnxscript and onnxruntime, or leave out the format."
        )
    log.info("ONNX Runtime gives the model's logits to within %.1e.", error)


@contextlib.contextmanager
def _quiet_exporter() -> Iterator[None]:
    """Hides the exporter's remarks on its own internals, which no user can act on."""
    with warnings.catch_warnings(action="ignore"), contextlib.ExitStack() as stack:
        for logger in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield
