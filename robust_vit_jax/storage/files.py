"""Small files, read and written whole, in a folder on a disk or in a bucket."""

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


class Folder:
    """`folder / name` is a local path, and `str(folder)` is the place that the user named.

    A bucket has no appends, renames or SQLite, so its small files are copied to a temporary folder
    and uploaded as they change.
    """

    uploaded_last = ""  # The name of a file that must never stand without the others.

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
        """Downloads the wanted files from the bucket, if it is one. Returns all names there."""
        if not in_bucket(self._name):
            return []
        with explain_bucket_errors(self._name):
            files, prefix = bucket_files(), self._name.removeprefix("gs://") + "/"
            files.ls(prefix.partition("/")[0])  # `find` takes a missing bucket for an empty one.
            names = [
                key.removeprefix(prefix) for key in files.find(self._name) if key.startswith(prefix)
            ]
            for name in names:
                if wanted(name) and not {"", ".."} & set(name.split("/")):
                    (self / name).parent.mkdir(parents=True, exist_ok=True)
                    files.get_file(prefix + name, self / name)
        self._uploaded = self._versions()
        return names

    def upload(self, *, only_if_due: bool = False) -> None:
        """Makes the bucket match the local files. A folder needs nothing."""
        started = time.monotonic()
        if not in_bucket(self._name) or (only_if_due and started < self._next_upload):
            return
        if not self.still_held():
            raise InUse(f"Another run has taken over {self}. Let that one go on.")
        try:
            self._upload_changes()
        except OSError as error:
            if not only_if_due:
                raise
            log.warning("%s The next upload will try again.", error)
        ended = time.monotonic()
        self._next_upload = ended + max(_SECONDS_BETWEEN_UPLOADS, 20 * (ended - started))

    def _upload_changes(self) -> None:
        now = self._versions()
        with explain_bucket_errors(self._name, OSError):
            for name in sorted(now, key=lambda name: name == self.uploaded_last):
                if now[name] != self._uploaded.get(name):
                    bucket_files().put_file(self / name, f"{self}/{name}")
            for name in self._uploaded.keys() - now.keys():
                bucket_files().rm_file(f"{self}/{name}")
        self._uploaded = now

    def _versions(self) -> dict[str, tuple[int, int]]:
        statuses = {
            str(path.relative_to(self.local)): path.stat()
            for path in self.local.rglob("*")
            if path.is_file() and ".partial" not in str(path) and path.suffix != ".sqlite-journal"
        }
        return {name: (status.st_mtime_ns, status.st_size) for name, status in statuses.items()}


def wait_for_file(path: Any) -> bool:
    """Waits for a file that another host has made. NFS may deny it for a minute."""
    deadline = time.monotonic() + 90
    while not path.exists():
        if time.monotonic() > deadline:
            return False
        time.sleep(1)
    return True
