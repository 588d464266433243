"""Tunes the process for its hardware, which the programs may do but the library must not."""

import ctypes
import os
import sys

import jax
from ml_collections import ConfigDict

from robust_vit_jax.config.code_files import as_reference
from robust_vit_jax.models.catalog import AUTO
from robust_vit_jax.models.network import Network, Transformer
from robust_vit_jax.runtime.accelerator import has_accelerator_plugin, share_gpu_memory
from robust_vit_jax.runtime.console import log

# By default, XLA kills the process when one CPU device waits a minute for another. That can happen
# during a long step on a busy machine, or while the process is suspended.
_LONG_TIMEOUTS = (
    "--xla_cpu_collective_call_warn_stuck_timeout_seconds=86400 "
    "--xla_cpu_collective_call_terminate_timeout_seconds=604800"
)
_MAX_NARROW_WIDTH = 512
# These are glibc's M_TRIM_THRESHOLD, M_MMAP_MAX and M_ARENA_MAX.
_KEEP_FREED_MEMORY = {-1: 2**31 - 1, -4: 0, -8: 1}


def tune_for_cpu(batch_size: int, network: Network | None) -> None:
    """Makes training and attacks faster, if there is no accelerator. Call it before JAX starts."""
    if not has_accelerator_plugin():
        _keep_freed_memory()
        _split_cpu(batch_size, network)


def tune_for_evaluation(config: ConfigDict) -> None:
    """Leaves a GPU's memory to PyTorch if the model may need that. Call it before JAX starts."""
    name, source = config.model.name, config.model.pretrained
    if source and (name == AUTO or config.model.architecture or as_reference(source)):
        share_gpu_memory()


def _keep_freed_memory() -> None:
    """XLA allocates its working memory at each call, which glibc would map and zero anew."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        for option, value in _KEEP_FREED_MEMORY.items():
            mallopt(option, value)


def _split_cpu(batch_size: int, network: Network | None) -> None:
    """Presents the CPU as two devices, if that is faster. It has no effect once JAX has started.

    Running two halves of the batch side by side is faster than sharing every small operation among
    threads. A wide transformer or a CNN gains too little to justify copying its weights.
    """
    flags = os.environ.get("XLA_FLAGS", "")
    selected = jax.config.values["jax_num_cpu_devices"] > 0 or "host_platform_device_count" in flags
    narrow = isinstance(network, Transformer) and network.width <= _MAX_NARROW_WIDTH
    if selected or not narrow or batch_size % 2 or (os.cpu_count() or 1) < 2:
        return
    try:
        jax.config.update("jax_num_cpu_devices", 2)
    except RuntimeError:
        log.debug("JAX is already running, so the CPU stays one device.")
    else:
        os.environ["XLA_FLAGS"] = f"{_LONG_TIMEOUTS} {flags}".strip()
