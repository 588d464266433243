"""Replaces files without losing any, by moving the earlier ones to a numbered path."""

import contextlib
import filecmp
import itertools
import os
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from etils import epath

from robust_vit_jax.runtime.console import log
from robust_vit_jax.storage.buckets import bucket_files, in_bucket
from robust_vit_jax.storage.locks import disk_lock

_STAGING_LOCK = ".partial.lock"
_LARGE_BYTES = 2**24


@contextlib.contextmanager
def replacing_files(
    folder: Path,
    endings: Mapping[str, str],
    prefix: str,
    main: str = "",
    after_moving: Callable[[str], None] = lambda target: None,
    obsolete: Collection[str] = (),
) -> Iterator[Path]:
    """Yields a staging folder to write into, whose files then replace those in `folder`.

    The earlier files are all copied aside before any is touched. So wherever this is interrupted,
    they are together in one place, `folder` never mixes old and new, and it can be repeated.

    Args:
        folder: the folder in which the files belong.
        endings: maps the name of each file that may be written to its ending when set aside. The
            first file is never missing while it is replaced. The last leaves first and comes last.
        prefix: the prefix for `set_aside`. An earlier file is set aside if the new one differs.
        main: the file that the others belong to. If it changes, they are all set aside.
        after_moving: is called with prefix + N, if any file was set aside.
        obsolete: the files that are set aside even if nothing replaces them.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with staging_folder(folder, endings) as new:
        yield new
        same, _, _ = filecmp.cmpfiles(new, folder, endings, shallow=False)
        written = [name for name in endings if (new / name).exists()]
        changed = [name for name in endings if name not in same]
        if not main or main in same:
            changed = [name for name in changed if name in written or name in obsolete]
        elif (folder / main).exists():
            changed = list(endings)
        if earlier := [name for name in changed if os.path.lexists(folder / name)]:
            target = _unused(prefix)
            for name in earlier:
                _copy(folder / name, Path(target + endings[name]))
            after_moving(target)
            for name in reversed(earlier):
                if name != next(iter(endings)) or name not in written:
                    (folder / name).unlink(missing_ok=True)
            log.info(
                "Moved the earlier %s to %s.", ", ".join(map(os.path.basename, earlier)), target
            )
        for name in changed:
            if name in written:
                _move(new / name, str(folder / name))


def set_aside(endings: Mapping[Any, str], prefix: str) -> str:
    """Moves each path to prefix + N + its ending, for the first unused N. Returns prefix + N."""
    target = _unused(prefix)
    for path, ending in endings.items():
        _move(path, target + ending)
    log.info("Moved the earlier %s to %s.", ", ".join(path.name for path in endings), target)
    return target


def _unused(prefix: str) -> str:
    parent, start = os.path.split(prefix)
    entries = epath.Path(parent).iterdir() if epath.Path(parent).is_dir() else ()
    names = [entry.name for entry in entries if entry.name.startswith(start)]
    used = {name.removeprefix(start).partition(".")[0] for name in names}
    return next(f"{prefix}{n}" for n in itertools.count(1) if str(n) not in used)


def _copy(path: Path, target: Path) -> None:
    """Copies a file. A large one gets a hard link if it can, which takes no time and no space."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if path.is_dir() and not path.is_symlink():  # The user made it, and one rename moves it whole.
        return os.replace(path, target)
    if path.lstat().st_size > _LARGE_BYTES:
        with contextlib.suppress(OSError):
            return os.link(path, target)
    shutil.copy2(path, target, follow_symlinks=False)


def _move(path: os.PathLike[str], target: str) -> None:
    if in_bucket(path):
        bucket_files().mv(os.fspath(path), target, recursive=True)
    else:
        Path(target).parent.mkdir(parents=True, exist_ok=True)
        os.replace(path, target)


@contextlib.contextmanager
def staging_folder(parent: Path, names: Iterable[str]) -> Iterator[Path]:
    """Yields a temporary folder in `parent`, in which to write the named files before moving them.

    It first removes any such folder that a killed program has left behind.
    """
    expected = {_STAGING_LOCK, *(name.partition("/")[0] for name in names)}
    for folder in parent.glob(".partial" + "?" * 8):
        with contextlib.suppress(OSError):
            if expected.issuperset(os.listdir(folder)):
                with disk_lock(folder / _STAGING_LOCK):
                    pass  # The lock is free, so the folder's program has ended.
                shutil.rmtree(folder)
    with contextlib.ExitStack() as stack:
        new = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=".partial", dir=parent)))
        with contextlib.suppress(OSError):  # Without locks, no other program removes it either.
            stack.enter_context(disk_lock(new / _STAGING_LOCK))
        yield new
