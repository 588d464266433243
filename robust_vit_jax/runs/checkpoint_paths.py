"""Refuses paths under which Orbax loses arrays, and reads checkpoints that lie under such paths."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import tensorstore
from etils import epath

from robust_vit_jax.errors import UserError
from robust_vit_jax.storage.buckets import in_bucket

# Orbax reads a path as a glob pattern. TensorStore reads it as a key or, in a bucket, as a URL.
_ANYWHERE = r"\[[^/]*\]|\*\*|\\|[\ud800-\udfff]|\.__lock(?=/|$)"
_ON_A_DISK = re.compile(rf"{_ANYWHERE}|gs:(?=/|$)")
_IN_A_BUCKET = re.compile(rf"{_ANYWHERE}|[\[*?#%\r\n]")
_INDEX, _PER_PROCESS, _UNFINISHED = "manifest.ocdbt", "ocdbt.process_*", ".orbax-checkpoint-tmp"


def _misread_part(path: os.PathLike[str]) -> str | None:
    text = os.fspath(path).replace(os.sep, "/")
    found = (_IN_A_BUCKET if in_bucket(path) else _ON_A_DISK).search(text)
    return found[0] if found else None


def check_can_save(folder: epath.Path) -> None:
    """Checks that the folder's path has no characters that Orbax or TensorStore would misread."""
    if part := _misread_part(folder):
        raise UserError(
            f"Checkpoints cannot be saved in {folder}, because Orbax misreads the {part!r} in that "
            "path. Choose a --workdir without it. To go on with a run that is there, move it first."
        )


@contextlib.contextmanager
def readable(checkpoint: epath.Path) -> Iterator[epath.Path]:
    """Yields the checkpoint's path or, if Orbax cannot read that, a temporary folder of links.

    Under a path that it misreads, Orbax stores each process's arrays, but not the index that joins
    them. The temporary folder gets that index.
    """
    items = [] if in_bucket(checkpoint) else [p for p in Path(checkpoint).iterdir() if p.is_dir()]
    indexed = all((item / _INDEX).exists() for item in items)
    if not items or (indexed and not _misread_part(checkpoint)):
        yield checkpoint
        return
    with tempfile.TemporaryDirectory() as temporary:
        view = Path(temporary) / checkpoint.name
        for item in items:
            # TensorStore reads a backslash as a slash, so the arrays may be in another folder.
            beside = f"{checkpoint}{_UNFINISHED}/{item.name}{_UNFINISHED}".replace("\\", "/")
            _link_contents(view / item.name, item, Path(beside))
            if not (view / item.name / _INDEX).exists():
                _write_index(view / item.name)
        _link_contents(view, Path(checkpoint))
        yield epath.Path(view)


def _link_contents(folder: Path, *sources: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for entry in (entry for source in sources for entry in source.glob("*")):
        if not (folder / entry.name).exists():
            (folder / entry.name).symlink_to(entry)


def _write_index(item: Path) -> None:
    """Writes the index that joins the arrays that each process stored for a checkpoint's item."""
    shared = tensorstore.Context()  # Stores must share a context to refer to each other's files.

    def opened(folder: Path) -> tensorstore.KvStore:
        base = {"driver": "file", "path": f"{folder}/"}
        return tensorstore.KvStore.open({"driver": "ocdbt", "base": base}, context=shared).result()

    if (item / "d").is_symlink():  # The new index must not be written into the checkpoint.
        (item / "d").unlink()
    with tensorstore.Transaction(atomic=True) as transaction:
        whole = opened(item).with_transaction(transaction)
        for part in item.glob(_PER_PROCESS):
            opened(part).experimental_copy_range_to(whole).result()
