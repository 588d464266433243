import contextlib
import signal
import sqlite3
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import robust_vit_jax as rv
from robust_vit_jax.evaluation.journal import check_none_unfinished, open_journal
from tests.support import contents, tiny_model
from tests.toys import distances, linear_problem

MODEL, IMAGES, LABELS = linear_problem()
SETTINGS = {
    "model": MODEL,
    "images": IMAGES,
    "labels": LABELS,
    "eps": 0.01,
    "attacks": "pgd20",
}
VIT = tiny_model(image_size=4, num_classes=10)
OURS = SETTINGS | {"model": VIT, "eps": 0.2}


def interrupt(attacked, folder, after=20, **changes):
    attacked.limit = len(attacked) + after
    with pytest.raises(KeyboardInterrupt):
        rv.evaluate(**SETTINGS | changes, workdir=folder)


def test_no_image_is_attacked_twice_or_missed(tmp_path, attacked):
    two = {"attacks": "pgd20,cw20"}
    expected, work = rv.evaluate(**SETTINGS | two), sorted(attacked)
    attacked.clear()
    for after in (20, 100):
        interrupt(attacked, tmp_path, after, **two)
    assert rv.evaluate(**SETTINGS | two, workdir=tmp_path) == expected
    assert sorted(attacked) == work


def test_finished_verdicts_serve_our_own_models_only(tmp_path, attacked):
    """Nothing shows that a function has been given another gradient since."""
    for model, again in (MODEL, True), (VIT, False):
        settings = SETTINGS | {"model": model, "workdir": tmp_path}
        report = rv.evaluate(**settings)
        assert attacked
        attacked.clear()
        assert (rv.evaluate(**settings), bool(attacked)) == (report, again)


def test_another_evaluation_neither_ends_unfinished_work_nor_shares_the_file(tmp_path, attacked):
    interrupt(attacked, tmp_path)
    rv.evaluate(**SETTINGS | {"attacks": "cw20"}, workdir=tmp_path)
    with pytest.raises(rv.UserError, match="unfinished evaluation"):
        rv.evaluate(**SETTINGS | {"eps": 0.02}, workdir=tmp_path)
    with open_journal(tmp_path), pytest.raises(rv.UserError, match="Wait for the other evaluation"):
        rv.evaluate(**SETTINGS, workdir=tmp_path)


def test_files_that_were_in_the_folder_are_kept(tmp_path):
    (tmp_path / "figures").mkdir()
    for name in ("report.md", "figures/mine.png"):
        (tmp_path / name).write_text("Mine")
    rv.evaluate(**SETTINGS | {"attacks": ""}, workdir=tmp_path)
    for name in ("earlier_reports/1.md", "figures/mine.png"):
        assert (tmp_path / name).read_text() == "Mine"


KILLED = """
import os, signal, sys
from robust_vit_jax.runtime.console import Progress
from tests.evaluation.test_resume import SETTINGS, rv

def die(self, *arguments):
    if "APGD-T" in self._bar.desc:
        os.kill(os.getpid(), signal.SIGKILL)

Progress.advance = die
rv.evaluate(**SETTINGS | {"attacks": "autoattack"}, workdir=sys.argv[1])
"""


@pytest.mark.slow
def test_verdicts_outlive_sigkill(tmp_path, attacked):
    killed = subprocess.run([sys.executable, "-c", KILLED, tmp_path], cwd=Path(__file__).parents[2])
    assert killed.returncode == -signal.SIGKILL
    settings = SETTINGS | {"attacks": "autoattack"}
    report, resumed = rv.evaluate(**settings, workdir=tmp_path), set(attacked)
    assert report == rv.evaluate(**settings)
    assert {stage for stage, _ in set(attacked) - resumed} == {"apgd_ce", "apgd_t"}
    assert not any(stage == "apgd_ce" for stage, _ in resumed)


@pytest.mark.parametrize(
    ("changes", "what"),
    [
        ({"model": jax.tree.map(lambda w: w + 1e-6, MODEL)}, "model"),
        ({"images": IMAGES[::-1], "labels": LABELS[::-1]}, "test images"),
        ({"labels": np.roll(LABELS, 1)}, "test images"),
        ({"eps": 0.02}, "threat"),
        ({"norm": "l2"}, "threat"),
        ({"seed": 1}, "seed"),
    ],
)
def test_unfinished_work_on_something_else_is_refused_and_kept(tmp_path, attacked, changes, what):
    interrupt(attacked, tmp_path)
    before = contents(tmp_path)
    with pytest.raises(
        rv.UserError, match=f"unfinished evaluation, which differs in its {what}\\."
    ):
        rv.evaluate(**SETTINGS | changes, workdir=tmp_path)
    assert contents(tmp_path) == before


def test_plain_functions_are_told_apart_by_their_outputs(tmp_path, attacked):
    interrupt(attacked, tmp_path, model=lambda x: MODEL(x))
    with pytest.raises(rv.UserError, match="differs in its model"):
        rv.evaluate(**SETTINGS | {"model": lambda x: MODEL(x // 0.001 * 0.001)}, workdir=tmp_path)


def test_finished_work_gives_way_and_its_outputs_are_kept(tmp_path):
    settings = SETTINGS
    rv.evaluate(**settings, workdir=tmp_path, save_adversarial=True)
    before, wider = contents(tmp_path), settings | {"eps": 0.02}
    assert rv.evaluate(**wider, workdir=tmp_path) == rv.evaluate(**wider)
    earlier = tmp_path / "earlier_reports"
    assert (earlier / "1.html").read_bytes() == before[tmp_path / "report.html"]
    assert (earlier / "1.npz").read_bytes() == before[tmp_path / "adversarial.npz"]
    assert (earlier / "1.figures/examples.png").read_bytes() == before[
        tmp_path / "figures/examples.png"
    ]
    assert "](1.figures/examples.png)" in (earlier / "1.md").read_text()
    assert not (tmp_path / "adversarial.npz").exists()


def test_images_that_are_asked_for_later_are_found_again(tmp_path):
    model = VIT
    labels = model(IMAGES).argmax(axis=-1)
    settings = {"eps": 0.2, "attacks": "pgd20", "workdir": tmp_path}
    report = rv.evaluate(model, IMAGES, labels, **settings)
    assert rv.evaluate(model, IMAGES, labels, **settings, save_adversarial=True) == report
    with np.load(tmp_path / "adversarial.npz") as saved:
        accuracy = 100 * np.mean(model(saved["images"]).argmax(axis=-1) == labels)
    assert report["accuracy"]["pgd20"] == pytest.approx(accuracy)
    assert accuracy < 80


def test_a_damaged_journal_is_named(tmp_path):
    (tmp_path / "evaluation.sqlite").write_text("Not a database, though long enough for one. " * 9)
    with pytest.raises(rv.UserError, match="delete it to start the evaluation again"):
        rv.evaluate(**SETTINGS, workdir=tmp_path)


def test_finished_verdicts_of_another_release_are_not_trusted(tmp_path, attacked):
    rv.evaluate(**OURS, workdir=tmp_path)
    work = sorted(attacked)
    attacked.clear()
    with contextlib.closing(sqlite3.connect(tmp_path / "evaluation.sqlite")) as database, database:
        database.execute("UPDATE subject SET identity = json_set(identity, '$.release', '0.0.1')")
    rv.evaluate(**OURS, workdir=tmp_path)
    assert sorted(attacked) == work != []


@pytest.mark.parametrize(
    ("changes", "what"),
    [({"targets": (LABELS + 1) % 10}, "threat"), ({"source": MODEL}, "threat and model")],
)
def test_targets_and_a_source_make_it_another_evaluation(tmp_path, attacked, changes, what):
    interrupt(attacked, tmp_path)
    with pytest.raises(rv.UserError, match=f"differs in its {what}"):
        rv.evaluate(**SETTINGS | changes, workdir=tmp_path)


@pytest.mark.parametrize(
    ("first", "second"), [("float32", "float16"), ("float16", "float32"), ("bfloat16", "float16")]
)
def test_resisting_coarse_passes_does_not_count_for_finer_ones(tmp_path, attacked, first, second):
    interrupt(attacked, tmp_path, 60, precision=first, batch_size=8)
    before = set(attacked)
    attacked.clear()
    rv.evaluate(**SETTINGS, precision=second, batch_size=8, workdir=tmp_path)
    again = {place for _, place in before & set(attacked)}
    reach = distances(MODEL, IMAGES, LABELS, "linf")
    resisted = {place for _, place in before if reach[place] > 0.0101}
    assert len(resisted) > 10
    assert again == set() if first == "float32" else resisted <= again < {p for _, p in before}
    check_none_unfinished(tmp_path)


def test_a_larger_radius_attacks_only_what_resisted_a_smaller_one(attacked):
    radii, reach = [0.005, 0.01, 0.02], distances(MODEL, IMAGES, LABELS, "linf")
    settings = SETTINGS | {"attacks": "apgd_t", "curve": radii, "curve_attacks": "apgd_t,pgd20"}
    report = rv.evaluate(**settings)
    for point in report["curve"]:
        expected = pytest.approx(100 * np.mean(reach > point["eps"]))
        assert point["accuracy"] == point["attacks"]["apgd_t"] == expected
        assert 0 <= point["attacks"]["pgd20"] - point["accuracy"] < 10
    # The main radius and the smallest start afresh, and the curve reuses the main radius.
    expected = 2 * np.sum(reach > 0) + np.sum(reach > 0.01)
    assert sum(name == "apgd_t" for name, _ in attacked) == expected
