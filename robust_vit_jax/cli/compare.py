"""Parses the command line of `robust-vit-compare`."""

import os
from collections.abc import Sequence
from pathlib import Path

from robust_vit_jax.cli.flags import FlagParser
from robust_vit_jax.errors import UserError
from robust_vit_jax.storage.buckets import in_bucket
from robust_vit_jax.storage.files import as_workdir
from robust_vit_jax.text import printable


def parse_arguments(arguments: Sequence[str]) -> tuple[list[tuple[str, str]], Path]:
    """Returns each run's name (possibly empty) and work directory, and the output folder."""
    parser = FlagParser(
        prog="robust-vit-compare",
        usage="%(prog)s [NAME=]WORKDIR ... --out=FOLDER",
        description="Writes the table of several runs, audits or calls of rv.evaluate, with each\n"
        "row's difference from the first, and figures of their curves. Runs that\n"
        "differ only in their seed make one row.",
    )
    parser.add_argument(
        "runs",
        nargs="+",
        metavar="[NAME=]WORKDIR",
        help="a folder or gs://BUCKET/FOLDER; without NAME, its config or model names its row",
    )
    parser.add_argument(
        "--out",
        required=True,
        metavar="FOLDER",
        help="the folder for table.md, table.csv, table.tex and the figures",
    )
    parsed = parser.parse_intermixed_args(arguments)
    if not parsed.out:
        raise UserError("--out has no value. Write --out=FOLDER.")
    try:
        out = as_workdir(parsed.out)
    except UserError as error:
        raise UserError(
            f"--out={parsed.out} is not a writable folder on this machine. Choose another."
        ) from error
    return [_name_and_path(argument) for argument in parsed.runs], out


def _name_and_path(argument: str) -> tuple[str, str]:
    """Splits [NAME=]WORKDIR into its name and its path.

    Either may contain an equals sign, as in lr=0.1, so the path is the longest one that exists.
    """
    for start in (0, *(index + 1 for index, char in enumerate(argument) if char == "=")):
        name, path = argument[:start].removesuffix("="), argument[start:]
        if in_bucket(path) or os.path.isdir(os.path.expanduser(path)):
            return printable(name).strip(), path
    raise UserError(
        f"{argument!r} names no folder. Give each run as WORKDIR or NAME=WORKDIR, where WORKDIR "
        "is a folder on this machine or gs://BUCKET/FOLDER."
    )
