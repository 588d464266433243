"""Measures the memory that programs need and devices have, and explains out-of-memory errors."""

import contextlib
import ctypes
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import jax
from jax.sharding import Mesh

from robust_vit_jax.errors import UserError, first_line
from robust_vit_jax.runtime.devices import platform_of

GIB = 2**30
_OUT_OF_MEMORY = re.compile(r"out.of.memory|ALLOC_FAILED|RESOURCE_EXHAUSTED.*(alloc|memory)", re.I)


def needed_bytes(program: jax.stages.Compiled) -> int:
    """Returns a program's memory per device, with arguments and results, or 0 if it is unknown."""
    if (use := program.memory_analysis()) is None:
        return 0
    in_and_out = use.argument_size_in_bytes + use.output_size_in_bytes - use.alias_size_in_bytes
    return int(in_and_out + use.temp_size_in_bytes)


def free_bytes(mesh: Mesh) -> int | None:
    """Returns the free memory of this process's fullest accelerator, or None on a CPU."""
    stats = [device.memory_stats() or {} for device in mesh.local_devices]
    left = [s["bytes_limit"] - s["bytes_in_use"] for s in stats if s.get("bytes_limit")]
    return min(left, default=None)


def check_fits(program: jax.stages.Compiled, mesh: Mesh) -> None:
    """Raises a MemoryError if a program cannot fit, before Linux kills the process silently."""
    devices = mesh.local_devices
    if platform_of(mesh) == "cpu":
        needed, limit = needed_bytes(program) * len(devices), _host_bytes()
    else:
        needed, limit = needed_bytes(program), (devices[0].memory_stats() or {}).get("bytes_limit")
    if limit and needed > limit:
        raise MemoryError(f"it needs {needed / GIB:,.1f} GiB, and may use {limit / GIB:,.1f} GiB")


class OutOfMemory(UserError):
    """The error for running out of memory. Its message names the settings that help."""


@contextlib.contextmanager
def explain_out_of_memory(task: str, cure: str) -> Iterator[None]:
    """Raises OutOfMemory in place of any error that a lack of memory has caused."""
    try:
        yield
    except OutOfMemory:
        raise
    except Exception as error:
        if not (cause := _out_of_memory_cause(error)):
            raise
        reason = first_line(cause)[:200]
        raise OutOfMemory(f"There is not enough memory to {task} ({reason}). {cure}") from error


def _out_of_memory_cause(error: BaseException | None) -> BaseException | None:
    """Returns the out-of-memory error in an exception's chain of causes, if there is one."""
    while error is not None:
        # XLA raises one class for all its errors, and JAX turns some of them into a ValueError.
        from_xla = isinstance(error, jax.errors.JaxRuntimeError) or type(error) is ValueError
        if isinstance(error, MemoryError) or (from_xla and _OUT_OF_MEMORY.search(str(error))):
            return error
        error = error.__cause__
    return None


def _host_bytes() -> int | None:
    """Returns the machine's or container's memory plus swap on Linux, and None elsewhere."""
    machine, container = Path("/proc/meminfo"), Path("/sys/fs/cgroup/memory.max")
    if not machine.exists():
        return None
    sizes = {k: 1024 * int(v) for k, v in re.findall(r"(\w+): +(\d+) kB", machine.read_text())}
    limits = re.findall(r"\d+", container.read_text()) if container.exists() else []
    return min([sizes["MemTotal"], *map(int, limits)]) + sizes.get("SwapTotal", 0)


def release_freed_memory() -> None:
    """Makes glibc return the memory that the compiler has freed, often hundreds of MiB."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
