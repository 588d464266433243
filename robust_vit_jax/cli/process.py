"""Settings of the whole process, which a program may change and the library may not."""

import importlib.util
import io
import logging
import os
import sys
from typing import Any

import jax

from robust_vit_jax.models.network import Network, Transformer
from robust_vit_jax.runtime.console import log

# XLA kills the process when one CPU device waits a minute for another, as a long step on a busy
# machine or a suspended process can make it do.
_PATIENCE = (
    "--xla_cpu_collective_call_warn_stuck_timeout_seconds=86400 "
    "--xla_cpu_collective_call_terminate_timeout_seconds=604800"
)
_NARROW = 512


def split_cpu(batch_size: int, network: Network) -> None:
    """Presents the CPU as two devices. Has no effect once JAX has run anything.

    Two halves of the batch that run side by side are faster than one batch whose every small
    operation is shared among threads. A wide transformer or a ResNet gains too little to be worth
    a second copy of its weights.
    """
    flags = os.environ.get("XLA_FLAGS", "")
    selected = jax.config.values["jax_num_cpu_devices"] > 0 or "host_platform_device_count" in flags
    accelerator = any(importlib.util.find_spec(plugin) for plugin in ("jax_plugins", "libtpu"))
    narrow = isinstance(network, Transformer) and network.width <= _NARROW
    if selected or accelerator or not narrow or batch_size % 2 or (os.cpu_count() or 1) < 2:
        return
    try:
        jax.config.update("jax_num_cpu_devices", 2)
    except RuntimeError:
        log.debug("JAX is running already, so the CPU stays one device.")
    else:
        os.environ["XLA_FLAGS"] = f"{_PATIENCE} {flags}".strip()


def prepare_streams() -> None:
    """For a program, which must outlive a closed stream and a file name that is not text."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
        if isinstance(stream := getattr(sys, name), io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def silence_libraries() -> None:
    # Orbax and TFDS narrate their internals through these loggers, also of errors that they raise.
    for name in ("absl", "asyncio"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    if sys.unraisablehook is sys.__unraisablehook__:
        sys.unraisablehook = _unless_abandoned_read


def _unless_abandoned_read(unraisable: Any) -> None:
    """When one array of a checkpoint fails to load, Orbax leaves the other reads to fail later."""
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)
