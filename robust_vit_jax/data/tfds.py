"""Reads image classification datasets of TensorFlow Datasets (TFDS).

Importing this module imports TFDS, which is slow.
"""

import contextlib
import functools
import os
import re
import sys
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from google.protobuf.message import DecodeError
from tensorflow_datasets.proto import tf_example_pb2

from robust_vit_jax.data.dataset import Dataset, Example, Split, UnreadableImage, sample_test_set
from robust_vit_jax.data.decode import decode
from robust_vit_jax.data.tfds_prepare import feature_keys, prepared_builder
from robust_vit_jax.data.tfrecord import DamagedRecord, TfRecords
from robust_vit_jax.errors import UserError, first_line, is_outage, outage
from robust_vit_jax.models.preprocessing import Colours
from robust_vit_jax.storage import buckets

# Validation comes first: in a dataset with both, such as ImageNet, test has no public labels.
_TEST_SPLITS = ("validation", "valid", "val", "test")


def load_tfds(
    name: str, directory: str, seed: int, training: bool = True, colours: Colours = Colours()
) -> Dataset:
    """Loads a TFDS dataset, after downloading and preparing it if that has not been done."""
    data_dir = os.path.expanduser(directory or tfds.core.constants.DATA_DIR)
    if buckets.in_bucket(data_dir):
        buckets.use_buckets()
    with buckets.explain_bucket_errors(data_dir):
        builder = prepared_builder(name, data_dir, training)
        return _dataset(name, builder, seed, training, colours)


def _dataset(name: str, builder: Any, seed: int, training: bool, colours: Colours) -> Dataset:
    info = builder.info
    image, label = feature_keys(name, info)
    channels = 1 if info.features[image].shape[2:] in ((), (1,)) else 3
    test_name = next((split for split in _TEST_SPLITS if split in info.splits), None)
    if "train" not in info.splits and (training or not test_name):
        raise UserError(
            f"{name} has the splits {', '.join(info.splits)}. Choose a dataset with a train split. "
            "For --mode=eval, a validation or test split is enough."
        )
    sampled = not test_name
    open_split = functools.partial(_split, builder, image, label, channels, colours)
    if not test_name:
        train, test = sample_test_set(open_split("train"), seed)
        count = len(train)
    else:
        test = open_split(test_name)
        # Indexing a training set can take minutes, and evaluation never reads it.
        train = open_split("train") if training else test.only(test.indices[:0])
        count = info.splits["train"].num_examples if "train" in info.splits else 0
    with contextlib.suppress(UnreadableImage):
        test[0]  # A split without labels should fail before training, not after it.
    classes, fingerprint = tuple(info.features[label].names), f"{info.full_name}:{count}"
    medium = "bucket" if buckets.in_bucket(builder.data_dir) else "disk"
    return Dataset(train, test, classes, channels, fingerprint, sampled, medium, numbered=True)


def _split(
    builder: Any, image: str, label: str, channels: int, colours: Colours, split: str
) -> Split:
    features, records = builder.info.features, _records(builder, split)
    name_key = next((key for key in ("file_name", "id") if key in features), None)
    title, classes = f"{builder.info.full_name}, {split} split", features[label].num_classes
    # A few datasets store pixels as numbers, which TFDS itself has to unpack.
    unpack = None if isinstance(features[image], tfds.features.Image) else features

    def parse(index: int) -> tuple[bytes, Any]:
        try:
            record = records[index]
            return record, tf_example_pb2.Example.FromString(record).features.feature
        except Exception as error:  # The disk, the network, the file format or protobuf may fail.
            raise _read_error(f"number {index} of {title}", builder.data_dir, error) from error

    def read(index: int) -> Example:
        record, fields = parse(index)
        number = next(iter(fields[label].int64_list.value), -1)
        if not 0 <= number < classes:
            raise UserError(f"{title} has no labels. Choose another dataset.")
        if unpack:
            return np.atleast_3d(unpack.deserialize_example_np(record)[image])[..., :3], number
        # TFDS and torchvision ignore EXIF, and so do the published figures on these datasets.
        data = fields[image].bytes_list.value[0]
        name = f"number {index} of {title}"
        return decode(data, name, grey=channels == 1, rotate=False, colours=colours), number

    def name_of(index: int) -> str:
        field = parse(index)[1][name_key]
        (name,) = field.bytes_list.value or field.int64_list.value
        return os.fsdecode(name) if isinstance(name, bytes) else str(name)

    return Split(read, np.arange(len(records)), name_of if name_key else None)


def _read_error(name: str, folder: str, error: Exception) -> UserError:
    """Tells a damaged record, which training replaces with another, from storage that fails."""
    reason = first_line(error)
    # ArrayRecord raises only RuntimeError, with the words of Riegeli or of Google's client.
    if isinstance(error, DamagedRecord | DecodeError) or reason.startswith("Corrupted Riegeli"):
        return UnreadableImage(name, reason)
    cause = f"Cannot read the image {name} from {folder} ({reason[:200]})"
    if not buckets.in_bucket(folder):
        lost = is_outage(error) or re.search("Input/output error|Stale file handle", reason)
        return outage(cause) if lost else UnreadableImage(name, reason)
    if isinstance(error, FileNotFoundError) or re.match("Permanent error|Forbidden", reason):
        return UserError(f"{cause}. Check that the files are all there, and your access to them.")
    return outage(cause)


def _records(builder: Any, split: str) -> Any:
    """Returns a split's serialised examples, as a sequence with random access."""
    shards = builder.info.splits[split].file_instructions
    container = builder.info.file_format.value if builder.info.file_format else "tfrecord"
    files = [os.fspath(shard.filename) for shard in shards]
    for file in files:
        if not buckets.in_bucket(file) and not Path(file).is_file():
            raise UserError(f"{file} is missing. Copy it again, or prepare the dataset anew.")
    if container == "tfrecord":
        return TfRecords(files, [shard.examples_in_shard for shard in shards])
    if container != "array_record":
        raise UserError(
            f"{builder.data_dir} is in the {container} format, not ArrayRecord or TFRecord. Set "
            "data.dir to a new folder, and the dataset will be prepared there."
        )
    if sys.platform == "win32":
        raise UserError(
            f"{builder.data_dir} is in the ArrayRecord format, which Windows cannot read. Set "
            "data.dir to a new folder, and the dataset will be prepared there as TFRecord."
        )
    import resource

    from array_record.python.array_record_data_source import ArrayRecordDataSource

    # The source keeps every shard open, and ImageNet has as many as the usual open-file limit.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))
    return ArrayRecordDataSource(shards)
