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

_SPLITS = ("train", *TEST_FOLDERS)


def load_parquet(
    files: Sequence[Path], seed: int, training: bool, colours: Colours, label_column: str = ""
) -> Dataset:
    """Loads the files, whose names tell their splits. Without a test split, `seed` samples one."""
    groups: dict[str, list[Path]] = {}
    for file in sorted(files):
        groups.setdefault(_split_of(file), []).append(file)
    for group in groups.values():
        if len(folders := sorted({file.parent for file in group})) > 1:
            raise UserError(
                f"{folders[0]} and {folders[1]} hold two datasets. Set data.dir to one."
            )
    try:
        columns = {name: _labels(group, label_column) for name, group in groups.items()}
        # The Hub gives the label −1 to every image of a test split whose labels are secret.
        tests = [name for name in TEST_FOLDERS if name in groups and set(columns[name][0]) != {-1}]
        if "train" not in groups and (training or not tests):
            raise UserError(f"{files[0].parent} has no parquet file of labelled training images.")
        used = ["train"] * ("train" in groups) + tests[:1]
        stated, labels = columns[used[0]][1], {label for n in used for label in columns[n][0]}
        classes = list(range(len(stated))) or sorted(
            labels - {-1}, key=lambda x: (type(x) is str, x)
        )
        names = stated or tuple(map(str, classes))
        numbers = {name: _numbers(groups[name], columns[name][0], classes) for name in used}
        # An evaluation reads no training image, unless it has to sample its test set.
        splits = [_split(groups[n], numbers[n], colours, training or n == used[-1]) for n in used]
    except pa.ArrowException as error:
        raise UserError(
            f"Cannot read the parquet files in {files[0].parent} ({first_line(error)[:200]}). "
            "Download them again; git clone gets them only with Git LFS."
        ) from error
    train, test = (splits[0], splits[-1]) if tests else sample_test_set(splits[0], seed)
    sizes = [(file.name, file.stat().st_size) for file in groups[used[0]]]
    digest = hashlib.sha256(ascii((sizes, names)).encode())
    digest.update(
        np.stack([train.indices, numbers[used[0]][train.indices]]).astype("<i8").tobytes()
    )
    return Dataset(train, test, names, 3, digest.hexdigest(), sampled_test=not tests)


def _split_of(file: Path) -> str:
    """Returns the split that the file's name, or else its folder's, has as a word."""
    words = [*re.findall("[a-z]+", file.stem.lower()), file.absolute().parent.name.lower()]
    return next((word for word in words if word in _SPLITS), "train")


def _labels(files: Sequence[Path], column: str) -> tuple[list[Any], tuple[str, ...]]:
    """Returns the files' labels, and the class names if the schema has them."""
    schema = pq.read_schema(files[0])
    info = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
    features = info.get("features", {}).items()
    named = {name: kind["names"] for name, kind in features if "names" in kind}
    usual = [name for name in LABEL_COLUMNS if name in schema.names][:1]
    found = [column] if column else usual or list(named)
    if len(found) != 1 or found[0] not in schema.names:
        raise UserError(
            f"{files[0]} has the columns {', '.join(map(repr, schema.names))}. Set "
            "data.label_column to that of the labels."
        )
    labels = [x for file in files for x in pq.read_table(file, columns=found)[0].to_pylist()]
    if not labels or {type(label) for label in labels} not in ({int}, {str}):
        raise UserError(
            f"The column {found[0]!r} of {files[0]} does not give every image one class, as a "
            "number or a name. Fill it in, or set data.label_column."
        )
    return labels, tuple(map(str, named.get(found[0], ())))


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
            data = os.pread(opened.fileno(), ends[row + 1] - ends[row], ends[row])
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
