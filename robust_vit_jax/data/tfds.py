"""Reads image classification datasets that TensorFlow Datasets has prepared."""

import contextlib
import functools
import os
import resource
from typing import Any

import numpy as np

from robust_vit_jax.data.dataset import Dataset, Example, Split, UnreadableImage, draw_test_set
from robust_vit_jax.data.decode import decode
from robust_vit_jax.data.tfds_prepare import feature_keys, find_prepared, prepare
from robust_vit_jax.data.tfrecord import TfRecords
from robust_vit_jax.errors import UserError, first_line
from robust_vit_jax.storage.buckets import explain_bucket_errors, in_bucket, use_buckets

# Where there are both, as in ImageNet, the test split is the one without public labels.
_TEST_SPLITS = ("validation", "valid", "val", "test")


def load_tfds(name: str, directory: str, seed: int, training: bool = True) -> Dataset:
    """Opens a prepared dataset without TensorFlow; downloads and prepares it if there is none."""
    import tensorflow_datasets as tfds  # Slow to import.

    data_dir = os.path.expanduser(directory or tfds.core.constants.DATA_DIR)
    if in_bucket(data_dir):
        use_buckets()
    with explain_bucket_errors(data_dir):
        builder = find_prepared(name, data_dir) or prepare(name, data_dir)
        return _dataset(name, builder, seed, training)


def _dataset(name: str, builder: Any, seed: int, training: bool) -> Dataset:
    info = builder.info
    image, label = feature_keys(name, info)
    channels = 1 if info.features[image].shape[2:] in ((), (1,)) else 3
    test_name = next((split for split in _TEST_SPLITS if split in info.splits), None)
    if "train" not in info.splits and (training or not test_name):
        raise UserError(
            f"{name} has the splits {', '.join(info.splits)}. Choose a dataset with train, or, "
            "for --mode=eval, with validation or test."
        )
    open_split = functools.partial(_split, builder, image, label, channels)
    if not test_name:
        train, test = draw_test_set(open_split("train"), seed)
        count = len(train)
    else:
        test = open_split(test_name)
        # Indexing a training set can take minutes, and evaluation never reads it.
        train = open_split("train") if training else test.only(test.indices[:0])
        count = info.splits["train"].num_examples if "train" in info.splits else 0
    with contextlib.suppress(UnreadableImage):
        test[0]  # Finds a split without labels now, and not after training.
    return Dataset(
        train,
        test,
        tuple(info.features[label].names),
        channels,
        fingerprint=f"{info.full_name}:{count}",
        drawn_test=not test_name,
        medium="bucket" if in_bucket(builder.data_dir) else "disk",
    )


def _split(builder: Any, image: str, label: str, channels: int, split: str) -> Split:
    import tensorflow_datasets as tfds

    features, records = builder.info.features, _records(builder, split)
    name_key = next((key for key in ("file_name", "id") if key in features), None)
    title, classes = f"{builder.info.full_name}, {split} split", features[label].num_classes
    # A few datasets store pixels as numbers, which TFDS itself has to unpack.
    unpack = None if isinstance(features[image], tfds.features.Image) else features

    def parse(index: int) -> tuple[bytes, Any]:
        try:
            record = records[index]
            return record, _fields(record)
        except Exception as error:  # Of the disk, the network, the container or protobuf.
            raise UnreadableImage(f"number {index} of {title}", first_line(error)) from error

    def read(index: int) -> Example:
        record, fields = parse(index)
        number = next(iter(fields[label].int64_list.value), -1)
        if not 0 <= number < classes:
            raise UserError(f"{title} has no labels. Choose another dataset.")
        if unpack:
            return np.atleast_3d(unpack.deserialize_example_np(record)[image])[..., :3], number
        # TFDS and torchvision ignore EXIF, and so do the published figures on these datasets.
        data = fields[image].bytes_list.value[0]
        return decode(data, f"number {index} of {title}", grey=channels == 1, rotate=False), number

    def name_of(index: int) -> str:
        field = parse(index)[1][name_key]
        (name,) = field.bytes_list.value or field.int64_list.value
        return os.fsdecode(name) if isinstance(name, bytes) else str(name)

    return Split(read, np.arange(len(records)), name_of if name_key else None)


def _fields(record: bytes) -> Any:
    from tensorflow_datasets.proto import tf_example_pb2

    return tf_example_pb2.Example.FromString(record).features.feature


def _records(builder: Any, split: str) -> Any:
    shards = builder.info.splits[split].file_instructions
    container = builder.info.file_format.value if builder.info.file_format else "tfrecord"
    files = [os.fspath(shard.filename) for shard in shards]
    for file in files:
        if not in_bucket(file) and not os.path.isfile(file):
            raise UserError(f"{file} is missing. Copy it again, or prepare the dataset anew.")
    if container == "tfrecord":
        return TfRecords(files, [shard.examples_in_shard for shard in shards])
    if container != "array_record":
        raise UserError(
            f"{builder.data_dir} is in the {container} format, not ArrayRecord or TFRecord. Set "
            "data.dir to a new folder, and the dataset will be prepared there."
        )
    from array_record.python.array_record_data_source import ArrayRecordDataSource

    # It keeps every shard open, and ImageNet has as many as the usual limit on open files.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))
    return ArrayRecordDataSource(shards)
