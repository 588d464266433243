"""Runs a model that has modes, as in PyTorch and Flax NNX, in evaluation mode."""

import contextlib
import copy
import sys
import threading
from collections.abc import Iterator
from typing import Any

# JAX calls back from several threads, and one must not restore a module that another is running.
_SWITCHING = threading.RLock()


def nnx_for_evaluation(model: Any) -> Any:
    """Returns a Flax NNX module's twin in evaluation mode, and any other model as it is."""
    nnx = sys.modules.get("flax.nnx")
    if nnx and isinstance(model, nnx.Module):
        model = nnx.clone(model)
        model.eval()
    return model


@contextlib.contextmanager
def torch_in_evaluation_mode(module: Any) -> Iterator[None]:
    """Puts a PyTorch module in evaluation mode, and afterwards each part back as it was."""
    with _SWITCHING, contextlib.ExitStack() as stack:
        # A frozen TorchScript module has no mode.
        parts = [part for part in module.modules() if hasattr(part, "training")]
        if any(part.training for part in parts):
            for part in parts:
                _lend_state(part, stack)
                part.training = False
            with contextlib.suppress(NotImplementedError):  # An exported graph refuses this.
                module.eval()
        yield


def _lend_state(part: Any, stack: contextlib.ExitStack) -> None:
    """Gives a part copies of whatever it might change, until the stack closes."""
    import torch

    stack.callback(setattr, part, "training", part.training)
    if type(part).train is not torch.nn.Module.train:
        # Its own `train` may do anything: LeViT's caches a tensor, and LoRA's merges weights.
        state = vars(part)
        stack.callback(state.update, dict(state))
        stack.callback(state.clear)
        state["_parameters"] = copy.deepcopy(state["_parameters"])
    # A graph that was traced in training mode updates its statistics in any mode.
    for name, buffer in list(part.named_buffers(recurse=False)):
        stack.callback(setattr, part, name, buffer)
        setattr(part, name, buffer.clone())
