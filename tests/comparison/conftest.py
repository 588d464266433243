import csv
import itertools
import json
from types import SimpleNamespace

import numpy as np
import pytest

from robust_vit_jax import compare as program
from robust_vit_jax.attacks.verdicts import Breaks
from robust_vit_jax.comparison import render
from robust_vit_jax.config.resolve import resolve
from robust_vit_jax.evaluation.radii import summarize_radii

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
def make_audit(make_run):
    """Writes the audit of a model whose images break at those radii, in grey levels, at ε = 8/255.

    `files` name the images. Without a `model`, it is as `rv.evaluate` writes it.
    """

    def make(levels, model="", *, files=None, attack="radius", report=(), **keys):
        radii = np.array(levels) / 255
        files = files or [f"{'ab'[i % 2]}/{i}.png" for i in range(len(radii))]
        natural, robust = (100 * np.mean(radii > eps) for eps in (0, 8 / 255))
        fields = {
            "examples": len(radii),
            "worst_case": {"accuracy": robust, "interval": [0, 100]},
            "checkpoint": {"kind": "pretrained"},
        }
        if attack == "radius":
            unknown = np.full(len(radii), -1)
            fields["radii"] = summarize_radii(Breaks(radii, unknown), unknown, 8 / 255, str)
        keys = {"data__name": "folder", "data__dir": "images", "model__pretrained": model} | keys
        accuracy, data = {"natural": natural, attack: robust}, {"test_examples": len(radii)}
        workdir = make_run(accuracy, report=fields | dict(report), data=data, **keys)
        with (workdir / "images.csv").open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["file", "class", "radius"])
            for name, radius in zip(files, radii.tolist(), strict=True):
                writer.writerow([name, name.split("/")[-2:][0], radius if radius < 9 else ""])
        stored = json.loads((workdir / "report.json").read_text())
        if stored["checkpoint"]["kind"] == "pretrained":
            (workdir / "metrics.jsonl").unlink()
            if not model:
                (workdir / "config.json").unlink()
                kept = {k: v for k, v in stored.items() if k not in ("checkpoint", "data", "model")}
                (workdir / "report.json").write_text(json.dumps(kept))
        return workdir

    return make


@pytest.fixture
def compare(tmp_path, capsys, monkeypatch):
    """Runs the command, without the figures, which are most of its time."""
    for draw in ("draw_curves", "draw_accuracy"):
        monkeypatch.setattr(render, draw, lambda rows, file: file.write_bytes(b""))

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
