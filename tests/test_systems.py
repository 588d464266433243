"""The program without what Windows and Linux on Arm lack. `make wheels` checks their packages."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import SHORT_RUN, write_classes

# Libraries choose by the system's name, so only this package loses the modules. msvcrt's stand-in
# has the documented behaviour: a lock that is held elsewhere raises a PermissionError.
ELSEWHERE = """
import builtins, fcntl, os, sys, types

def locking(descriptor, mode, length):
    assert (mode, length) == (2, 1)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise PermissionError from None

def as_on_windows(name, scope=None, *rest, original=builtins.__import__, **options):
    if (scope or {}).get("__name__", "").startswith("robust_vit_jax"):
        if name in ("fcntl", "resource", "cykooz_resizer"):
            raise ModuleNotFoundError(name)
        if name == "msvcrt":
            return types.SimpleNamespace(locking=locking, LK_NBLCK=2)
    return original(name, scope, *rest, **options)

builtins.__import__ = as_on_windows
del os.pread
import robust_vit_jax.data.tfds
from robust_vit_jax.main import main
from robust_vit_jax.storage import locks

locks.sys = types.SimpleNamespace(platform="win32")
workdir, *flags = sys.argv[1:]
with locks.locked(f"{workdir}/.lock"):
    assert main([f"--workdir={workdir}", *flags]) == 75
sys.exit(main([f"--workdir={workdir}", *flags]))
"""


@pytest.mark.slow
def test_a_run_needs_neither_unix_modules_nor_the_fast_resizer(tmp_path):
    images = write_classes(tmp_path / "images", {"a": 30, "z": 30}, size=11)
    keys = SHORT_RUN | {"epochs": 1, "data.name": "folder", "data.dir": images}
    flags = ["--config=configs/quickstart.py", *(f"--config.{k}={v}" for k, v in keys.items())]
    command = [sys.executable, "-c", ELSEWHERE, tmp_path / "run", *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert json.loads((tmp_path / "run/report.json").read_text())["examples"] == 12
    assert not list((tmp_path / "run").glob(".*"))


def test_no_message_tells_the_user_of_a_wheel_to_install_from_a_checkout():
    """Nor by the package's name, which is not on PyPI."""
    files = (Path(__file__).parents[1] / "robust_vit_jax").rglob("*.py")
    # Messages run over several string literals.
    texts = [re.sub(r"""["']\n\s*f?["']""", "", file.read_text("utf-8")) for file in files]
    hints = [hint for text in texts for hint in re.findall(r"pip install (\S+)", text)]
    assert len(hints) >= 4
    assert not [hint for hint in hints if re.match(r"""["']?(-e|\.|robust)""", hint)]
