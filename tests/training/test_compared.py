"""Here, and not in tests/comparison, so as to share the finished run."""

import csv
import json

import pytest

from robust_vit_jax.compare import main
from robust_vit_jax.experiment.evaluate import evaluate_run
from tests.support import short_config

pytestmark = pytest.mark.slow


def test_a_comparison_reads_what_training_wrote(copy, tmp_path, capsys):
    evaluate_run(short_config(eval__step_size=0.001), copy)  # Steps so short earn a warning.
    capsys.readouterr()
    assert main([str(copy), f"--out={tmp_path}"]) == 0
    [row] = csv.DictReader((tmp_path / "table.csv").read_text().splitlines())
    report = json.loads((copy / "report.json").read_text())
    assert {name: float(row[f"{name}_mean"]) for name in ("natural", "pgd10")} == report["accuracy"]
    [warning] = report["warnings"]
    printed = [line for line in capsys.readouterr().err.splitlines() if "Warning" in line]
    assert printed == [f"Warning: {copy}: {warning}"]
