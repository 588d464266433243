"""From a folder with a CSV of labels to a report, predictions and an ONNX file."""

import csv
import io
import json
import runpy
import shutil
import threading

import jax
import numpy as np
import pytest
from PIL import Image

import robust_vit_jax as rv
from robust_vit_jax.main import main
from robust_vit_jax.models.preprocessing import Preprocessing
from tests.support import (
    contents,
    random_batch,
    read_metrics,
    relative_error,
    short_config,
    tiny_model,
)

pytestmark = pytest.mark.slow
CLASSES = ("=dark", "light, é")


def write_photos(folder, count, seed):
    """Dark and light noise. Every tenth image has the wrong label."""
    folder.mkdir()
    random, rows = np.random.default_rng(seed), [("file", "label")]
    for index in range(count):
        pixels = random.integers(0, 100, (9, 12, 3), np.uint8) + np.uint8(150 * (index % 2))
        Image.fromarray(pixels).save(folder / f"{index:03}.png")
        rows.append((f"{index:03}.png", CLASSES[(index + (index % 10 == 0)) % 2]))
    with (folder / "labels.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)
    return folder


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, seen = tmp_path_factory.mktemp("production"), []

    def on_metrics(line):
        seen.append((line, threading.get_ident()))
        if len(seen) == 2:
            raise ConnectionError("The tracker is down.")

    data = {"data__name": "folder", "data__dir": write_photos(folder / "photos", 120, 0)}
    config = short_config(**data, mix__prob=0, threat__eps=0.05, attack__step_size=0.02)
    rv.train(config, folder / "run", on_metrics=on_metrics)
    return folder / "run", seen


@pytest.fixture
def workdir(run, tmp_path):
    return shutil.copytree(run[0], tmp_path / "run")


def test_the_callback_gets_every_line_in_the_callers_thread_even_after_it_failed(run):
    lines, threads = zip(*run[1], strict=True)
    assert list(lines) == read_metrics(run[0])
    assert set(threads) == {threading.get_ident()}


def test_progress_shows_the_epoch_and_the_held_out_score(workdir, capsys):
    score = read_metrics(workdir)[-1]["holdout_pgd10"]
    assert main([f"--workdir={workdir}", "--config.epochs=5"]) == 0
    (line,) = (line for line in capsys.readouterr().err.splitlines() if "25/25 steps" in line)
    assert "epoch 5/5" in line
    assert line.endswith(f"{score:.1f}% attacked")


def test_a_new_folder_is_tested_whole_and_the_report_names_its_failures(
    run, workdir, tmp_path, capsys
):
    new = write_photos(tmp_path / "new", 30, 1)
    flags = ["--mode=eval", f"--config.data.dir={new}", "--config.eval.limit=0"]
    assert main([f"--workdir={workdir}", *flags]) == 0
    report, page = (
        json.loads((workdir / "report.json").read_text()),
        (workdir / "report.md").read_text(),
    )
    assert (report["examples"], report["tested_training_images"]) == (30, 0)
    assert report["verdict"] in page
    assert "guessing would give" in " ".join(capsys.readouterr().out.split())
    assert "](figures/training.png)" in page
    rows = list(csv.reader(io.StringIO((workdir / "failures.csv").read_text("utf-8-sig"))))
    assert rows[1:] == [[f"0{tens}0.png", CLASSES[1], "'=dark", ""] for tens in range(3)]
    assert "`020.png`" in page
    shutil.copytree(run[0].parent / "photos", tmp_path / "copy")
    (tmp_path / "copy/001.png").unlink()
    (tmp_path / "copy/labels.csv").write_text(
        (tmp_path / "copy/labels.csv").read_text().replace("001.png", "#")
    )
    assert main([f"--workdir={workdir}", *flags, f"--config.data.dir={tmp_path}/copy"]) == 0
    copied = json.loads((workdir / "report.json").read_text())
    left = json.loads((run[0] / "report.json").read_text())["data"]["test_examples"]
    assert (copied["tested_training_images"], left - copied["examples"]) in ((0, 0), (0, 1))
    assert "020.png" not in (rv.export(workdir) / "README.md").read_text()


def test_predictions_are_the_models_and_an_unreadable_file_stops_nothing(
    workdir, tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(write_photos(tmp_path / "new", 20, 2))
    (tmp_path / "new/003.png").write_text("damaged")
    shutil.move("004.png", '=1+1,"x".png')
    before, model = contents(workdir), rv.load(workdir)
    assert main([f"--workdir={workdir}", "--mode=predict", "--images=."]) == 0
    out, err = capsys.readouterr()
    rows = list(csv.DictReader(io.StringIO(out)))
    assert (len(rows), "003.png" in err, "1 of the 20 files" in err) == (19, True, True)
    for row in rows:
        expected = jax.nn.softmax(model(model.preprocess(Image.open(row["file"]))[None]))[0]
        assert row["label"] == ("'=dark", CLASSES[1])[expected.argmax()]
        assert float(row["probability"]) == pytest.approx(float(expected.max()), abs=1e-4)
    assert contents(workdir) == before

    assert main([f"--workdir={workdir}", "--mode=predict", '--images==1+1,"x".png']) == 0
    assert capsys.readouterr().out.splitlines()[1].startswith('"\'=1+1,""x"".png",')
    for images, message in (
        ("003.png", "No image in"),
        ("gone", "does not exist"),
        ("", "needs images"),
    ):
        assert main([f"--workdir={workdir}", "--mode=predict", f"--images={images}"]) == 2
        out, err = capsys.readouterr()
        assert (out, message in err) == ("", True)


def test_onnx_runtime_gives_the_models_logits_at_any_batch_size(workdir, monkeypatch):
    onnxruntime = pytest.importorskip("onnxruntime")
    assert main([f"--workdir={workdir}", "--mode=export", "--format=onnx"]) == 0
    file, model = workdir / "export/model.onnx", rv.load(workdir)
    session, (images, _) = onnxruntime.InferenceSession(file), random_batch(7)
    (logits,) = session.run(None, {"images": images.transpose(0, 3, 1, 2)})
    assert relative_error(logits, model(images)) < 1e-5
    assert json.loads(session.get_modelmeta().custom_metadata_map["class_names"]) == list(CLASSES)
    assert b"site-packages" not in file.read_bytes()

    # A module that computes another function is caught, and the earlier export stays.
    before = contents(workdir / "export")
    wrong = "robust_vit_jax.exporting.robust_model.RobustModel.forward"
    monkeypatch.setattr(wrong, lambda self, x: x.flatten(1)[:, :2])
    with pytest.raises(rv.UserError, match="differ from the model's"):
        rv.export(workdir, format="onnx")
    assert contents(workdir / "export") == before

    rv.export(tiny_model(), workdir / "export")  # The old model's ONNX file must not stay there.
    assert (file.exists(), (workdir / "export.earlier/1/model.onnx").exists()) == (False, True)


@pytest.mark.parametrize("kind", ["turned", "transparent", "12-bit"])
def test_the_pytorch_module_has_the_class_names_and_the_preprocessing(tmp_path, kind):
    pytest.importorskip("timm")
    settings = Preprocessing("shorter_side", "bicubic", 10, background="#ff8000", bit_depth=12)
    model = tiny_model().replace(preprocessing=settings, class_names=tuple("abcde"))
    module = runpy.run_path(str(rv.export(model, tmp_path) / "robust_model.py"))["RobustModel"]()
    pixels = np.random.default_rng(0).integers(0, 4096, (20, 31, 4), np.uint16)
    image = Image.fromarray(pixels[..., 0] if kind == "12-bit" else pixels.astype(np.uint8))
    if kind == "turned":
        image.getexif()[0x0112] = 6
    np.testing.assert_allclose(
        module.preprocess(image).permute(1, 2, 0), model.preprocess(image), atol=1e-6
    )
    assert module.class_names == list("abcde")
