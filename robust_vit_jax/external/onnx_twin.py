"""Converts an ONNX graph to PyTorch, for its gradient."""

import graphlib
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import onnx.reference
import onnx2pytorch

_SQUASHING: dict[str, Callable[[Any], Any]] = {
    "Softmax": lambda logits: logits.softmax(dim=1),
    "Sigmoid": lambda logits: logits.sigmoid(),
}
_DECODING = ("Identity", "Cast", "DequantizeLinear")
_HALF = onnx.TensorProto.FLOAT16
_COARSE = _HALF, onnx.TensorProto.INT8, onnx.TensorProto.UINT8
# These are shares of the range of the logits. In 8 or 16 bits, the order of a sum shows in them.
_TOLERANCE, _COARSE_TOLERANCE = 1e-3, 2e-2


class Twin:
    """The graph in float32, as `squash(body(images))`.

    A last softmax or sigmoid is kept apart, so that it sees the whole batch even if the graph takes
    one image at a time. The repair of gradients then finds the logits before it.
    """

    def __init__(self, model: Any, output: str) -> None:
        model = onnx.inliner.inline_local_functions(model)  # This is a copy.
        self._coarse = any(tensor.data_type in _COARSE for tensor in model.graph.initializer)
        for node in _nodes(model.graph.node):
            # For an unknown operator, the converter would call any function of torch of that name.
            if node.domain not in ("", "ai.onnx") or not onnx.defs.has(node.op_type):
                raise NotImplementedError(f"{node.op_type} is no standard operator")
            if node.op_type == "Cast":
                for attribute in (a for a in node.attribute if (a.name, a.i) == ("to", _HALF)):
                    attribute.i = onnx.TensorProto.FLOAT
        _tidy(model)
        makers = {name: node for node in model.graph.node for name in node.output}
        while makers[output].op_type in ("Identity", "Cast"):
            output = makers[output].input[0]
        self.squash = _SQUASHING.get(makers[output].op_type, lambda outputs: outputs)
        if makers[output].op_type in _SQUASHING:
            output = makers[output].input[0]
        del model.graph.output[:]
        model.graph.output.add(name=output)
        with warnings.catch_warnings(action="ignore"):
            self._module = onnx2pytorch.ConvertModel(model).float().eval().requires_grad_(False)

    def body(self, images: Any) -> Any:
        with warnings.catch_warnings(action="ignore"):  # They are about the converter's own code.
            return self._module(images)

    def check(self, outputs: np.ndarray, exact: np.ndarray) -> None:
        """Raises a ValueError unless its outputs are those of ONNX Runtime."""
        if exact.min() >= 0 and exact.max() <= 1:  # Probabilities hide most of a difference.
            outputs, exact = (np.log(np.abs(each) + 1e-3) for each in (outputs, exact))
        error = np.abs(outputs - exact).max()
        scale = max(np.ptp(exact), 0.01 * np.abs(exact).max())
        tolerance = _COARSE_TOLERANCE if self._coarse else _TOLERANCE
        if outputs.shape != exact.shape or not error <= tolerance * scale:
            raise ValueError(f"its logits differ from ONNX Runtime's by {error:.2g}")


def _tidy(model: Any) -> None:
    """Sorts the nodes and decodes the weights, as only ONNX Runtime would do by itself."""
    graph = model.graph
    makers = {name: index for index, node in enumerate(graph.node) for name in node.output if name}
    needs = {
        index: {makers[name] for name in _reads(node) if name in makers}
        for index, node in enumerate(graph.node)
    }
    nodes = [graph.node[index] for index in graphlib.TopologicalSorter(needs).static_order()]
    weights = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    del graph.node[:]
    for node in nodes:
        if node.op_type in _DECODING and set(node.input) <= weights.keys():
            feed = {name: weights[name] for name in node.input}
            (value,) = onnx.reference.ReferenceEvaluator(node).run(None, feed)
            weights[node.output[0]] = value
            graph.initializer.append(onnx.numpy_helper.from_array(value, node.output[0]))
        else:
            graph.node.append(node)


def _reads(node: Any) -> set[str]:
    return {name for each in _nodes([node]) for name in each.input}


def _nodes(nodes: Iterable[Any]) -> Iterator[Any]:
    """Yields the nodes, and those of the branches and loops within them."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            for inner in (attribute.g, *attribute.graphs):
                yield from _nodes(inner.node)
