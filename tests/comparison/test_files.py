import json
import os
import subprocess
import sys

import pytest
from PIL import Image

from tests.support import contents

BEST = {"checkpoint": {"kind": "best", "step": 10, "epoch": 1}}


def add_scores(workdir, scores):
    with (workdir / "metrics.jsonl").open("a") as file:
        for step, score in scores.items():
            print(json.dumps({"step": step, "holdout_pgd10": score}), file=file)


@pytest.mark.parametrize(
    "checkpoint", [None, {"kind": "last", "step": 15, "epoch": 1}, {"kind": "pretrained"}]
)
def test_a_seed_without_a_final_report_blanks_its_row(make_run, compare, checkpoint):
    run = make_run(seed=1, report={"checkpoint": checkpoint})
    if not checkpoint:
        (run / "report.json").unlink()
    done = compare(make_run(), run)
    assert [(row["seeds"], row["natural_mean"]) for row in done.rows] == [("2", "")]
    assert f"finish it: robust-vit --workdir={run}" in done.notes


def test_the_report_of_a_best_checkpoint_counts_only_if_training_has_ended_so(make_run, compare):
    runs = [make_run(seed=seed, data__holdout=0.1, report=BEST) for seed in range(4)]
    final, overtaken, extended, early = runs
    add_scores(final, {10: 50, 20: 40})
    add_scores(overtaken, {10: 50, 20: 50})
    config = json.loads((extended / "config.json").read_text())
    (extended / "config.json").write_text(json.dumps(config | {"epochs": 3}))
    report = json.loads((early / "report.json").read_text())
    report["training"] = {"unfinished": True}
    (early / "report.json").write_text(json.dumps(report))
    assert [compare(run).rows[0]["natural_mean"] for run in runs] == ["80.0", "", "", ""]


def test_imported_weights_need_no_metrics(make_run, compare):
    run = make_run(report={"checkpoint": {"kind": "pretrained"}})
    (run / "metrics.jsonl").unlink()
    done = compare(run)
    assert done.rows[0]["pgd20_mean"] == "50.0"
    assert "Warning" not in done.notes


@pytest.mark.parametrize(
    "fields",
    [
        {"accuracy": {"natural": float("nan")}},
        {"accuracy": {"natural": 101}},
        {"accuracy": {"pgd20": 50}},
        {"threat": {"norm": "linf", "eps": float("inf")}},
        {"threat": {}},
        {"curve": None},
        {"seed": 5},
        {"format_version": 2},
    ],
)
def test_a_report_that_cannot_be_trusted_is_named(make_run, refusal, fields):
    run = make_run(report=fields)
    assert f"{run}/report.json is not a report" in refusal(run)


def test_mistakes_in_the_command_get_one_line(make_run, refusal, tmp_path):
    run = make_run()
    assert "--help" in refusal()
    assert "names no folder" in refusal(f"name={tmp_path / 'absent'}")
    assert "names no folder" in refusal("name=")
    assert "has no config.json" in refusal(tmp_path)
    for out in ("gs://bucket/out", run / "config.json", ""):
        assert "--out" in refusal(run, f"--out={out}")
    (run / "report.json").write_text('{"format_version": 1, "exa')
    assert "report.json is not a report" in refusal(run)
    stored = (run / "config.json").read_text()
    (run / "config.json").write_text(stored.replace('"model": {', '"model": {"novel": 1, '))
    assert "model.novel" in refusal(run)
    (run / "config.json").unlink()
    assert "not the work directory of a run" in refusal(run)


def test_nothing_in_the_out_folder_is_lost_and_the_runs_are_untouched(make_run, compare, tmp_path):
    run, out = make_run(), tmp_path / "paper"
    (out / "table.csv").mkdir(parents=True)
    for name in ("table.tex", "table.csv/mine", "paper.tex", "earlier.1"):
        (out / name).write_text(f"my {name}")
    mine, before = contents(out), contents(run)
    compare(run, out=out)
    first = contents(out)
    assert set(mine.values()) < set(first.values())
    assert first[out / "paper.tex"] == mine[out / "paper.tex"]
    compare(run, out=out)
    assert contents(out) == first
    assert contents(run) == before


@pytest.mark.slow
def test_the_program_reads_a_bucket_as_it_does_a_folder(make_run, compare, bucket, tmp_path):
    here, there = make_run(), make_run({"natural": 70, "pgd20": 45}, seed=1)
    for path, data in contents(there).items():
        bucket.put(f"seed=1/{path.name}", data)
    before, out = dict(bucket.generations), tmp_path / "new/folder"
    arguments = [here, "ours=gs://bucket/seed=1/", "--out", out]
    done = subprocess.run(
        [sys.executable, "-m", "robust_vit_jax.compare", *arguments],
        env=os.environ | bucket.environment,
        capture_output=True,
        encoding="utf-8",
    )
    assert done.stdout == compare(here, f"ours={there}").printed, done.stderr
    assert "Warning" not in done.stderr
    assert bucket.generations == before
    with Image.open(out / "curves.png") as figure:
        figure.verify()
