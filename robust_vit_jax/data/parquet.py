"""Loads images from parquet files, as the Hugging Face Hub stores a dataset.

Parquet can only read whole groups of rows, so each file's images are first copied into the cache.
"""

import hashlib
import json
import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from robust_vit_jax.data.dataset import TEST_FOLDERS, Dataset, Example, Split, sample_test_set
from robust_vit_jax.data.decode import decode
from robust_vit_jax.data.labels import LABEL_COLUMNS
from robust_vit_jax.errors import UserError, first_line
from robust_vit_jax.models.preprocessing import Colours
from robust_vit_jax.runtime.cache import cache_folder
from robust_vit_jax.runtime.console import log

_SPLITS = {name: name for name in ("train", *TEST_FOLDERS)}
_SPLITS |= {"training": "train", "testing": "test", "dev": "val", "eval": "val"}


def load_parquet(
    files: Sequence[Path], seed: int, training: bool, colours: Colours, label_column: str = ""
) -> Dataset:
    """Loads the files, whose names tell their splits. Without a test split, `seed` samples one."""
    groups, folder = _by_split(files), files[0].parent
    try:
        tests = [name for name in TEST_FOLDERS if name in groups]
        tests = [name for name in tests if _has_labels(groups[name][0], label_column)][:1]
        if "train" not in groups and (training or not tests):
            raise UserError(f"{folder} has no parquet file of labelled training images.")
        used = ["train"] * ("train" in groups) + tests
        column, stated = _label_column([f for name in used for f in groups[name]], label_column)
        labels = {name: _read_labels(groups[name], column) for name in used}
        found = {label for name in used for label in labels[name]} - {-1}
        classes = list(range(len(stated))) or sorted(found, key=lambda x: (type(x) is str, x))
        numbers = {name: _numbers(groups[name], labels[name], classes) for name in used}
        # An evaluation reads no training image, unless it has to sample its test set.
        splits = [_split(groups[n], numbers[n], colours, training or n == used[-1]) for n in used]
    except pa.ArrowException as error:
        raise UserError(
            f"Cannot read the parquet files in {folder} ({first_line(error)[:200]}). Download them "
            "again; git clone gets them only with Git LFS."
        ) from error
    train, test = (splits[0], splits[-1]) if tests else sample_test_set(splits[0], seed)
    if training and (len(classes) < 2 or not len(test)):
        raise UserError(
            f"The column {column!r} in {folder} has {len(classes)} classes, and leaves {len(test)} "
            "images to test. Give several images each of two or more classes."
        )
    names = stated or tuple(map(str, classes))
    sizes = [(file.name, file.stat().st_size) for file in groups[used[0]]]
    trained = np.stack([train.indices, numbers[used[0]][train.indices]]).astype("<i8")
    digest = hashlib.sha256(ascii((sizes, names)).encode() + trained.tobytes()).hexdigest()
    ignored = list(map(str, groups.get("", ())))
    return Dataset(train, test, names, 3, digest, sampled_test=not tests, ignored=ignored)


def _by_split(files: Sequence[Path]) -> dict[str, list[Path]]:
    """Groups the files by the last split that their folder and name mention, or else under ""."""
    groups: dict[str, list[Path]] = {}
    for file in sorted(files):
        words = re.findall("[a-z]+", file.stem.lower())
        folder = file.absolute().parent.name.lower().removeprefix("partial-")
        named = [_SPLITS[word] for word in (folder, *words) if word in _SPLITS]
        groups.setdefault(named[-1] if named else "", []).append(file)
    if "train" not in groups and "" in groups:
        groups["train"] = groups.pop("")
    for split, group in groups.items():
        if split and len(folders := sorted({file.parent for file in group})) > 1:
            raise UserError(
                f"{folders[0]} and {folders[1]} hold two datasets. Set data.dir to one."
            )
    return groups


def _label_columns(file: Path, wanted: str) -> dict[str, tuple[str, ...]]:
    """Returns the columns that may hold the labels, each with any class names of the schema."""
    schema = pq.read_schema(file)
    info = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
    features = (info.get("features") or {}).items()
    named = {name: tuple(map(str, kind["names"])) for name, kind in features if "names" in kind}
    usual = [name for name in LABEL_COLUMNS if name in schema.names][:1]
    columns = [wanted] if wanted else usual or list(named)
    return {column: named.get(column, ()) for column in columns if column in schema.names}


def _has_labels(file: Path, wanted: str) -> bool:
    """Returns whether a test split has labels. The Hub gives secret ones as −1, or not at all."""
    table = pq.read_table(file, columns=list(_label_columns(file, wanted)))
    return any(label not in (-1, None) for column in table.columns for label in column.to_pylist())


def _label_column(files: Sequence[Path], wanted: str) -> tuple[str, tuple[str, ...]]:
    """Returns the column of the labels and any class names, on which all files must agree."""
    columns = _label_columns(files[0], wanted)
    if len(columns) != 1:
        raise UserError(
            f"{files[0]} has the columns {', '.join(map(repr, pq.read_schema(files[0]).names))}. "
            "Set data.label_column to that of the labels."
        )
    for file in files[1:]:
        if _label_columns(file, wanted) != columns:
            raise UserError(
                f"{files[0]} and {file.name} name or number their classes differently. Write both "
                "with the same features."
            )
    return next(iter(columns.items()))


def _read_labels(files: Sequence[Path], column: str) -> list[Any]:
    labels = [x for file in files for x in pq.read_table(file, columns=[column])[0].to_pylist()]
    labels = [label.strip() or None if isinstance(label, str) else label for label in labels]
    if {type(label) for label in labels} not in ({int}, {str}):
        raise UserError(
            f"The column {column!r} of {files[0]} does not give every image one class, as a number "
            "or a name. Fill it in, or set data.label_column."
        )
    return labels


def _numbers(files: Sequence[Path], labels: list[Any], classes: Sequence[Any]) -> np.ndarray:
    """Returns each label's index among the labels of the classes."""
    number = {label: index for index, label in enumerate(classes)}
    for label in set(labels) - number.keys():
        raise UserError(f"{files[0]} has the label {label!r}, which is no class. Remove its rows.")
    return np.array([number[label] for label in labels])


def _split(files: Sequence[Path], labels: np.ndarray, colours: Colours, wanted: bool) -> Split:
    """Returns the files' examples. Unless they are `wanted`, a file is copied when first read."""
    starts = np.cumsum([0, *(pq.read_metadata(file).num_rows for file in files)])
    copies = {index: _copy_images(file) for index, file in enumerate(files) if wanted}

    def place(index: int) -> tuple[int, int]:
        file = int(np.searchsorted(starts, index, "right")) - 1
        return file, int(index - starts[file])

    def name(index: int) -> str:
        file, row = place(index)
        return f"{files[file].name}/{row}"

    def read(index: int) -> Example:
        file, row = place(index)
        if file not in copies:
            copies[file] = _copy_images(files[file])
        path, ends = copies[file]
        with open(path, "rb", buffering=0) as opened:
            opened.seek(ends[row])
            data = opened.read(ends[row + 1] - ends[row])
        return decode(data, name(index), colours=colours), int(labels[index])

    return Split(read, np.arange(len(labels)), name, labels)


def _copy_images(file: Path) -> tuple[Path, np.ndarray]:
    """Returns a cached file of the encoded images, and the offset of each and of their end.

    The offsets follow the images in that file.
    """
    source, status = pq.ParquetFile(file), file.stat()
    identity = os.fsencode(f"{file.resolve()} {status.st_size} {status.st_mtime_ns}")
    copy = cache_folder() / "parquet" / hashlib.sha256(identity).hexdigest()
    if not copy.exists():
        column, ends = _image_column(file, source.schema_arrow), [0]
        log.info("Copying the images of %s into %s, once.", file.name, copy.parent)
        copy.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=copy.parent) as partial:
            with open(Path(partial, copy.name), "wb") as out:
                for batch in source.iter_batches(100, columns=[column]):
                    for cell in batch[0].to_pylist():
                        data = cell["bytes"] if isinstance(cell, dict) else cell
                        ends.append(ends[-1] + out.write(data or b""))
                out.write(np.array(ends, "<i8").tobytes())
            os.replace(out.name, copy)
    length = 8 * (source.metadata.num_rows + 1)
    return copy, np.fromfile(copy, "<i8", offset=copy.stat().st_size - length)


def _image_column(file: Path, schema: pa.Schema) -> str:
    def holds_files(kind: pa.DataType) -> bool:
        is_record = pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0
        return bool(is_record or pa.types.is_binary(kind) or pa.types.is_large_binary(kind))

    found = [field.name for field in schema if holds_files(field.type)]
    found = [name for name in found if name in ("image", "img")] or found
    if len(found) != 1:
        raise UserError(
            f"{file} has {len(found)} columns of image files. Give it one, named image."
        )
    return str(found[0])
