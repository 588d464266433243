"""Small files, read and written whole."""

import contextlib
import fcntl
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from robust_vit_jax.errors import UserError


def read_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    if not path.is_file():
        return {}
    try:
        return {**json.loads(path.read_bytes())}
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is not a JSON object ({error}). Restore it.") from error


def to_json(value: Mapping[str, Any]) -> str:
    return json.dumps(value, indent=2) + "\n"


def write_whole(path: Path, contents: str | bytes) -> None:
    """Whole or not at all."""
    partial = path.with_name(f".{path.name}.partial")
    partial.write_bytes(contents.encode() if isinstance(contents, str) else contents)
    partial.replace(path)


@contextlib.contextmanager
def staging_folder(parent: Path, names: Iterable[str]) -> Iterator[Path]:
    """A temporary folder in `parent`, for files of those names that are to appear there whole.

    It first removes any such folder that a killed program has left.
    """
    ours = {name.partition("/")[0] for name in names}
    for folder in parent.glob(".partial" + "?" * 8):
        with _held(folder) as abandoned:
            if abandoned and folder.is_dir() and ours.issuperset(os.listdir(folder)):
                shutil.rmtree(folder, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=".partial", dir=parent) as name, _held(Path(name)):
        yield Path(name)


@contextlib.contextmanager
def _held(folder: Path) -> Iterator[bool]:
    """Whether this process got the folder's lock, which ends with its holder."""
    with contextlib.ExitStack() as stack:
        try:
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            got = True
        except OSError:
            got = False
        yield got


def cache_folder() -> Path:
    """For files that save time and are safe to delete."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "robust_vit_jax"


def as_workdir(
    path: str | os.PathLike[str], allowed: str = "a folder on this machine", writable: bool = True
) -> Path:
    if "://" in os.fspath(path):
        raise UserError(f"The work directory {path} is not local. Give {allowed}.")
    workdir = Path(path).expanduser()
    nearest = next(
        folder for folder in (workdir, *workdir.absolute().parents) if os.path.lexists(folder)
    )
    if not nearest.is_dir():
        raise UserError(
            f"{nearest} is a file or a broken link. Choose a folder as the work directory."
        )
    if writable and not os.access(nearest, os.W_OK | os.X_OK):
        raise UserError(f"{nearest} is not writable. Choose another work directory.")
    return workdir
