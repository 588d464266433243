import csv
import shutil

import pytest
from PIL import Image

import robust_vit_jax as rv
from robust_vit_jax.config.resolve import resolve
from robust_vit_jax.data.labels import find_classes
from robust_vit_jax.experiment.check import check_run
from robust_vit_jax.experiment.evaluate import evaluate_run
from tests.support import short_config, tiny_model, write_classes

NUMBERS = [str(number) for number in range(1000)]


@pytest.mark.parametrize(
    ("names", "known", "expected"),
    [
        (["b", "d"], ["d", "c", "b"], [2, 0]),
        (["a", "x"], ["a", "b"], [0, None]),
        (["e\u0301"], ["a", "\u00e9"], [1]),
        (["n01440764", "n15075141", "n00000000"], NUMBERS, [0, 999, None]),
        (["n01440764"], NUMBERS[:999], [None]),
        (["0", "1"], NUMBERS, [None, None]),
        (sorted(NUMBERS[:11]), list("abcdefghijk"), [0, 1, 10, *range(2, 10)]),
        (["crane", "crane"], ["crane", "crane"], [0, 1]),
    ],
)
def test_classes_are_found_by_name_wnid_or_number(names, known, expected):
    assert find_classes(names, known, named=not known[0].isdecimal()).labels == expected


def test_a_checkpoints_numbers_are_names_in_the_order_of_its_folders():
    def find(names, known):
        return find_classes(names, known, named=True).labels

    assert find(["0", "2"], ["0", "1", "2"]) == [0, 2]
    assert find(["n01440764"], sorted(NUMBERS)) == [None]
    assert find(["0", "1", "2"], ["1", "2", "3"]) == [None, 0, 1]


def test_wnids_have_imagenets_labels(real_images):
    with (real_images / "imagenet-photos/labels.csv").open() as file:
        rows = list(csv.DictReader(file))
    found = find_classes([row["file"].split("/")[0] for row in rows], NUMBERS, named=False).labels
    assert found == [int(row["imagenet_index"]) for row in rows]


@pytest.mark.slow
def test_a_folder_of_some_wnids_is_evaluated_whole_against_1000_classes(tmp_path):
    model = tiny_model(num_classes=1000)
    model.params["head"]["bias"] = model.params["head"]["bias"].at[217].set(1e3)
    rv.export(model, tmp_path / "weights")
    # A tench, an English springer and a parachute: 0, 217 and 701.
    write_classes(tmp_path / "photos", {"n01440764": 5, "n02102040": 3, "n03888257": 2})
    sizes = {"name": "vit", "width": 16, "depth": 3, "heads": 2, "mlp_ratio": 2, "patch_size": 2}
    data = {"name": "folder", "dir": tmp_path / "photos", "image_size": 8}
    model = {**sizes, "pretrained": tmp_path / "weights"}
    config = resolve({"model": model, "data": data, "eval": {"attacks": ""}})
    report = evaluate_run(config, tmp_path / "run")
    assert (report["examples"], report["accuracy"]["natural"]) == (10, 30)
    by_class = {row["class"]: row["accuracy"]["natural"] for row in report["per_class"]}
    assert by_class == {"n01440764": 0, "n02102040": 100, "n03888257": 0}


@pytest.mark.slow
def test_a_checkpoint_gives_the_labels_of_any_folder(tmp_path):
    def config(folder):
        plain = {"mix__prob": 0, "data__crop_padding": 0, "data__holdout": 0, "eval__attacks": ""}
        changes = {"method": "natural", "epochs": 15, "optimizer__lr_drops": "", **plain}
        changes["eval__limit"] = 0
        return short_config(data__name="folder", data__dir=tmp_path / folder, **changes)

    for name, colour in ("blue", (0, 0, 255)), ("green", (0, 255, 0)), ("red", (255, 0, 0)):
        (tmp_path / "all" / name).mkdir(parents=True)
        for index in range(15):
            Image.new("RGB", (8, 8), colour).save(tmp_path / "all" / name / f"{index}.png")
    assert rv.train(config("all"), tmp_path / "run")["accuracy"]["natural"] == 100

    for copy in ("new/red", "more/Val/red", "more/Val/green", "more/Val/blue"):
        shutil.copytree(tmp_path / "all" / copy.rpartition("/")[2], tmp_path / copy)
    (tmp_path / "more/Val/red/0.png").unlink()
    for folder, count in ("new", 15), ("more", 44), ("more/Val", 44):
        report = evaluate_run(config(folder), tmp_path / "run")
        assert (report["examples"], report["accuracy"]["natural"]) == (count, 100)
        assert "flatter" in report["warnings"][0]
    (tmp_path / "more/Val/red/phone.heic").write_text("in a format that is not read")
    assert "ignored: 1 here" in evaluate_run(config("more"), tmp_path / "run")["warnings"][-1]
    (tmp_path / "new/red").rename(tmp_path / "new/pink")
    with pytest.raises(rv.UserError, match="does not know 'pink'"):
        evaluate_run(config("new"), tmp_path / "run")


@pytest.mark.slow
def test_a_run_keeps_to_its_own_images_and_its_own_fifth(tmp_path, monkeypatch):
    images = write_classes(tmp_path / "val", {"a": 10, "b": 10})
    shutil.copy(images / "a/0.png", images / "a/no extension")
    plain = {"method": "natural", "data__holdout": 0, "eval__attacks": ""}
    config = short_config(data__name="folder", data__dir=images, epochs=1, **plain)
    with monkeypatch.context() as patch:  # As a run that knew images by their extension alone.
        patch.setattr("robust_vit_jax.data.listing.is_image", lambda path: False)
        rv.train(config, tmp_path / "run")
    assert evaluate_run(config, tmp_path / "run")["examples"] == 4
    assert "16 to train on" in check_run(config, tmp_path / "run")
    assert "17 to train on" in check_run(config, tmp_path / "new")
    (images / "a/0.png").unlink()
    (tmp_path / "link").symlink_to(images)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for spelling in (str(images), f"{images}/", "val", "~/val", "link"):
        config.data.dir = spelling
        with pytest.raises(rv.UserError, match="may hold training images"):
            evaluate_run(config, tmp_path / "run")

    # A run that was started elsewhere, with a relative path, means another folder by that path.
    saved = tmp_path / "run/config.json"
    saved.write_text(saved.read_text().replace(str(images), "val"))
    config.data.dir = "./val/"
    with pytest.raises(rv.UserError, match="may hold training images"):
        evaluate_run(config, tmp_path / "run")
    config.data.dir = str(images)
    assert evaluate_run(config, tmp_path / "run")["examples"] == 20


@pytest.mark.parametrize(
    ("names", "known", "expected"),
    [
        (["CAT", "Straße", "cafe\u0301"], ["STRASSE", "CAFÉ", "cat"], [2, 0, 1]),
        (["A", "a", "b"], ["a", "A", "B"], [1, 0, 2]),
        (["Crane", "cat"], ["crane", "cat", "crane"], [None, 1]),
    ],
)
def test_case_and_unicode_forms_count_only_where_they_tell_classes_apart(names, known, expected):
    assert find_classes(names, known, named=True) == (expected, None)


def test_wnids_are_a_guess_unless_the_model_names_imagenets_classes():
    assert "usual order" in find_classes(["n01440764"], NUMBERS, named=False).guess
    names = ["tench, Tinca tinca", *NUMBERS[1:-1], "toilet tissue"]
    assert find_classes(["n01440764"], names, named=True) == ([0], None)
