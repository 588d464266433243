"""`rv.evaluate(model, data)`. Batches must equal arrays, and a path must equal `--mode=eval`."""

import csv
import re
import shutil
import tracemalloc
import types

import jax
import numpy as np
import pytest
from PIL import Image

import robust_vit_jax as rv
from robust_vit_jax.config.resolve import resolve
from robust_vit_jax.evaluation.batches import read_batches
from robust_vit_jax.evaluation.journal import Journal
from robust_vit_jax.experiment.evaluate import evaluate_run
from robust_vit_jax.models.preprocessing import Preprocessing
from robust_vit_jax.models.provenance import Provenance, image_digest, remember
from tests.support import tiny_model
from tests.toys import linear_problem

torch = pytest.importorskip("torch")
DataLoader, TensorDataset = torch.utils.data.DataLoader, torch.utils.data.TensorDataset
MODEL, IMAGES, LABELS = linear_problem()
BYTES = np.round(255 * IMAGES).astype(np.uint8)
# Half of the images are whole bytes, which are stored in another way.
IMAGES[::2] = BYTES[::2] / np.float32(255)
PAIRS = TensorDataset(torch.tensor(IMAGES).permute(0, 3, 1, 2), torch.tensor(LABELS))


def evaluate(*data, model=MODEL, **options):
    return rv.evaluate(model, *data, **{"eps": 0.02, "attacks": "pgd5"} | options)


def classifier():
    return tiny_model().replace(class_names=tuple("abcde"))


def batches(images=IMAGES, labels=LABELS, size=50):
    return ((images[i : i + size], labels[i : i + size]) for i in range(0, len(images), size))


def joined(data, model=MODEL):
    return [np.concatenate(part) for part in zip(*read_batches(data, model), strict=True)]


class Endless:
    """A dataset that never raises an IndexError."""

    def __len__(self):
        return len(LABELS)

    def __getitem__(self, index):
        return IMAGES[index % len(self)], LABELS[index % len(self), None]


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(PAIRS, 50, shuffle=True, drop_last=True),
        lambda: DataLoader(PAIRS, 1),
        lambda: DataLoader(PAIRS, 50, collate_fn=lambda rows: tuple(zip(*rows, strict=True))),
        lambda: PAIRS,
        Endless,
        lambda: [(IMAGES[:0], LABELS[:0]), *batches()],
        lambda: ((jax.numpy.asarray(x), y[:, None], "more") for x, y in batches()),
        lambda: ((x.transpose(0, 3, 1, 2).astype(float), list(y)) for x, y in batches()),
        lambda: ({"pixel_values": torch.tensor(x), "label": y, "id": y} for x, y in batches()),
    ],
)
def test_each_form_of_data_gives_the_same_images(make):
    images, labels = joined(make())
    np.testing.assert_array_equal(images, IMAGES, strict=True)
    np.testing.assert_array_equal(labels, LABELS)


@pytest.mark.parametrize("shape", [(3, 8, 8), (1, 28, 28), (3, 3, 3), (3, 8, 3), (13, 5, 5)])
def test_a_tensor_has_its_channels_first_and_an_array_last(shape):
    tensor = torch.rand(2, *shape).bfloat16()
    expected = tensor.float().permute(0, 2, 3, 1).numpy()
    for images in (tensor, expected, expected.astype(jax.numpy.bfloat16)):
        np.testing.assert_array_equal(joined([(images, [0, 1])])[0], expected, strict=True)


def test_bytes_and_pillow_images_are_scaled():
    pictures = list(zip(map(Image.fromarray, BYTES), LABELS, strict=True))
    for data in (batches(BYTES), pictures):
        np.testing.assert_array_equal(joined(data)[0], BYTES / np.float32(255))
    assert joined(pictures, classifier())[0].shape == (120, 8, 8, 3)


def test_a_generator_gives_the_report_and_the_adversarial_images_of_arrays(tmp_path):
    options = {"targets": (LABELS + 1) % 10, "save_adversarial": True, "eps": 0.1}
    expected = evaluate(images=IMAGES, labels=LABELS, workdir=tmp_path / "a", **options)
    assert evaluate(batches(), workdir=tmp_path / "b", **options) == expected
    assert 0 < expected["target_success"]["pgd5"] < 100
    saved = [dict(np.load(tmp_path / name / "adversarial.npz")) for name in "ab"]
    np.testing.assert_equal(*saved)


def test_a_shuffled_loader_resumes(tmp_path, monkeypatch):
    loader, add, added = DataLoader(PAIRS, 50, shuffle=True), Journal.add, []

    def interrupt_once(*arguments):
        added.append(None)
        if len(added) == 30:
            raise KeyboardInterrupt
        add(*arguments)

    monkeypatch.setattr(Journal, "add", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        evaluate(loader, workdir=tmp_path)
    report = evaluate(loader, workdir=tmp_path)
    assert len(added) == 1 + 108  # Each correct image is attacked once.
    assert report["accuracy"] == evaluate(IMAGES, LABELS)["accuracy"]


def test_memory_does_not_follow_the_number_of_batches():
    def model(x):
        return x[:, 0, 0]

    def peak(count):
        data = ((np.full((16, 64, 64, 3), 0.3, np.float32), [0] * 16) for _ in range(count))
        tracemalloc.start()
        assert evaluate(data, model=model, attacks="")["examples"] == 16 * count
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    # The first call also pays for imports and tracing, unless an earlier test has.
    few, many = (min(peak(count), peak(count)) for count in (8, 80))
    assert many < 1.5 * few


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (iter(()), "no images"),
        (IMAGES, "no labels"),
        ((IMAGES, LABELS), r"not \(images, labels\)"),
        (None, "Give the test set once"),
        (3, "Give a path, batches"),
        ([{"a": IMAGES, "label": LABELS}], r"keys \['a', 'label'\]"),
        ([(BYTES.astype(int), LABELS)], "int64. Give floats"),
        ([*batches(), (IMAGES * np.nan, LABELS)], "from nan to nan"),
        ([*batches(), (IMAGES[:2], [0, 10])], "batch at image 120 run from 0 to 10"),
        ([*batches(), (IMAGES[:2], [0])], "each of the 2 images"),
        ([*batches(), (IMAGES[:, :2], LABELS)], r"Image 120 has shape \(2, 4, 3\).* Resize"),
        ([([IMAGES[0], IMAGES[0, :2]], [0, 1])], "shapes .* Resize"),
    ],
)
def test_a_mistake_in_the_data(data, message):
    with pytest.raises(rv.UserError, match=message):
        evaluate(data)


@pytest.mark.parametrize(
    ("images", "options", "message"),
    [
        (4 * IMAGES - 2, {}, "Normalize"),
        (IMAGES[:, :2], {}, "model fails"),
        (IMAGES, {"attacks": "pdg5"}, "pdg5"),
    ],
)
def test_a_mistake_is_found_in_the_first_batch(images, options, message):
    data = batches(images)
    with pytest.raises(rv.UserError, match=message):
        evaluate(data, **options)
    assert len(list(data)) == 2


def test_endless_batches_stop_before_the_disk_is_full(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=100_000))
    with pytest.raises(rv.UserError, match="comes to an end"):
        evaluate((IMAGES, LABELS) for _ in range(100))


def test_a_dataset_that_numbers_the_classes_in_another_way():
    dataset = TensorDataset(torch.zeros(2, 3, 8, 8), torch.tensor([0, 1]))
    dataset.classes = ["a", "c"]
    model = classifier()
    with pytest.raises(rv.UserError, match="'c' is class 1 in the dataset, and 2 in the model"):
        evaluate(DataLoader(dataset), model=model)


def test_hosts_that_read_different_images_are_refused(monkeypatch):
    monkeypatch.setattr("robust_vit_jax.evaluation.given.gather", lambda own: [own, own + 1])
    with pytest.raises(rv.UserError, match="DistributedSampler"):
        evaluate(batches())


def write(root, names, images=BYTES, labels=LABELS):
    """Returns the images and the labels in the order of their files."""
    files = [root / names[label] / f"{index:03}.png" for index, label in enumerate(labels)]
    for file, image in zip(files, images, strict=True):
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(file)
    order = sorted(range(len(files)), key=lambda index: files[index].parts)
    return [images[index] for index in order], labels[order]


def test_a_function_takes_images_of_one_size_as_they_are(tmp_path):
    images, labels = write(tmp_path / "test", "abcdefghij", BYTES.reshape(-1, 2, 8, 3))
    write(tmp_path / "train", "abcdefghij", BYTES[:10], np.arange(10))
    report = evaluate(tmp_path, workdir=tmp_path / "report")
    expected = evaluate(np.stack(images) / np.float32(255), labels)
    assert (report["examples"], report["accuracy"]) == (120, expected["accuracy"])
    with open(tmp_path / "report/failures.csv", encoding="utf-8-sig") as file:
        wrong = {int(row["file"][-7:-4]) for row in csv.DictReader(file) if not row["attack"]}
    predictions = np.asarray(MODEL(BYTES / np.float32(255))).argmax(axis=1)
    assert wrong == set(np.flatnonzero(predictions != LABELS))


def test_a_function_is_asked_once_for_all_that_is_missing(tmp_path):
    names = [f"grade{5 * index}" for index in range(10)]
    images = [image.repeat(1 + index % 2, axis=0) for index, image in enumerate(BYTES)]
    images, labels = write(tmp_path, names, images)
    with pytest.raises(rv.UserError, match=r"differ in size.*data.image_size.*data.classes"):
        evaluate(tmp_path)
    resized = [Image.fromarray(x).resize((4, 4), Image.Resampling.BILINEAR) for x in images]
    report = evaluate(tmp_path, options={"data.image_size": 4, "data.classes": "natural"})
    assert report["accuracy"] == evaluate(np.stack(resized) / np.float32(255), labels)["accuracy"]
    with pytest.raises(rv.UserError, match=re.escape("Did you mean 'data.classes'")):
        evaluate(tmp_path, options={"classes": "natural"})


def test_a_table_with_some_of_the_classes_of_a_grey_model(tmp_path):
    model, images, labels = linear_problem(shape=(4, 4, 1))
    images, labels = np.uint8(255 * images[labels > 6, ..., 0]), labels[labels > 6]
    write(tmp_path, ["images"] * 10, images, labels)
    rows = [f"images/{index:03}.png,{'abcdefghij'[label]}" for index, label in enumerate(labels)]
    (table := tmp_path / "labels.csv").write_text("\n".join(["file,label", *rows]))
    with pytest.raises(rv.UserError, match=r"for 'h' .it has 10 classes, and the images have 3"):
        evaluate(table, model=model)
    (names := tmp_path / "names").write_text("\n".join("abcdefghij"))
    report = evaluate(table, model=model, attacks="", options={"data.classes": names})
    right = np.asarray(model(images / np.float32(255))).argmax(axis=1) == labels
    assert report["accuracy"]["natural"] == pytest.approx(100 * right.mean(), abs=0.01)


@pytest.mark.slow
def test_training_images_are_refused_or_left_out_of_the_models_own_folder(tmp_path):
    images = BYTES.repeat(2, axis=1).repeat(2, axis=2)
    write(tmp_path / "own", "ab", images[:20], np.arange(20) % 2)
    write(tmp_path / "other", "ab", images[12:40], np.arange(28) % 2)
    model = classifier()
    record = np.sort(np.array([image_digest(image) for image in images[:16]], np.uint64))
    options = {"model": remember(model, Provenance(training_images=record)), "attacks": ""}
    own = evaluate(tmp_path / "own", **options)
    assert (own["examples"], own["tested_training_images"]) == (4, 0)
    for data in (tmp_path / "other", [(images[12:40], [0] * 28)]):
        with pytest.raises(rv.UserError, match=r"4 of the 28 .* set allow_training_images=True"):
            evaluate(data, **options)
        assert evaluate(data, allow_training_images=True, **options)["tested_training_images"] == 4


@pytest.mark.slow
def test_a_classifier_gets_the_result_of_the_command(tmp_path):
    crop = Preprocessing("shorter_side", "bicubic", 10)
    model = tiny_model().replace(class_names=tuple("edcba"), preprocessing=crop)
    export = rv.export(model, tmp_path / "export")
    images = [np.tile(image, (3, 3 + index % 3, 1)) for index, image in enumerate(BYTES[:30])]
    write(folder := tmp_path / "images", "abcd", images, np.arange(30) % 4)
    keys = {"model.name": "auto", "model.pretrained": export, "eval.attacks": "pgd5"}
    config = keys | {"data.name": "folder", "data.dir": folder, "threat.eps": 0.02}
    expected = evaluate_run(resolve(config), tmp_path / "a")
    report = evaluate(folder, model=rv.load(export), workdir=tmp_path / "b")
    assert report == {key: expected[key] for key in report}
    assert len({(tmp_path / name / "failures.csv").read_bytes() for name in "ab"}) == 1
