"""Turns the outcome of a run into an exit status and one message."""

import signal
import sys
import traceback
from collections.abc import Callable

import jax

from robust_vit_jax.cli.cluster import leave_cluster
from robust_vit_jax.cli.streams import silence_libraries
from robust_vit_jax.errors import UserError, exit_status
from robust_vit_jax.runtime import signals
from robust_vit_jax.runtime.console import show
from robust_vit_jax.runtime.hosts import is_leader


class Unmet(Exception):
    """A figure is below what was required. Its arguments are the results and the shortfalls."""


def run_program(work: Callable[[], str]) -> int:
    """Prints what `work` returns, or the message of its error. Returns the exit status."""
    silence_libraries()
    before = signal.signal(signal.SIGTERM, signals.stop)
    try:
        result = work()
    except Unmet as unmet:
        for text, stream in zip(unmet.args, (sys.stdout, sys.stderr), strict=True):
            show(text, stream)
        return 3
    except (Exception, KeyboardInterrupt, signals.Terminated) as error:
        status, message = _explain(error)
        show(message, sys.stderr)
        leave_cluster(status)
        return status
    finally:
        signal.signal(signal.SIGTERM, before)
    if result and is_leader():
        show(result, sys.stdout)
    return 0


def _explain(error: BaseException) -> tuple[int, str]:
    """Returns the exit status and the message for an error.

    An unexpected error is raised again, except in a cluster, where the message holds its traceback.
    """
    if isinstance(error, UserError):
        return exit_status(error), f"Error: {error}"
    if isinstance(error, OSError):
        return 1, f"Error: {str(error).rstrip('.')}. Check the storage, then run the same command."
    if not isinstance(error, Exception):
        number = signal.SIGINT if isinstance(error, KeyboardInterrupt) else signal.SIGTERM
        return 128 + number, "Interrupted. The same command resumes from what was last saved."
    if not jax.distributed.is_initialized():
        raise error
    return 1, (
        f"{traceback.format_exc()}Error: This process or another in the cluster has failed. The "
        "same command on every host resumes from what was last saved."
    )
