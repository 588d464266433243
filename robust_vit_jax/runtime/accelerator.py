"""Keeps JAX on the intended platform. On the CPU, a run would be hundreds of times slower."""

import glob
import importlib.util
import os
import re
from pathlib import Path
from typing import Any

import jax

from robust_vit_jax.errors import Outage, UserError, first_line

# JAX says this of a plugin that is absent or failed to load, and of a machine without the device.
_MISSING = r"not in the list of known backends|libtpu\.so|No \w+ device found|No visible GPU"
_CURE = (
    'Check the driver, and that JAX and its plugin match: pip install "jax[cuda13]" or "jax[tpu]". '
    "To use the CPU on purpose, start with JAX_PLATFORMS=cpu."
)
# These are the device files that each plugin uses: NVIDIA's, WSL's and AMD's, and then a TPU's.
_DEVICE_FILES = {
    "jax_plugins": ("/dev/nvidia[0-9]*", "/dev/nvidiactl", "/dev/dxg", "/dev/kfd"),
    "libtpu": ("/dev/accel[0-9]*", "/dev/vfio/[0-9]*"),
}
_PCI_DEVICES = Path("/sys/bus/pci/devices")


def has_accelerator_plugin() -> bool:
    """Returns whether JAX's plugin for GPUs or TPUs is installed."""
    return any(importlib.util.find_spec(plugin) for plugin in _DEVICE_FILES)


def keep_to_the_cpu() -> None:
    """Leaves the accelerator to another process. It has no effect once JAX has started."""
    jax.config.update("jax_platforms", "cpu")


def share_gpu_memory() -> None:
    """Makes JAX take a GPU's memory as it needs it, not 75% at once, unless it has started."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def device_beside(gpu: int | None) -> Any:
    """Returns JAX's device for a model outside it, on the GPU of that index or on none."""
    platforms = str(jax.config.values["jax_platforms"] or "")
    if gpu is None or platforms == "cpu":
        has_cpu = not platforms or "cpu" in platforms.split(",")
        return jax.local_devices(backend="cpu" if has_cpu else None)[0]
    for device in jax.local_devices():
        if device.platform == "gpu" and device.local_hardware_id == gpu:
            return device
    raise UserError(
        f"The PyTorch module is on GPU {gpu}, which JAX does not have. The attacks' own arithmetic "
        'runs in JAX, and on the CPU it would take most of the time. pip install "jax[cuda13]", or '
        '"jax[cuda12]" beside a PyTorch for CUDA 12. To use the CPU, start with JAX_PLATFORMS=cpu.'
    )


def require_accelerator() -> None:
    """Starts JAX, and raises a UserError if it gets only the CPU where an accelerator is intended.

    JAX itself goes on with the CPU if a plugin fails to load, or the machine shows no GPU.
    """
    try:
        backend = jax.default_backend()
    except AssertionError:  # JAX has skipped every platform on the list.
        backend = "cpu"
    except RuntimeError as error:
        # A slow peer, or a device that a dying process still holds, may be ready next time.
        kind = UserError if re.search(_MISSING, str(error)) else Outage
        raise kind(f"JAX cannot start its devices ({first_line(error)}). {_CURE}") from error
    if backend == "cpu" and (reason := _why_an_accelerator_is_expected()):
        raise UserError(f"JAX finds only the CPU, although {reason}. {_CURE}")


def _why_an_accelerator_is_expected() -> str | None:
    """A plugin alone is no reason, since planning uses it on a machine without a GPU."""
    if requested := str(jax.config.values["jax_platforms"] or "").partition(",")[0]:
        return None if requested == "cpu" else f"JAX_PLATFORMS asks for {requested}"
    if os.environ.get("SLURM_GPUS_ON_NODE", "0") != "0":
        return "Slurm has given this job GPUs"
    if importlib.util.find_spec("libtpu") and _has_device_file("libtpu"):
        return "this machine has a TPU and JAX's plugin for it"
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if not importlib.util.find_spec("jax_plugins") or listed in ("", "-1"):  # Those hide all GPUs.
        return None
    if _has_device_file("jax_plugins") or _has_nvidia_card():
        return "this machine has a GPU and JAX's plugin for it"
    return "CUDA_VISIBLE_DEVICES names a GPU" if listed else None


def _has_device_file(plugin: str) -> bool:
    return any(glob.glob(pattern) for pattern in _DEVICE_FILES[plugin])


def _has_nvidia_card() -> bool:
    """Finds a GPU even if its driver has failed to load, which leaves it without a device file."""
    return any(
        file.read_text().strip() == "0x10de" and file.with_name("class").read_text()[:4] == "0x03"
        for file in _PCI_DEVICES.glob("*/vendor")
    )
