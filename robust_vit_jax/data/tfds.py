"""Image classification datasets from TensorFlow Datasets."""

import functools
import importlib.util
import os
import re
from typing import Any

import numpy as np
from PIL import Image

from robust_vit_jax.console import log
from robust_vit_jax.data.dataset import Dataset, Split
from robust_vit_jax.errors import UserError, first_line, unknown


def load_tfds(name: str, directory: str) -> Dataset:
    """Opens a prepared dataset, without the network; downloads and prepares it if there is none."""
    import tensorflow_datasets as tfds  # Slow to import.
    from tensorflow_datasets.core import read_only_builder

    data_dir = os.path.expanduser(directory) or None
    try:
        builder = read_only_builder.builder_from_files(name, data_dir=data_dir)
    except tfds.core.DatasetNotFoundError:
        builder = _prepare(tfds, name, data_dir)
    except ValueError as error:
        raise UserError(
            f"TFDS cannot open {name!r}: {first_line(error)}. Check data.name."
        ) from error

    info = builder.info
    _check_features(tfds, name, info)
    if info.file_format != tfds.core.FileFormat.ARRAY_RECORD:
        raise UserError(
            f"{builder.data_dir} is not in the ArrayRecord format. Set data.dir to a new folder, "
            "and the dataset will be prepared there."
        )
    # Where there are both, as in ImageNet, the test split is the one without public labels.
    test_name = next((split for split in ("validation", "test") if split in info.splits), None)
    if "train" not in info.splits or test_name is None:
        raise UserError(
            f"{name} has the splits {', '.join(info.splits)}. Choose a dataset with train, and "
            "with validation or test."
        )
    train, test = (_split(tfds, builder, split) for split in ("train", test_name))
    channels = 1 if info.features["image"].shape[-1] == 1 else 3
    class_names = tuple(info.features["label"].names)
    return Dataset(train, test, class_names, channels, f"{info.full_name}:{len(train)}")


def _prepare(tfds: Any, name: str, data_dir: str | None) -> Any:
    known = ["digits", "folder", *tfds.list_builders(with_community_datasets=False)]
    if re.split("[/:]", name)[0] not in known:
        raise unknown("dataset", name, known)
    if importlib.util.find_spec("tensorflow") is None:
        raise UserError(
            f"{name} is not prepared in {data_dir or tfds.core.constants.DATA_DIR}, and preparing "
            'it needs TensorFlow. Run pip install ".[tfds]" in the checkout, or set data.dir to a '
            "TFDS folder that has it. For your own images, set data.name=folder."
        )
    import tensorflow as tf

    tf.config.set_visible_devices([], "GPU")  # It would take the memory that JAX needs.
    log.info("Downloading and preparing %s. This happens once.", name)
    try:
        builder = tfds.builder(name, data_dir=data_dir, file_format="array_record")
        _check_features(tfds, name, builder.info)
        # The copies that TFDS hosts are in another format.
        builder.download_and_prepare(
            download_config=tfds.download.DownloadConfig(try_download_gcs=False)
        )
    except UserError:
        raise
    except (OSError, ValueError, AssertionError, tfds.download.DownloadError) as error:
        raise UserError(
            f"TFDS could not prepare {name}. Check data.name, the connection and the disk, or "
            f"follow what it says: {error}"
        ) from error
    return builder


def _check_features(tfds: Any, name: str, info: Any) -> None:
    features = info.features
    labelled = "label" in features and isinstance(features["label"], tfds.features.ClassLabel)
    if "image" not in features or not labelled:
        raise UserError(
            f"{name} has the features {', '.join(features.keys())}. Choose a dataset with an "
            "image and a class label."
        )


def _split(tfds: Any, builder: Any, split: str) -> Split:
    source = builder.as_data_source(split=split)
    feature = next((name for name in ("file_name", "id") if name in builder.info.features), None)

    @functools.cache
    def names() -> list[str]:
        undecoded = {"image": tfds.decode.SkipDecoding()}
        found = (example[feature] for example in builder.as_data_source(split, decoders=undecoded))
        return [os.fsdecode(name) if isinstance(name, bytes) else str(name) for name in found]

    def read(index: int) -> tuple[Image.Image, int]:
        example = source[index]
        pixels = example["image"]
        image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels[..., :3])
        return image, int(example["label"])

    return Split(read, np.arange(len(source)), names if feature else None)
