"""Connects the processes that run one command on several hosts."""

import logging
import os
import re
import threading
from typing import Any

import jax

from robust_vit_jax.errors import UserError, first_line
from robust_vit_jax.runtime.console import log
from robust_vit_jax.runtime.hosts import gather, is_leader

_LOOPBACK = ("localhost", "127.0.0.1", "[::1]")
_START_SECONDS = 900  # Nodes that an autoscaler adds can start minutes apart.
_EXIT_SECONDS = 10  # A process that has failed waits this long for the others to fail too.


def join_cluster(cluster: str, processes: int | None, process: int | None) -> None:
    """Connects this process to the others, as `--cluster`, `--processes` and `--process` say.

    `cluster` is `none`, `auto` or HOST:PORT. Only `auto` looks for a cloud or a scheduler.
    """
    if cluster in ("none", "auto"):
        if (processes, process) != (None, None):
            raise UserError("--processes and --process go with --cluster=HOST:PORT. Add that flag.")
        if cluster == "none":
            return
        options: dict[str, Any] = {}
    elif not (address := re.fullmatch(r"(.+):\d{1,5}", cluster)):
        raise UserError(f"--cluster is {cluster!r}, but must be none, auto or HOST:PORT.")
    elif processes is None or process is None or not 0 <= process < processes:
        raise UserError(
            "--cluster=HOST:PORT needs --processes=N and --process=I, with I from 0 to N − 1. "
            "Process 0 runs on HOST."
        )
    else:
        options = {
            "coordinator_address": cluster,
            "num_processes": processes,
            "process_id": process,
            "coordinator_bind_address": cluster if address[1] in _LOOPBACK else None,
            "cluster_detection_method": "deactivate",
        }
    # JAX's preemption service would swallow SIGTERM even while no code is checking for it.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(**options, initialization_timeout=_START_SECONDS)
    except ValueError as error:
        raise UserError(
            f"Found no cluster ({first_line(error)}). Outside Cloud TPU, GKE, Slurm and Open MPI, "
            "give --cluster=HOST:PORT --processes=N --process=I."
        ) from error
    if not is_leader():
        log.setLevel(logging.ERROR)
    gather(None)  # The first exchange has a short timeout, so make it while all are in step.


def leave_cluster(status: int) -> None:
    """Makes sure that this process exits with `status`, even if no other process exits.

    At exit, JAX waits for all the other processes, and aborts if they do not arrive.
    """
    if jax.distributed.is_initialized():
        timer = threading.Timer(_EXIT_SECONDS, os._exit, [status])
        timer.daemon = True
        timer.start()
