"""Starts JAX, and connects the processes that run one command on several hosts."""

import importlib.util
import logging
import os
import re
import threading
from pathlib import Path
from typing import Any

import jax

from robust_vit_jax.errors import UserError, first_line
from robust_vit_jax.runtime.accelerator import require_accelerator
from robust_vit_jax.runtime.console import log
from robust_vit_jax.runtime.hosts import gather, is_leader, on_each

_LOOPBACK = ("localhost", "127.0.0.1", "[::1]")
_START_SECONDS = 900  # Nodes that an autoscaler adds can start minutes apart.
_EXIT_SECONDS = 10  # A process that has failed waits this long for the others to fail too.


def start_jax(cluster: str, processes: int | None, process: int | None) -> None:
    """Starts JAX, alone or in the cluster that `--cluster`, `--processes` and `--process` describe.

    `cluster` is `none`, `auto` or HOST:PORT. Only `auto` looks for a cloud or a scheduler.
    """
    if cluster not in ("none", "auto"):
        _connect(_given_options(cluster, processes, process))
    elif (processes, process) != (None, None):
        raise UserError("--processes and --process go with --cluster=HOST:PORT. Add that flag.")
    elif cluster == "auto":
        _connect(_scheduler_options())
    require_accelerator()
    if not is_leader():
        log.setLevel(logging.ERROR)
    gather(None)  # The first exchange has a short timeout, so make it while all are in step.
    if cluster == "auto" and jax.default_backend() == "gpu":
        on_each(_check_no_gpu_is_idle)


def _connect(options: dict[str, Any]) -> None:
    # JAX's preemption service would swallow SIGTERM even while no code is checking for it.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(**options, initialization_timeout=_START_SECONDS)
    except ValueError as error:
        raise UserError(
            f"Found no cluster ({first_line(error)}). Outside Cloud TPU, GKE, Slurm and Open MPI, "
            "give --cluster=HOST:PORT --processes=N --process=I."
        ) from error


def _given_options(cluster: str, processes: int | None, process: int | None) -> dict[str, Any]:
    """Returns the arguments of `jax.distributed.initialize` for --cluster=HOST:PORT."""
    if not (address := re.fullmatch(r"(.+):\d{1,5}", cluster)):
        raise UserError(f"--cluster is {cluster!r}, but must be none, auto or HOST:PORT.")
    if processes is None or process is None or not 0 <= process < processes:
        raise UserError(
            "--cluster=HOST:PORT needs --processes=N and --process=I, with I from 0 to N − 1. "
            "Process 0 runs on HOST."
        )
    return {
        "coordinator_address": cluster,
        "num_processes": processes,
        "process_id": process,
        "coordinator_bind_address": cluster if address[1] in _LOOPBACK else None,
        "cluster_detection_method": "deactivate",
    }


def _scheduler_options() -> dict[str, Any]:
    """Returns the arguments of `jax.distributed.initialize` for --cluster=auto.

    Under Slurm and Open MPI, JAX gives each process the one GPU with its number on the host. That
    is wrong for a process that is alone on its host, or whose GPUs have been chosen for it.
    """
    options: dict[str, Any] = {}
    if "OMPI_COMM_WORLD_SIZE" in os.environ and "OMPI_MCA_orte_hnp_uri" not in os.environ:
        if importlib.util.find_spec("mpi4py") is None:
            raise UserError("Under Open MPI 5, JAX needs mpi4py. Run pip install mpi4py.")
        options["cluster_detection_method"] = "mpi4py"
    share = int(os.environ.get("SLURM_GPUS_PER_TASK", "1").rpartition(":")[2])
    bound = 0 < len(_visible_gpus()) <= share
    if (bound or _processes_on_this_host() == 1) and not os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        options["local_device_ids"] = []  # JAX then takes every GPU that the process can see.
    return options


def _processes_on_this_host() -> int | None:
    """Returns the number of processes that Open MPI or Slurm has started here, if either has."""
    if count := os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE"):
        return int(count)
    # Slurm writes 2(x3),1 for three nodes with two tasks and a fourth node with one.
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(tasks) for tasks, nodes in groups for _ in range(int(nodes or 1))]
    return counts[int(os.environ.get("SLURM_NODEID", 0))] if counts else None


def _visible_gpus() -> list[str]:
    """Returns a name for each NVIDIA GPU that this process may use, without starting CUDA."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in listed.split(",") if name]
    return [file.name for file in Path("/dev").glob("nvidia[0-9]*")]


def _check_no_gpu_is_idle() -> None:
    processes = _processes_on_this_host() or 1
    used, visible = processes * jax.local_device_count(), len(_visible_gpus())
    # A process that is alone has taken every GPU that it can open.
    if processes > 1 and used < visible and not os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        raise UserError(
            f"The run would use only {used} of a host's {visible} GPUs. Start one process for each "
            "GPU or one for each host, or name the GPUs to use in CUDA_VISIBLE_DEVICES."
        )


def leave_cluster(status: int) -> None:
    """Makes sure that this process exits with `status`, even if no other process exits.

    At exit, JAX waits for all the other processes, and aborts if they do not arrive.
    """
    if jax.distributed.is_initialized():
        timer = threading.Timer(_EXIT_SECONDS, os._exit, [status])
        timer.daemon = True
        timer.start()
