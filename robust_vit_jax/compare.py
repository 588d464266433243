"""The program `python -m robust_vit_jax.compare`, installed as `robust-vit-compare`."""

import signal
import sys
from collections.abc import Sequence

from robust_vit_jax.cli.compare import parse_arguments
from robust_vit_jax.cli.streams import prepare_streams
from robust_vit_jax.errors import UserError, exit_status
from robust_vit_jax.runtime.console import log, show, warn


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the program with these arguments, or with `sys.argv`. Returns its exit status."""
    prepare_streams()
    try:
        given, out = parse_arguments(sys.argv[1:] if arguments is None else arguments)
        # These import JAX, for which --help and --version should not wait.
        from robust_vit_jax.comparison.comparable import check_comparable
        from robust_vit_jax.comparison.render import markdown_table, write_outputs
        from robust_vit_jax.comparison.rows import make_rows
        from robust_vit_jax.comparison.runs import read_run
        from robust_vit_jax.comparison.table import make_table

        runs = [read_run(path, name) for name, path in given]
        check_comparable(runs)
        rows = make_rows(runs)
        table = make_table(rows)
        write_outputs(table, rows, out)
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        return exit_status(error)
    except OSError as error:
        print(f"Error: {str(error).rstrip('.')}. Check the storage.", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    show(markdown_table(table), sys.stdout)
    warn(table.notes)
    log.info("The tables and any figures are in %s.", out)
    return 0


if __name__ == "__main__":
    sys.exit(main())
