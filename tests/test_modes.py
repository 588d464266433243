"""One short use of each mode but plan. `make test-newest` runs this file on the newest JAX."""

import csv
import json

import numpy as np
import pytest
from PIL import Image

import robust_vit_jax as rv
from robust_vit_jax import compare
from robust_vit_jax.main import main
from tests.support import SHORT_RUN, assert_same_run, contents, random_batch

SHORT = ["--config=configs/quickstart.py", *(f"--config.{k}={v}" for k, v in SHORT_RUN.items())]
IMAGES, _ = random_batch(shape=(8, 8, 1))


def read_report(workdir):
    return json.loads((workdir / "report.json").read_text())


def test_check_describes_the_run_and_writes_only_a_figure(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main([*SHORT, "--mode=check", "--config.epochs=2"]) == 0
    output = capsys.readouterr()
    assert "84 to train on, 16 held out, 37 to test" in output.out
    assert "3 epochs (15 steps), which is longer than the run" in output.out
    assert list(contents(tmp_path)) == [tmp_path / "runs/quickstart/figures/batch.png"]


def test_train_resumes_from_the_work_directory_alone(finished, tmp_path):
    assert main([*SHORT, f"--workdir={tmp_path}", "--config.epochs=3"]) == 0
    assert main([f"--workdir={tmp_path}", "--config.epochs=4"]) == 0
    assert_same_run(tmp_path, finished)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "attack"), [("float32", "autoattack"), ("bfloat16", "autoattack_adaptive")]
)
def test_eval_breaks_every_image_when_it_may_change_half_of_each_pixel(copy, precision, attack):
    keys = [f"--config.eval.precision={precision}", f"--config.eval.attacks={attack}"]
    assert main([f"--workdir={copy}", "--mode=eval", "--config.threat.eps=0.5", *keys]) == 0
    accuracy = read_report(copy)["accuracy"]
    assert accuracy["natural"] > accuracy[attack] == 0


def test_predict_gives_the_models_classes(copy, tmp_path, capsys):
    (tmp_path / "images").mkdir()
    pixels = np.round(IMAGES * 255).astype(np.uint8)
    for index, image in enumerate(pixels):
        Image.fromarray(image[..., 0]).save(tmp_path / f"images/{index}.png")
    assert main([f"--workdir={copy}", "--mode=predict", f"--images={tmp_path}/images"]) == 0
    _, *rows = csv.reader(capsys.readouterr().out.splitlines())
    assert [int(row[1]) for row in rows] == rv.load(copy)(pixels / 255).argmax(axis=-1).tolist()


def test_export_loads_as_the_same_function(copy):
    assert main([f"--workdir={copy}", "--mode=export"]) == 0
    np.testing.assert_array_equal(rv.load(copy / "export")(IMAGES), rv.load(copy)(IMAGES))


def test_compare_shows_the_reports_figures(finished, tmp_path, capsys):
    assert compare.main([f"mine={finished}", f"--out={tmp_path}"]) == 0
    [row] = (line for line in capsys.readouterr().out.splitlines() if "mine" in line)
    assert all(f"{figure:.2f}" in row for figure in read_report(finished)["accuracy"].values())
    assert (tmp_path / "curves.png").exists()
