"""The `Classifier`: a network with its weights and its input normalisation."""

import dataclasses
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.sharding import Mesh
from PIL import Image

from robust_vit_jax.arrays import check_floats, check_shape
from robust_vit_jax.errors import UserError, unknown
from robust_vit_jax.models.arithmetic import PRECISIONS, Arithmetic
from robust_vit_jax.models.catalog import network_fields, network_from_fields
from robust_vit_jax.models.custom import Custom
from robust_vit_jax.models.naming import digest
from robust_vit_jax.models.network import STACKED, Network, initialize, is_kernel, unstacked
from robust_vit_jax.models.parts import without_frozen_gradients
from robust_vit_jax.models.preprocessing import HALVES, Preprocessing
from robust_vit_jax.models.tuning import for_attacks, verified

initial_variables = jax.jit(initialize, static_argnums=0)


class Classifier(struct.PyTreeNode):
    """A model with its weights: a function from images in [0, 1] to logits.

    Get one from `create_model` or `load`. It is a pytree whose leaves are the weights, so it passes
    through `jax.jit` and `jax.grad`. `model.replace(params=new)` gives it other parameters. The
    layout of `params`, `batch_stats`, `network` and `preprocessing` is internal.

    Attributes:
        name: the name of the architecture.
        mean: each channel's mean, which the model subtracts from its input.
        std: each channel's standard deviation, by which the model then divides.
        class_names: the name of each logit's class.
    """

    params: Any = struct.field(repr=False)
    network: Network = struct.field(pytree_node=False, repr=False)
    name: str = struct.field(pytree_node=False)
    mean: tuple[float, ...] = struct.field(pytree_node=False)
    std: tuple[float, ...] = struct.field(pytree_node=False)
    class_names: tuple[str, ...] = struct.field(pytree_node=False, repr=False)
    batch_stats: Any = struct.field(repr=False, default_factory=dict)
    preprocessing: Preprocessing = struct.field(pytree_node=False, default=Preprocessing())

    @property
    def num_blocks(self) -> int:
        """The number of blocks that have attention. It is 0 in a convolutional network."""
        return self.network.num_blocks

    @property
    def num_classes(self) -> int:
        """The number of logits."""
        return self.network.num_classes

    @property
    def input_shape(self) -> tuple[int, int, int]:
        """The height, width and channels of one image."""
        return self.network.image_size, self.network.image_size, self.network.channels

    def __call__(self, images: jax.typing.ArrayLike, skip: Any = None) -> jax.Array:
        """Computes the logits in evaluation mode: with no batch statistics or stochastic depth.

        Args:
            images: float[batch, *input_shape] in [0, 1].
            skip: ARD's bool[num_blocks]. True stops the gradient through that block's attention.

        Returns:
            The logits, as float32[batch, num_classes].

        Example:
            >>> import numpy as np, robust_vit_jax as rv
            >>> model = rv.create_model("vit", image_size=8, patch_size=4, num_classes=3)
            >>> model(np.zeros((5, 8, 8, 3))).shape
            (5, 3)
        """
        images = _checked_images(self, images)
        if skip is not None:
            if not self.num_blocks:
                raise UserError(f"{self.name} has no attention for ARD to drop. Leave out skip.")
            skip = jnp.asarray(skip, bool)
            cure = f"Give one flag for each of the {self.num_blocks} blocks."
            check_shape(skip, (self.num_blocks,), f"skip has shape {skip.shape}. {cure}")
        return _logits(self, images, skip)

    def in_training(
        self, images: jax.typing.ArrayLike, *, key: jax.Array
    ) -> tuple[jax.Array, Self]:
        """Computes the logits in training mode: with batch statistics and stochastic depth.

        Args:
            images: float[batch, *input_shape] in [0, 1].
            key: the random key of stochastic depth, and of any dropout.

        Returns:
            The logits, and this model with BatchNorm's running statistics updated.

        Example:
            >>> import jax, numpy as np, robust_vit_jax as rv
            >>> model = rv.create_model("vit", image_size=8, patch_size=4, num_classes=3)
            >>> logits, model = model.in_training(np.zeros((5, 8, 8, 3)), key=jax.random.key(0))
            >>> logits.shape
            (5, 3)
        """
        call = TrainingMode(self, key)
        logits = call(_checked_images(self, images))
        return logits, self.replace(batch_stats=jax.lax.stop_gradient(call.model.batch_stats))

    def preprocess(self, image: Image.Image) -> np.ndarray:
        """Resizes and crops an image as this model's test images were.

        Args:
            image: a Pillow image of any size and mode.

        Returns:
            The model's input, as float32[*input_shape] in [0, 1].

        Example:
            >>> import PIL.Image, robust_vit_jax as rv
            >>> model = rv.create_model("vit", image_size=8, patch_size=4, num_classes=3)
            >>> model.preprocess(PIL.Image.new("RGB", (640, 480))).shape
            (8, 8, 3)
        """
        if not isinstance(image, Image.Image):
            raise UserError(
                f"preprocess takes one Pillow image, not a {type(image).__name__}. Make one with "
                "PIL.Image.open or PIL.Image.fromarray."
            )
        size, _, channels = self.input_shape
        image = self.preprocessing.colours.to_rgb(image)
        image = image.convert("L" if channels == 1 else "RGB")
        return self.preprocessing.apply(np.atleast_3d(np.asarray(image)), size) / np.float32(255)

    def with_precision(self, precision: str) -> Self:
        """Returns the same model with its matrix products in another precision.

        Args:
            precision: `float32` or `bfloat16`. The weights and the logits stay float32.

        Returns:
            A `Classifier` that shares this one's weights.

        Example:
            >>> import numpy as np, robust_vit_jax as rv
            >>> model = rv.create_model("vit", image_size=8, patch_size=4, num_classes=3)
            >>> model.with_precision("bfloat16")(np.zeros((1, 8, 8, 3))).dtype
            dtype('float32')
        """
        if precision not in PRECISIONS:
            raise unknown("precision", precision, PRECISIONS)
        if precision != "float32" and isinstance(self.network, Custom):
            raise UserError("A module of your own chooses its precision. Set its layers' dtype.")
        network = self.network.clone(arithmetic=Arithmetic(precision))
        return dataclasses.replace(self, network=network)

    @property
    def _for_attacks(self) -> Callable[[str, Mesh, int], "Classifier"] | None:
        """How `attacks.precision`, which knows no networks, gets this one in a lower precision."""
        return None if isinstance(self.network, Custom) else functools.partial(_rounded, self)


def _rounded(model: Classifier, precision: str, mesh: Mesh, batch_per_device: int) -> Classifier:
    network = verified(for_attacks(model.network, mesh, precision), batch_per_device, alone=True)
    model = model.replace(network=network)
    return jax.jit(with_rounded_kernels)(model) if network.arithmetic.for_accelerator else model


def _checked_images(model: Classifier, images: jax.typing.ArrayLike) -> jax.Array:
    images = jnp.asarray(images)
    check_shape(
        images,
        (None, *model.input_shape),
        f"The model takes NHWC images of shape (batch, {str(model.input_shape)[1:]}, not "
        f"{images.shape}. Resize them, and put the channels last.",
    )
    check_floats(images)
    return images.astype(jnp.float32)


def variables(model: Classifier) -> dict[str, Any]:
    """Returns the model's weights as the collections that Flax's `apply` takes."""
    return {"params": model.params, "batch_stats": model.batch_stats}


def parameter_count(model: Classifier) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(model.params))


def kernel_scale(model: Classifier) -> float:
    """Returns the median over the layers of their kernels' root mean square.

    It differs tenfold between pretraining recipes, and so does the step that suits AdamW.
    """
    leaves = jax.tree.leaves_with_path(jax.device_get(model.params))
    sizes: list[float] = []
    for path, kernel in (pair for pair in leaves if is_kernel(pair[0])):
        layers = len(kernel) if STACKED.fullmatch(path[0].key) else 1
        sizes += np.sqrt(np.mean(kernel.reshape(layers, -1) ** 2, axis=1)).tolist()
    return float(np.median(sizes))


def describe_preprocessing(model: Classifier) -> str:
    """Returns, in words, how an image becomes the network's input."""
    size, side = model.network.image_size, model.network.side
    enlarged = f", which the model enlarges to {side}×{side}" if side != size else ""
    return model.preprocessing.describe(size) + enlarged


def _normalized(model: Classifier, images: jax.Array) -> jax.Array:
    """Returns the network's input: the images normalised, and enlarged if the model does that."""
    images = (images - jnp.array(model.mean)) / jnp.array(model.std)
    if model.network.side == model.network.image_size:
        return images
    side = model.network.side
    return jax.image.resize(images, (len(images), side, side, images.shape[-1]), "bilinear")


@jax.jit
def _logits(model: Classifier, images: jax.Array, skip: jax.Array | None) -> jax.Array:
    return jnp.asarray(model.network.apply(variables(model), _normalized(model, images), skip))


class TrainingMode:
    """Calls a model with batch statistics and stochastic depth, within one trace.

    As in PyTorch, each call takes new random samples and updates the running statistics, which the
    attribute `model` holds. `rows` are the images' indices in the whole batch, on which their
    random samples depend.
    """

    def __init__(self, model: Classifier, key: jax.Array, rows: jax.Array | None = None) -> None:
        self.model, self._key, self._rows = model, key, rows

    def __call__(self, images: jax.Array) -> jax.Array:
        self._key, key = jax.random.split(self._key)
        rows = jnp.arange(len(images)) if self._rows is None else self._rows
        if len(rows) != len(images):  # A user's objective has built a different batch.
            rows = rows[0] * len(images) + jnp.arange(len(images))
        params = without_frozen_gradients(self.model.network, self.model.params)
        logits, updated = self.model.network.apply(
            {**variables(self.model), "params": params, "batch": {"rows": rows}},
            _normalized(self.model, images),
            train=True,
            # Micro-batches share a key, so a user's dropout needs a separate one for each.
            rngs={"drop_path": key, "dropout": jax.random.fold_in(key, rows[0])},
            mutable="batch_stats",
        )
        self.model = self.model.replace(batch_stats=updated.get("batch_stats", {}))
        return jnp.asarray(logits)


def with_rounded_kernels(model: Classifier) -> Classifier:
    """Returns the same function, with its kernels rounded and unstacked once and not per call.

    Use it for attacks only, because the gradients of rounded kernels would be bfloat16.
    """
    arithmetic = model.network.arithmetic
    if isinstance(model.network, Custom):
        return model

    def is_layer(node: Any) -> bool:
        return isinstance(node, Mapping) and "kernel" in node

    def rounded(path: tuple[Any, ...], node: Any) -> Any:
        if not is_layer(node) or path[0].key.startswith("head"):
            return node
        layer = {**node, "kernel": node["kernel"].astype(arithmetic.operands)}
        if "bias" in node and "scale" not in node:  # A bias beside a scale belongs to a norm.
            layer["bias"] = node["bias"].astype(arithmetic.activations)
        return layer

    params = unstacked(model.params) if arithmetic.for_accelerator else model.params
    return model.replace(params=jax.tree.map_with_path(rounded, params, is_leaf=is_layer))


def describe_model(model: Classifier) -> dict[str, Any]:
    """Returns everything about a model but its weights, as checkpoints and exports store it."""
    return {
        "model": {
            "name": model.name,
            "family": model.network.family,
            "network": network_fields(model.network),
            "mean": list(model.mean),
            "std": list(model.std),
            "class_names": list(model.class_names),
        },
        "preprocessing": model.preprocessing.to_dict(),
    }


def model_digest(model: Classifier) -> str:
    """Returns a hash of the function from images to logits, which ties a report to its model."""
    return digest([json.dumps(describe_model(model), sort_keys=True).encode(), variables(model)])


def model_from_description(description: Mapping[str, Any], module: Any = None) -> Classifier:
    """Rebuilds the model that `describe_model` described. Give it weights with `replace`."""
    saved = description["model"]
    network = network_from_fields(saved["family"], saved["network"], module)
    mean, std, class_names = (tuple(saved[field]) for field in ("mean", "std", "class_names"))
    preprocessing = Preprocessing(**description["preprocessing"])
    return Classifier(None, network, saved["name"], mean, std, class_names, {}, preprocessing)


def make_classifier(
    name: str,
    network: Network,
    variables: Mapping[str, Any],
    mean: Sequence[float] | None,
    std: Sequence[float] | None,
) -> Classifier:
    """Returns a classifier with numbers for class names. `mean` and `std` default to 0.5."""
    mean = per_channel("mean", HALVES[0] if mean is None else mean, network.channels)
    std = per_channel("std", HALVES[1] if std is None else std, network.channels)
    if is_for_bytes(mean, std):
        raise UserError(
            f"mean={mean} and std={std} are for pixels from 0 to 255, but the model takes pixels "
            "from 0 to 1. Divide both by 255."
        )
    if min(std) <= 0:
        raise UserError(f"std={std} must be positive in every channel.")
    names = tuple(str(index) for index in range(network.num_classes))
    return Classifier(
        network=network, name=name, mean=mean, std=std, class_names=names, **variables
    )


def is_for_bytes(mean: Sequence[float], std: Sequence[float]) -> bool:
    """Returns whether a normalisation is on the scale of pixels from 0 to 255."""
    # A std a little above 1 is a choice of contrast, which suits either scale.
    return max(mean) > 1 or max(std) > 10


def per_channel(name: str, values: Sequence[float], channels: int) -> tuple[float, ...]:
    """Returns a mean or standard deviation with one value for each channel.

    A single value is repeated. For one channel, several values are averaged.
    """
    array = np.atleast_1d(np.asarray(values, float))
    if channels == 1:
        array = array.mean(keepdims=True)
    if len(array) not in (1, channels):
        raise UserError(f"{name} has {len(array)} values for {channels} channels. Give 1 or all.")
    return tuple(np.broadcast_to(array, channels).tolist())
