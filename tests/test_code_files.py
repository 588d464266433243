"""Functions that a config names as FILE.py:NAME, and the threat models of `eval.threats`."""

import json
import shlex
from pathlib import Path

import pytest

import robust_vit_jax as rv
from robust_vit_jax.config.code_files import Reference, load_functions
from robust_vit_jax.experiment import build_evaluator, evaluate
from robust_vit_jax.main import main
from robust_vit_jax.threat import Threat
from tests.support import short_config

CODE = """
from pathlib import Path
with Path("ran").open("a") as file:
    file.write("x")
number = 3
def mine(model, images, labels, *, eps): return images
def yours(model, images, labels): return 1 - images
def short(images): return images
"""


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("code.py").write_text(CODE)
    Path("broken.py").write_text("\nimport no_such_module")
    Path("script.py").write_text("raise SystemExit(0)")
    Path("typo.py").write_text("def f(:")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("objective=gone.py:f", "no file gone.py"),
        ("objective=code.py", "Write code.py:NAME"),
        ("attack.name=code.py:mime", "Did you mean 'mine'"),
        ("attack.name=code.py:number", "of type int"),
        ("attack.name=python:mine", "as attack= to rv.train"),
        ("eval.attacks=broken.py:f", "broken.py, line 2: ModuleNotFoundError"),
        ("eval.attacks=script.py:f", "script.py, line 1: SystemExit"),
        ("eval.attacks=typo.py:f", "SyntaxError"),
        ("eval.attacks=code.py:short", "It must take (model, images, labels)"),
        ("eval.attacks=code.py:PGD20", "PGD20 already names"),
        ("eval.attacks=code.py:natural", "natural already names"),
        ("eval.attacks=code.py:worst_case", "worst_case already names"),
        ("eval.attacks=code.py:mine eval.curve_attacks=b.py:mine", "share the report's column"),
        ("eval.threats=l2", "NORM:EPS"),
        ("eval.threats=l3:1", "Unknown norm"),
        ("eval.threats=l2:20", "any image into any other"),
        ("eval.threats=l2:1 eval.attacks=", "no attack to run"),
    ],
)
def test_a_mistake_gets_one_line_before_any_work(capsys, flags, message):
    flags = [f"--config.{flag}" for flag in flags.split()]
    assert main(["--config=configs/quickstart.py", *flags]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not Path("runs").exists()


def test_a_file_runs_once_and_imports_the_modules_beside_it():
    Path("lab").mkdir()
    Path("lab/beside_it.py").write_text("VALUE = 7")
    Path("lab/main.py").write_text("from beside_it import VALUE\ndef f(): return VALUE")
    names = [("code.py", "mine"), ("./code.py", "yours"), ("lab/main.py", "f")]
    _, yours, f = load_functions(Reference(*name) for name in names).values()
    assert (yours(None, 0.25, None), f(), Path("ran").read_text()) == (0.75, 7, "x")


def store(workdir, section, **values):
    config = json.loads((workdir / "config.json").read_text())
    (config[section] if section else config).update(values)
    (workdir / "config.json").write_text(json.dumps(config))


class Reached(BaseException):
    pass


def evaluator_of(monkeypatch, module, call):
    def stop(workdir, evaluator, *arguments, **options):
        raise Reached(evaluator)

    monkeypatch.setattr(module, "evaluate_into", stop)
    with pytest.raises(Reached) as reached:
        call()
    return reached.value.args[0]


def test_a_stored_config_runs_no_code_until_the_command_names_it(copy, capsys, monkeypatch):
    store(copy, "", objective="code.py:mine")
    attacks = {"attacks": "code.py:mine,pgd10", "curve_attacks": "code.py:yours"}
    store(copy, "eval", **attacks, threats="l2:0.5,linf:0.1")
    rv.load(copy)
    rv.export(copy)
    for mode in ("train", "check", "plan --target=l4", "eval --config.eval.curve=0.05"):
        assert main([f"--workdir={copy}", *f"--mode={mode}".split()]) == 2
        _, found, cure = capsys.readouterr().err.partition("If you trust it, add: ")
        assert found
    assert not Path("ran").exists()

    command = [f"--workdir={copy}", "--mode=eval", "--config.eval.curve=0.05", *shlex.split(cure)]
    evaluator = evaluator_of(monkeypatch, evaluate, lambda: main(command))
    assert (evaluator.attacks, evaluator.curve_attacks) == (["mine", "pgd10"], ["yours"])
    assert {name: f.__name__ for name, f in evaluator.own.items()} == {
        n: n for n in ("mine", "yours")
    }
    assert evaluator.threats == [Threat("l2", 0.5)]  # The other is the run's own.


def test_a_key_that_follows_others_takes_no_code_from_a_stored_config(copy):
    store(copy, "attack", name="code.py:mine")
    store(copy, "", derived=["attack.name"])
    config = short_config()
    rv.derive(config, "attack.name", lambda config: "pgd")
    with pytest.raises(rv.UserError, match=r"'code\.py:mine' there and 'pgd' here"):
        rv.train(config, copy)
    assert not Path("ran").exists()


def test_the_held_out_score_follows_no_key_of_the_evaluation(monkeypatch):
    config = short_config(eval__attacks="code.py:mine", eval__threats="l2:0.5")
    monkeypatch.setattr(build_evaluator, "build_examples", lambda *arguments: None)
    monkeypatch.setattr(build_evaluator, "model_labels", lambda *arguments: None)
    data = type("Data", (), {"holdout": None})
    evaluator = evaluator_of(
        monkeypatch, build_evaluator, lambda: build_evaluator.measure_holdout(config, data, None, 0)
    )
    assert (evaluator.attacks, evaluator.threats, evaluator.own) == (["pgd10"], (), {})
