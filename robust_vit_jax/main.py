"""The program: `python -m robust_vit_jax.main`, installed as `robust-vit`."""

import logging
import sys
from collections.abc import Sequence

from robust_vit_jax.config import resolve
from robust_vit_jax.config_files import default_workdir, load_config
from robust_vit_jax.errors import UserError
from robust_vit_jax.evaluation.report import accuracy_table, describe_checkpoint
from robust_vit_jax.exporting.run import export_run
from robust_vit_jax.files import as_workdir
from robust_vit_jax.flags import Flags, parse_flags
from robust_vit_jax.runtime import split_cpu
from robust_vit_jax.training import run
from robust_vit_jax.training.workdir import saved_config


def main(arguments: Sequence[str] | None = None) -> int:
    # Orbax and TFDS narrate their internals through this logger.
    logging.getLogger("absl").setLevel(logging.ERROR)
    try:
        print(_run(parse_flags(sys.argv[1:] if arguments is None else arguments)))
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    except OSError as error:
        print(f"Error: {error}. Check the disk, then run the same command.", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted. The same command resumes from what was last saved.", file=sys.stderr)
        return 130
    return 0


def _run(flags: Flags) -> str:
    if flags.config:
        base = load_config(flags.config)
        workdir = as_workdir(flags.workdir or default_workdir(flags.config))
    elif flags.workdir and (saved := saved_config(as_workdir(flags.workdir))):
        base, workdir = saved, as_workdir(flags.workdir)
    else:
        raise UserError(
            "There is no config to run. Give --config=configs/quickstart.py, or the --workdir of "
            "an earlier run."
        )
    config = resolve(base, flags.overrides)
    if flags.mode == "export":
        return f"Export: {export_run(config, workdir, workdir / 'export')}"
    split_cpu(config.batch_size)
    if flags.mode == "check":
        return run.check(config, workdir)
    report = (run.train if flags.mode == "train" else run.evaluate_run)(config, workdir)
    return (
        f"\nAccuracy (%) on {report['examples']:,} test images\n\n{accuracy_table(report)}\n\n"
        f"Checkpoint: {describe_checkpoint(report['checkpoint'])}\n"
        f"Report: {workdir / 'report.md'}"
    )


if __name__ == "__main__":
    sys.exit(main())
