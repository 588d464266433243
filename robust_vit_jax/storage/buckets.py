"""Gives access to Google Cloud Storage. Credentials are looked for only once a bucket is used."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from robust_vit_jax.errors import UserError, first_line, is_outage, outage


def in_bucket(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).startswith("gs://")


def use_buckets() -> None:
    """Configures how Orbax and TFDS reach a bucket. Call it before they open any path."""
    import fsspec

    # The same client is used whether or not TensorFlow is installed.
    os.environ.setdefault("EPATH_USE_TF", "0")
    # Other hosts and other clients write too, so a cached listing could be stale.
    for protocol in ("gs", "gcs"):
        fsspec.config.conf.setdefault(protocol, {}).setdefault("use_listings_cache", False)


def bucket_files() -> Any:
    """Returns the fsspec file system of Google Cloud Storage."""
    import fsspec

    use_buckets()
    return fsspec.filesystem("gcs")


@contextlib.contextmanager
def explain_bucket_errors(
    path: str | os.PathLike[str], kind: type[Exception] = UserError
) -> Iterator[None]:
    """Raises the errors of Google's clients, which share no base class, as one clear `kind`.

    An outage is raised as an Outage instead, after which the launchers retry.
    """
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        if isinstance(error, OSError):
            from_bucket = in_bucket(path)
        else:
            from_bucket = type(error).__module__.startswith(("google.", "gcsfs", "aiohttp"))
        if not from_bucket:
            raise
        cause = f"Cannot use {path} ({first_line(error)[:200]})"
        if is_outage(error):
            raise outage(cause) from error
        raise kind(
            f"{cause}. Check the bucket's name, the connection and your access: gcloud auth "
            "application-default login."
        ) from error
