"""Finds a TFDS dataset's folder, or downloads and prepares it, once."""

import importlib.util
import os
import re
import shlex
import sys
import tempfile
from pathlib import Path
from typing import Any

from robust_vit_jax.errors import UserError, first_line, unknown
from robust_vit_jax.runtime.cache import cache_folder
from robust_vit_jax.runtime.console import log
from robust_vit_jax.storage.buckets import bucket_files, in_bucket
from robust_vit_jax.storage.locks import locked

_INFO = "dataset_info.json"
_IMAGENET_ARCHIVES = ("ILSVRC2012_img_train.tar", "ILSVRC2012_img_val.tar")


def find_prepared(name: str, data_dir: str) -> Any:
    """A builder that reads the prepared files, or None."""
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core import read_only_builder

    try:
        return read_only_builder.builder_from_files(name, data_dir=data_dir)
    except tfds.core.DatasetNotFoundError:
        return None
    except ValueError as error:
        raise UserError(
            f"TFDS cannot open {name!r}: {first_line(error)}. Check data.name."
        ) from error


def feature_keys(name: str, info: Any) -> tuple[str, str]:
    """Those of the image and of its label."""
    import tensorflow_datasets as tfds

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


def prepare(name: str, data_dir: str) -> Any:
    """Of several processes that share `data_dir`, one prepares and the others wait for it."""
    import tensorflow_datasets as tfds

    known = ["digits", "folder", *tfds.list_builders(with_community_datasets=False)]
    builder_name = re.split("[/:]", name)[0]
    if builder_name not in known:
        raise unknown("dataset", name, known)
    if not in_bucket(data_dir) and Path(data_dir, _INFO).exists():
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
        raise UserError(
            f"TFDS cannot open {name!r}: {first_line(error)}. Check data.name."
        ) from error
    feature_keys(name, builder.info)
    if builder.is_prepared():  # By a TFDS so old that only the builder's code can describe it.
        return builder
    downloads = Path(cache_folder() if in_bucket(data_dir) else data_dir, "downloads")
    _check_manual_download(builder, downloads / "manual", data_dir)
    waiting = f"Waiting for another process to prepare {name} in {data_dir}."
    with locked(os.path.join(data_dir, f".{builder_name}.lock"), wait_message=waiting):
        if find_prepared(name, data_dir) is None:
            log.info("Downloading and preparing %s in %s. This happens once.", name, data_dir)
            if in_bucket(data_dir):
                _build_and_upload(name, data_dir, downloads)
            else:
                _build(name, data_dir, downloads)
    return find_prepared(name, data_dir)


def _import_tensorflow() -> None:
    """With no accelerator in its sight: it would take the memory that JAX needs."""
    imported = "tensorflow" in sys.modules
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    import tensorflow as tf

    try:
        for kind in ("GPU", "TPU"):
            tf.config.set_visible_devices([], kind)
    except RuntimeError:
        if not imported:  # Otherwise the user's own code has started it, as it chose.
            raise


def _check_manual_download(builder: Any, manual: Path, data_dir: str) -> None:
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
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core.download import downloader

    # With TFDS's ten tries, each after twice the wait, a missing network takes minutes to show.
    downloader.MAX_RETRIES = 4
    try:
        # The copies that TFDS hosts are in another format.
        tfds.builder(name, data_dir=data_dir, file_format="array_record").download_and_prepare(
            download_dir=downloads,
            download_config=tfds.download.DownloadConfig(try_download_gcs=False),
        )
    except (requests.RequestException, tfds.download.DownloadError) as error:
        raise UserError(
            f"Cannot download {name} ({first_line(error)[:200]}). Check the network connection, "
            "or prepare it on another machine and set data.dir to a copy of that folder."
        ) from error
    except Exception as error:  # A builder is free to raise anything.
        raise UserError(
            f"TFDS could not prepare {name}. Check the disk, or follow what it says: "
            + " ".join(str(error).split())[:1000]
        ) from error


def _build_and_upload(name: str, data_dir: str, downloads: Path) -> None:
    """ArrayRecord files cannot be written to a bucket directly."""
    downloads.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=downloads) as local:
        _build(name, local, downloads)
        files = [file for file in Path(local).rglob("*") if file.is_file()]
        # TFDS takes a dataset to be there once these two are.
        for file in sorted(files, key=lambda f: (f.name == "features.json", f.name == _INFO)):
            bucket_files().put_file(file, f"{data_dir.rstrip('/')}/{file.relative_to(local)}")
