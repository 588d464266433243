"""The base classes of all networks, and helpers for their parameters."""

import dataclasses
import functools
import re
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp

from robust_vit_jax.errors import UserError
from robust_vit_jax.models.arithmetic import Arithmetic

STACKED = re.compile(r"blocks|stage\d+")  # These scopes stack their blocks along axis 0.


def optional(default: Any) -> Any:
    """Declares a field of a network that is stored only if it differs from its default.

    A model that does not use the field then has the same description and digest in every release.
    """
    return dataclasses.field(default=default, metadata={"optional": True})


def is_kernel(path: tuple[Any, ...]) -> bool:
    """Returns whether that pytree path leads to a dense layer's or a convolution's kernel."""
    return bool(path) and getattr(path[-1], "key", None) == "kernel"


def unstacked(params: dict[str, Any]) -> dict[str, Any]:
    """Splits each stacked scope into a tuple of blocks.

    The accelerator layout takes the parameters in either form.
    """
    return {
        scope: _unstack(tree) if STACKED.fullmatch(scope) else tree
        for scope, tree in params.items()
    }


def _unstack(blocks: Any) -> tuple[Any, ...]:
    if isinstance(blocks, tuple):
        return blocks
    leaves, structure = jax.tree.flatten(blocks)
    rows = zip(*map(jnp.unstack, leaves), strict=True)
    return tuple(jax.tree.unflatten(structure, row) for row in rows)


class Network(nn.Module):
    """The base class of modules that map normalised float[batch, side, side, channels] to logits.

    A call's `skip` is ARD's bool[num_blocks]. With `train`, a network may update the collection
    `batch_stats`, and sample from the random stream `drop_path` for the images whose indices are in
    the collection `batch`.

    Attributes:
        family: the family's name, as checkpoints store it.
        batch_dependent: whether, in training, one image's logits may depend on the other images.
        masks_own_patches: whether PRM's patches are by default the network's patches.
        remat: whether the backward pass recomputes each block rather than store its activations.
        enlarged_size: the side to which the `Classifier` enlarges its images, or 0 for none.
        frozen: the parts that training leaves as they are; see `models/parts.py`.
    """

    family: ClassVar[str]
    batch_dependent: ClassVar[bool] = False
    masks_own_patches: ClassVar[bool] = False
    image_size: int = 224
    channels: int = 3
    num_classes: int = 1000
    arithmetic: Arithmetic = Arithmetic()
    remat: bool = False
    enlarged_size: int = optional(0)
    frozen: tuple[str, ...] = ()

    @property
    def side(self) -> int:
        """The side of the images that the first layer reads."""
        return self.enlarged_size or self.image_size

    @property
    def body(self) -> dict[str, int]:
        """The number of blocks in each scope between the stem and the last norm, in order.

        A scope with no block, such as a layer that downsamples, counts as part of the next block.
        """
        raise NotImplementedError(f"{type(self).__name__} must define body.")

    @property
    def generic_name(self) -> str:
        """The model's name if its sizes are those of no `model.name`."""
        return self.family

    @property
    def num_blocks(self) -> int:
        """The number of blocks that have attention."""
        raise NotImplementedError(f"{type(self).__name__} must define num_blocks.")

    @property
    def tokens(self) -> int:
        """The number of positions per image in the layers that take most of the time."""
        raise NotImplementedError(f"{type(self).__name__} must define tokens.")

    @nn.nowrap
    def check_sizes(self) -> None:
        """Raises a UserError if the fields do not fit together."""

    @nn.nowrap
    def block(self, kind: Any, **options: Any) -> Any:
        """Returns the block class `kind`, wrapped in `nn.remat(**options)` if `remat` is set."""
        return nn.remat(kind, **options) if self.remat else kind

    @nn.nowrap
    def through_blocks(
        self, name: str, kind: Any, fields: tuple[Any, ...], depth: int, x: jax.Array, *each: Any
    ) -> jax.Array:
        """Passes x through `depth` blocks of `kind(*fields)`, with parameters stacked in `name`.

        Block i is called with x and with row i of each array in `each`. A None is passed as None.
        It returns the pair (x, None), as `nn.scan` requires.
        """
        if self.is_initializing() or not self.arithmetic.for_accelerator:
            # A scan compiles one block in place of all, but copies every activation into a stack.
            axes: Any = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
            scan = nn.scan(self.block(kind, prevent_cse=False), length=depth, **axes)
            return jnp.asarray(scan(*fields, name=name)(x, *each)[0])
        block = kind(*fields, parent=None)
        for index, params in enumerate(_unstack(self.get_variable("params", name))):
            rows = [None if array is None else array[index] for array in each]

            def apply(params: Any, x: jax.Array, rows: Any = rows) -> Any:
                return block.apply({"params": params}, x, *rows)[0]

            x = (jax.checkpoint(apply) if self.remat else apply)(params, x)
        return x

    def __call__(
        self, images: jax.Array, skip: jax.Array | None = None, train: bool = False
    ) -> jax.Array:
        raise NotImplementedError


class Transformer(Network):
    """A network that cuts its images into patches."""

    width: int = 768
    heads: int = 12
    mlp_ratio: float = 4.0
    patch_size: int = 16

    @property
    def grid(self) -> int:
        """The number of patches along one side of the image."""
        return self.side // self.patch_size

    @property
    def timm_arguments(self) -> dict[str, Any]:
        """The sizes, as the arguments that all of timm's transformers take."""
        return {
            "img_size": self.side,
            "patch_size": self.patch_size,
            "embed_dim": self.width,
            "num_heads": self.heads,
            "mlp_ratio": self.mlp_ratio,
        }

    @nn.nowrap
    def check_sizes(self) -> None:
        if self.side % self.patch_size:
            divisors = [n for n in range(1, self.side) if self.side % n == 0]
            multiple = self.side + -self.side % self.patch_size
            raise UserError(
                f"The patch size {self.patch_size} does not divide the image size {self.side}. "
                f"Choose a patch_size from: {', '.join(map(str, divisors))}. Or set enlarged_size "
                f"to a multiple of {self.patch_size}, such as {multiple}."
            )
        if self.width % self.heads:
            raise UserError(
                f"The model's width {self.width} does not divide into {self.heads} heads. "
                "Make width a multiple of heads."
            )

    @nn.nowrap
    def patches(self, images: jax.Array) -> jax.Array:
        """Cuts images into float[batch, grid², patch_size² · channels], row by row."""
        batch, grid, patch = len(images), self.grid, self.patch_size
        patches = images.reshape(batch, grid, patch, grid, patch, self.channels).swapaxes(2, 3)
        return patches.reshape(batch, grid**2, -1)


def staged_body(downsampling: str, stages: tuple[int, ...]) -> dict[str, int]:
    """Returns `Network.body` for stacked stages, each after a scope that downsamples."""
    pairs = (((f"{downsampling}{i}", 0), (f"stage{i}", depth)) for i, depth in enumerate(stages))
    return dict(scope for pair in pairs for scope in pair)


def separate_body(stages: tuple[int, ...]) -> dict[str, int]:
    """Returns `Network.body` for blocks that each have a scope, named `block1_0` and so on."""
    return {f"block{s + 1}_{index}": 1 for s, depth in enumerate(stages) for index in range(depth)}


def initialize(network: Network, key: jax.Array) -> dict[str, Any]:
    """Returns new `params` and `batch_stats`. Under jit, only those that are used are sampled."""
    images = jnp.zeros((1, network.side, network.side, network.channels))
    return {"batch_stats": {}, **network.init(key, images)}


@functools.lru_cache(maxsize=16)
def variable_shapes(network: Network) -> dict[str, Any]:
    """Returns the shapes and types of the network's variables, without computing them."""
    return jax.eval_shape(lambda: initialize(network, jax.random.key(0)))
