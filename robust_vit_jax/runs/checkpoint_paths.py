"""The paths under which Orbax loses arrays, and how to read a checkpoint that lies under one."""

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

# Orbax takes a path for a glob pattern, and TensorStore for a key, or in a bucket for a URL.
_ANYWHERE = r"\[[^/]*\]|\*\*|\\|[\ud800-\udfff]|\.__lock(?=/|$)"
_ON_A_DISK = re.compile(rf"{_ANYWHERE}|gs:(?=/|$)")
_IN_A_BUCKET = re.compile(rf"{_ANYWHERE}|[\[*?#%\r\n]")
_INDEX, _PARTS, _UNFINISHED = "manifest.ocdbt", "ocdbt.process_*", ".orbax-checkpoint-tmp"


def _misread_part(path: os.PathLike[str]) -> str | None:
    found = (_IN_A_BUCKET if in_bucket(path) else _ON_A_DISK).search(os.fspath(path))
    return found[0] if found else None


def check_can_save(folder: epath.Path) -> None:
    if part := _misread_part(folder):
        raise UserError(
            f"Checkpoints cannot be saved in {folder}, because Orbax misreads the {part!r} in that "
            "path. Choose a --workdir without it. To go on with a run that is there, move it first."
        )


@contextlib.contextmanager
def readable(checkpoint: epath.Path) -> Iterator[epath.Path]:
    """The checkpoint or, where Orbax could not read it, a temporary folder of links to its files.

    Under such a path Orbax stored each process's arrays, but not the index that joins them.
    """
    items = [] if in_bucket(checkpoint) else [p for p in Path(checkpoint).iterdir() if p.is_dir()]
    if not items or (
        all((item / _INDEX).exists() for item in items) and not _misread_part(checkpoint)
    ):
        yield checkpoint
        return
    with tempfile.TemporaryDirectory() as temporary:
        view = Path(temporary) / checkpoint.name
        for item in items:
            # TensorStore took a backslash for a slash, and left the arrays in that other folder.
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
    shared = tensorstore.Context()  # Only within one can a store refer to another's files.

    def opened(folder: Path) -> tensorstore.KvStore:
        base = {"driver": "file", "path": f"{folder}/"}
        return tensorstore.KvStore.open({"driver": "ocdbt", "base": base}, context=shared).result()

    if (item / "d").is_symlink():  # The new index must not be written through it.
        (item / "d").unlink()
    with tensorstore.Transaction(atomic=True) as transaction:
        whole = opened(item).with_transaction(transaction)
        for part in item.glob(_PARTS):
            opened(part).experimental_copy_range_to(whole).result()
