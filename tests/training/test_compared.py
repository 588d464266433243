"""Here, and not in tests/comparison, so as to share the finished run."""

import csv
import json

import pytest

from robust_vit_jax.compare import main

pytestmark = pytest.mark.slow


def test_a_comparison_reads_what_training_wrote(finished, tmp_path, capsys):
    assert main([str(finished), f"--out={tmp_path}"]) == 0
    [row] = csv.DictReader((tmp_path / "table.csv").read_text().splitlines())
    report = json.loads((finished / "report.json").read_text())
    assert {name: float(row[f"{name}_mean"]) for name in ("natural", "pgd10")} == report["accuracy"]
    assert capsys.readouterr().err.count("Warning") == len(report["warnings"])
