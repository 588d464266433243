"""The features that a model's head reads, and the replacement of that head."""

import jax
import jax.numpy as jnp

from robust_vit_jax.models.classifier import Classifier


def backbone(model: Classifier) -> Classifier:
    """Returns the model with an identity for its head, so that its outputs are its features.

    Those of a distilled DeiT are the mean over its two tokens.
    """
    width = len(model.params["head"]["kernel"])
    return with_head(model, jnp.eye(width), jnp.zeros(width))


def with_head(
    model: Classifier, kernel: jax.typing.ArrayLike, bias: jax.typing.ArrayLike
) -> Classifier:
    """Returns the model whose logits are `features @ kernel + bias`."""
    names = [name for name in model.params if name.startswith("head")]
    heads = {name: {"kernel": jnp.array(kernel), "bias": jnp.array(bias)} for name in names}
    network = model.network.clone(num_classes=len(heads["head"]["bias"]))
    return model.replace(network=network, params={**model.params, **heads})
