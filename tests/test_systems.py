"""The program without what Windows and Linux on Arm lack. `make wheels` checks their packages."""

import json
import subprocess
import sys

import pytest

from tests.support import SHORT_RUN, write_classes

# Libraries choose by the system's name, so only this package loses the modules.
ELSEWHERE = """
import builtins, os, sys

def as_on_windows(name, scope=None, *rest, original=builtins.__import__, **options):
    ours = (scope or {}).get("__name__", "").startswith("robust_vit_jax")
    if ours and name in ("fcntl", "resource", "cykooz_resizer"):
        raise ModuleNotFoundError(name)
    return original(name, scope, *rest, **options)

builtins.__import__ = as_on_windows
del os.pread
import robust_vit_jax.data.tfds
from robust_vit_jax.main import main

sys.exit(main())
"""


@pytest.mark.slow
def test_a_run_needs_neither_unix_modules_nor_the_fast_resizer(tmp_path):
    images = write_classes(tmp_path / "images", {"a": 30, "z": 30}, size=11)
    keys = SHORT_RUN | {"epochs": 1, "data.name": "folder", "data.dir": images}
    keys |= {"method": "natural", "data.holdout": 0, "eval.attacks": ""}
    flags = ["--config=configs/quickstart.py", *(f"--config.{k}={v}" for k, v in keys.items())]
    command = [sys.executable, "-c", ELSEWHERE, f"--workdir={tmp_path}/run", *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert json.loads((tmp_path / "run/report.json").read_text())["examples"] == 10
    assert not list((tmp_path / "run").glob(".*"))
