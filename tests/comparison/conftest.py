import csv
import itertools
import json
from types import SimpleNamespace

import pytest

from robust_vit_jax import compare as program
from robust_vit_jax.comparison import render
from robust_vit_jax.config.resolve import resolve

# A report needs these fields, but no test of a comparison depends on them.
UNREAD = {
    "format_version": 1,
    "intervals": {},
    "stages": {},
    "curve": [],
    "flags": [],
    "versions": dict.fromkeys(["robust_vit_jax", "jax", "flax", "device"], "any"),
    "model": {"name": "vit", "parameters": 1, "pretrained": ""},
}


@pytest.fixture
def make_run(tmp_path):
    """Writes a run of two epochs of ten steps. Keyword `a__b` sets the key `a.b`.

    `report` replaces fields of the report, and `data` fields of its `data`.
    """
    numbers = itertools.count()

    def make(accuracy=None, *, folder=None, report=(), data=(), **keys):
        keys = {name.replace("__", "."): value for name, value in keys.items()}
        config = resolve({"epochs": 2, "data": {"holdout": 0}}, keys)
        workdir = tmp_path / (folder or f"run{next(numbers)}")
        workdir.mkdir()
        (workdir / "config.json").write_text(json.dumps(config.to_dict()))
        accuracy, size = accuracy or {"natural": 80.0, "pgd20": 50.0}, config.data.image_size
        source = {
            "name": config.data.name,
            "dir": config.data.dir,
            "subset": "",
            "extra_images": False,
            "test_examples": 100,
            "preprocessing": f"bilinear resize to {size}×{size}",
        }
        fields = UNREAD | {
            "examples": 100,
            "accuracy": accuracy,
            "worst_case": {"accuracy": 0.9 * min(accuracy.values()), "interval": [0, 100]},
            "per_class": [],
            "threat": config.threat.to_dict(),
            "step_size": config.attack.step_size,
            "seed": config.seed,
            "warnings": [],
            "checkpoint": {"kind": "last", "step": 10 * config.epochs, "epoch": config.epochs},
            "data": source | dict(data),
        }
        (workdir / "report.json").write_text(json.dumps(fields | dict(report)))
        lines = [
            {"step": step, "loss": 1 / step, "accuracy": step, "grad_norm": 2.0, "warmup_p": 0.0}
            for step in range(5, 10 * config.epochs + 1, 5)
        ]
        (workdir / "metrics.jsonl").write_text("".join(f"{json.dumps(x)}\n" for x in lines))
        return workdir

    return make


@pytest.fixture
def compare(tmp_path, capsys, monkeypatch):
    """Runs the command, without the figure, which is most of its time."""
    monkeypatch.setattr(render, "draw_curves", lambda rows, file: file.write_bytes(b""))

    def run(*runs, out=tmp_path / "out"):
        status = program.main([f"--out={out}", *map(str, runs)])
        printed = capsys.readouterr()
        assert status == 0, printed.err
        with (out / "table.csv").open(encoding="utf-8-sig", newline="") as file:
            rows = list(csv.DictReader(file))
        return SimpleNamespace(rows=rows, out=out, printed=printed.out, notes=printed.err)

    return run


@pytest.fixture
def refusal(tmp_path, capsys):
    """The one line with which the command refuses, having written nothing."""

    def run(*arguments):
        assert program.main([f"--out={tmp_path / 'refused'}", *map(str, arguments)]) == 2
        assert not (tmp_path / "refused").exists()
        [message] = capsys.readouterr().err.splitlines()
        return message

    return run
