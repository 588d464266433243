"""Reads image classification datasets of TensorFlow Datasets (TFDS), and prepares them once.

Importing this module imports TFDS, which is slow. Only preparing a dataset needs TensorFlow.
"""

import contextlib
import functools
import importlib.util
import os
import re
import resource
import shlex
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from tensorflow_datasets.core import read_only_builder
from tensorflow_datasets.proto import tf_example_pb2

from robust_vit_jax.data.dataset import Dataset, Example, Split, UnreadableImage, sample_test_set
from robust_vit_jax.data.decode import decode
from robust_vit_jax.data.tfrecord import TfRecords
from robust_vit_jax.errors import UserError, first_line, unknown
from robust_vit_jax.runtime.cache import cache_folder
from robust_vit_jax.runtime.console import log
from robust_vit_jax.storage import buckets
from robust_vit_jax.storage.locks import locked

# Validation comes first: in a dataset with both, such as ImageNet, test has no public labels.
_TEST_SPLITS = ("validation", "valid", "val", "test")
_INFO = "dataset_info.json"
_IMAGENET_ARCHIVES = ("ILSVRC2012_img_train.tar", "ILSVRC2012_img_val.tar")


def load_tfds(name: str, directory: str, seed: int, training: bool = True) -> Dataset:
    """Loads a TFDS dataset, after downloading and preparing it if that has not been done."""
    data_dir = os.path.expanduser(directory or tfds.core.constants.DATA_DIR)
    if buckets.in_bucket(data_dir):
        buckets.use_buckets()
    with buckets.explain_bucket_errors(data_dir):
        builder = _find_prepared(name, data_dir) or _prepare(name, data_dir)
        return _dataset(name, builder, seed, training)


def _dataset(name: str, builder: Any, seed: int, training: bool) -> Dataset:
    info = builder.info
    image, label = _feature_keys(name, info)
    channels = 1 if info.features[image].shape[2:] in ((), (1,)) else 3
    test_name = next((split for split in _TEST_SPLITS if split in info.splits), None)
    if "train" not in info.splits and (training or not test_name):
        raise UserError(
            f"{name} has the splits {', '.join(info.splits)}. Choose a dataset with a train split. "
            "For --mode=eval, a validation or test split is enough."
        )
    sampled = not test_name
    open_split = functools.partial(_split, builder, image, label, channels)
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
    return Dataset(train, test, classes, channels, fingerprint, sampled, medium)


def _split(builder: Any, image: str, label: str, channels: int, split: str) -> Split:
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


def _records(builder: Any, split: str) -> Any:
    """Returns a split's serialised examples, as a sequence with random access."""
    shards = builder.info.splits[split].file_instructions
    container = builder.info.file_format.value if builder.info.file_format else "tfrecord"
    files = [os.fspath(shard.filename) for shard in shards]
    for file in files:
        if not buckets.in_bucket(file) and not os.path.isfile(file):
            raise UserError(f"{file} is missing. Copy it again, or prepare the dataset anew.")
    if container == "tfrecord":
        return TfRecords(files, [shard.examples_in_shard for shard in shards])
    if container != "array_record":
        raise UserError(
            f"{builder.data_dir} is in the {container} format, not ArrayRecord or TFRecord. Set "
            "data.dir to a new folder, and the dataset will be prepared there."
        )
    from array_record.python.array_record_data_source import ArrayRecordDataSource

    # The source keeps every shard open, and ImageNet has as many as the usual open-file limit.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))
    return ArrayRecordDataSource(shards)


def _find_prepared(name: str, data_dir: str) -> Any:
    """Returns a builder that reads the prepared files, or None if there are none."""
    try:
        return read_only_builder.builder_from_files(name, data_dir=data_dir)
    except tfds.core.DatasetNotFoundError:
        return None
    except ValueError as error:
        raise _cannot_open(name, error) from error


def _cannot_open(name: str, error: Exception) -> UserError:
    return UserError(f"TFDS cannot open {name!r}: {first_line(error)}. Check data.name.")


def _feature_keys(name: str, info: Any) -> tuple[str, str]:
    """Returns the names of the image feature and the label feature."""
    features = info.features
    for keys in (("image", "label"), list(info.supervised_keys or ())):
        if len(keys) == 2 and all(isinstance(key, str) and key in features for key in keys):
            image, label = (features[key] for key in keys)
            pixels = isinstance(image, tfds.features.Image) or keys[0] == "image"
            if pixels and isinstance(label, tfds.features.ClassLabel):
                return keys[0], keys[1]
    raise UserError(
        f"{name} has the features {', '.join(features.keys())}. Choose a dataset with an image "
        "and a class label."
    )


def _prepare(name: str, data_dir: str) -> Any:
    """Downloads and prepares a dataset, and returns its builder.

    If several processes share `data_dir`, one of them prepares it and the others wait.
    """
    known = ["digits", "folder", *tfds.list_builders(with_community_datasets=False)]
    builder_name = re.split("[/:]", name)[0]
    if builder_name not in known:
        raise unknown("dataset", name, known)
    if not buckets.in_bucket(data_dir) and Path(data_dir, _INFO).exists():
        raise UserError(
            f"{data_dir} is one version of one dataset. Set data.dir to the folder that holds "
            f"{builder_name}/."
        )
    if importlib.util.find_spec("tensorflow") is None:
        raise UserError(
            f"{name} is not prepared in {data_dir}, and preparing it needs TensorFlow. Run pip "
            'install -e ".[tfds]" in the checkout, or set data.dir to a TFDS folder that has it. '
            "For your own images, set data.name=folder."
        )
    _import_tensorflow()
    try:
        builder = tfds.builder(name, data_dir=data_dir)
    except (ValueError, AssertionError) as error:
        raise _cannot_open(name, error) from error
    _feature_keys(name, builder.info)
    if builder.is_prepared():  # An old TFDS wrote files that only the builder's code can describe.
        return builder
    downloads = Path(cache_folder() if buckets.in_bucket(data_dir) else data_dir, "downloads")
    _check_manual_download(builder, downloads / "manual", data_dir)
    waiting = f"Waiting for another process to prepare {name} in {data_dir}."
    with locked(os.path.join(data_dir, f".{builder_name}.lock"), wait_message=waiting):
        if _find_prepared(name, data_dir) is None:
            log.info("Downloading and preparing %s in %s. This happens once.", name, data_dir)
            if buckets.in_bucket(data_dir):
                _build_and_upload(name, data_dir, downloads)
            else:
                _build(name, data_dir, downloads)
    return _find_prepared(name, data_dir)


def _import_tensorflow() -> None:
    """Imports TensorFlow and hides the accelerators from it, since JAX needs their memory."""
    imported = "tensorflow" in sys.modules
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    import tensorflow as tf

    try:
        for kind in ("GPU", "TPU"):
            tf.config.set_visible_devices([], kind)
    except RuntimeError:
        if not imported:  # Otherwise the user's code has already chosen TensorFlow's devices.
            raise


def _check_manual_download(builder: Any, manual: Path, data_dir: str) -> None:
    """Raises a UserError with instructions if files must first be downloaded by hand."""
    if builder.name == "imagenet2012":
        missing = [name for name in _IMAGENET_ARCHIVES if not (manual / name).exists()]
        if missing:
            raise UserError(
                f"ImageNet is not prepared in {data_dir}, and has to be downloaded by hand. Get "
                "access at https://image-net.org/download-images, and from its ILSVRC 2012 page "
                f"download {' and '.join(missing)}. Put the archives, still packed, in "
                f"{shlex.quote(str(manual))}, and run the same command, with 160 GB more free. If "
                "you have ImageNet in class folders, set data.name=folder and data.dir instead."
            )
    elif builder.MANUAL_DOWNLOAD_INSTRUCTIONS and not any(manual.glob("*")):
        raise UserError(
            f"{builder.name} has to be downloaded by hand, into {manual}. TFDS says: "
            + " ".join(builder.MANUAL_DOWNLOAD_INSTRUCTIONS.split())
        )


def _build(name: str, data_dir: str, downloads: Path) -> None:
    import requests
    from tensorflow_datasets.core.download import downloader

    # With TFDS's ten retries and doubling waits, a missing network would take minutes to report.
    downloader.MAX_RETRIES = 4
    try:
        # The prepared copies that TFDS hosts are in another format, so they are not downloaded.
        tfds.builder(name, data_dir=data_dir, file_format="array_record").download_and_prepare(
            download_dir=downloads,
            download_config=tfds.download.DownloadConfig(try_download_gcs=False),
        )
    except (requests.RequestException, tfds.download.DownloadError) as error:
        raise UserError(
            f"Cannot download {name} ({first_line(error)[:200]}). Check the network connection, "
            "or prepare it on another machine and set data.dir to a copy of that folder."
        ) from error
    except Exception as error:  # A builder may raise any exception.
        raise UserError(
            f"TFDS could not prepare {name}. Check the disk, or follow what it says: "
            + " ".join(str(error).split())[:1000]
        ) from error


def _build_and_upload(name: str, data_dir: str, downloads: Path) -> None:
    """Prepares a dataset locally and uploads it, since ArrayRecord cannot write to a bucket."""
    downloads.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=downloads) as local:
        _build(name, local, downloads)
        files = [file for file in Path(local).rglob("*") if file.is_file()]
        # These two files go last, since TFDS takes a dataset to be complete once they exist.
        for file in sorted(files, key=lambda f: (f.name == "features.json", f.name == _INFO)):
            target = f"{data_dir.rstrip('/')}/{file.relative_to(local)}"
            buckets.bucket_files().put_file(file, target)
