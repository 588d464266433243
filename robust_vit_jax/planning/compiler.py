"""Finds and starts XLA's GPU compiler on a machine without a GPU."""

import importlib.util
import multiprocessing
import shlex
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import jaxlib.version
import numpy as np
from jax.experimental import topologies
from jax.sharding import AxisType, Mesh

from robust_vit_jax.errors import UserError
from robust_vit_jax.planning.gpus import Gpu, describe_for_xla
from robust_vit_jax.runtime.accelerator import keep_to_the_cpu
from robust_vit_jax.runtime.cache import cache_folder

T = TypeVar("T")


def compiler_folder() -> Path:
    """Returns the folder in which the compiler is installed.

    It is outside the Python environment, where the plugin would make JAX look for a GPU in every
    run.
    """
    return cache_folder() / f"cuda-{jaxlib.version.__version__}"


def install_command() -> list[str]:
    """Returns the pip command that installs the compiler.

    It installs JAX's CUDA plugin; ptxas and libdevice, with which the plugin compiles; and cuDNN,
    which is needed for its version number.
    """
    plugin = [f"jax-cuda13-{part}=={jaxlib.version.__version__}" for part in ("plugin", "pjrt")]
    nvidia = [f"nvidia-{part}==13.*" for part in ("cuda-nvcc", "nvvm", "cuda-runtime")]
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", str(compiler_folder())]
    return [*pip, *plugin, *nvidia, "nvidia-cudnn-cu13==9.*"]


def has_compiler() -> bool:
    return _in_environment() or (compiler_folder() / "jax_plugins").is_dir()


def call_with_compiler(function: Callable[..., T], *arguments: Any) -> T:
    """Returns `function(*arguments)`, computed in a new process that has the GPU compiler.

    A new process is needed because JAX looks for CUDA only while it is being imported.
    """
    if not has_compiler():
        raise UserError(
            "Planning needs XLA's GPU compiler, which runs on Linux, needs no GPU and takes "
            f"1.6 GB. Install it with: {shlex.join(install_command())}"
        )
    path = sys.path.copy()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), keep_to_the_cpu) as process:
        if not _in_environment():
            sys.path.insert(0, str(compiler_folder()))  # The new process inherits this.
        try:
            call = process.submit(function, *arguments)
        finally:
            sys.path[:] = path
        return call.result()


def compile_only_mesh(gpu: Gpu, count: int) -> Mesh:
    """Returns a mesh of GPUs that programs can be compiled for, but not run on.

    It works only within `call_with_compiler`.
    """
    target, shape = describe_for_xla(gpu), f"1x1x{count}"
    found = topologies.get_topology_desc(gpu.title, "cuda", target_config=target, topology=shape)
    return Mesh(np.array(found.devices), ("data",), axis_types=(AxisType.Auto,))


def _in_environment() -> bool:
    return any(importlib.util.find_spec(f"jax_cuda{major}_plugin") for major in (12, 13))
