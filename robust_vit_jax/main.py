"""The program: `python -m robust_vit_jax.main`, installed as `robust-vit`."""

import logging
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from typing import Any

import jax

from robust_vit_jax import interruption
from robust_vit_jax.cluster import join_cluster, leave_cluster
from robust_vit_jax.config import configured_network, resolve
from robust_vit_jax.config_files import default_workdir, load_config
from robust_vit_jax.console import prepare_streams, show
from robust_vit_jax.errors import InUse, UserError
from robust_vit_jax.evaluation.report import accuracy_table, describe_checkpoint
from robust_vit_jax.exporting.run import export_run
from robust_vit_jax.flags import Flags, parse_flags
from robust_vit_jax.hosts import is_leader
from robust_vit_jax.memory import explained_shortage
from robust_vit_jax.planning.gpus import GPUS
from robust_vit_jax.planning.plan import plan_run
from robust_vit_jax.runtime import split_cpu
from robust_vit_jax.storage import open_workdir
from robust_vit_jax.training import run
from robust_vit_jax.training.workdir import saved_config

_TRY_AGAIN_LATER = 75  # EX_TEMPFAIL


def main(arguments: Sequence[str] | None = None) -> int:
    prepare_streams()
    # Orbax and TFDS narrate their internals through these loggers, also of errors that they raise.
    for name in ("absl", "asyncio"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    if sys.unraisablehook is sys.__unraisablehook__:
        sys.unraisablehook = _unless_abandoned_read
    before = signal.signal(signal.SIGTERM, interruption.stop)
    try:
        result = _run(parse_flags(sys.argv[1:] if arguments is None else arguments))
    except (Exception, KeyboardInterrupt, interruption.Terminated) as error:
        status, message = _explain(error)
        show(message, sys.stderr)
        leave_cluster(status)
        return status
    finally:
        signal.signal(signal.SIGTERM, before)
    if is_leader():
        show(result, sys.stdout)
    return 0


def _explain(error: BaseException) -> tuple[int, str]:
    """The exit status and the message. What nobody foresaw is raised again."""
    if isinstance(error, UserError):
        return _TRY_AGAIN_LATER if isinstance(error, InUse) else 2, f"Error: {error}"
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


def _unless_abandoned_read(unraisable: Any) -> None:
    """When one array of a checkpoint fails to load, Orbax leaves the other reads to fail later."""
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)


def _run(flags: Flags) -> str:
    base, workdir = None, flags.workdir
    if flags.config:
        base, workdir = load_config(flags.config), workdir or str(default_workdir(flags.config))
    elif workdir:
        with open_workdir(workdir) as folder:
            base = saved_config(folder)
    if base is None or workdir is None:
        raise UserError(
            "There is no config to run. Give --config=configs/quickstart.py, or the --workdir of "
            "an earlier run."
        )
    if flags.target:
        return plan_run(base, flags.overrides, workdir, GPUS[flags.target], flags.devices or 1)
    config = resolve(base, flags.overrides)
    if flags.cluster == "none" and flags.mode != "export":
        split_cpu(config.batch_size // config.accumulation, configured_network(config))
    join_cluster(flags.cluster, flags.processes, flags.process)
    if flags.mode == "export":
        cure = "No key makes the weights smaller: export on a machine with more memory."
        with open_workdir(workdir) as folder, explained_shortage("export", cure):
            export_run(config, folder)
        return f"Export: {folder}/export"
    if flags.mode == "check":
        return run.check(config, workdir)
    report = (run.train if flags.mode == "train" else run.evaluate_run)(config, workdir)
    return (
        f"\nAccuracy (%) on {report['examples']:,} test images\n\n{accuracy_table(report)}\n\n"
        f"Checkpoint: {describe_checkpoint(report['checkpoint'])}\n"
        f"Report: {os.path.join(workdir, 'report.md')}"
    )


if __name__ == "__main__":
    sys.exit(main())
