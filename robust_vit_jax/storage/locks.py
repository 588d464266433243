"""Locks on a disk or in a bucket, which are released when the process that holds them ends."""

import contextlib
import itertools
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock

from robust_vit_jax.errors import UserError
from robust_vit_jax.runtime.console import log
from robust_vit_jax.storage.buckets import in_bucket

RENEW_SECONDS = 10.0
LAPSE_SECONDS = 120.0
_WITHOUT_LOCKS = "ROBUST_VIT_WITHOUT_LOCKS"


class Busy(Exception):
    """Another process holds the lock."""


@contextlib.contextmanager
def locked(path: str, *, wait_message: str | None = None) -> Iterator[Callable[[], bool]]:
    """Holds the lock at `path`, and yields a function that says whether it is still held.

    If another process holds the lock, this raises Busy, or logs `wait_message` and waits.
    """
    with contextlib.ExitStack() as stack:
        for attempt in itertools.count():
            try:
                held = stack.enter_context(_lease(path) if in_bucket(path) else _file_lock(path))
                break
            except Busy:
                if wait_message is None:
                    raise
                if attempt == 0:
                    log.info("%s", wait_message)
                time.sleep(1)
        yield held


def disk_lock(path: str | os.PathLike[str]) -> filelock.BaseFileLock:
    """Returns a lock whose `acquire` does not wait, and raises an OSError if it fails.

    There is no fallback to a marker file, which could outlast a killed process and block the next.
    """
    return filelock.FileLock(path, blocking=False, fallback_to_soft=False)


@contextlib.contextmanager
def _file_lock(path: str) -> Iterator[Callable[[], bool]]:
    lock, existed = disk_lock(path), os.path.lexists(path)
    try:
        lock.acquire()
    except filelock.Timeout as error:
        raise Busy from error
    except OSError as error:
        if error.filename:  # Opening the file has failed, not locking it.
            raise
        if os.environ.get(_WITHOUT_LOCKS) != "1":
            if not existed:  # Otherwise it may be the lock of a host on which locking works.
                Path(path).unlink(missing_ok=True)
            raise UserError(
                f"Cannot lock {path} ({error.strerror}), so two runs could overwrite each other's "
                "files. Choose a folder on a file system with locks, or make sure that only one "
                f"run uses this one and set {_WITHOUT_LOCKS}=1."
            ) from error
    try:
        yield lambda: True
    finally:
        # Deleted after its release, the file could already be the next holder's.
        with contextlib.suppress(FileNotFoundError, PermissionError):
            os.unlink(path)
        lock.release()


@contextlib.contextmanager
def _lease(path: str) -> Iterator[Callable[[], bool]]:
    """Holds a lock in a bucket: an object that lapses unless its holder keeps rewriting it."""
    from google.api_core import exceptions
    from google.cloud import storage

    bucket_name, _, name = path.removeprefix("gs://").partition("/")
    bucket = storage.Client(project=None).bucket(bucket_name)
    lease, done, lost = bucket.blob(name), threading.Event(), threading.Event()
    token = uuid.uuid4().hex.encode()

    def write(generation: int) -> bool:
        try:
            lease.upload_from_string(token, if_generation_match=generation)
        except exceptions.PreconditionFailed:
            # A write whose reply was lost is retried, and then conflicts with its first attempt.
            current = bucket.get_blob(name)
            if current is None or current.download_as_bytes() != token:
                return False
            lease.upload_from_string(token, if_generation_match=current.generation)
        return True

    def renew() -> None:
        while not done.wait(RENEW_SECONDS):
            try:
                if not write(lease.generation):
                    return lost.set()
            except Exception as error:  # After an outage, the next attempt may succeed.
                log.debug("Could not renew %s: %s", path, error)

    if not write(_lapsed_generation(bucket, name, path)):
        raise Busy
    thread = threading.Thread(target=renew, daemon=True)
    thread.start()
    try:
        yield lambda: not lost.is_set()
    finally:
        done.set()
        thread.join()
        with contextlib.suppress(exceptions.GoogleAPIError, OSError):  # The lease lapses anyway.
            lease.delete(if_generation_match=lease.generation)


def _lapsed_generation(bucket: Any, name: str, path: str) -> int:
    """Returns the generation of a lease that nobody renews, or 0 if there is no lease.

    Raises Busy if the lease is renewed. Watching it for changes needs no clock that hosts share.
    """
    first = bucket.get_blob(name)
    if first is None:
        return 0
    log.info("Watching %s for up to %.0f s, to see if its holder is alive.", path, LAPSE_SECONDS)
    deadline = time.monotonic() + LAPSE_SECONDS
    while time.monotonic() < deadline:
        time.sleep(RENEW_SECONDS / 4)
        current = bucket.get_blob(name)
        if current is None:
            return 0
        if current.generation != first.generation:
            raise Busy
    return int(first.generation)
