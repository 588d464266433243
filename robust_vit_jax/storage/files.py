"""Reads and writes small files whole, in a folder on a disk or in a bucket."""

import json
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from robust_vit_jax.errors import InUse, UserError
from robust_vit_jax.runtime.console import log
from robust_vit_jax.storage.buckets import bucket_files, explain_bucket_errors, in_bucket

_SECONDS_BETWEEN_UPLOADS = 60.0


def read_json(path: Path) -> dict[str, Any]:
    """Returns the JSON object in a file, or an empty dictionary if there is no such file."""
    if not path.is_file():
        return {}
    try:
        return {**json.loads(path.read_bytes())}
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is not a JSON object ({error}). Restore it.") from error


def to_json(value: Mapping[str, Any]) -> str:
    return json.dumps(value, indent=2) + "\n"


def write_atomically(path: Path, contents: str | bytes) -> None:
    """Writes a file atomically, so that a reader never sees a part of it."""
    partial = path.with_name(f".{path.name}.partial")
    partial.write_bytes(contents.encode() if isinstance(contents, str) else contents)
    partial.replace(path)


def as_workdir(
    path: str | os.PathLike[str], allowed: str = "a folder on this machine", writable: bool = True
) -> Path:
    """Returns the path of a local work directory, after checking that it can be a folder.

    `allowed` tells the user what to give instead of a URL.
    """
    if "://" in os.fspath(path):
        raise UserError(f"The work directory {path} is not local. Give {allowed}.")
    workdir = Path(path).expanduser()
    nearest = next(filter(os.path.lexists, (workdir, *workdir.absolute().parents)))
    if not nearest.is_dir():
        raise UserError(
            f"{nearest} is a file or a broken link. Choose a folder as the work directory."
        )
    if writable and not os.access(nearest, os.W_OK | os.X_OK):
        raise UserError(f"{nearest} is not writable. Choose another work directory.")
    return workdir


class Folder:
    """A folder on a disk or in a bucket.

    `folder / name` is a local path, and `str(folder)` is the location that the user gave. A bucket
    supports no appends, renames or SQLite, so its small files are copied to a temporary folder and
    uploaded as they change.

    Attributes:
        uploaded_last: the name of a file that must never be in the bucket without the others.
        still_held: returns whether this process still holds the folder's lock.
    """

    uploaded_last = ""

    def __init__(self, name: str, local: Path) -> None:
        self._name, self.local = name, local
        self.still_held: Callable[[], bool] = lambda: True
        self._uploaded: dict[str, tuple[int, int]] = {}
        self._next_upload = 0.0

    def __str__(self) -> str:
        return self._name

    def __truediv__(self, name: str) -> Path:
        return self.local / name

    def fetch(self, wanted: Callable[[str], bool]) -> list[str]:
        """Downloads the wanted files of a bucket, and returns the names of all its files.

        For a folder on a disk, it does nothing and returns an empty list.
        """
        if not in_bucket(self._name):
            return []
        with explain_bucket_errors(self._name):
            files, prefix = bucket_files(), self._name.removeprefix("gs://") + "/"
            files.ls(prefix.partition("/")[0])  # `find` takes a missing bucket for an empty one.
            keys = files.find(self._name)
            names = [key.removeprefix(prefix) for key in keys if key.startswith(prefix)]
            for name in names:
                if wanted(name) and not {"", ".."} & set(name.split("/")):
                    (self / name).parent.mkdir(parents=True, exist_ok=True)
                    files.get_file(prefix + name, self / name)
        self._uploaded = self._versions()
        return names

    def upload(self, *, only_if_due: bool = False) -> None:
        """Makes the bucket match the local files. For a folder on a disk, it does nothing.

        With `only_if_due`, it skips an upload soon after the last, and only warns of a failure.
        """
        started = time.monotonic()
        if not in_bucket(self._name) or (only_if_due and started < self._next_upload):
            return
        if not self.still_held():
            raise InUse(f"Another run has taken over {self}. Let that run continue.")
        try:
            self._upload_changes()
        except OSError as error:
            if not only_if_due:
                raise
            log.warning("%s The next upload will try again.", error)
        ended = time.monotonic()
        self._next_upload = ended + max(_SECONDS_BETWEEN_UPLOADS, 20 * (ended - started))

    def _upload_changes(self) -> None:
        versions = self._versions()
        changed = [name for name in versions if versions[name] != self._uploaded.get(name)]
        changed.sort(key=lambda name: name == self.uploaded_last)
        # A file that was set aside must be there under its new name before its old one is touched.
        first = [n for n in changed if n not in self._uploaded and n != self.uploaded_last]
        with explain_bucket_errors(self._name, OSError):
            for name in first:
                bucket_files().put_file(self / name, f"{self}/{name}")
            for name in self._uploaded.keys() - versions.keys():
                bucket_files().rm_file(f"{self}/{name}")
                del self._uploaded[name]
            for name in changed:
                if name not in first:
                    bucket_files().put_file(self / name, f"{self}/{name}")
        self._uploaded = versions

    def _versions(self) -> dict[str, tuple[int, int]]:
        """Returns the modification time and size of each local file that is to be uploaded."""
        statuses = {
            path.relative_to(self.local).as_posix(): path.stat()
            for path in self.local.rglob("*")
            if path.is_file() and ".partial" not in str(path) and path.suffix != ".sqlite-journal"
        }
        return {name: (status.st_mtime_ns, status.st_size) for name, status in statuses.items()}


def wait_for_file(path: Any) -> bool:
    """Waits for a file that another host has written, and returns whether it appeared.

    NFS may report a new file as missing for up to a minute.
    """
    deadline = time.monotonic() + 90
    while not path.exists():
        if time.monotonic() > deadline:
            return False
        time.sleep(1)
    return True
