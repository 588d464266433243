"""A folder in which the launchers meet only stand-ins."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from tests.support import SHORT_RUN, read_metrics

LAUNCH = Path(__file__).parents[2] / "launch"
_STAND_INS = "gcloud kubectl python3 robust-vit sbatch scancel scontrol sleep srun"
_TOOLS = (
    "awk bash cat cmp cp date dirname env flock gzip mkdir mktemp rm sed setsid sh tail tar touch "
    "tr true"
)

AWKWARD = [
    "--config.data.dir=two  spaces, 'single' and \"double\" quotes",
    "$HOME ${HOME} $(JOB_COMPLETION_INDEX) $$ `touch expanded` $(touch expanded); a & b",
    "one\n#SBATCH --nodes=9\r\n\ttwo\n",
    "данные/画像 é 🙂 \x7f\x1b \x85 \u2028 \u2029",
    "%j %% 100% \\n \\",
    "~",
    "*",
    "",
    "- {a: [b]} # c",
    "no",
    "--dry-run",
    "--",
]
EXPERIMENT = ["--config=configs/cifar_vitb.py", "--workdir=gs://bucket/run"]
_INHERITED = ("XLA_FLAGS", "JAX_DISABLE_MOST_OPTIMIZATIONS", "XDG_CACHE_HOME")


def short_run(workdir):
    keys = {**SHORT_RUN, "epochs": 1, "warmup.epochs": 1, "eval.attacks": ""}
    flags = [f"--config.{key}={value}" for key, value in keys.items()]
    return ["--config=configs/quickstart.py", f"--workdir={workdir}", *flags]


def assert_trained(workdir):
    steps = [line for line in read_metrics(workdir) if "loss" in line]
    assert steps[-1]["step"] == 5
    assert steps[-1]["grad_norm"] > 0
    assert json.loads((workdir / "report.json").read_text())["examples"] == 37


class World:
    def __init__(self, folder):
        self.folder = folder
        self.launched = []
        programs = folder / "bin"
        programs.mkdir()
        source = Path(__file__).with_name("stand_ins.py")
        for name in _STAND_INS.split():
            # Only kubectl and real training need site-packages, which slow Python's start.
            site = "" if name in ("kubectl", "robust-vit") else " -S"
            (programs / name).write_text(
                f"#!{sys.executable}{site}\n__file__ = {str(source)!r}\n"
                "exec(compile(open(__file__).read(), __file__, 'exec'))\n"
            )
            (programs / name).chmod(0o755)
        for name in _TOOLS.split():
            if path := shutil.which(name):
                (programs / name).symlink_to(path)
        # Nothing else is on PATH or inherited, so no real cloud or cluster can be reached.
        self.variables = {
            "PATH": str(programs),
            "HOME": str(folder),
            "TMPDIR": str(folder),
            "STAND_IN": str(folder),
            "LC_ALL": "C.UTF-8",
            "JAX_PLATFORMS": "cpu",
            **{name: os.environ[name] for name in _INHERITED if name in os.environ},
        }
        (folder / "calls.jsonl").touch()
        self.plan()

    def plan(self, **plan):
        (self.folder / "plan.json").write_text(json.dumps(plan))

    def start(self, script, *arguments):
        process = subprocess.Popen(
            [LAUNCH / script, *arguments],
            cwd=self.folder,
            env=self.variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        self.launched.append(process)
        return process

    def finish(self, process, status=0):
        """Returns standard output, then standard error."""
        output = b"".join(process.communicate(timeout=240)).decode()
        logs = "".join(log.read_text() for log in self.folder.rglob("slurm-*.out"))
        assert process.returncode == status, output + logs
        return output

    def run(self, script, *arguments, status=0):
        return self.finish(self.start(script, *arguments), status)

    def refuse(self, script, *arguments):
        """Returns the one message of a mistake that was caught before any call."""
        before = self.calls()
        [message] = self.run(script, *arguments, status=2).splitlines()
        assert self.calls() == before
        return message

    def calls(self, name=None):
        lines = (self.folder / "calls.jsonl").read_text().split("\n")[:-1]
        return [call for call in map(json.loads, lines) if name in (None, call["name"])]

    def arguments(self, name):
        calls = sorted(self.calls(name), key=lambda call: call.get("worker", ""))
        return [call["arguments"] for call in calls]

    def seen(self, worker=0):
        """Returns the variables with which the program last ran."""
        return json.loads((self.folder / f"variables{worker}.json").read_text())

    def wait_for(self, condition):
        deadline = time.time() + 60
        while not condition():
            assert time.time() < deadline
            time.sleep(0.02)

    def wait_for_programs(self, count):
        self.wait_for(lambda: len(self.calls("robust-vit")) >= count)

    def release(self):
        """Lets the programs that wait finish."""
        (self.folder / "release").touch()

    def close(self):
        self.release()
        for process in self.launched:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.communicate()
