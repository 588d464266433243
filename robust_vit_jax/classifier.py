"""A network with its weights and normalisation: a function from [0, 1] images to logits."""

import dataclasses
from typing import Any, Self

import chex
import jax
import jax.numpy as jnp
from flax import struct

from robust_vit_jax.errors import UserError, unknown
from robust_vit_jax.models.matmul import PRECISIONS
from robust_vit_jax.models.vit import ViT


class Classifier(struct.PyTreeNode):
    """A pytree whose leaves are the parameters, so it passes through `jax.jit` and `jax.grad`.

    Get one from `create_model` or `load`. The layout of `params` and `network` is internal.
    """

    params: Any = struct.field(repr=False)
    network: ViT = struct.field(pytree_node=False, repr=False)
    name: str = struct.field(pytree_node=False)
    mean: tuple[float, ...] = struct.field(pytree_node=False)
    std: tuple[float, ...] = struct.field(pytree_node=False)
    class_names: tuple[str, ...] = struct.field(pytree_node=False, repr=False)

    @property
    def num_blocks(self) -> int:
        return self.network.depth

    @property
    def num_classes(self) -> int:
        return self.network.num_classes

    @property
    def input_shape(self) -> tuple[int, int, int]:
        """Height, width and channels of one image."""
        return self.network.image_size, self.network.image_size, self.network.channels

    def __call__(self, images: jax.typing.ArrayLike, skip: Any = None) -> jax.Array:
        """Logits, float32[batch, num_classes].

        Args:
            images: float[batch, *input_shape] in [0, 1].
            skip: bool[num_blocks]; True drops the gradient of that block's attention.
        """
        images = jnp.asarray(images)
        if images.shape[1:] != self.input_shape:
            raise UserError(
                f"The model takes NHWC images of shape (batch, {str(self.input_shape)[1:]}, not "
                f"{images.shape}. Resize them, and put the channels last."
            )
        if not jnp.issubdtype(images.dtype, jnp.floating):
            raise UserError(
                f"The images are {images.dtype}. Divide by 255 to get floats in [0, 1]."
            )
        if skip is not None:
            skip = jnp.asarray(skip, bool)
            chex.assert_shape(skip, (self.num_blocks,), exception_type=UserError)
        return _logits(self, images.astype(jnp.float32), skip)

    def with_precision(self, precision: str) -> Self:
        """The same weights, with matmul operands in `float32` or `bfloat16`."""
        if precision not in PRECISIONS:
            raise unknown("precision", precision, PRECISIONS)
        return dataclasses.replace(self, network=self.network.clone(precision=precision))


@jax.jit
def _logits(model: Classifier, images: jax.Array, skip: jax.Array | None) -> jax.Array:
    normalized = (images - jnp.array(model.mean)) / jnp.array(model.std)
    return jnp.asarray(model.network.apply({"params": model.params}, normalized, skip))


def with_rounded_kernels(model: Classifier) -> Classifier:
    """The same function, with the rounding that each call would repeat done once.

    For attacks only: gradients of the rounded kernels would be bfloat16.
    """

    def rounded(path: tuple[Any, ...], leaf: jax.Array) -> jax.Array:
        is_operand = path[-1].key == "kernel" and path[0].key != "head"
        return leaf.astype(model.network.precision) if is_operand else leaf

    return model.replace(params=jax.tree_util.tree_map_with_path(rounded, model.params))
