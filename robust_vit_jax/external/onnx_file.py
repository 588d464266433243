"""Opens an ONNX file, and reads what it states about its images and classes."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import onnx
import onnxruntime

from robust_vit_jax.errors import UserError, explain_read_errors, first_line
from robust_vit_jax.external.model import External
from robust_vit_jax.external.onnx_module import Graph, OnnxModel
from robust_vit_jax.external.refusals import cannot_open, refusal
from robust_vit_jax.external.torch_module import stated_inputs
from robust_vit_jax.models.family import Pretrained
from robust_vit_jax.models.naming import digest
from robust_vit_jax.models.preprocessing import RAW, Normalization
from robust_vit_jax.models.provenance import Provenance
from robust_vit_jax.text import printable
from robust_vit_jax.weights.hub import WEIGHT_FILES
from robust_vit_jax.weights.inputs import Inputs
from robust_vit_jax.weights.read import EXPORT_SECTION, recorded_training_images, upgrade

_BYTES: Normalization = (0.0,), (1 / 255,)
_FLOATS = ("tensor(float)", "tensor(float16)", "tensor(double)")


def open_onnx(source: str) -> External:
    file = Path(source).expanduser()
    model, session = _read(file)
    graph = Graph(session, _images(source, session), _logits(source, session))
    try:
        name, inputs = _stated(file, {entry.key: entry.value for entry in model.metadata_props})
    except UserError:
        raise
    except (LookupError, ValueError, TypeError, AttributeError) as error:
        raise cannot_open(source, "its metadata", error) from error
    channels, height, width = graph.image_shape
    inputs = dataclasses.replace(
        inputs,
        image_size=height if height == width else None,
        normalization=_BYTES if graph.takes_bytes else inputs.normalization,
    )
    arrays = [onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer]
    return External(
        name,
        sum(array.size for array in arrays if array.ndim and array.dtype != "int64"),
        digest([[node.SerializeToString() for node in model.graph.node], arrays]),
        inputs,
        channels,
        lambda normalization: OnnxModel(model, graph, normalization, name),
        (height, width) if height and width and height != width else None,
    )


def _read(file: Path) -> tuple[Any, Any]:
    """Returns the model and its session. Both libraries refuse data from outside its folder."""
    with explain_read_errors("the ONNX file", "Check that path."):
        file.open("rb").close()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Its errors are raised too.
    # Spinning threads would take the cores from PyTorch, whose passes alternate with these.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    try:
        model = onnx.load(file, format="protobuf")
        return model, onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
    except Exception as error:  # The errors of these libraries share no base class.
        raise UserError(
            printable(
                f"ONNX Runtime cannot load {file} ({first_line(error)[:300]}). It must be whole, "
                "use no custom operators, and have any external data as plain files in its folder."
            )
        ) from error


def _images(source: str, session: Any) -> Any:
    inputs = session.get_inputs()
    if (
        len(inputs) != 1
        or len(inputs[0].shape) != 4
        or inputs[0].type not in (*_FLOATS, "tensor(uint8)")
    ):
        found = ", ".join(f"{each.name} as {each.type}{each.shape}" for each in inputs)
        raise refusal(source, f"it takes {found}, and not one batch of images with four axes")
    return inputs[0]


def _logits(source: str, session: Any) -> str:
    """Returns the name of the output that holds the logits or the probabilities."""
    floats = [each for each in session.get_outputs() if each.type in _FLOATS]
    named = [each for each in floats if each.name == "logits"]
    for choices in (named, floats, [each for each in floats if len(each.shape) == 2]):
        if len(choices) == 1:
            return str(choices[0].name)
    found = ", ".join(each.name for each in session.get_outputs())
    raise refusal(source, f"it is not clear which of its outputs ({found}) are the logits")


def _stated(file: Path, metadata: dict[str, str]) -> tuple[str, Inputs]:
    """Returns the model's name and its `Inputs`. Only our own exports state either."""
    if EXPORT_SECTION in metadata:
        section = upgrade(json.loads(metadata[EXPORT_SECTION]), str(file))
        beside = file.with_name(WEIGHT_FILES[0])
        seen = recorded_training_images(beside if beside.is_file() else file)
        inputs = stated_inputs(Pretrained(str(file), {}, {EXPORT_SECTION: section}, {}, seen))
        # The graph normalises the pixels by itself.
        return f"{section['model']['name']} (ONNX)", dataclasses.replace(inputs, normalization=RAW)
    if {"class_names", "preprocessing"} != metadata.keys():
        return "ONNX model", Inputs(provenance=Provenance(names_classes=False))
    # Earlier releases exported just these two.
    names = tuple(map(str, json.loads(metadata["class_names"])))
    named = Provenance(names_classes=names != tuple(map(str, range(len(names)))))
    obstacle = f"is stated only in words ({printable(metadata['preprocessing'])})"
    return "ONNX model", Inputs(None, None, RAW, obstacle, names, named)
