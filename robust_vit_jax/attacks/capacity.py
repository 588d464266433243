"""Decides on which devices to attack, and how many images at a time."""

import math

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from robust_vit_jax.attacks.compiled import PRECISION
from robust_vit_jax.attacks.programs import Program
from robust_vit_jax.attacks.protocol import Victim
from robust_vit_jax.runtime.accelerator import device_beside
from robust_vit_jax.runtime.chunks import attack_batch_size
from robust_vit_jax.runtime.devices import batch_sharding, compiler_options, local_mesh

_TRIAL_IMAGES = 4
_COPIES_OF_AN_IMAGE = 24  # An attack holds these copies besides the model's activations.
_USABLE_FRACTION = 0.8  # Free memory is fragmented, so not all of it can be used.


def mesh_for(*victims: Victim) -> Mesh:
    """Returns all of this host's devices, or just one if a model runs outside JAX.

    The last victim is the one that is attacked. If it runs outside JAX, its attacks stay on the
    device on which it takes its images, so that none has to move between two passes.
    """
    if victims[-1].external:
        return local_mesh(device_beside(victims[-1].gpu))
    return local_mesh(jax.local_devices()[0]) if victims[0].external else local_mesh()


def wanted_size(victim: Victim, mesh: Mesh, limit: int, shape: tuple[int, ...]) -> int:
    """Returns how many of the images, of that `shape` in all, to attack at a time, if they fit."""
    if victim.external:  # Its batch need not fit XLA's cache, and each call has a fixed cost.
        return min(limit, shape[0])
    return attack_batch_size(mesh, limit, shape, victim.model)


@Program
def _logits(victim: Victim, images: jax.Array) -> jax.Array:
    with jax.default_matmul_precision(PRECISION):
        return victim(images, jax.random.key(0))


@Program
def _input_gradient(victim: Victim, images: jax.Array) -> jax.Array:
    with jax.default_matmul_precision(PRECISION):
        return jax.grad(lambda x: jnp.sum(victim(x, jax.random.key(0)) ** 2))(images)


def bytes_per_image(victim: Victim, image_shape: tuple[int, ...], mesh: Mesh) -> int:
    """Returns the working memory of an attack per image. The victim may hold only array shapes."""
    shape = (_TRIAL_IMAGES * mesh.size, *image_shape)
    images = jax.ShapeDtypeStruct(shape, jnp.float32, sharding=batch_sharding(mesh))
    try:
        lowered = _input_gradient.lower(victim, images)
    except (ValueError, TypeError, NotImplementedError):  # Square still works without a gradient.
        lowered = _logits.lower(victim, images)
    analysis = lowered.compile(compiler_options(mesh)).memory_analysis()
    activations = analysis.temp_size_in_bytes // _TRIAL_IMAGES if analysis else 0
    return int(activations + _COPIES_OF_AN_IMAGE * 4 * math.prod(image_shape))


def images_that_fit(wanted: int, each: int, free: int) -> int:
    """Returns how many of the `wanted` images, of `each` bytes, fit into `free` bytes.

    If not all fit, it is a power of two, so that a little more or less memory changes nothing.
    """
    most = max(1, int(_USABLE_FRACTION * free / each))
    return wanted if wanted <= most else 1 << (most.bit_length() - 1)
