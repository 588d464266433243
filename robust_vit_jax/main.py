"""The program `python -m robust_vit_jax.main`, which is installed as `robust-vit`."""

import sys
from collections.abc import Sequence

from robust_vit_jax.cli.flags import parse_flags
from robust_vit_jax.cli.short_flags import SHORT, parse_short_flags
from robust_vit_jax.cli.streams import prepare_streams
from robust_vit_jax.errors import UserError, exit_status
from robust_vit_jax.runtime.console import show


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the program with these arguments, or with `sys.argv`. Returns its exit status."""
    prepare_streams()
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    command = arguments.pop(0) if arguments and arguments[0] in SHORT else ""
    try:
        flags = parse_short_flags(command, arguments) if command else parse_flags(arguments)
    except UserError as error:
        show(f"Error: {error}", sys.stderr)
        return exit_status(error)
    # These import JAX, for which --help and --version should not wait.
    from robust_vit_jax.cli.audit import run_audit
    from robust_vit_jax.cli.exit_status import run_program
    from robust_vit_jax.cli.harden import run_harden
    from robust_vit_jax.cli.modes import run_mode

    run = {"audit": run_audit, "harden": run_harden, "": run_mode}[command]
    return run_program(lambda: run(flags))


if __name__ == "__main__":
    sys.exit(main())
