"""Keeps JAX on the intended platform. On the CPU, a run would be hundreds of times slower."""

import functools
import importlib.util
import os
import re

import jax

from robust_vit_jax.errors import Outage, UserError, first_line
from robust_vit_jax.runtime.console import log

# JAX says this of a plugin that is absent or failed to load, and of a machine without the device.
_MISSING = r"not in the list of known backends|libtpu\.so|No \w+ device found|No visible GPU"
_CURE = (
    'Check the driver, and that JAX and its plugin match: pip install "jax[cuda13]" or "jax[tpu]". '
    "To use the CPU on purpose, set JAX_PLATFORMS=cpu."
)


def has_accelerator_plugin() -> bool:
    """Returns whether JAX's plugin for GPUs or TPUs is installed."""
    return any(importlib.util.find_spec(plugin) for plugin in ("jax_plugins", "libtpu"))


def keep_to_the_cpu() -> None:
    """Leaves the accelerator to another process. It has no effect once JAX has started."""
    jax.config.update("jax_platforms", "cpu")


def require_requested_accelerator() -> None:
    """Starts JAX, and raises a UserError unless it gets the platform that JAX_PLATFORMS puts first.

    JAX itself skips `cuda` in silence on a machine that shows no GPU.
    """
    try:
        backend = jax.default_backend()
    except AssertionError:  # JAX has skipped every platform on the list.
        backend = "cpu"
    except RuntimeError as error:
        # A slow peer, or a device that a dying process still holds, may be ready next time.
        kind = UserError if re.search(_MISSING, str(error)) else Outage
        raise kind(f"JAX cannot start its devices ({first_line(error)}). {_CURE}") from error
    if backend == "cpu" and _requested_platform() not in ("", "cpu"):
        raise UserError(
            f"JAX_PLATFORMS asks for {_requested_platform()}, but JAX finds only the CPU. {_CURE}"
        )


@functools.cache
def warn_of_cpu_fallback() -> None:
    """Warns, once in a process, if JAX runs on the CPU although an accelerator was intended."""
    if jax.default_backend() != "cpu" or _requested_platform() == "cpu":
        return
    if _requested_platform():
        reason = f"JAX_PLATFORMS asks for {_requested_platform()}"
    elif has_accelerator_plugin():
        reason = "its plugin for an accelerator is installed"
    elif os.environ.get("SLURM_GPUS_ON_NODE", "0") != "0":
        reason = "Slurm has given this job GPUs"
    else:
        return
    log.warning("JAX is running on the CPU, although %s. %s", reason, _CURE)


def _requested_platform() -> str:
    return str(jax.config.values["jax_platforms"] or "").partition(",")[0]
