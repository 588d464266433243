"""How much memory a program needs, how much a device has, and how to know that it ran out."""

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
    """On each device, arguments and results included. 0 if the compiler does not say."""
    if (found := program.memory_analysis()) is None:
        return 0
    ends = found.argument_size_in_bytes + found.output_size_in_bytes - found.alias_size_in_bytes
    return int(ends + found.temp_size_in_bytes)


def free_bytes(mesh: Mesh) -> int | None:
    """What is left on the fullest of this process's accelerators; None on a CPU."""
    stats = [device.memory_stats() or {} for device in mesh.local_devices]
    left = [s["bytes_limit"] - s["bytes_in_use"] for s in stats if s.get("bytes_limit")]
    return min(left, default=None)


def check_fits(program: jax.stages.Compiled, mesh: Mesh) -> None:
    """Raises a MemoryError beforehand, where Linux would kill the process without a word."""
    devices = mesh.local_devices
    if platform_of(mesh) == "cpu":
        needed, there = needed_bytes(program) * len(devices), _host_bytes()
    else:
        needed, there = needed_bytes(program), (devices[0].memory_stats() or {}).get("bytes_limit")
    if there and needed > there:
        raise MemoryError(f"it needs {needed / GIB:,.1f} GiB, and may use {there / GIB:,.1f}")


class OutOfMemory(UserError):
    """Its message names the settings that help."""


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
    while error is not None:
        # XLA has one class for all errors, but for some that JAX turns into a ValueError.
        from_xla = isinstance(error, jax.errors.JaxRuntimeError) or type(error) is ValueError
        if isinstance(error, MemoryError) or (from_xla and _OUT_OF_MEMORY.search(str(error))):
            return error
        error = error.__cause__
    return None


def _host_bytes() -> int | None:
    """Linux's memory, or a container's share of it, and its swap."""
    machine, container = Path("/proc/meminfo"), Path("/sys/fs/cgroup/memory.max")
    if not machine.exists():
        return None
    sizes = {k: 1024 * int(v) for k, v in re.findall(r"(\w+): +(\d+) kB", machine.read_text())}
    limits = re.findall(r"\d+", container.read_text()) if container.exists() else []
    return min([sizes["MemTotal"], *map(int, limits)]) + sizes.get("SwapTotal", 0)


def release_freed_memory() -> None:
    """glibc keeps what the compiler has freed, hundreds of MiB, unless it is told not to."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
