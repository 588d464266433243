"""`make accelerator`, in its tiny form."""

import itertools
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
SCRIPT = Path(__file__).parents[1] / "benchmarks/accelerator.py"


def results(tmp_path, minutes, status):
    pytest.importorskip("timm")
    command = [sys.executable, SCRIPT, "--tiny", f"--minutes={minutes}"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=900)
    assert done.returncode == status, done.stdout + done.stderr
    page = (tmp_path / "runs/accelerator.md").read_text()
    assert page == done.stdout
    return page


def test_it_checks_trains_and_times(tmp_path):
    page = results(tmp_path, 14, 0)
    assert "| `vit` | bfloat16 | xla |" in page
    assert page.count("| fine |") == 9
    assert re.search(r"\| ours \| [\d.]+ \| \d+% \| [\d.]+× \|", page)
    timed = re.findall(r"\| `([\w.]+)` \| `(\w+)` (?:\| [\d.]+ ){2}\| [\d.]+× \|", page)
    ours = itertools.product(["native", "rv.from_torch"], ["standard", "adaptive"])
    assert timed == [("pyautoattack", "standard"), *ours]


def test_what_does_not_finish_in_time_is_stopped_and_named(tmp_path):
    assert results(tmp_path, 0, 1).count("out of time") == 9
