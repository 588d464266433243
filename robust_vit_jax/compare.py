"""The program `python -m robust_vit_jax.compare`, installed as `robust-vit-compare`."""

import signal
import sys
from collections.abc import Sequence

from robust_vit_jax.comparison.arguments import parse_arguments
from robust_vit_jax.comparison.comparable import check_comparable
from robust_vit_jax.comparison.formats import markdown_table
from robust_vit_jax.comparison.outputs import write_outputs
from robust_vit_jax.comparison.rows import make_rows
from robust_vit_jax.comparison.runs import read_run
from robust_vit_jax.comparison.table import make_table
from robust_vit_jax.console import log, prepare_streams, show
from robust_vit_jax.errors import UserError


def main(arguments: Sequence[str] | None = None) -> int:
    prepare_streams()
    try:
        given, out = parse_arguments(sys.argv[1:] if arguments is None else arguments)
        runs = [read_run(path, name) for name, path in given]
        check_comparable(runs)
        rows = make_rows(runs)
        table = make_table(rows)
        write_outputs(table, rows, out)
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    except OSError as error:
        print(f"Error: {str(error).rstrip('.')}. Check the storage.", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    show(markdown_table(table), sys.stdout)
    for note in table.notes:
        log.warning("%s", note)
    log.info("The tables and the figure are in %s.", out)
    return 0


if __name__ == "__main__":
    sys.exit(main())
