"""Checks the arguments that a caller passes to an attack or to `evaluate`."""

import contextlib
import inspect
import weakref
from collections.abc import Callable
from numbers import Integral
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax.errors import ScopeParamShapeError, TraceContextError

from robust_vit_jax.arrays import (
    PIXEL_ROUNDING,
    as_array,
    check_floats,
    check_shape,
    is_torch,
    is_traced,
)
from robust_vit_jax.attacks.compiled import PRECISION
from robust_vit_jax.attacks.evaluation_mode import nnx_for_evaluation
from robust_vit_jax.attacks.programs import THIS_CALL
from robust_vit_jax.attacks.protocol import AsFunction, Victim
from robust_vit_jax.attacks.pytorch import TorchModel
from robust_vit_jax.attacks.untraceable import untraceable
from robust_vit_jax.errors import UserError, first_line
from robust_vit_jax.threat import Threat, checked_threat

Model = Callable[..., jax.Array]


class Problem(NamedTuple):
    """The checked arguments of an attack. Its arrays of examples are NumPy's unless traced."""

    model: Model
    victim: Victim
    threat: Threat
    images: Any
    labels: Any
    key: jax.Array
    targets: Any
    classes: int


def as_problem(
    model: Model, images: Any, labels: Any, key: Any, eps: float, norm: str, targets: Any = None
) -> Problem:
    """Checks an attack's arguments, and refuses any that would silently give a wrong result."""
    if not hasattr(key, "dtype") or isinstance(key, Integral):
        raise UserError(f"key={key} is not a random key. Give jax.random.key({key or 0}).")
    if not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.wrap_key_data(key)
    images, labels = as_array(images), as_array(labels)
    _check_images(images)
    if not is_traced(images) and (images.min() < 0 or images.max() > 1):
        images = images.clip(0, 1)
    victim, classes = examined(model, images)
    check_classes("labels", labels, len(images), classes)
    if targets is not None:
        targets = checked_targets(as_array(targets), labels, classes)
    threat = checked_threat(norm, eps, images[0].size)
    return Problem(model, victim, threat, images, labels.astype(np.int32), key, targets, classes)


def as_victim(model: Model) -> Victim:
    """Wraps a model as a pytree for compiled functions. The caller must keep the model alive."""
    if isinstance(model, AsFunction):
        return model.victim
    if isinstance(model, TorchModel):
        return model.victim()
    if is_torch(model, "nn.Module"):
        raise UserError(
            "The model is a PyTorch module. Give rv.from_torch(module), and the images with their "
            "channels last, as in images.permute(0, 2, 3, 1)."
        )
    given, model = model, nnx_for_evaluation(model)
    try:
        parameter = inspect.signature(model).parameters.get("key")
    except ValueError:  # Some callables have no signature.
        parameter = None
    # An optional `key` is not passed, because passing it may switch dropout on.
    takes_key = parameter is not None and parameter.default is parameter.empty
    if jax.tree_util.all_leaves([model]):
        if model is given:  # JAX's caches keep the wrapper, which must not keep the weights.
            with contextlib.suppress(TypeError):
                model = weakref.proxy(model)
        # The wrapper is a new function at each call. Otherwise JAX would reuse an earlier trace,
        # and with it the weights that the model closed over at that time.
        wrapper = jax.tree_util.Partial(lambda x, **key: model(x, **key))
        return Victim(wrapper, takes_key, owner=THIS_CALL)
    leaves, structure = jax.tree.flatten(model)
    if all(isinstance(leaf, float) or _is_array(leaf) for leaf in leaves):
        return Victim(model, takes_key)

    # An Equinox module has functions and flags among its leaves, which cannot be traced.
    others = [None if _is_array(leaf) else leaf for leaf in leaves]

    def call(arrays: list[Any], x: jax.Array, **key: Any) -> Any:
        merged = [old if new is None else new for old, new in zip(others, arrays, strict=True)]
        return jax.tree.unflatten(structure, merged)(x, **key)

    arrays = [leaf if _is_array(leaf) else None for leaf in leaves]
    return Victim(jax.tree_util.Partial(call, arrays), takes_key, owner=THIS_CALL)


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)


def _check_images(images: Any) -> None:
    if images.ndim < 2 or images.size == 0:
        raise UserError(f"The images have shape {images.shape}. Give a batch of at least one.")
    check_floats(images)
    if images.ndim == 4 and images.shape[1] in (1, 3) and images.shape[3] > 4:
        raise UserError(
            f"The images have shape {images.shape}, which looks like NCHW. Put the channels last, "
            "with images.transpose(0, 2, 3, 1), or images.permute(0, 2, 3, 1) for a tensor. For a "
            "PyTorch module, rv.from_torch(module) puts them first again."
        )
    if not is_traced(images) and not (
        images.min() >= -PIXEL_ROUNDING and images.max() <= 1 + PIXEL_ROUNDING
    ):
        raise UserError(
            f"The pixels run from {images.min():g} to {images.max():g}. Give images in [0, 1], "
            "and let the model normalise them."
        )


def examined(model: Model, images: Any) -> tuple[Victim, int]:
    """Returns a model as a victim for such images, and its number of classes."""
    victim = as_victim(model)
    if isinstance(model, AsFunction):
        return victim, jax.eval_shape(model, images).shape[1]
    try:
        shape = _output_shape(victim, images.shape)
    except TraceContextError as error:
        raise UserError(
            "The model changes its own state when it is called, as BatchNorm and Dropout do in "
            "training mode. Give the module itself, not a function of it, or call its eval() first."
        ) from error
    except UserError:
        raise
    except Exception as error:  # A model may raise anything.
        victim = _outside_jax(victim, images.shape, error)
        shape = _output_shape(victim, images.shape)
    if len(shape) not in (1, 2) or shape[0] != len(images) or 0 in shape:
        raise UserError(
            f"The model returns shape {shape}. It must return logits of shape (batch, classes), or "
            "one for each image if there are two classes."
        )
    if isinstance(model, TorchModel):
        victim = victim.replace(gpu=model.gpu)  # A function has shown its modules by now.
        if not is_traced(images):
            model.prepare_for(images)
    if shape[1:] in ((), (1,)):
        return victim.replace(one_probability=_is_probability(victim, images)), 2
    return victim, shape[1]


def _output_shape(victim: Victim, shape: tuple[int, ...]) -> tuple[int, ...]:
    def nested(victim: Victim, x: jax.Array) -> jax.Array:
        # As in an attack, the call is in an inner trace, where Flax NNX refuses changes of state.
        return jnp.asarray(jax.jit(lambda x: victim.outputs(x, jax.random.key(0)))(x))

    with jax.default_matmul_precision(PRECISION):  # The attacks can then reuse inner traces.
        return tuple(jax.eval_shape(nested, victim, jax.ShapeDtypeStruct(shape, jnp.float32)).shape)


def _outside_jax(victim: Victim, shape: tuple[int, ...], error: Exception) -> Victim:
    """Tries a model on NumPy arrays, after tracing it has raised that error."""
    of_shapes = isinstance(error, TypeError | ValueError | ScopeParamShapeError)
    of_shapes &= not isinstance(error, jax.errors.JAXTypeError)
    try:
        return untraceable(victim, shape[1:], may_take_one=not of_shapes)
    except UserError:
        raise
    except Exception as on_arrays:
        cause = error if of_shapes else on_arrays
        raise UserError(
            f"The model fails on images of shape {shape} ({first_line(cause)[:200]}). It must take "
            "a batch; if it takes one image, as Equinox modules do, give jax.vmap(model). If it "
            "calls PyTorch, give rv.from_torch(model)."
        ) from cause


def _is_probability(victim: Victim, images: Any) -> bool:
    """Checks whether a model's one output stays in [0, 1]. A logit that did would never say 0."""
    noise = np.random.default_rng(0).random((4, *images.shape[1:]), np.float32)
    probes = [noise, noise.round(), 0 * noise[:1], 0 * noise[:1] + 1]
    if not is_traced(images):
        probes += [images[:8], 1 - images[:8]]
    with jax.ensure_compile_time_eval():
        outputs = victim(jnp.concatenate(probes, dtype=jnp.float32), jax.random.key(0))[:, 1]
    if is_traced(outputs):
        raise UserError(
            "The model has one output, and under jax.jit it is unknown whether that is a logit. "
            "Return two, as in jnp.concatenate([0 * logit, logit], axis=1)."
        )
    values = np.asarray(outputs)
    if values.min() >= 0 and values.max() > 1 and (values == values.round()).all():
        raise UserError(
            "The model returns class indices, which give an attack nothing to follow. Return its "
            "logits or its probabilities."
        )
    return not (np.any(values < 0) or np.any(values > 1))


def check_classes(name: str, indices: Any, count: int, classes: int) -> None:
    message = (
        f"The {name} are {indices.dtype}{list(indices.shape)}. Give one integer class index for "
        f"each of the {count} images."
    )
    check_shape(indices, (count,), message)
    if not jnp.issubdtype(indices.dtype, jnp.integer):
        raise UserError(message)
    if not is_traced(indices) and (indices.min() < 0 or indices.max() >= classes):
        raise UserError(
            f"The {name} run from {indices.min()} to {indices.max()}, but the model has {classes} "
            f"classes. Give indices from 0 to {classes - 1}."
        )


def checked_targets(targets: Any, labels: Any, classes: int) -> Any:
    """Checks the classes to aim at, and returns one for each image. One class may stand for all."""
    if targets.ndim == 0:
        targets = targets + np.zeros(len(labels), targets.dtype)
    check_classes("targets", targets, len(labels), classes)
    if not is_traced(targets, labels) and len(same := np.flatnonzero(targets == labels)):
        raise UserError(
            f"The target equals the true class for {len(same)} of the {len(labels)} images, first "
            f"for image {same[0]}, so there is nothing to attack. Leave those images out, or aim "
            "them at a wrong class."
        )
    return targets.astype(np.int32)


def check_counts(**counts: Any) -> None:
    """Checks that each keyword argument is a whole number of at least 1."""
    for name, count in counts.items():
        if not isinstance(count, Integral) or int(count) < 1:
            raise UserError(f"{name}={count!r} is not a count. Give a whole number from 1 up.")


def as_step_size(step_size: float | None, eps: float) -> float:
    """Checks and returns the step size of PGD, which is ε / 4 by default."""
    step_size = eps / 4 if step_size is None else step_size
    if not is_traced(step_size) and (isinstance(step_size, str) or not 0 <= step_size < np.inf):
        raise UserError(f"step_size={step_size!r} is not a length. Give one such as eps / 4.")
    return step_size
