"""Google Cloud Storage. Nothing here runs, or looks for credentials, before a `gs://` path does."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from robust_vit_jax.errors import UserError, first_line, is_transient


def in_bucket(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).startswith("gs://")


def use_buckets() -> None:
    """Settles how Orbax and TFDS reach a bucket. Call it before they open any path."""
    import fsspec

    # One client, whether or not TensorFlow happens to be installed.
    os.environ.setdefault("EPATH_USE_TF", "0")
    # Other hosts and other clients write too, so a remembered listing would be wrong.
    for protocol in ("gs", "gcs"):
        fsspec.config.conf.setdefault(protocol, {}).setdefault("use_listings_cache", False)


def bucket_files() -> Any:
    """The fsspec file system."""
    import fsspec

    use_buckets()
    return fsspec.filesystem("gcs")


@contextlib.contextmanager
def explain_bucket_errors(
    path: str | os.PathLike[str], kind: type[Exception] = UserError
) -> Iterator[None]:
    """Gives the errors of Google's clients, which share no base class, one message.

    An outage is an OSError, which the launchers try again, as they do not a user's mistake.
    """
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError):
            theirs = in_bucket(path)
        else:
            theirs = type(error).__module__.startswith(("google.", "gcsfs", "aiohttp"))
        if not theirs:
            raise
        raise (OSError if is_transient(error) else kind)(
            f"Cannot use {path} ({first_line(error)[:200]}). Check the bucket's name, the "
            "connection and your access: gcloud auth application-default login."
        ) from error
