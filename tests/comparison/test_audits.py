"""Comparisons of audits, and of the work directories of `rv.evaluate`."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import robust_vit_jax as rv
from robust_vit_jax.comparison import accuracy_curves, curves
from robust_vit_jax.comparison.rows import make_rows
from robust_vit_jax.comparison.runs import read_run
from robust_vit_jax.main import main
from tests.toys import distances, linear_problem

WEAK, STRONG = [0, 0, 1, 2, 3, 9], [0, 4, 9, 10, 12, np.inf]
FILES = [f"{'ab'[i % 2]}/{i}.png" for i in range(6)]
INDICES = list("012345")
TRAINED = {"checkpoint": {"kind": "last", "step": 20, "epoch": 2}}


def interval(row, column):
    return [float(row[f"{column}_difference{end}"]) for end in ("_low", "", "_high")]


def legend(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


def rows_of(*workdirs):
    return make_rows([read_run(str(workdir)) for workdir in workdirs])


def test_audits_at_two_sizes_get_their_names_medians_and_differences(make_audit, compare):
    first = make_audit(WEAK, "timm/resnet18.a1_in1k", data__image_size=224)
    done = compare(first, make_audit(STRONG, "/home/me/models/mine.onnx", data__image_size=64))
    assert [row["name"] for row in done.rows] == ["timm/resnet18.a1_in1k", "models/mine.onnx"]
    assert [255 * float(row["median_radius_mean"]) for row in done.rows] == pytest.approx([2.5, 10])
    assert done.printed.splitlines()[2].endswith(" 2.5 |")
    assert interval(done.rows[1], "natural")[1] == pytest.approx(100 / 6)
    assert interval(done.rows[1], "worst_case")[1] == pytest.approx(50)
    assert done.rows[0]["natural_difference"] == ""
    assert done.printed in (done.out / "table.md").read_text("utf-8")
    assert "$+50.00$" in (done.out / "differences.tex").read_text("utf-8")
    assert [file.name for file in done.out.glob("*.png")] == ["accuracy.png"]
    assert "also differ" not in done.notes
    compare(first)
    assert not (done.out / "differences.tex").exists()


def test_under_l2_two_sizes_are_refused(make_audit, refusal):
    l2 = {"threat__norm": "l2", "threat__eps": 8 / 255}
    audits = (make_audit(WEAK, f"{n}", report={"image_shape": [n, n, 3]}, **l2) for n in (8, 16))
    assert "is 8×8×3 in the first and 16×16×3" in refusal(*audits)


def test_images_are_paired_by_name_from_any_folder_above_and_in_any_order(make_audit, compare):
    order = [3, 0, 5, 1, 2, 4]
    files, levels = [f"test/{FILES[i]}" for i in order], [WEAK[i] for i in order]
    run = make_audit(levels, files=files, report=TRAINED, data__split_seed=1)
    audit = make_audit(WEAK, "a/b", data__dir=str(Path("images/test").absolute()))
    for pair in ((audit, run), (run, audit)):
        row = compare(*pair).rows[1]
        # The width is that of six images on which the models agree.
        assert interval(row, "worst_case") == pytest.approx([-34.65, 0, 34.65], abs=0.01)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"files": [*FILES[:5], "b/new.png"]}, "a test image is b/5.png (b) in the first"),
        ({"data__dir": "foggy"}, "images in the first and foggy"),
        ({"model": "", "report": {"images_path": "foggy"}}, "images in the first and foggy"),
        ({"report": {"source": "other"}}, "transferred from other"),
        ({"report": {"target_success": {}}}, "untargeted in the first and targeted"),
    ],
)
def test_other_images_or_another_kind_of_attack_are_refused(make_audit, refusal, second, message):
    assert message in refusal(make_audit(WEAK, "a"), make_audit(STRONG, **{"model": "b"} | second))


def test_files_that_may_have_changed_are_not_paired_in_silence(make_audit, compare):
    audits = (make_audit(WEAK, digest, report={"images_digest": digest}) for digest in "ab")
    assert "If the files have changed" in compare(*audits).notes


def test_arrays_are_paired_only_by_their_digest(make_audit, compare, refusal):
    def evaluated(digest, side=4):
        facts = {"images_digest": digest, "image_shape": [side, side, 3]} if digest else {}
        return make_audit(WEAK, files=INDICES, report=facts)

    first = evaluated("one")
    done = compare(first, evaluated("one"))
    assert (done.rows[0]["name"], done.rows[1]["natural_difference"]) == (first.name, "0.0")
    assert "Warning" not in done.notes
    assert "digest of the test images" in refusal(first, evaluated("two"))
    assert "given twice" in refusal(first, f"{first}/")
    for unknown in (evaluated("two", side=8), evaluated("")):
        done = compare(first, unknown)
        assert "natural_difference" not in done.rows[1]
        assert "none are paired" in done.notes


def test_under_other_attacks_only_the_natural_accuracy_is_compared(make_audit, compare):
    audit = make_audit(WEAK, "a/b", data__dir="images/test")
    files = [f"test/{file}" for file in FILES]
    run = make_audit(STRONG, files=files, attack="pgd20", report=TRAINED)
    function = make_audit(STRONG, report={"images_path": "images/test"})
    done = compare(audit, run, function)
    assert [field for field in done.rows[1] if field.endswith("nce")] == ["natural_difference"]
    assert [bool(row["median_radius_mean"]) for row in done.rows] == [True, False, True]
    assert f"--workdir={run} --mode=eval --config.eval.attacks=radius,pgd20\n" in done.notes
    assert "eps=8/255, attacks=['radius', 'pgd20'], step_size=2/255, workdir=" in done.notes


@pytest.mark.parametrize("text", [None, "file,class,radius\n" + "a/0.png,a,1\n" * 6, "\xff,"])
def test_a_table_of_images_that_is_missing_or_not_the_reports_is_not_used(
    make_audit, compare, text
):
    audit = make_audit(STRONG, "b")
    (audit / "images.csv").unlink()
    if text:
        (audit / "images.csv").write_text(text, "latin-1")
    done = compare(make_audit(WEAK, "a"), audit)
    assert "natural_difference" not in done.rows[1]
    assert f"To get it, evaluate again: {audit}" in done.notes


def test_seeds_that_disagree_widen_the_interval_of_their_row(make_audit, compare):
    def width(*seeds):
        runs = [make_audit(20 * x, report=TRAINED, seed=seed) for seed, x in enumerate(seeds)]
        low, value, high = interval(compare(audit, *runs).rows[1], "worst_case")
        assert value == pytest.approx(25)
        return high - low

    audit = make_audit([1] * 80, "a")
    assert width([9, 1, 1, 1], [9, 1, 1, 1]) < 25 < 100 < width([9, 9, 1, 1], [1, 1, 1, 1])


def test_an_image_that_broke_at_its_runs_own_spelling_of_eps_is_broken(make_audit, compare):
    rounded = make_audit([1, 9], "b", threat__eps=0.03137255)
    table = rounded / "images.csv"
    table.write_text(table.read_text().replace(repr(1 / 255), "0.03137255"))
    assert compare(make_audit([1, 9], "a"), rounded).rows[1]["worst_case_difference"] == "0.0"


def test_audits_of_a_file_that_has_changed_are_told_apart(make_audit, compare):
    audits = make_audit(WEAK, "best.pth"), make_audit(STRONG, "best.pth")
    assert [row["name"] for row in compare(*audits).rows] == [f"best.pth in {a}" for a in audits]


def test_an_unfinished_audit_is_not_told_to_train(make_audit, compare):
    audit = make_audit(WEAK, "a/b")
    (audit / "report.json").rename(audit / "evaluation.sqlite")
    done = compare(audit, make_audit(WEAK, "c"))
    assert done.rows[0]["name"] == "a/b"
    assert f"finish it: robust-vit --workdir={audit} --mode=eval\n" in done.notes


def test_each_legend_lists_only_what_is_drawn_in_its_rows_colour(make_audit):
    point = {"accuracy": 50, "interval": [0, 100], "attacks": {"pgd20": 50}}
    sampled = {"curve": [point | {"eps": 0}, point | {"eps": 4 / 255}]}
    rows = rows_of(
        make_audit(WEAK, "no curve", attack="pgd20"),
        make_audit(STRONG, r"_$\no{math$"),
        make_audit(WEAK, attack="pgd20", report=TRAINED | sampled),
    )
    training, figure = curves.make_figure(rows), accuracy_curves.make_figure(rows)
    figure.legends[0].get_window_extent()  # Bad mathtext would raise here.
    assert legend(training) == [rows[2].name]
    assert legend(figure) == [r"_$\no{math$ (Radius search)", f"{rows[2].name} (PGD-20)"]
    searched, points = figure.axes[0].lines
    levels, accuracy = searched.get_data()
    assert accuracy == pytest.approx([100 * np.mean(np.array(STRONG) > x + 1e-9) for x in levels])
    assert points.get_xdata() == pytest.approx([0, 4, 8])
    assert points.get_color() == training.axes[0].lines[0].get_color() != searched.get_color()


@pytest.mark.slow
def test_a_real_audit_compares_with_rv_evaluate_and_its_code_is_not_run(
    compare, refusal, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    model, images, labels = linear_problem()
    pixels, order = np.uint8(np.round(255 * images)), np.argsort(labels, stable=True)
    for index, label in enumerate(labels):
        Path(f"images/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels[index]).save(f"images/{label}/{index:03}.png")
    code = "from tests.toys import linear_problem\nf = lambda: linear_problem()[0]"
    Path("mine.py").write_text(code)
    flags = "--eps 0.03 --classes sorted --config.eval.attacks=pgd20 --workdir audit"
    assert main(shlex.split(f"audit mine.py:f images {flags}")) == 0
    Path("mine.py").write_text("raise SystemExit(9)")

    x, y = pixels[order] / np.float32(255), labels[order]
    other = type(model)(model.func, model.args[0] + 0.3 * model.args[0][::-1])
    settings = {"eps": 0.03, "attacks": "pgd20"}
    rv.evaluate(other, x, y, workdir="arrays", **settings)
    rv.evaluate(other, "images", options={"data.classes": "sorted"}, workdir="path", **settings)
    rv.evaluate(other, x[::-1], y[::-1], workdir="reversed", **settings)
    first, *rows = compare("audit", "arrays", "path").rows
    ours, theirs = (np.mean(distances(each, x, y, "linf") > 0) for each in (other, model))
    assert [row["name"] for row in (first, *rows)] == ["mine.py:f", "arrays", "path"]
    for row in rows:
        assert interval(row, "natural")[1] == pytest.approx(100 * (ours - theirs)) != 0
        gap = float(row["worst_case_mean"]) - float(first["worst_case_mean"])
        assert interval(row, "worst_case")[1] == pytest.approx(gap)
    assert json.loads(Path("path/report.json").read_text())["images_path"] == "images"
    assert "digest" in refusal("arrays", "reversed")
