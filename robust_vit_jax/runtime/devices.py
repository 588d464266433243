"""Builds the device mesh, places arrays on it, and chooses the fastest settings for it."""

import functools
import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

_GPU_OPTIONS = {
    # cuBLAS adds biases and residuals within its matmuls, and needs no long search for a tiling.
    "xla_gpu_enable_triton_gemm": False,
    # Merged into one matmul, q, k and v would have to be copied apart again.
    "xla_gpu_dot_merger_threshold_mb": 0,
}


def make_mesh(count: int | None = None) -> Mesh:
    """Returns a data-parallel mesh over the first `count` devices, or over all of them."""
    devices = jax.devices()[:count]
    # JAX finds the best ring in one slice, but refuses several. Each GPU host is a slice.
    if len({getattr(device, "slice_index", 0) for device in devices}) > 1:
        return _mesh_in_order(devices)
    return jax.make_mesh((len(devices),), ("data",), axis_types=(AxisType.Auto,), devices=devices)


def local_mesh(*devices: Any) -> Mesh:
    """Returns a mesh over those devices, or all of this host's, for work that it does alone."""
    return _mesh_in_order(list(devices) or jax.local_devices())


def _mesh_in_order(devices: list[Any]) -> Mesh:
    return Mesh(np.array(devices), ("data",), axis_types=(AxisType.Auto,))


def platform_of(mesh: Mesh) -> str:
    """Returns the platform of the mesh's devices: `cpu`, `gpu` or `tpu`."""
    return str(mesh.devices.flat[0].platform)


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def batch_sharding(mesh: Mesh) -> NamedSharding:
    """Returns the sharding that divides an array's first axis among the devices."""
    return NamedSharding(mesh, PartitionSpec("data"))


def with_gathered_kernel(
    layer: Callable[[jax.Array, jax.Array], jax.Array], x: jax.Array, kernel: jax.Array
) -> jax.Array:
    """Computes `layer(x, kernel)`, gathering a sharded kernel for the forward and backward pass.

    Otherwise the compiler would move the batch's activations, which are far larger.
    """
    if "data" not in jax.sharding.get_abstract_mesh().auto_axes:
        return layer(x, kernel)

    def gathering(x: jax.Array, kernel: jax.Array) -> jax.Array:
        return layer(x, jax.lax.with_sharding_constraint(kernel, PartitionSpec()))

    checkpointed = jax.checkpoint(gathering, prevent_cse=False, policy=_not_gathered)
    return jnp.asarray(checkpointed(x, kernel))


def _not_gathered(primitive: Any, *operands: Any, **options: Any) -> bool:
    """Tells `jax.checkpoint` to save every value except the gathered kernel."""
    return bool(primitive.name != "sharding_constraint")


def local_rows(mesh: Mesh, batch_size: int) -> list[int]:
    """Returns the rows of a batch that this host's devices hold. On a pod they may be scattered."""
    shards = batch_sharding(mesh).addressable_devices_indices_map((batch_size,)).values()
    return sorted(row for shard in shards if shard for row in range(batch_size)[shard[0]])


def from_local_rows(mesh: Mesh, batch: Any) -> Any:
    """Assembles a batch that is sharded over all devices from each host's `local_rows`."""
    return jax.make_array_from_process_local_data(batch_sharding(mesh), batch)


def place(tree: Any, shardings: Any) -> Any:
    """Puts arrays that every host has in full on the devices. It deletes those that it shards."""

    def put(leaf: jax.Array, sharding: NamedSharding) -> jax.Array:
        if jax.process_count() == 1:
            placed = jax.device_put(leaf, sharding)
        else:  # device_put would first gather all the hosts' copies, to compare them.
            placed = jax.make_array_from_callback(leaf.shape, sharding, np.array(leaf).__getitem__)
        if not sharding.is_fully_replicated:
            placed.block_until_ready()
            leaf.delete()
        return placed

    return jax.tree.map(put, tree, shardings)


def replicate(tree: Any, mesh: Mesh) -> Any:
    """Copies arrays in full to every device. They may be sharded, or held by each host."""
    return _replicator(mesh)(tree)


def on_this_host(tree: Any, mesh: Mesh) -> Any:
    """Returns a full copy of each distributed array, on one of this host's devices."""
    return jax.tree.map(lambda x: x.addressable_data(0), replicate(tree, mesh))


@functools.lru_cache
def _replicator(mesh: Mesh) -> Callable[[Any], Any]:
    return jax.jit(lambda tree: tree, out_shardings=replicated(mesh))


def compiler_options(mesh: Mesh) -> dict[str, Any]:
    """Returns XLA's options for the mesh's devices, except for those that XLA_FLAGS sets."""
    flags = os.environ.get("XLA_FLAGS", "")
    options = _GPU_OPTIONS if platform_of(mesh) == "gpu" else {}
    return {name: value for name, value in options.items() if name not in flags}


def fastest_precision(mesh: Mesh) -> str:
    """Returns `bfloat16` if the hardware has it, or else `float32`, which beats emulating it."""
    if platform_of(mesh) == "cpu":
        cpuinfo = Path("/proc/cpuinfo")
        flags = cpuinfo.read_text().split() if cpuinfo.exists() else []
        native = "avx512_bf16" in flags or "amx_bf16" in flags
    else:
        native = _generation(mesh) >= 8
    return "bfloat16" if native else "float32"


def has_tensor_cores(mesh: Mesh) -> bool:
    """Checks for GPUs that are fastest in float16, as all are from the V100 and the T4 on."""
    return platform_of(mesh) == "gpu" and _generation(mesh) >= 7


def _generation(mesh: Mesh) -> float:
    """Returns an NVIDIA card's compute capability. Any other accelerator counts as the newest."""
    capability = getattr(mesh.devices.flat[0], "compute_capability", "")
    return float(capability) if re.fullmatch(r"\d+\.\d+", capability) else math.inf
