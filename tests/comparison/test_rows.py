import json

import numpy as np
import pytest


def test_seeds_give_numpys_mean_and_sample_deviation(make_run, compare):
    values = np.random.default_rng(0).uniform(0, 100, (3, 2))
    runs = [
        make_run({"natural": natural, "pgd20": robust}, seed=seed)
        for seed, (natural, robust) in enumerate(values)
    ]
    done = compare(runs[0], make_run(method="trades"), *runs[1:])
    seeds, single = done.rows
    for column, expected in zip(("natural", "pgd20"), values.T, strict=True):
        mean, deviation = expected.mean(), expected.std(ddof=1)
        assert float(seeds[f"{column}_mean"]) == pytest.approx(mean)
        assert float(seeds[f"{column}_std"]) == pytest.approx(deviation)
        assert f"{mean:.2f} ± {deviation:.2f}" in done.printed
        assert rf"{mean:.2f} $\pm$ {deviation:.2f}" in (done.out / "table.tex").read_text("utf-8")
    assert (seeds["seeds"], single["seeds"], single["natural_std"]) == ("3", "1", "")
    assert done.printed in (done.out / "table.md").read_text("utf-8")


def test_keys_that_leave_the_result_alone_or_are_absent_do_not_divide_a_row(make_run, compare):
    old = make_run()
    stored = json.loads((old / "config.json").read_text())
    del stored["awp"], stored["label_smoothing"]  # As the first release wrote it.
    (old / "config.json").write_text(json.dumps(stored))
    new = make_run(seed=1, log_every=7, accumulation=2, remat=True, eval__batch_size=3)
    assert [row["seeds"] for row in compare(old, new).rows] == ["2"]


@pytest.mark.parametrize(
    ("both", "second", "name"),
    [
        ({}, {"epochs": 3}, "epochs=3"),
        ({}, {"warmup__ard": False}, "warmup.ard=false"),
        ({"model__name": "resnet18"}, {"accumulation": 2}, "accumulation=2"),
        (
            {"data__holdout": 0.1},
            {"report": {"checkpoint": {"kind": "best", "step": 10, "epoch": 1}}},
            "eval.checkpoint=best",
        ),
        (  # Trained on other images, and tested on the same.
            {"data__name": "folder", "data__dir": "a", "data": {"dir": "test"}},
            {"data__dir": "b"},
            "data.dir=b",
        ),
    ],
)
def test_what_changes_the_result_makes_a_row_and_names_it(make_run, compare, both, second, name):
    assert compare(make_run(**both), make_run(seed=1, **both | second)).rows[1]["name"] == name


@pytest.mark.parametrize(
    ("key", "value"),
    [("objective", "mine.py:loss"), ("model.pretrained", "a/b"), ("data.extra_images", "more.npz")],
)
def test_a_key_without_a_value_names_no_row(make_run, compare, key, value):
    rows = compare(make_run(), make_run(**{key: value})).rows
    assert [row["name"] for row in rows] == ["model.name=deit_tiny, method=at", f"{key}={value}"]


def test_a_difference_that_the_names_leave_out_is_noted(make_run, compare):
    done = compare(make_run(), make_run(method="mart", optimizer__lr=0.5))
    assert [row["name"] for row in done.rows] == ["method=at", "method=mart"]
    assert "also differ in optimizer.lr" in done.notes


def test_a_name_serves_all_seeds_and_may_hold_equals_signs_as_may_a_path(make_run, compare):
    first, second = make_run(folder="lr=0.1"), make_run(folder="seed=1", seed=1)
    [row] = compare(first, f"β=6={second}").rows
    assert (row["name"], row["seeds"]) == ("β=6", "2")


def test_names_and_seeds_that_would_mislead_are_refused(make_run, refusal):
    run, seed, other = make_run(), make_run(seed=1), make_run(seed=1, method="mart")
    assert "method is 'at' and 'mart'" in refusal(f"a={run}", f"a={other}")
    assert "both named 'method=mart'" in refusal(f"method=mart={run}", other)
    assert "Give them one name" in refusal(f"a={run}", f"b={seed}")
    assert "same seed" in refusal(run, seed, make_run(log_every=1))


def test_an_attack_that_one_seed_lacks_is_missing_from_its_row(make_run, compare):
    full = {"natural": 80, "autoattack": 40}
    fast = make_run({"natural": 70, "autoattack_fast": 45}, seed=1)
    done = compare(make_run(full), fast, make_run(full, method="mart"))
    assert [row["natural_mean"] for row in done.rows] == ["75.0", "80.0"]
    assert [row["autoattack_mean"] for row in done.rows] == ["", "40.0"]
    assert [row["autoattack_fast_mean"] for row in done.rows] == ["", ""]
    assert f"{fast} lacks AutoAttack," in done.notes


def test_the_worst_case_leads_for_the_runs_that_faced_every_attack(make_run, compare):
    full = make_run({"natural": 80, "pgd20": 50, "autoattack": 40})
    rows = compare(full, make_run(method="mart")).rows
    assert list(rows[0])[2] == "worst_case_mean"
    assert [row["worst_case_mean"] for row in rows] == ["36.0", ""]
