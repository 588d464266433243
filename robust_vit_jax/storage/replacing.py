"""Replaces files without losing any: the earlier ones move to a numbered place."""

import contextlib
import fcntl
import filecmp
import itertools
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from etils import epath

from robust_vit_jax.runtime.console import log
from robust_vit_jax.storage.buckets import bucket_files, in_bucket


@contextlib.contextmanager
def replacing_files(
    folder: Path,
    endings: Mapping[str, str],
    prefix: str,
    main: str = "",
    after_moving: Callable[[str], None] = lambda place: None,
) -> Iterator[Path]:
    """Gives a staging folder to write into. Its files then replace those in `folder`, in order.

    Args:
        folder: where the files belong.
        endings: the name of each file that may be written, with its ending for `set_aside`.
        prefix: see `set_aside`. An earlier file is set aside if the new one differs from it.
        main: the file that the others belong to. If it changes, they are all set aside.
        after_moving: is called with what `set_aside` returns, if it moved anything.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with staging_folder(folder, endings) as new:
        yield new
        same, _, _ = filecmp.cmpfiles(new, folder, endings, shallow=False)
        whole = bool(main) and main not in same
        changed = [
            name for name in endings if whole or (name not in same and (new / name).exists())
        ]
        if earlier := [name for name in changed if os.path.lexists(folder / name)]:
            after_moving(set_aside({folder / name: endings[name] for name in earlier}, prefix))
        for name in changed:
            if (new / name).exists():
                _move(new / name, str(folder / name))


def set_aside(endings: Mapping[Any, str], prefix: str) -> str:
    """Moves each path to prefix + N + its ending, for the first unused N. Returns prefix + N."""
    parent, start = os.path.split(prefix)
    entries = epath.Path(parent).iterdir() if epath.Path(parent).is_dir() else ()
    used = {
        e.name.removeprefix(start).partition(".")[0] for e in entries if e.name.startswith(start)
    }
    place = next(f"{prefix}{n}" for n in itertools.count(1) if str(n) not in used)
    for path, ending in endings.items():
        _move(path, place + ending)
    log.info("Moved the earlier %s to %s.", ", ".join(path.name for path in endings), place)
    return place


def _move(path: os.PathLike[str], target: str) -> None:
    if in_bucket(path):
        bucket_files().mv(os.fspath(path), target, recursive=True)
    else:
        Path(target).parent.mkdir(parents=True, exist_ok=True)
        os.replace(path, target)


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
