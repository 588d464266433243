"""The features that a model's head reads, and the replacement of that head."""

import jax
import jax.numpy as jnp
import numpy as np

from robust_vit_jax.models.classifier import Classifier


def backbone(model: Classifier) -> Classifier:
    """Returns the model with an identity for its head, so that its outputs are its features.

    Those of a distilled DeiT are the mean over its two tokens.
    """
    width = len(model.params["head"]["kernel"])
    return with_head(model, jnp.eye(width), jnp.zeros(width))


def with_classes(model: Classifier, order: np.ndarray) -> Classifier:
    """Returns the model with the classes of those indices, in that order."""
    heads = jax.tree.map(lambda x: x[..., order], {n: model.params[n] for n in _heads(model)})
    names = tuple(model.class_names[index] for index in order)
    return model.replace(params={**model.params, **heads}, class_names=names)


def with_head(
    model: Classifier, kernel: jax.typing.ArrayLike, bias: jax.typing.ArrayLike
) -> Classifier:
    """Returns the model whose logits are `features @ kernel + bias`."""
    heads = {name: {"kernel": jnp.array(kernel), "bias": jnp.array(bias)} for name in _heads(model)}
    network = model.network.clone(num_classes=len(heads["head"]["bias"]))
    return model.replace(network=network, params={**model.params, **heads})


def _heads(model: Classifier) -> list[str]:
    return [name for name in model.params if name.startswith("head")]
