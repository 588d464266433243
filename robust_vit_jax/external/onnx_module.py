"""Runs an ONNX graph as a PyTorch module: its values are ONNX Runtime's, and its gradient a twin's.

An attack thus never takes a point for adversarial that ONNX Runtime would not.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from robust_vit_jax.attacks.pytorch import TorchModel
from robust_vit_jax.attacks.repair import PROBES
from robust_vit_jax.errors import UserError, first_line
from robust_vit_jax.external.onnx_twin import Twin
from robust_vit_jax.external.torch_module import Normalized
from robust_vit_jax.models.preprocessing import Normalization
from robust_vit_jax.runtime.console import log
from robust_vit_jax.text import printable

_TYPES = {"tensor(float16)": np.float16, "tensor(double)": np.float64, "tensor(uint8)": np.uint8}


class Graph:
    """A session of ONNX Runtime, with the description of its input and the name of its logits."""

    def __init__(self, session: Any, images: Any, logits: str) -> None:
        self._session, self._images, self.logits = session, images, logits
        self._type = _TYPES.get(images.type, np.float32)
        self.takes_bytes = self._type == np.uint8
        self._batch, *axes = (n if isinstance(n, int) and n > 0 else None for n in images.shape)
        self._channels_last = axes[2] in (1, 3) and axes[0] not in (1, 3)
        # These are the channels, the height and the width, with None for any that is free.
        self.image_shape = (axes[2], *axes[:2]) if self._channels_last else tuple(axes)

    def apply(self, function: Callable[[Any], Any], nchw: torch.Tensor) -> torch.Tensor:
        """Returns the outputs of a function that takes batches of the graph's layout and size."""
        images = nchw.movedim(1, -1) if self._channels_last else nchw
        images = images.round().clamp(0, 255) if self.takes_bytes else images
        size = self._batch or len(images)
        if spare := -len(images) % size:
            images = torch.cat([images, images[-1:].expand(spare, -1, -1, -1)])
        parts = [function(batch.contiguous()) for batch in images.split(size)]
        # A convolutional head leaves axes of length 1, and `squeeze` drops that of a lone image.
        is_vector = sum(length > 1 for length in parts[0].shape[1:]) <= 1
        return torch.cat([p.reshape(size, -1) if is_vector else p for p in parts])[: len(nchw)]

    def run(self, batch: torch.Tensor) -> torch.Tensor:
        feed = {self._images.name: batch.numpy().astype(self._type, copy=False)}
        try:
            return torch.tensor(self._session.run([self.logits], feed)[0], dtype=torch.float32)
        except Exception as error:  # The errors of ONNX Runtime share no base class.
            raise UserError(
                printable(
                    f"The ONNX model takes the shape {self._images.shape}, and fails on "
                    f"{list(batch.shape)} ({first_line(error)[:200]})."
                )
            ) from error


class _Module(torch.nn.Module):
    """Without a twin, it has no gradient. The twin is no submodule, since it is not the model."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.graph, self.training = graph, False
        self.twin: Twin | None = None

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        # The repair of gradients must not take these steps for obstacles in the model.
        with torch._C.DisableTorchFunction():
            exact = self.graph.apply(self.graph.run, images.detach())
        if not (self.twin and torch.is_grad_enabled()):
            return exact
        near = self.by_twin(self.twin, images)
        with torch._C.DisableTorchFunction():
            return exact + (near - near.detach()).nan_to_num()

    def by_twin(self, twin: Twin, images: torch.Tensor) -> torch.Tensor:
        return twin.squash(self.graph.apply(twin.body, images))


class OnnxModel(TorchModel):
    """An ONNX model, which gets its gradient once a twin has matched it on some test images."""

    def __init__(self, model: Any, graph: Graph, normalization: Normalization, name: str) -> None:
        super().__init__(Normalized(_Module(graph), normalization, name))
        self._unconverted = model

    def prepare_for(self, images: np.ndarray) -> None:
        if self._unconverted is None or not images.any():  # Blank images only try a shape.
            return
        model, self._unconverted, inner = self._unconverted, None, self.module.inner
        pixels = torch.tensor(np.asarray(images[:PROBES], np.float32)).movedim(-1, 1)
        x = self.module.normalize(pixels).requires_grad_()
        try:
            twin = Twin(model, inner.graph.logits)
            # The batches of an attack have any size.
            for batch in (x, x[:1]):
                near = inner.by_twin(twin, batch)
                twin.check(near.detach().numpy(), inner(batch).numpy())
                if near.requires_grad:  # A quantised graph gets its gradient from the repair.
                    near.sum().backward(inputs=[x])
        except Exception as error:  # The converter may raise anything.
            cause = printable(first_line(error)[:200])
            log.warning("onnx2pytorch cannot reproduce this model, for its gradient (%s).", cause)
        else:
            inner.twin = twin
            log.info("Logits: from ONNX Runtime. Gradients: from onnx2pytorch, which matches them.")
