"""Runs the command in processes of its own."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support import SHORT_RUN

AS_A_USER = {"XLA_FLAGS": "", "JAX_DISABLE_MOST_OPTIMIZATIONS": "false"}


class Program:
    """`robust-vit` with the short config. Keyword `a__b` sets the key `a.b`."""

    def __init__(self, workdir, *flags, devices=1, environment=None, **changes):
        keys = SHORT_RUN | {name.replace("__", "."): value for name, value in changes.items()}
        command = [sys.executable, "-m", "robust_vit_jax.main", "--config=configs/quickstart.py"]
        command += [f"--workdir={workdir}", *(f"--config.{k}={v}" for k, v in keys.items()), *flags]
        variables = {
            "JAX_NUM_CPU_DEVICES": str(devices),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            command,
            cwd=Path(__file__).parents[1],
            env={**os.environ, **variables, **(environment or {})},
            stdout=self._log,
            stderr=self._log,
        )

    def __del__(self):
        self.process.kill()
        self.process.wait()
        self._log.close()

    @property
    def output(self):
        return os.pread(self._log.fileno(), 1 << 24, 0).decode()

    def finish(self, status=0):
        assert self.process.wait(timeout=300) == status, self.output
        return self.output

    def wait_until(self, condition):
        deadline = time.monotonic() + 300
        while not condition():
            assert self.process.poll() is None, self.output
            assert time.monotonic() < deadline, self.output
            time.sleep(0.002)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def cluster(workdir, *flags, own_flags=((), ()), **options):
    """Two processes on loopback."""
    place = [f"--cluster=127.0.0.1:{free_port()}", "--processes=2"]
    return [
        Program(workdir, *flags, *own_flags[i], *place, f"--process={i}", **options)
        for i in range(2)
    ]


def logged_steps(workdir):
    """While the run may be writing."""
    file = workdir / "metrics.jsonl"
    lines = file.read_text().split("\n")[:-1] if file.exists() else []
    return [int(line.split()[1].rstrip(",")) for line in lines if '"loss"' in line]


def saved_steps(workdir):
    return sorted(int(p.name) for p in workdir.glob("checkpoints/*") if p.name.isdecimal())
