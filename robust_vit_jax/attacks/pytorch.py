"""`rv.from_torch`, through which the attacks call a PyTorch module.

The attacks stay compiled JAX programs, which call back into Python for the module's passes.
"""

import contextlib
import copy
import itertools
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from robust_vit_jax.attacks.callbacks import call_torch
from robust_vit_jax.attacks.evaluation_mode import torch_in_evaluation_mode
from robust_vit_jax.attacks.programs import release
from robust_vit_jax.attacks.protocol import PRECISIONS, Victim, logits_among
from robust_vit_jax.attacks.surrogate import Opened, Tempering
from robust_vit_jax.errors import UserError, first_line
from robust_vit_jax.runtime.accelerator import share_gpu_memory


def from_torch(module: Any) -> "TorchModel":
    """Wraps a PyTorch classifier, so that `evaluate` and the attacks can take it.

    The module is not converted: it runs in PyTorch, on the device of its parameters. Each gradient
    takes one forward and one backward pass. It runs in evaluation mode, and is left as it was.
    On a GPU, call this before JAX makes its first array, so that JAX leaves PyTorch the memory.

    Args:
        module: a `torch.nn.Module`, or any function that calls some, from NCHW pixels in [0, 1] to
            logits. Any normalisation must be a part of it.

    Returns:
        A function from NHWC images in [0, 1] to logits, which works under `jax.jit` and `jax.grad`.

    Example:
        >>> import numpy as np, torch, robust_vit_jax as rv
        >>> module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 8 * 8, 10))
        >>> rv.from_torch(module)(np.zeros((5, 8, 8, 3))).shape
        (5, 10)
    """
    if not callable(module) or isinstance(module, type):
        raise UserError(
            f"rv.from_torch takes a torch.nn.Module or a function, not a {type(module).__name__}. "
            "Build the network, load its weights, and pass that."
        )
    import torch

    from robust_vit_jax.attacks.torch_function import FunctionModule

    if torch.cuda.is_available():
        share_gpu_memory()
    return TorchModel(module if isinstance(module, torch.nn.Module) else FunctionModule(module))


class TorchModel:
    """A PyTorch module as a function from NHWC images to logits."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self._bridges = {precision: _Bridge(module, precision) for precision in PRECISIONS}
        self._owner = object()
        weakref.finalize(self, release, self._owner)

    def __call__(self, images: ArrayLike) -> jax.Array:
        return self._bridges["float32"](jnp.asarray(images, jnp.float32), jax.random.key(0), None)

    def victim(self, precision: str = "float32") -> Victim:
        """Returns the module as an attack calls it. In 16 bits, it runs under autocast."""
        bridge = jax.tree_util.Partial(self._bridges[precision])
        return Victim(bridge, takes_key=True, precision=precision, external=True, owner=self._owner)

    def prepare_for(self, images: np.ndarray) -> None:
        """Shows the model some of the images before any attack. A plain module needs none."""

    def in_float32(self, image_shape: tuple[int, ...]) -> "TorchModel":
        """Returns a float32 copy if the module has 16-bit weights and can run without them."""
        # A copy of a function would still call the modules that it closes over.
        if self.has_16_bit_weights and not _is_function(self.module):
            with contextlib.suppress(Exception):  # Its code may insist on 16 bits, in any way.
                wide = TorchModel(copy.deepcopy(self.module).float())
                jax.eval_shape(wide, _probe(image_shape))
                return wide
        return self

    def runs_in(self, precision: str, image_shape: tuple[int, ...]) -> bool:
        """Tries both passes. A module may fail under autocast, such as on a mask of −1e9."""
        victim = self.victim(precision)
        gradient = jax.grad(lambda x: victim(x, jax.random.key(0)).sum())
        try:
            jax.eval_shape(gradient, _probe(image_shape))
        except UserError:
            return False
        return True

    @property
    def has_16_bit_weights(self) -> bool:
        return any(w.is_floating_point() and w.element_size() < 4 for w in self.module.parameters())

    @property
    def gpu(self) -> int | None:
        """The index of the GPU that the module is on, if it is on one."""
        device = _input_like(self.module).device
        return device.index if device.type == "cuda" else None

    @property
    def has_tensor_cores(self) -> bool:
        """Whether the module is on a GPU that has them, which are fastest in float16."""
        import torch

        return self.gpu is not None and torch.cuda.get_device_capability(self.gpu)[0] >= 7


class _Bridge:
    """Calls a module from a compiled program, and keeps its graph from forward to backward pass."""

    def __init__(self, module: Any, precision: str) -> None:
        # JAX caches its programs, which must not keep the user's weights in the GPU's memory.
        self._reference, self._precision = weakref.ref(module), precision
        self._opened: dict[tuple[Any, ...], _OpenedBridge] = {}
        self._outputs: dict[tuple[int, ...], tuple[int, ...]] = {}
        self._differentiable, self._least_rows = False, 1
        self._graph: dict[int, tuple[Any, Any, Any]] = {}
        self._tickets, self._lock = itertools.count(), threading.Lock()

    def __call__(self, images: jax.Array, key: jax.Array, rows: jax.Array | None) -> jax.Array:
        """Returns the logits, which are 0 where `rows` is false."""
        shape = images.shape
        logits = jax.ShapeDtypeStruct((shape[0], *self._output_shape(shape[1:])), jnp.float32)
        ticket = jax.ShapeDtypeStruct((), jnp.int32)

        @jax.custom_vjp
        def function(*inputs: jax.Array) -> Any:
            return call_torch(self._infer, logits, *inputs)

        def forward(*inputs: jax.Array) -> tuple[jax.Array, Any]:
            self._check_differentiable(shape[1:])
            result, number = call_torch(self._forward, (logits, ticket), *inputs)
            return result, (number, *inputs[:2])

        def backward(saved: Any, cotangent: jax.Array) -> tuple[jax.Array, None, None]:
            gradient = jax.ShapeDtypeStruct(shape, jnp.float32)
            return call_torch(self._backward, gradient, *saved, cotangent), None, None

        function.defvjp(forward, backward)
        rows = jnp.ones(shape[0], bool) if rows is None else rows
        # The key only keeps the compiler from merging two calls of a randomised module.
        return jnp.asarray(function(images, rows, jax.random.key_data(key)))

    def opened(
        self,
        images: jax.Array,
        key: jax.Array,
        rows: jax.Array | None,
        through: tuple[str, ...],
        inner: bool,
        tempering: Tempering | None,
    ) -> Opened:
        """Opens the module. With `inner`, those have the gradient in place of the outputs."""
        if (bridge := self._opened.get(how := (through, inner, tempering))) is None:
            bridge = self._opened[how] = _OpenedBridge(self._module, *how)
        outputs, *others = jnp.unstack(bridge(images, key, rows), axis=1)
        return Opened(outputs, others, bridge.obstacles, bridge.connected, bridge.last)

    @property
    def _module(self) -> Any:
        return self._reference()

    def _infer(
        self, result: Any, images: Any, rows: Any, key: Any, ticket: int | None = None
    ) -> None:
        """Writes the logits. With a ticket, it keeps their graph in place of any earlier one."""
        result.zero_()
        with self._lock:
            self._graph.clear()
            if len(rows := rows.nonzero()[:, 0]):
                x, logits = self._run(self._select(images, rows), differentiate=ticket is not None)
                result[rows] = logits[: len(rows)].detach().to(result)
                self._graph = {} if ticket is None else {ticket: (rows, x, logits)}

    def _forward(self, results: Any, images: Any, rows: Any, key: Any) -> None:
        results[1].fill_(ticket := next(self._tickets) % 2**31)
        self._infer(results[0], images, rows, key, ticket)

    def _backward(self, result: Any, ticket: Any, images: Any, rows: Any, cotangent: Any) -> None:
        """Writes the input gradient, from the graph that is kept if it is the right one."""
        with self._lock:
            rows, *graph = self._graph.pop(int(ticket), None) or [rows.nonzero()[:, 0]]
            if len(rows) < len(result):
                result.zero_()
            if len(rows):
                x, logits = graph or self._run(self._select(images, rows), differentiate=True)
                # A module's own backward pass may change its cotangent in place.
                gradient = self._gradient(x, logits, self._select(cotangent, rows).clone())
                result[rows if len(rows) < len(result) else ...] = gradient[: len(rows)].to(result)

    def _select(self, batch: Any, rows: Any) -> Any:
        """Returns those rows. A single one is doubled if the module needs that.

        A whole batch stays in XLA's buffer. The graph outlives that, but reads only its own copy.
        """
        if len(rows) == len(batch) >= self._least_rows:
            return batch
        return batch.index_select(0, rows.expand(max(len(rows), self._least_rows)))

    def _run(self, images: Any, differentiate: bool) -> tuple[Any, Any]:
        """Returns NHWC images as the module's input, and its logits for them."""
        import torch

        like, narrow = _input_like(self._module), "16" in self._precision
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(differentiate),
            torch.autocast(
                like.device.type, getattr(torch, self._precision) if narrow else None, narrow
            ),
            _tensor_float(self._precision != "float32"),
            torch_in_evaluation_mode(self._module),
        ):
            x = torch.as_tensor(images).to(like).requires_grad_(differentiate)
            return x, self._logits(x.movedim(-1, 1) if x.ndim == 4 else x)

    def _logits(self, nchw: Any) -> Any:
        import torch

        # The module gets a copy, which it may change in place or `view` as it likes.
        outputs = logits_among(self._module(nchw.clone(memory_format=torch.contiguous_format)))
        return torch.tensor(outputs) if isinstance(outputs, np.ndarray) else outputs

    def _gradient(self, x: Any, logits: Any, cotangent: Any) -> Any:
        import torch

        with (
            torch.inference_mode(False),
            _tensor_float(self._precision != "float32"),
            torch_in_evaluation_mode(self._module),  # A checkpointed part runs forwards again.
        ):
            return torch.autograd.grad(logits, x, torch.as_tensor(cotangent).to(logits))[0]

    def _output_shape(self, image_shape: tuple[int, ...]) -> tuple[int, ...]:
        """Returns the shape of the module's output for one image, which JAX must know ahead."""
        if image_shape not in self._outputs:
            if _is_function(self._module):  # A first call shows where its modules are.
                with contextlib.suppress(Exception):
                    self._run(_probe(image_shape), differentiate=False)
            try:
                _, logits = self._run(_probe(image_shape), differentiate=False)
            except UserError:
                raise
            except Exception as error:  # A module may raise anything.
                raise UserError(
                    f"The PyTorch module fails on images of shape {image_shape} "
                    f"({first_line(error)[:200]}). Give NHWC images of its size: it receives them "
                    "as NCHW. From an NCHW tensor, use images.permute(0, 2, 3, 1)."
                ) from error
            self._outputs[image_shape], self._least_rows = tuple(logits.shape[1:]), 2
            # A module that calls `squeeze` loses the batch axis of a single image.
            with contextlib.suppress(Exception):
                _, single = self._run(_probe(image_shape)[:1], differentiate=False)
                self._least_rows = 1 if single.shape == logits[:1].shape else 2
        return self._outputs[image_shape]

    def _check_differentiable(self, image_shape: tuple[int, ...]) -> None:
        """Tries a gradient now, since an error in a compiled program would lose its message."""
        if self._differentiable:
            return
        try:
            x, logits = self._run(_probe(image_shape), differentiate=True)
            self._gradient(x, logits, np.ones(logits.shape, np.float32))
        except RuntimeError as error:
            raise UserError(
                f"The PyTorch module cannot be differentiated with respect to its input "
                f"({first_line(error)[:200]}). Give it to rv.evaluate, which repairs the gradient "
                "where it can, or look in its forward method for torch.no_grad, detach or NumPy."
            ) from error
        self._differentiable = True


class _OpenedBridge(_Bridge):
    """Returns the module's outputs, and with `inner` also `Opened.inner`, stacked on axis 1."""

    def __init__(
        self,
        module: Any,
        through: tuple[str, ...],
        inner: bool,
        tempering: Tempering | None,
    ) -> None:
        super().__init__(module, "float32")  # A repaired model is never rounded.
        self._through, self._inner, self._tempering = through, inner, tempering
        self.last: tuple[int, ...] | None = None
        self.obstacles: frozenset[str] = frozenset()
        self.connected = False

    def _run(self, images: Any, differentiate: bool) -> tuple[Any, Any]:
        return super()._run(images, differentiate=True)  # The graph shows what the images reach.

    def _logits(self, nchw: Any) -> Any:
        import torch

        from robust_vit_jax.attacks.torch_function import uncompiled
        from robust_vit_jax.attacks.torch_surrogate import Opening

        nchw = nchw.clone()
        with uncompiled(), Opening(nchw, self._through, self._tempering) as opening:
            outputs = super()._logits(nchw)
        outputs, inner, obstacles, connected, self.last = opening.opened(outputs)
        self.obstacles, self.connected = self.obstacles | obstacles, self.connected or connected
        parts = [outputs.detach(), *inner] if self._inner else [outputs]
        stacked = torch.stack([part.float() for part in parts], dim=1)
        # A detour may go unrecognised for some images, whose gradient is then zero.
        return stacked + 0 * nchw.sum() if self._through else stacked


def _probe(image_shape: tuple[int, ...]) -> np.ndarray:
    """Returns a dark image and a light one, which stay so under any filter."""
    noise = np.random.default_rng(0).random((2, *image_shape), np.float32)
    return np.stack([0.6 * noise[0], 1 - 0.6 * noise[1]])


def _is_function(module: Any) -> bool:
    from robust_vit_jax.attacks.torch_function import FunctionModule

    return isinstance(module, FunctionModule)


def _input_like(module: Any) -> Any:
    """Returns a tensor with the device and the type that the module's input should have."""
    import torch

    tensors = itertools.chain(module.parameters(), module.buffers())
    return next((tensor for tensor in tensors if tensor.is_floating_point()), torch.zeros(()))


@contextlib.contextmanager
def _tensor_float(allowed: bool) -> Iterator[None]:
    """Allows or forbids TF32. By default, PyTorch uses it for a GPU's convolutions alone."""
    import torch

    backends = torch.backends
    with contextlib.ExitStack() as stack:
        try:
            convolutions, matmuls = backends.cudnn.allow_tf32, torch.get_float32_matmul_precision()
        except RuntimeError:  # PyTorch refuses its older switches once the newer ones are in use.
            cudnn, mkldnn = backends.cudnn, backends.mkldnn
            for switch in (cudnn.conv, cudnn.rnn, backends.cuda.matmul, mkldnn.conv, mkldnn.matmul):
                stack.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
                switch.fp32_precision = "tf32" if allowed else "ieee"
        else:
            stack.callback(setattr, backends.cudnn, "allow_tf32", convolutions)
            backends.cudnn.allow_tf32 = allowed
            if matmuls != (wanted := "high" if allowed else "highest"):
                stack.callback(torch.set_float32_matmul_precision, matmuls)
                torch.set_float32_matmul_precision(wanted)
        yield
