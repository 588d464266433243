"""The short form of benchmarks/published.py, on robust networks that others trained."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.programs import AS_A_USER

pytestmark = pytest.mark.slow
SCRIPT = Path(__file__).parents[2] / "benchmarks/published.py"


def accuracies(real_images, out, flags):
    pytest.importorskip("pyautoattack")
    command = [sys.executable, SCRIPT, real_images / "published", f"--out={out}", *flags.split()]
    environment = {**os.environ, **AS_A_USER}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return {file.stem: json.loads(file.read_text())["accuracy"] for file in out.glob("*.json")}


def test_standard_agrees_with_the_reference_when_rounded_too(real_images, tmp_path):
    found = accuracies(real_images, tmp_path, "--networks mnist_cnn_a_adv --images 12")
    assert len(found) == 5
    assert 50 < min(found.values()) == max(found.values()) < 100


def test_adaptive_lies_between_the_proved_bound_and_the_best_attack(real_images, tmp_path):
    flags = "--networks cifar_cnn_a_mix mnist_cnn_a_adv --columns adaptive"
    found = accuracies(real_images, tmp_path, flags)
    assert 48.0 <= found["cifar_cnn_a_mix_200_adaptive"] <= 53.0
    assert 76.0 <= found["mnist_cnn_a_adv_200_adaptive"] <= 76.5


def test_a_run_with_few_test_images_is_attacked_on_its_other_images_too(finished, tmp_path):
    tested = json.loads((finished / "report.json").read_text())["examples"]
    flags = f"--networks {finished} --columns adaptive --images {tested + 400}"
    (name,) = accuracies(tmp_path, tmp_path, flags)
    assert int(name.split("_")[1]) > tested
