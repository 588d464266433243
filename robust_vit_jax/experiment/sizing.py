"""Fits a new run to `minutes` on the hardware at hand, by timing the network there."""

import math
import time

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from robust_vit_jax.experiment.build_step import for_training
from robust_vit_jax.models.classifier import Classifier, make_classifier
from robust_vit_jax.models.network import Network, variable_shapes
from robust_vit_jax.models.tuning import verified
from robust_vit_jax.runtime.chunks import chunk_count
from robust_vit_jax.runtime.devices import batch_sharding, local_mesh, replicated
from robust_vit_jax.runtime.hosts import gather

_SIZES = 224, 168, 112, 84, 56  # They are far apart, so that noise in the timing seldom decides.
_FEWEST_STEPS = 250  # A model needs about as many to become robust.
_WANTED_STEPS = 300  # Beyond this, resolution is worth more than steps are.
_UPDATE = 2.6  # The gradient of the weights and the update take as long as this many attack steps.
_SEARCH = 150  # So does the radius search of a hardened model and of its start, for each image.


def affordable_size(config: ConfigDict, network: Network, images: int) -> int:
    """Returns the largest size, up to the network's, that leaves time for enough steps."""
    # A Swin's windows fit few sizes, and an enlarged input costs the same at any.
    if network.enlarged_size or hasattr(network, "window_size"):
        return network.image_size
    patch, own = getattr(network, "patch_size", 16), network.image_size
    sizes = [math.ceil(size / patch) * patch for size in _SIZES]
    if not (networks := [network.clone(image_size=size) for size in sizes if size <= own]):
        return own
    steps = max(_WANTED_STEPS, config.epochs * (images // config.batch_size))
    middle = networks[len(networks) // 2]
    most_tokens = middle.tokens * 60 * config.minutes / (steps * step_seconds(config, middle))
    return next((each for each in networks if each.tokens <= most_tokens), networks[-1]).image_size


def choose_epoch_length(config: ConfigDict, seconds: float) -> None:
    """Lowers a derived `min_epoch_steps` to what there is time for, at those seconds a step."""
    if "min_epoch_steps" in config.derived:
        steps = max(60 * config.minutes / seconds, _FEWEST_STEPS)
        # Round numbers make it likely that the same command gives the same run.
        length = max(10, 10 * math.floor(steps / config.epochs / 10))
        config.min_epoch_steps = min(config.min_epoch_steps, length)


def step_seconds(config: ConfigDict, network: Network) -> float:
    """Estimates a training step's time from that of one attack step, which compiles far sooner."""
    return _step_cost(config) * max(gather(_attack_seconds(config, network)))


def search_seconds(config: ConfigDict, seconds: float, images: int) -> float:
    """Estimates the time of the radius search on that many images, at those seconds a step."""
    return _SEARCH * images * seconds / (_step_cost(config) * config.batch_size)


def _step_cost(config: ConfigDict) -> float:
    attack_steps = 0 if config.method == "natural" else config.attack.steps
    updates = 1 + (config.method in ("trades", "mart")) + bool(config.awp.gamma)
    return float(attack_steps + _UPDATE * updates)


def _attack_seconds(config: ConfigDict, network: Network) -> float:
    mesh = local_mesh()
    share = config.batch_size // jax.process_count()
    chunks = config.accumulation * chunk_count(mesh, share // config.accumulation, network.tokens)
    weights = jax.tree.map(lambda x: jnp.full(x.shape, 0.01), variable_shapes(network))
    model = for_training(make_classifier("", network, weights, None, None), config, mesh)
    model = model.replace(network=verified(model.network, share // chunks // mesh.size))
    images = jnp.zeros((share // chunks, *model.input_shape))
    arguments = jax.device_put((images, model), (batch_sharding(mesh), replicated(mesh)))

    @jax.jit
    @jax.grad
    def gradient(images: jax.Array, model: Classifier) -> jax.Array:
        return model(images).sum()

    def once() -> float:
        started = time.perf_counter()
        gradient(*arguments).block_until_ready()
        return time.perf_counter() - started

    return chunks * min(once() for _ in range(6))
