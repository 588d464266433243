import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from robust_vit_jax.main import main
from tests.programs import AS_A_USER
from tests.support import SHORT_RUN, contents, read_metrics, short_config

QUICKSTART = "--config=configs/quickstart.py"
SHORT = [QUICKSTART, *(f"--config.{key}={value}" for key, value in SHORT_RUN.items())]


@pytest.fixture(autouse=True)
def empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def refusal(capsys, *arguments):
    assert main(arguments) == 2
    output = capsys.readouterr()
    assert (output.out, output.err.count("\n")) == ("", 1)
    return output.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--config.threat.epsilon=0.1", "Did you mean 'threat.eps'"),
        ("--config.lr=0.1", "Did you mean 'optimizer.lr'"),
        ("--config.model.name=vit_bsae", "Did you mean 'vit_base'"),
        ("--config.eval.attacks=pdg20", "Did you mean 'pgd20'"),
        ("--config.threat.eps=8", "threat.eps=8/255"),
        ("--config.threat.eps=8 --config.threat.norm=l2", "threat.eps=8/255"),
        ("--config.threat.eps=1/0", "must be a number"),
        ("--config.threat.eps=nan", "must be a number"),
        ("--config.attack.step_size=2", "attack.step_size=2/255"),
        ("--config.data.image_size=100000", "from 0 to 8192"),
        ("--config.attack.steps=10000000", "from 1 to 10000"),
        ("--config.warmup.epochs=1e9", "warmup.epochs is"),
        ("--config.optimizer.lr_drops=2000000000", "optimizer.lr_drops is"),
        ("--config.data.background=wite", "a colour, such as white"),
        ("--config.data.image_size=0", "Set model.pretrained"),
        ("--config.data.resized_size=7", "which is cropped from it"),
        ("--config.threat.norm=l1", "Set threat.eps"),
        (f"--config.data.name=folder --config.data.dir={os.devnull}", "is not a folder"),
        ("--workdir=lr=[0.1]/run", "misreads the '[0.1]'"),
        ("--workdir=a\\b", "Orbax misreads"),
        ("--workdir=a**b --mode=check", "Orbax misreads"),
        ("--workdir=caf\udce9", "Orbax misreads"),
        ("--config.epochs=1.5", "must be a whole number"),
        ("--config.warmup.ard=maybe", "true or false"),
        ("--config.epochs", "has no value"),
        ("--config.model.patch_size=3", "does not divide"),
        ("--config.warmup.patch_size=3", "does not divide"),
        ("--config.model.patch_size=8", "too few for PRM"),
        ("--config.data.name=folder --config.data.dir=nowhere", "nowhere does not exist"),
        ("--config.data.name=folder", "needs data.dir"),
        ("--config.data.dir=photos", "data.name=folder"),
        ("--config.data.train_limit=10", "fewer than one batch"),
        ("--config.batch_size=7", "does not divide over 2 devices"),
        ("--config.data.holdout=0 --config.eval.checkpoint=best", "needs held-out"),
        ("--config.model.pretrained=missing.safetensors", "do not exist"),
        ("--config=configs/quikstart.py", "Did you mean 'configs/quickstart.py'"),
        ("--config=configs/quickstart.py:fast", "no variants"),
        ("--mode=eval", "no checkpoint"),
        ("--mode=export", "no checkpoint"),
        (
            "--config.model.name=resnet18 --config.warmup.ard",
            "resnet18 has no attention",
        ),
        ("--config=configs/cifar_resnet50.py --config.warmup.ard", "has no attention"),
        ("--config.model.name=swin_tiny --config.model.depth=4", "Set stages instead"),
        ("--config.model.stem=cifar", "Choose from: patch, conv"),
        ("--config=configs/cifar_deit.py:vanila", "Did you mean 'vanilla'"),
        ("--config=configs/cifar_deit.py:trades,mart", "exclude each other"),
        ("--config=configs/cifar_deit.py:vanilla,ard,prm", "exclude each other"),
        ("--config=configs/cifar_wrn50.py:ard,prm", "Unknown variant 'ard'"),
        ("--mode=evaluate", "Did you mean 'eval'"),
        ("--work_dir=x", "Did you mean '--workdir'"),
        ("--epochs=3", "--config.epochs=VALUE"),
        ("--workdir=s3://bucket/run", "or gs://BUCKET/FOLDER"),
        ("--config.data.name=folder --config.data.dir=gs://bucket/images", "must be local"),
        ("--config.accumulation=3", "does not divide batch_size=64"),
        ("--config.accumulation=64", "over 2 devices and accumulation=64"),
        ("--config.data.workers=many", "auto or a whole number"),
        ("--cluster=yes", "none, auto or HOST:PORT"),
        ("--cluster=127.0.0.1:1", "needs --processes=N"),
        ("--cluster=127.0.0.1:1 --processes=2 --process=2", "from 0 to N − 1"),
        ("--processes=2", "go with --cluster"),
    ],
)
def test_a_mistake_gets_status_2_and_one_line_and_writes_nothing(capsys, arguments, message):
    assert message in refusal(capsys, QUICKSTART, *arguments.split())
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            {"run/config.json": short_config().to_json(), "run/metrics.jsonl": "{}"},
            "seed is 0 there and 3 here",
        ),
        ({"run/config.json": '{"hidden_size": 768}'}, "not from a run"),
        ({"run/config.json": "{"}, "not from a run"),
        ({"run/report.json": "{}"}, "unknown experiment"),
        ({"run": ""}, "is a file"),
    ],
)
def test_a_work_directory_in_other_use_is_left_as_it_is(capsys, tmp_path, files, message):
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    before = contents(tmp_path)
    assert message in refusal(capsys, *SHORT, "--config.seed=3", "--workdir=run")
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("def get_config():\n  return 1 / 0", "line 2: ZeroDivisionError"),
        ("def get_config():\n  pass", "return config"),
        ("config = {}", "no get_config"),
    ],
)
def test_a_faulty_config_file_is_named(capsys, text, message):
    Path("mine.py").write_text(text)
    assert message in refusal(capsys, "--config=mine.py")


@pytest.mark.parametrize("program", ["main", "compare"])
@pytest.mark.parametrize("flag", ["--help", "--version"])
def test_help_and_version_fit_one_screen_and_import_no_jax(program, flag):
    command = [sys.executable, "-X", "importtime", "-m", f"robust_vit_jax.{program}", flag]
    environment = os.environ | {"COLUMNS": "80"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert imported & {"argparse", "jax", "numpy"} == {"argparse"}
    lines = done.stdout.splitlines()
    assert "robust-vit" in lines[0]
    assert len(lines) <= 30
    assert max(map(len, lines)) <= 80


# Runs the installed command with the network, PyTorch and scikit-learn out of reach.
GUARDED = """
import runpy, sys

def guard(event, arguments):
    undeclared = event == "import" and arguments[0] in ("torch", "sklearn")
    if undeclared or event in ("socket.connect", "socket.getaddrinfo"):
        print("Forbidden:", event, arguments[:1], file=sys.stderr)
        raise RuntimeError(event)

sys.addaudithook(guard)
import robust_vit_jax
assert robust_vit_jax.__file__.startswith(sys.argv[1])
sys.argv = [sys.argv[1] + "/bin/robust-vit", *sys.argv[2:]]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.slow
def test_the_installed_quickstart_is_robust_and_needs_no_network_or_pytorch(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    leave_out = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    root = Path(__file__).parents[1]
    # The checkout's runs/ holds work directories, but the package's runs/ is code.
    shutil.copytree(
        root,
        source,
        ignore=lambda at, names: leave_out(at, names) | ({"runs"} if Path(at) == root else set()),
    )
    for git in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=t", "-c", "user.email=t@t", "commit", "-m."],
    ):
        subprocess.run(["git", *git], cwd=source, check=True, capture_output=True)
    # From this URL, pip builds the wheel and installs it.
    url = f"git+{source.as_uri()}"
    install = ["install", "--quiet", "--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run([sys.executable, "-m", "pip", *install, "--target", site, url], check=True)
    shutil.rmtree(source)

    def run(*arguments):
        command = [sys.executable, "-c", GUARDED, site, QUICKSTART, *arguments]
        environment = {**os.environ, "PYTHONPATH": str(site), **AS_A_USER}
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        assert "warning" not in done.stderr.lower(), done.stderr
        return done.stderr

    assert "600/600 steps" in run()
    run("--mode=export")
    assert Path("runs/quickstart/export/robust_model.py").exists()
    robust = json.loads(Path("runs/quickstart/report.json").read_text())["accuracy"]
    assert robust["natural"] >= 96
    assert robust["pgd20"] >= 80
    assert read_metrics(Path("runs/quickstart"))[-1]["step"] == 600
    assert any(Path(os.environ["XDG_CACHE_HOME"], "robust_vit_jax").glob("jit_train_step-*"))


def test_a_broken_link_is_no_work_directory(capsys):
    Path("runs").symlink_to("unmounted")
    assert "broken link" in refusal(capsys, QUICKSTART)
