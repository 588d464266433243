"""The program `python -m robust_vit_jax.main`, which is installed as `robust-vit`."""

import sys
from collections.abc import Sequence

from robust_vit_jax.cli.exit_status import run_program
from robust_vit_jax.cli.flags import parse_flags
from robust_vit_jax.cli.modes import run_mode


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the program with these arguments, or with `sys.argv`. Returns its exit status."""
    given = sys.argv[1:] if arguments is None else arguments
    return run_program(lambda: run_mode(parse_flags(given)))


if __name__ == "__main__":
    sys.exit(main())
