"""Wraps a user's Flax module as a `Network`."""

import hashlib
import inspect
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from robust_vit_jax.errors import UserError, first_line
from robust_vit_jax.models.naming import stable_name
from robust_vit_jax.models.network import Network, variable_shapes

CUSTOM = "custom"
_SIZES = ("image_size", "channels", "num_classes")


class Custom(Network):
    """A network that calls a user's module.

    The module gets `train` and `skip` if it has arguments of those names. It chooses its precision
    and rematerialisation itself.
    """

    family = CUSTOM
    batch_dependent = True
    module: Any = None

    @property
    def num_blocks(self) -> int:
        return int(getattr(self.module, "num_blocks", 0)) if _takes(self.module, "skip") else 0

    @property
    def tokens(self) -> int:
        return max(1, self.image_size**2 // 16)  # This guess sizes a CPU's micro-batches.

    def __call__(
        self, images: jax.Array, skip: jax.Array | None = None, train: bool = False
    ) -> jax.Array:
        if skip is None and self.num_blocks:
            skip = jnp.zeros(self.num_blocks, bool)
        offered = {"train": train, "skip": skip}
        options = {name: value for name, value in offered.items() if _takes(self.module, name)}
        return jnp.asarray(self.module(images, **options), jnp.float32)


def _takes(module: Any, argument: str) -> bool:
    return module is not None and argument in inspect.signature(module.__call__).parameters


def describe_module(module: Any) -> str:
    """Checks a user's module, and returns its class and attributes as text.

    The text is the same in every process.
    """
    if not isinstance(module, nn.Module):
        raise UserError(f"module is {module!r}. Give an instance of a flax.linen.Module.")
    title = stable_name(module)
    try:
        hash(module)
    except TypeError as error:
        raise UserError(f"JAX cannot hash {title}. Replace its lists with tuples.") from error
    return title


def custom_network(module: Any, image_size: int, channels: int, num_classes: int) -> Custom:
    """Wraps a user's module, after checking that it maps such images to that many logits."""
    network = Custom(image_size, channels, num_classes, module=module)
    title = describe_module(module)
    images = jax.ShapeDtypeStruct((2, image_size, image_size, channels), jnp.float32)

    def in_training(variables: Any, images: jax.Array) -> Any:
        streams = {"dropout": jax.random.key(0)}
        return network.apply(variables, images, train=True, rngs=streams, mutable="batch_stats")

    try:
        shapes = variable_shapes(network)
        jax.eval_shape(in_training, shapes, images)
        logits = jax.eval_shape(network.apply, shapes, images)
    except Exception as error:
        raise UserError(
            f"{title} fails on images of shape {images.shape} ({type(error).__name__}: "
            f"{first_line(error)}). It must take NHWC images, and require no other argument but "
            "train or skip. Its only random stream may be dropout, and only when train is true."
        ) from error
    if logits.shape != (2, num_classes):
        raise UserError(
            f"{title} gives an array of shape {logits.shape} for 2 images, and the data has "
            f"{num_classes} classes. Make it return the logits, of shape (2, {num_classes})."
        )
    other_flag = any(_takes(module, name) for name in ("training", "is_training", "deterministic"))
    if (other_flag or shapes["batch_stats"]) and not _takes(module, "train"):
        raise UserError(
            f"{title} would never be in training mode. Give its __call__ an argument named train."
        )
    dtypes = {str(leaf.dtype) for leaf in jax.tree.leaves(shapes)}
    if set(shapes) != {"params", "batch_stats"} or dtypes != {"float32"}:
        raise UserError(
            f"{title} has the variables {', '.join(sorted(shapes))} in "
            f"{', '.join(sorted(dtypes))}. Training supports only float32 params and batch_stats."
        )
    return network


def computes_in_16_bits(network: Network) -> bool:
    """Returns whether it is a user's module that computes in float16 or bfloat16.

    Built-in networks are evaluated in float32.
    """
    if not isinstance(network, Custom):
        return False
    side = network.image_size
    images = jax.ShapeDtypeStruct((1, side, side, network.channels), jnp.float32)
    return "f16[" in str(jax.make_jaxpr(network.apply)(variable_shapes(network), images))


def custom_variables(network: Custom, given: Mapping[str, Any]) -> dict[str, Any]:
    """Checks the variables of a user's module, and returns a copy nested as in the network."""
    found: dict[str, Any] = {"batch_stats": {}}
    for collection, expected in variable_shapes(network).items():
        if not expected:
            continue
        tree = given.get(collection) if isinstance(given, Mapping) else None
        ours, theirs = _shapes_by_path(expected["module"]), _shapes_by_path(tree)
        if wrong := sorted({name for name, _ in ours.items() ^ theirs.items()}):
            raise UserError(
                f"variables[{collection!r}]{wrong[0]} is {theirs.get(wrong[0], 'missing')}, and "
                f"the module's is {ours.get(wrong[0], 'missing')}. Give what module.init returns "
                "for these images, with your weights in it."
            )
        leaves = [jnp.array(leaf, jnp.float32) for leaf in jax.tree.leaves(tree)]
        found[collection] = jax.tree.unflatten(jax.tree.structure(expected), leaves)
    return found


def _shapes_by_path(tree: Any) -> dict[str, tuple[int, ...]]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path): tuple(leaf.shape) for path, leaf in leaves}


def custom_fields(network: Custom) -> dict[str, Any]:
    """Returns enough to recognise the module again, since a checkpoint holds no code."""
    layout = repr(sorted(_shapes_by_path(variable_shapes(network)).items()))
    return {
        **{size: getattr(network, size) for size in _SIZES},
        "module": describe_module(network.module),
        "layout": hashlib.sha256(layout.encode()).hexdigest(),
    }


def custom_from_fields(fields: Mapping[str, Any], module: Any) -> Custom:
    """Rebuilds a custom network, after checking that `module` is the one that was trained."""
    if module is None:
        raise UserError(
            f"This run trained a Flax module of your own, {fields['module']}, whose code a "
            "checkpoint does not hold. In Python, pass it as module= to rv.load or rv.train."
        )
    if (title := describe_module(module)) != fields["module"]:
        raise UserError(f"This run trained {fields['module']}, not {title}. Pass that module.")
    network = custom_network(module, *(fields[size] for size in _SIZES))
    if custom_fields(network) != fields:
        raise UserError(
            f"{title} has other layers than when this run was trained. Restore its code, or "
            "train in another work directory."
        )
    return network
