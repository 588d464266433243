"""Every route by which a training image could be tested on, and labels that could be wrong."""

import copy
import functools
import os
import shutil

import jax
import numpy as np
import pytest
from PIL import Image

import robust_vit_jax as rv
from robust_vit_jax.experiment.evaluate import evaluate_run
from robust_vit_jax.main import main
from tests.support import short_config, write_classes

pytestmark = pytest.mark.slow
CLASSES = ("Straße", "cat", os.fsdecode(b"z\xe9bre"))


def config(folder, **changes):
    keys = {"data__name": "folder", "data__dir": folder, "method": "natural", "mix__prob": 0}
    return short_config(
        **keys | {"eval__attacks": "", "epochs": 8, "optimizer__lr": 0.03} | changes
    )


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Noisy red, green and blue images, larger than the model's, and a run on them."""
    root, random = tmp_path_factory.mktemp("colours"), np.random.default_rng(0)
    for split, count in (("train", 16), ("test", 4)):
        for channel, name in enumerate(CLASSES):
            (root / "images" / split / name).mkdir(parents=True)
            for index in range(count):
                pixels = random.integers(100, size=(12, 12, 3)) + 150 * (np.arange(3) == channel)
                Image.fromarray(np.uint8(pixels)).save(root / f"images/{split}/{name}/{index}.png")
    report = rv.train(config(root / "images"), root / "run")
    assert (report["accuracy"]["natural"], report["tested_training_images"]) == (100, 0)
    assert report["warnings"] == []
    rv.export(root / "run")
    return root


@pytest.fixture
def root(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


def leak(root, count=3):
    """Under other names and in another format."""
    for index in range(count):
        Image.open(root / f"images/train/cat/{index}.png").save(
            root / f"images/test/cat/n{index}.bmp"
        )


def assert_refused_unless_allowed(run, settings, workdir, count):
    with pytest.raises(rv.UserError, match=rf"^{count} of the .* eval\.allow_training_images=true"):
        run(settings, workdir)
    settings.eval.allow_training_images = True
    report = run(settings, workdir)
    assert report["tested_training_images"] == count
    assert any(f"{count} of the {report['examples']} test images" in w for w in report["warnings"])


def test_images_that_are_moved_from_training_to_testing(root):
    leak(root)
    shutil.rmtree(root / "images/train")
    assert_refused_unless_allowed(evaluate_run, config(root / "images"), root / "run", 3)


def test_copies_that_are_in_both_from_the_start_are_refused_before_training(root, capsys):
    leak(root)
    assert_refused_unless_allowed(rv.train, config(root / "images", epochs=1), root / "new", 3)
    assert capsys.readouterr().err.count("Compiled") == 1
    # That permission was for those images.
    other = shutil.copytree(root / "images", root / "other")
    assert main([f"--workdir={root}/new", "--mode=eval", f"--config.data.dir={other}"]) == 2


def test_pixels_that_change_under_the_same_name_and_size_are_noticed(root):
    test, train = (root / "images" / split / "cat" for split in ("test", "train"))
    Image.new("RGB", (12, 12), "lime").save(train / "new.bmp")
    rv.train(config(root / "images", epochs=1), root / "new")
    Image.open(test / "0.png").save(train / "new.bmp")
    for epochs in 1, 2:
        with pytest.raises(rv.UserError, match="trained on other images than these"):
            rv.train(config(root / "images", epochs=epochs), root / "new")
    (root / "new/training_images.npy").unlink()
    with pytest.raises(rv.UserError, match="may have been trained on any"):
        evaluate_run(config(root / "images", epochs=1), root / "new")


def test_a_file_that_is_damaged_during_a_run_does_not_end_it(root):
    write_classes(root / "images/train/cat", {"more": 100})
    rv.train(config(root / "images", epochs=1, data__holdout=0), root / "new")
    (root / "images/train/cat/0.png").write_text("damaged")
    report = rv.train(config(root / "images", epochs=2, data__holdout=0), root / "new")
    assert report["checkpoint"]["epoch"] == 2


def test_an_export_that_is_evaluated_at_another_size_or_trained_further(root):
    leak(root)
    start = {"model__pretrained": root / "run/export"}
    larger = config(root / "images", data__image_size=12, **start)
    assert_refused_unless_allowed(evaluate_run, larger, root / "a", 3)
    for index in range(3):
        (root / f"images/train/cat/{index}.png").unlink()
    further = config(root / "images", epochs=1, **start)
    assert_refused_unless_allowed(rv.train, further, root / "b", 3)


def test_a_model_is_never_tested_on_its_own_images_by_our_split(root):
    """The first run trained on all of this folder, which then grows, and is split."""
    folder, start = root / "images/train", {"model__pretrained": root / "run"}
    with pytest.raises(rv.UserError, match="trained on all"):
        rv.train(config(folder, epochs=1, **start), root / "a")
    for file in root.glob("images/test/*/*"):
        file.rename(folder / file.parent.name / f"new{file.name}")
    report = rv.train(config(folder, epochs=1, **start), root / "a")
    assert (report["tested_training_images"], 0 < report["examples"] < 12) == (0, True)
    moved = rv.export(root / "run", root / "published").rename(root / "moved")
    imported = evaluate_run(config(folder, model__pretrained=moved), root / "b")
    assert (imported["tested_training_images"], imported["examples"]) == (0, 12)


def test_extra_images_that_are_test_images(root):
    images = [np.asarray(Image.open(root / f"images/test/cat/{i}.png")) for i in range(2)]
    np.savez(root / "extra.npz", image=images, label=[1, 1])
    extra = config(root / "images", epochs=1, data__extra_images=root / "extra.npz")
    assert_refused_unless_allowed(rv.train, extra, root / "new", 2)


def test_a_handful_in_a_large_test_split_is_counted(root):
    write_classes(root / "large", {"cat": 199})
    shutil.copy(root / "images/train/cat/0.png", root / "large/cat/seen.png")
    (root / "large").rename(root / "images/val")
    shutil.rmtree(root / "images/test")
    report = evaluate_run(config(root / "images", eval__limit=0), root / "run")
    assert (report["tested_training_images"], report["examples"]) == (1, 200)


@pytest.mark.parametrize("source", ["run", "run/export"])
def test_arrays_that_are_given_to_a_loaded_model_or_its_copy(original, source):
    model, files = rv.load(original / source), sorted(original.glob("images/*/cat/[01].png"))
    images = np.stack([model.preprocess(Image.open(file)) for file in files])
    evaluate = functools.partial(rv.evaluate, images=images, labels=[1] * 4, eps=0.1, attacks="")
    for given in (model, jax.device_get(model), copy.deepcopy(model)):
        with pytest.raises(rv.UserError, match=r"2 of the 4 .* allow_training_images=True"):
            evaluate(given)
    assert evaluate(model, allow_training_images=True)["tested_training_images"] == 2
    assert evaluate(jax.tree.map(lambda array: array + 1, model))["warnings"] == []


def test_a_run_without_a_record_is_checked_while_it_can_be_and_doubted_after(root):
    (root / "run/training_images.npy").unlink()
    report = evaluate_run(config(root / "images"), root / "run")
    assert (report["tested_training_images"], report["warnings"]) == (0, [])
    leak(root)
    assert_refused_unless_allowed(evaluate_run, config(root / "images"), root / "run", 3)
    (root / "images/train/cat/0.png").unlink()
    with pytest.raises(rv.UserError, match="may have been trained on any"):
        evaluate_run(config(root / "images"), root / "run")
    allowed = config(root / "images", eval__allow_training_images=True)
    (warning,) = evaluate_run(allowed, root / "run")["warnings"]
    assert "may have been trained on any" in warning


@pytest.mark.parametrize(
    ("names", "order"),
    [
        (("STRASSE", "ＣＡＴ", CLASSES[2].upper()), ""),
        (("a", "b", "c"), "sorted"),
        (("2", "10", "11"), "natural"),
    ],
)
def test_folders_under_other_names_are_matched_or_asked_about(root, names, order):
    for old, new in zip(CLASSES, names, strict=True):
        (root / "images/test" / old).rename(root / "images/test" / new)
    imported = config(root / "images/test", model__pretrained=root / "run/export")
    if order:
        with pytest.raises(rv.UserError, match=r"data\.classes"):
            evaluate_run(imported, root / "new")
    imported.data.classes = order
    report = evaluate_run(imported, root / "new")
    assert (report["accuracy"]["natural"], report["examples"], report["warnings"]) == (100, 12, [])


def test_a_name_that_is_not_text_reaches_every_page(root):
    # Classes that all fare alike get no table, so one image is put in the wrong folder.
    (root / "images/test/cat/0.png").rename(root / "images/test" / CLASSES[2] / "cat.png")
    report = evaluate_run(
        config(root / "images", eval__attacks="pgd5", threat__eps=0.9), root / "run"
    )
    assert report["per_class"][2]["class"] == CLASSES[2]
    assert (root / "run/figures/examples.png").exists()
    assert "z\\udce9bre" in (rv.export(root / "run") / "README.md").read_text()
