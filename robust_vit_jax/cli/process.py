"""Process-wide settings, which the programs may change but the library must not."""

import io
import logging
import os
import sys
from typing import Any

import jax

from robust_vit_jax.models.network import Network, Transformer
from robust_vit_jax.runtime.accelerator import has_accelerator_plugin
from robust_vit_jax.runtime.console import log

# By default, XLA kills the process when one CPU device waits a minute for another. That can happen
# during a long step on a busy machine, or while the process is suspended.
_LONG_TIMEOUTS = (
    "--xla_cpu_collective_call_warn_stuck_timeout_seconds=86400 "
    "--xla_cpu_collective_call_terminate_timeout_seconds=604800"
)
_MAX_NARROW_WIDTH = 512


def split_cpu(batch_size: int, network: Network | None) -> None:
    """Presents the CPU as two devices, if that is faster. It has no effect once JAX has started.

    Running two halves of the batch side by side is faster than sharing every small operation among
    threads. A wide transformer or a CNN gains too little to justify copying its weights.
    """
    flags = os.environ.get("XLA_FLAGS", "")
    selected = jax.config.values["jax_num_cpu_devices"] > 0 or "host_platform_device_count" in flags
    accelerator = has_accelerator_plugin()
    narrow = isinstance(network, Transformer) and network.width <= _MAX_NARROW_WIDTH
    if selected or accelerator or not narrow or batch_size % 2 or (os.cpu_count() or 1) < 2:
        return
    try:
        jax.config.update("jax_num_cpu_devices", 2)
    except RuntimeError:
        log.debug("JAX is already running, so the CPU stays one device.")
    else:
        os.environ["XLA_FLAGS"] = f"{_LONG_TIMEOUTS} {flags}".strip()


def prepare_streams() -> None:
    """Makes printing survive a closed stream, and a file name that is not valid Unicode."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
        if isinstance(stream := getattr(sys, name), io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def silence_libraries() -> None:
    """Silences Orbax and TFDS, which log their internals and even the errors that they raise."""
    for name in ("absl", "asyncio"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    if sys.unraisablehook is sys.__unraisablehook__:
        sys.unraisablehook = _ignore_abandoned_reads


def _ignore_abandoned_reads(unraisable: Any) -> None:
    """Reports an unraisable exception, unless it comes from a read that Orbax abandoned.

    When one array of a checkpoint fails to load, Orbax leaves the other reads to fail later.
    """
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)
