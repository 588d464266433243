"""Where a work directory is: in a folder, or in a bucket."""

import contextlib
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from robust_vit_jax.buckets import bucket_files, in_bucket, reaching
from robust_vit_jax.console import log
from robust_vit_jax.errors import InUse, UserError
from robust_vit_jax.files import as_workdir
from robust_vit_jax.hosts import is_leader, on_each, on_leader
from robust_vit_jax.locks import Busy, locked
from robust_vit_jax.provenance import TRAINING_IMAGES

CHECKPOINTS, DAMAGED, _LOCK = "checkpoints", "damaged_checkpoints", ".lock"
_FOR_READERS = ("config.json", "report.json", TRAINING_IMAGES)
_NOT_FETCHED = (f"{CHECKPOINTS}/", f"{DAMAGED}/", "events.out.", "export", _LOCK)
_SECONDS_BETWEEN_UPLOADS = 60.0


class Workdir:
    """`workdir / name` is a local path, and `str(workdir)` the place that the user named.

    A bucket has no appends, renames or SQLite, so its small files are copied to a temporary folder
    and uploaded as they change. Orbax writes checkpoints to it directly.
    """

    def __init__(self, name: str, local: Path) -> None:
        self._name, self.local = name, local
        self.still_held: Callable[[], bool] = lambda: True
        self._uploaded: dict[str, tuple[int, int]] = {}
        self._next_upload = 0.0

    def __str__(self) -> str:
        return self._name

    def __truediv__(self, name: str) -> Path:
        return self.local / name

    def fetch(self, wanted: Callable[[str], bool]) -> None:
        if not in_bucket(self._name):
            return
        with reaching(self._name):
            files, prefix = bucket_files(), self._name.removeprefix("gs://") + "/"
            files.ls(prefix.partition("/")[0])  # `find` takes a missing bucket for an empty one.
            for key in files.find(self._name):
                name = key.removeprefix(prefix)
                if name.startswith(f"{CHECKPOINTS}/") or name == "config.json":
                    (self / CHECKPOINTS).mkdir(exist_ok=True)  # Its presence is a sign of a run.
                is_file = name != key and not {"", ".."} & set(name.split("/"))
                if is_file and wanted(name):
                    (self / name).parent.mkdir(parents=True, exist_ok=True)
                    files.get_file(key, self / name)
        self._uploaded = self._versions()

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
        with reaching(self._name, OSError):
            # report.json is last, so that it never stands without the rest.
            for name in sorted(now, key=lambda name: name == "report.json"):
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


@contextlib.contextmanager
def open_workdir(path: str | os.PathLike[str]) -> Iterator[Workdir]:
    """For reading what it holds. A file that is added goes to the bucket at the end."""
    if not in_bucket(path):
        folder = as_workdir(path, "a folder on this machine, or gs://BUCKET/FOLDER", writable=False)
        yield Workdir(str(folder), folder)
        return
    with tempfile.TemporaryDirectory() as temporary:
        workdir = Workdir(os.fspath(path).rstrip("/"), Path(temporary))
        workdir.fetch(_FOR_READERS.__contains__)
        yield workdir
        workdir.upload()


@contextlib.contextmanager
def claim_workdir(path: str | os.PathLike[str]) -> Iterator[Workdir]:
    """For one run alone, whose leader writes. Folders that stay empty are taken away again."""
    with contextlib.ExitStack() as stack:
        workdir = stack.enter_context(open_workdir(path))
        on_leader(lambda: _claim(workdir, stack))
        if not in_bucket(path):
            on_each(lambda: _check_shared(workdir))
        yield workdir
        on_leader(workdir.upload)  # The others must not leave before it is done.


def _claim(workdir: Workdir, stack: contextlib.ExitStack) -> None:
    if not in_bucket(str(workdir)):
        as_workdir(workdir.local)
        folders = (workdir.local, *workdir.local.absolute().parents)
        stack.callback(_remove_if_empty, [folder for folder in folders if not folder.exists()])
    try:
        with reaching(str(workdir)):
            workdir.still_held = stack.enter_context(locked(f"{workdir}/{_LOCK}"))
    except Busy as error:
        raise InUse(
            f"Another run is using {workdir}. Wait for it, stop it, or choose another --workdir."
        ) from error
    workdir.fetch(lambda name: not name.startswith(_NOT_FETCHED))
    stack.callback(workdir.upload)  # Whatever ends the run, and before the lock goes.


def _check_shared(workdir: Workdir) -> None:
    if not (is_leader() or appears(workdir / _LOCK)):
        raise UserError(
            f"{workdir} is not the same folder on every host. Choose one that they share, or "
            "gs://BUCKET/FOLDER."
        )


def appears(path: Any) -> bool:
    """Waits for a file that another host has made. NFS may deny it for a minute."""
    deadline = time.monotonic() + 90
    while not path.exists():
        if time.monotonic() > deadline:
            return False
        time.sleep(1)
    return True


def _remove_if_empty(folders: list[Path]) -> None:
    with contextlib.suppress(OSError):
        for folder in folders:
            folder.rmdir()
