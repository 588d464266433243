"""Calls PyTorch or NumPy from a compiled program, on that program's own buffers."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

_RAISED: list[BaseException] = []  # This holds the last error of a module in a compiled program.


def call_torch(fill: Callable[..., None], results: Any, *arrays: jax.Array) -> Any:
    """Returns arrays like `results`, which `fill(results, *arrays)` writes as tensors.

    It must not change the tensors of `arrays`, nor read them after it has returned.
    """
    callback = functools.partial(_with_tensors, fill)
    if jax.default_backend() != "tpu":
        return buffer_callback(callback, results, vmap_method="sequential")(*arrays)

    def on_the_host(*arrays: Any) -> Any:
        outputs = jax.tree.map(lambda result: np.empty(result.shape, result.dtype), results)
        callback(None, outputs, *map(np.array, arrays))
        return outputs

    # PyTorch cannot reach a TPU's buffers.
    return jax.pure_callback(on_the_host, results, *arrays, vmap_method="sequential")


def call_numpy(fill: Callable[..., None], results: Any, *arrays: Any) -> Any:
    """Does as `call_torch` does, with NumPy arrays. The program must run on a CPU."""

    def callback(context: Any, *buffers: Any) -> None:
        with _keeping_errors():
            fill(*map(np.asarray, buffers))

    return buffer_callback(callback, results, vmap_method="sequential")(*arrays)


def _with_tensors(fill: Callable[..., None], context: Any, *buffers: Any) -> None:
    import torch

    with _keeping_errors(), torch.inference_mode(False), contextlib.ExitStack() as stack:
        tensors = jax.tree.map(torch.from_dlpack, buffers)
        if (device := tensors[-1].device).type == "cuda":
            # On XLA's stream, PyTorch's kernels run after those that write their inputs.
            stream = torch.cuda.ExternalStream(context.stream, device)
            stream.wait_stream(torch.cuda.default_stream(device))
            stack.enter_context(torch.cuda.stream(stream))
        fill(*tensors)


@contextlib.contextmanager
def _keeping_errors() -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        _RAISED[:] = [error]
        raise


@contextlib.contextmanager
def module_errors() -> Iterator[None]:
    """Raises a module's own error, or Ctrl-C, in place of the error that JAX turns it into."""
    _RAISED.clear()
    try:
        yield
    except Exception:
        if _RAISED:
            raise _RAISED.pop() from None
        raise
