"""A user's own Flax module, as a network."""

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
    """`module` gets `train` and `skip` if it has arguments of those names. It sets its own
    precision and rematerialisation."""

    family = CUSTOM
    sees_the_batch = True
    module: Any = None

    @property
    def num_blocks(self) -> int:
        return int(getattr(self.module, "num_blocks", 0)) if _takes(self.module, "skip") else 0

    @property
    def tokens(self) -> int:
        return max(1, self.image_size**2 // 16)  # A guess, for the size of a CPU's chunks.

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
    """Its class and attributes, the same in every process."""
    if not isinstance(module, nn.Module):
        raise UserError(f"module is {module!r}. Give an instance of a flax.linen.Module.")
    title = stable_name(module)
    try:
        hash(module)
    except TypeError as error:
        raise UserError(f"JAX cannot hash {title}. Make its lists tuples.") from error
    return title


def custom_network(module: Any, image_size: int, channels: int, num_classes: int) -> Custom:
    """Refuses a module that does not map such images to logits of that many classes."""
    network, title = (
        Custom(image_size, channels, num_classes, module=module),
        describe_module(module),
    )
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
            f"{first_line(error)}). It must take NHWC images, and no other required argument than "
            "train or skip. It may draw from the stream dropout alone, and only if train is true."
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
    kinds = {str(leaf.dtype) for leaf in jax.tree.leaves(shapes)}
    if set(shapes) != {"params", "batch_stats"} or kinds != {"float32"}:
        raise UserError(
            f"{title} has the variables {', '.join(sorted(shapes))} in {', '.join(sorted(kinds))}. "
            "Training takes float32 params and batch_stats alone."
        )
    return network


def computes_in_16_bits(network: Network) -> bool:
    """Whether it is a user's module that does. Ours are evaluated in float32."""
    if not isinstance(network, Custom):
        return False
    side = network.image_size
    images = jax.ShapeDtypeStruct((1, side, side, network.channels), jnp.float32)
    return "f16[" in str(jax.make_jaxpr(network.apply)(variable_shapes(network), images))


def custom_variables(network: Custom, given: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of the module's own variables, as the network holds them."""
    found: dict[str, Any] = {"batch_stats": {}}
    for collection, expected in variable_shapes(network).items():
        if not expected:
            continue
        tree = given.get(collection) if isinstance(given, Mapping) else None
        ours, theirs = _layout(expected["module"]), _layout(tree)
        if wrong := sorted({name for name, _ in ours.items() ^ theirs.items()}):
            raise UserError(
                f"variables[{collection!r}]{wrong[0]} is {theirs.get(wrong[0], 'missing')}, and "
                f"the module's is {ours.get(wrong[0], 'missing')}. Give what module.init returns "
                "for these images, with your weights in it."
            )
        leaves = [jnp.array(leaf, jnp.float32) for leaf in jax.tree.leaves(tree)]
        found[collection] = jax.tree.unflatten(jax.tree.structure(expected), leaves)
    return found


def _layout(tree: Any) -> dict[str, tuple[int, ...]]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path): tuple(leaf.shape) for path, leaf in leaves}


def custom_fields(network: Custom) -> dict[str, Any]:
    """A checkpoint holds no code: just enough to know the module again."""
    layout = repr(sorted(_layout(variable_shapes(network)).items()))
    return {
        **{size: getattr(network, size) for size in _SIZES},
        "module": describe_module(network.module),
        "layout": hashlib.sha256(layout.encode()).hexdigest(),
    }


def custom_from_fields(fields: Mapping[str, Any], module: Any) -> Custom:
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
