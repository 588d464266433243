"""The program `python -m robust_vit_jax.main`, which is installed as `robust-vit`."""

import sys
from collections.abc import Sequence

from robust_vit_jax.cli.audit_flags import parse_audit_flags
from robust_vit_jax.cli.flags import parse_flags
from robust_vit_jax.cli.streams import prepare_streams
from robust_vit_jax.errors import UserError, exit_status
from robust_vit_jax.runtime.console import show


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the program with these arguments, or with `sys.argv`. Returns its exit status."""
    prepare_streams()
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    auditing = arguments[:1] == ["audit"]
    try:
        flags = parse_audit_flags(arguments[1:]) if auditing else parse_flags(arguments)
    except UserError as error:
        show(f"Error: {error}", sys.stderr)
        return exit_status(error)
    # These import JAX, for which --help and --version should not wait.
    from robust_vit_jax.cli.audit import run_audit
    from robust_vit_jax.cli.exit_status import run_program
    from robust_vit_jax.cli.modes import run_mode

    return run_program(lambda: run_audit(flags) if auditing else run_mode(flags))


if __name__ == "__main__":
    sys.exit(main())
