"""Runs a user's Python files: a config, and the functions that keys name as `FILE.py:NAME`.

Only `load_functions` runs what a key names. Never give it a value from a stored config.
"""

import contextlib
import os
import re
import runpy
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from robust_vit_jax.errors import UserError, failure, first_line, unknown
from robust_vit_jax.text import printable


class Reference(NamedTuple):
    """A function in a Python file. A relative path starts from the current directory."""

    file: str
    name: str

    def __str__(self) -> str:
        return f"{self.file}:{self.name}"

    @property
    def path(self) -> Path:
        return Path(self.file).expanduser().absolute()


def as_reference(text: str) -> Reference | None:
    """Parses `FILE.py:NAME` without opening the file. It returns None for any other text."""
    if not (match := re.fullmatch(r"(.+\.py)(?::([\w.-]*))?", text.strip(), re.DOTALL)):
        return None
    if not (match[2] or "").isidentifier():
        raise UserError(f"{text!r} names no function. Write {printable(match[1])}:NAME.")
    return Reference(match[1], match[2])


def load_functions(references: Iterable[Reference]) -> dict[Reference, Callable[..., Any]]:
    """Returns the function of each reference. It runs each file once."""
    files: dict[Path, dict[str, Any]] = {}
    functions = {}
    for reference in references:
        file, shown = reference.path, printable(reference.file)
        if not os.path.isfile(file):
            raise UserError(
                f"There is no file {shown} to take {reference.name} from. Give its whole path, or "
                f"its path from {Path.cwd()}."
            )
        if file not in files:
            with running(reference):
                files[file] = runpy.run_path(str(file))
        if reference.name not in (names := files[file]):
            known = [name for name, value in names.items() if callable(value) and name[0] != "_"]
            raise UserError(f"{shown}: {unknown('function', reference.name, known or ['none'])}")
        if not callable(function := names[reference.name]):
            raise UserError(
                f"{shown}:{reference.name} is of type {type(function).__name__}. Name a function."
            )
        functions[reference] = function
    return functions


@contextlib.contextmanager
def explain_errors_in(file: Path, name: str, cure: str) -> Iterator[None]:
    """Turns an error in a user's file into one message, which has the number of the line."""
    try:
        yield
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(file)]
        cause = f"{name}{lines[-1] if lines else ''}: {type(error).__name__}: {first_line(error)}"
        raise failure(cause, error, cure) from error


@contextlib.contextmanager
def running(reference: Reference) -> Iterator[None]:
    """Explains errors in a file's code, which may import the modules beside it.

    Those never hide an installed package.
    """
    file = reference.path
    sys.path.append(str(file.parent))
    try:
        with explain_errors_in(file, printable(reference.file), "Correct that file."):
            yield
    finally:
        sys.path.remove(str(file.parent))
