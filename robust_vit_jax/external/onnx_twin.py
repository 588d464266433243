"""Converts an ONNX graph to PyTorch, for its gradient."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import onnx2pytorch

_SQUASHING: dict[str, Callable[[Any], Any]] = {
    "Softmax": lambda logits: logits.softmax(dim=1),
    "Sigmoid": lambda logits: logits.sigmoid(),
}
_HALF = onnx.TensorProto.FLOAT16
# These are shares of the range of the logits. Rounding in float32 explains far less.
_TOLERANCE, _TOLERANCE_IN_HALF = 1e-3, 1e-2


class Twin:
    """The graph in float32, as `squash(body(images))`.

    A last softmax or sigmoid is kept apart, so that it sees the whole batch even if the graph takes
    one image at a time. The repair of gradients then finds the logits before it.
    """

    def __init__(self, model: Any, output: str) -> None:
        model = onnx.inliner.inline_local_functions(model)  # This is a copy.
        self._in_half = any(tensor.data_type == _HALF for tensor in model.graph.initializer)
        for node in _nodes(model.graph):
            # For an unknown operator, the converter would call any function of torch of that name.
            if node.domain not in ("", "ai.onnx") or not onnx.defs.has(node.op_type):
                raise NotImplementedError(f"{node.op_type} is no standard operator")
            if node.op_type == "Cast":
                for attribute in (a for a in node.attribute if (a.name, a.i) == ("to", _HALF)):
                    attribute.i = onnx.TensorProto.FLOAT
        makers = {name: node for node in model.graph.node for name in node.output}
        while makers[output].op_type in ("Identity", "Cast"):
            output = makers[output].input[0]
        self.squash = _SQUASHING.get(makers[output].op_type, lambda outputs: outputs)
        if makers[output].op_type in _SQUASHING:
            output = makers[output].input[0]
        del model.graph.output[:]
        model.graph.output.add(name=output)
        with warnings.catch_warnings(action="ignore"):
            self.body = onnx2pytorch.ConvertModel(model).float().eval().requires_grad_(False)

    def check(self, outputs: np.ndarray, exact: np.ndarray) -> None:
        """Raises a ValueError unless its outputs are those of ONNX Runtime."""
        if exact.min() >= 0 and exact.max() <= 1:  # Probabilities hide most of a difference.
            outputs, exact = (np.log(np.abs(each) + 1e-3) for each in (outputs, exact))
        error, scale = np.abs(outputs - exact).max(), np.ptp(exact) or 1
        tolerance = _TOLERANCE_IN_HALF if self._in_half else _TOLERANCE
        if outputs.shape != exact.shape or not error <= tolerance * max(
            scale, 0.01 * np.abs(exact).max()
        ):
            raise ValueError(f"its logits differ from ONNX Runtime's by {error:.2g}")


def _nodes(graph: Any) -> Iterator[Any]:
    """Yields the nodes of a graph, and of the branches and loops within it."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            for inner in (attribute.g, *attribute.graphs):
                yield from _nodes(inner)
