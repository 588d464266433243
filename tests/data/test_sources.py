import collections
import importlib.util
import io
import socket

import numpy as np
import pytest
import tensorflow_datasets as tfds
from PIL import Image

import robust_vit_jax as rv
from robust_vit_jax.data.decode import decode
from robust_vit_jax.data.sources import load_dataset
from robust_vit_jax.training.experiment import prepare
from tests.support import short_config, write_classes


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    def refuse(*args):
        pytest.fail("Reading data reached for the network.")

    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)


def folder(path):
    return load_dataset("folder", str(path), 0)


def labelled_correctly(dataset, split):
    return all(image.getpixel((0, 0))[0] == ord(dataset.class_names[y][0]) for image, y in split)


def test_digits_are_split_without_overlap_and_span_the_pixel_range():
    digits = load_dataset("digits", "", 0)
    assert sorted([*digits.train.indices, *digits.test.indices]) == list(range(1797))
    assert set(collections.Counter(label for _, label in digits.test).values()) <= {35, 36, 37}
    assert max(np.asarray(image).max() for image, _ in digits.test) == 255


def test_class_folders_alone_are_split_within_each_class(tmp_path):
    dataset = folder(write_classes(tmp_path, {"b": 10, "a": 5}))
    assert dataset.class_names == ("a", "b")
    assert [label for _, label in dataset.test] == [0, 1, 1]
    assert not set(dataset.train.indices) & set(dataset.test.indices)
    assert labelled_correctly(dataset, dataset.train)


@pytest.mark.parametrize("name", ["test", "Val", "validation"])
def test_a_class_missing_from_the_test_folder_shifts_no_label(tmp_path, name):
    write_classes(tmp_path / "train", {"a": 2, "b": 2, "c": 2})
    write_classes(tmp_path / name, {"c": 3})
    for clutter in ("train/.ipynb_checkpoints/x.png", "train/a/._0.png", "train/a/Thumbs.db"):
        (tmp_path / clutter).parent.mkdir(exist_ok=True)
        (tmp_path / clutter).write_text("not an image")
    dataset = folder(tmp_path)
    assert (len(dataset.train), [label for _, label in dataset.test]) == (6, [2, 2, 2])


def test_a_limit_is_a_sample_of_all_classes(real_images):
    cifar = folder(real_images / "cifar10")
    assert (len(cifar.train), len(cifar.test)) == (50_000, 5_000)
    counts = collections.Counter(label for _, label in cifar.train.limit(500, seed=0))
    assert sum(counts.values()) == 500
    assert min(counts[label] for label in range(10)) > 25


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"": {"a": 5}}, "has 1 class folders"),
        ({"": {"a": 5, "b": 0}}, "b has no images"),
        ({"": {"a": 1, "b": 1}}, "no test images"),
        ({"train": {"a": 1, "b": 1}, "test": {"c": 1}}, "not a class of the training set"),
        ({"training": {"a": 5, "b": 5}, "test": {"a": 5}}, "no train/"),
        ({"train": {"a": 5, "b": 5}, "testing": {"a": 5}}, "testing/ beside train/"),
    ],
)
def test_bad_folders_are_named(tmp_path, layout, message):
    for part, counts in layout.items():
        write_classes(tmp_path / part, counts)
    with pytest.raises(rv.UserError, match=message):
        folder(tmp_path)


def test_a_class_may_be_called_train_or_test(tmp_path):
    counts = {"bus": 5, "test": 5, "train": 5}
    assert folder(write_classes(tmp_path, counts)).class_names == tuple(counts)


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_pixels_without_a_fixed_range_are_refused(tmp_path, dtype):
    Image.fromarray(np.ones((2, 2), dtype)).save(tmp_path / "image.tif")
    with pytest.raises(rv.UserError, match="32-bit"):
        decode(tmp_path / "image.tif")


def test_an_unreadable_test_image_is_named_before_training(tmp_path):
    images = write_classes(tmp_path / "images", {"a": 5, "b": 5})
    for file in (images / "a").iterdir():
        file.write_bytes(file.read_bytes()[:40])
    config = short_config(data__name="folder", data__dir=images, batch_size=8, data__holdout=0)
    with pytest.raises(rv.UserError, match=r"Cannot read the image .*a/\d\.png"):
        rv.train(config, tmp_path / "run")
    assert not (tmp_path / "run").exists()
    experiment = prepare(config)
    with pytest.raises(rv.UserError, match=r"Cannot read the image .*a/\d\.png"):
        list(experiment.training_batches(experiment.initial_model(), range(1)))


@pytest.mark.parametrize("mode", ["L", "P", "RGBA", "CMYK", "I;16", "rotated"])
def test_other_forms_of_a_file_give_the_same_pixels(tmp_path, mode):
    grey = (np.arange(6).reshape(2, 3) * 51).astype(np.uint8)
    image, exif = Image.fromarray(grey), Image.Exif()
    if mode == "I;16":
        image = Image.fromarray(grey.astype(np.uint16) * 257)
    elif mode == "rotated":
        image, exif[0x0112] = image.rotate(90, expand=True), 6
    else:
        image = image.convert(mode)
    file = tmp_path / ("image.tif" if mode == "CMYK" else "image.png")
    image.save(file, exif=exif)
    np.testing.assert_array_equal(decode(file), np.stack([grey] * 3, axis=-1))


class FlatGreys(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {
            "image": tfds.features.Image(shape=(None, None, 3)),
            "label": tfds.features.ClassLabel(names=["0", "z"]),
            "file_name": tfds.features.Text(),
        }
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, manager):
        return {"train": self._generate_examples(40), "test": self._generate_examples(7)}

    def _generate_examples(self, count):
        for index in range(count):
            name, file = "0z"[index % 2], io.BytesIO()
            Image.new("RGB", (8 + index, 8), (ord(name),) * 3).save(file, "PNG")
            yield index, {"image": file.getvalue(), "label": name, "file_name": f"{index}.png"}


def test_a_prepared_tfds_dataset_is_read_and_trained_on(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
        builder = FlatGreys(data_dir=tmp_path / "tfds", file_format="array_record")
        builder.download_and_prepare(
            download_config=tfds.download.DownloadConfig(try_download_gcs=False)
        )
    dataset = load_dataset("flat_greys", str(tmp_path / "tfds"), 0)
    assert (len(dataset.train), len(dataset.test), dataset.class_names) == (40, 7, ("0", "z"))
    assert labelled_correctly(dataset, dataset.train)

    config = short_config(data__name="flat_greys", data__dir=tmp_path / "tfds", method="natural")
    assert rv.train(config, tmp_path / "run")["examples"] == 7

    (tmp_path / "list.txt").write_text("z/5.png\n0/2.png")  # As RobustBench lists ImageNet's.
    config.eval.subset = str(tmp_path / "list.txt")
    assert sorted(image.width - 8 for image, _ in prepare(config).test) == [2, 5]


def test_an_unknown_or_unprepared_tfds_dataset_is_named(tmp_path, monkeypatch):
    with pytest.raises(rv.UserError, match="Did you mean 'cifar10'"):
        load_dataset("cifar_10", str(tmp_path), 0)
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util,
        "find_spec",
        lambda name, *rest: None if name == "tensorflow" else find_spec(name, *rest),
    )
    with pytest.raises(rv.UserError, match="needs TensorFlow"):
        load_dataset("cifar10", str(tmp_path), 0)
