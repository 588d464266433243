"""What worked with release 0.1.0 (commit 396b399) still works. Additions are allowed.

Both fixtures were made by running that release, so never regenerate them from later code.
`release_0_1_0.json` records its interface, with each shipped config as its differences from the
defaults, and each variant as its differences from the config. `release_0_1_0.tar.gz` holds `run/`,
where the release trained for five epochs on two CPU devices with the keys in `run/config.json`,
evaluated, and ran `--mode=export`. The only edit was to make the paths in Orbax's
`commit_success.txt` files relative. Beside it, `logits.json` holds four images and the release's
logits for the best and last checkpoints, for the export, and after resuming to seven epochs.

These tests use only the public interface, so that they hold however the package is arranged.
"""

import builtins
import contextlib
import csv
import inspect
import json
import operator
import re
import sqlite3
import tarfile
from inspect import Parameter
from pathlib import Path

import numpy as np
import pytest

import robust_vit_jax as rv
from robust_vit_jax.compare import main as compare
from robust_vit_jax.main import main
from tests.support import contents, read_metrics

FIXTURES = Path(__file__).parent / "fixtures"
RELEASED = json.loads((FIXTURES / "release_0_1_0.json").read_text())
POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def test_the_public_names_remain():
    names = {*rv.__all__, *(f"attacks.{name}" for name in rv.attacks.__all__)}
    assert set(RELEASED["names"]) <= names


@pytest.mark.parametrize("name", RELEASED["signatures"])
def test_a_function_takes_the_released_parameters(name):
    released = inspect.signature(eval(f"lambda {RELEASED['signatures'][name][1:-1]}: None"))
    old, new = released.parameters, inspect.signature(operator.attrgetter(name)(rv)).parameters
    for position, parameter in enumerate(old.values()):
        assert parameter.name in new
        assert new[parameter.name].replace(annotation=Parameter.empty) == parameter
        if parameter.kind in POSITIONAL:
            assert list(new).index(parameter.name) == position
    added = [new[key] for key in new if key not in old and new[key].kind not in VARIADIC]
    assert [parameter.name for parameter in added if parameter.default is Parameter.empty] == []


def test_a_classifier_has_the_released_attributes(workdir):
    model = rv.load(workdir)
    assert isinstance(model, rv.Classifier)
    assert [name for name in RELEASED["classifier_attributes"] if not hasattr(model, name)] == []
    assert (model.name, model.input_shape, model.num_blocks) == ("vit", (8, 8, 1), 2)
    assert (model.num_classes, model.class_names) == (10, tuple("0123456789"))


def test_a_user_error_has_the_released_base_class():
    for base in RELEASED["user_error_bases"]:
        assert issubclass(rv.UserError, getattr(builtins, base))


@pytest.mark.parametrize(
    ("name", "program"), [("robust-vit", main), ("robust-vit-compare", compare)]
)
def test_a_program_offers_the_released_flags(name, program, capsys):
    with contextlib.suppress(SystemExit):
        program(["--help"])
    # Only a line that defines a flag counts, since the description of another may mention it.
    offered = re.findall(r"^ {1,4}(?:-\w, )?(--[\w-]+)", capsys.readouterr().out, re.MULTILINE)
    assert set(RELEASED["flags"][name]) <= set(offered)


@pytest.mark.parametrize("mode", RELEASED["modes"])
def test_a_released_mode_is_accepted(mode, tmp_path, capsys):
    # The program reaches the missing config file only if it has accepted the flags.
    assert main([f"--mode={mode}", f"--config={tmp_path / 'absent.py'}"]) == 2
    assert "absent.py" in capsys.readouterr().err


def assert_has_values(config, expected):
    """Compares as JSON, in which 1, 1.0 and true differ, but a tuple and a list do not."""
    actual = {key: json.dumps(operator.attrgetter(key)(config)) for key in expected}
    assert actual == {key: json.dumps(value) for key, value in expected.items()}


def test_every_config_key_has_its_released_default():
    assert_has_values(rv.default_config(), RELEASED["defaults"])


@pytest.mark.parametrize("name", RELEASED["configs"])
def test_a_shipped_config_and_its_variants_have_the_released_values(name):
    released = RELEASED["configs"][name]
    values = RELEASED["defaults"] | released["differences"]
    assert_has_values(rv.load_config(f"configs/{name}"), values)
    for variant, differences in released["variants"].items():
        assert_has_values(rv.load_config(f"configs/{name}:{variant}"), values | differences)


@pytest.fixture
def workdir(tmp_path):
    with tarfile.open(FIXTURES / "release_0_1_0.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / "run"


@pytest.fixture
def assert_logits(workdir):
    """Checks a model against the logits that the release stored under a name."""
    stored = json.loads((workdir.parent / "logits.json").read_text())

    def check(model, name, atol=2e-5):
        logits = model(np.array(stored["images"], np.float32))
        np.testing.assert_allclose(logits, stored[name], rtol=0, atol=atol)

    return check


def read_report(workdir):
    return json.loads((workdir / "report.json").read_text())


@pytest.mark.parametrize(
    ("checkpoint", "expected"), [("auto", "best"), ("best", "best"), ("last", "last")]
)
def test_a_checkpoint_gives_the_released_logits(workdir, assert_logits, checkpoint, expected):
    assert_logits(rv.load(workdir, checkpoint=checkpoint), expected)


def test_the_export_gives_the_released_logits(workdir, assert_logits):
    assert_logits(rv.load(workdir / "export"), "export")


def test_the_export_serves_as_pretrained_weights(workdir, assert_logits):
    sizes = {"width": 16, "depth": 2, "heads": 2, "mlp_ratio": 2.0}
    assert_logits(rv.create_model("vit", pretrained=str(workdir / "export"), **sizes), "export")


def test_the_compare_program_reads_the_run(workdir, tmp_path):
    assert compare([f"released={workdir}", f"--out={tmp_path / 'table'}"]) == 0
    (row,) = csv.DictReader((tmp_path / "table/table.csv").read_text().splitlines())
    for attack, accuracy in read_report(workdir)["accuracy"].items():
        assert float(row[f"{attack}_mean"]) == pytest.approx(accuracy)
    assert (tmp_path / "table/curves.png").is_file()


def test_exporting_again_keeps_the_earlier_export(workdir, assert_logits):
    earlier = {path.name: data for path, data in contents(workdir / "export").items()}
    assert main([f"--workdir={workdir}", "--mode=export", "--config.eval.checkpoint=last"]) == 0
    assert_logits(rv.load(workdir / "export"), "last")
    kept = contents(workdir / "export.earlier/1")
    assert {path.name: data for path, data in kept.items()} == earlier


def test_a_new_model_card_has_the_accuracies_of_the_released_report(workdir):
    (workdir / "export/README.md").unlink()
    assert main([f"--workdir={workdir}", "--mode=export"]) == 0
    card = (workdir / "export/README.md").read_text()
    for accuracy in read_report(workdir)["accuracy"].values():
        assert f"{accuracy:.2f}" in card


@pytest.mark.slow
@pytest.mark.usefixtures("optimised")
def test_evaluating_again_gives_the_released_accuracies(workdir):
    released = read_report(workdir)
    for name in ("report.json", "evaluation.sqlite"):  # Nothing may be copied from saved results.
        (workdir / name).unlink()
    assert main([f"--workdir={workdir}", "--mode=eval"]) == 0
    report = read_report(workdir)
    for field in ("examples", "accuracy", "stages", "per_class", "checkpoint", "threat"):
        assert report[field] == released[field], field


@pytest.mark.slow
def test_an_unfinished_evaluation_resumes_from_the_released_journal(workdir):
    released = read_report(workdir)
    # Record that every attack is unfinished and has failed on every image. An attack that runs
    # again, because its saved results were not recognised, then lowers an accuracy.
    with contextlib.closing(sqlite3.connect(workdir / "evaluation.sqlite")) as journal, journal:
        journal.execute("INSERT INTO unfinished SELECT DISTINCT stage FROM verdicts")
        journal.execute(
            "INSERT OR REPLACE INTO verdicts SELECT unfinished.stage, place, 0, prediction, 0, 0, "
            "NULL FROM unfinished, verdicts"
        )
    # An accelerator resumes it in bfloat16.
    assert main([f"--workdir={workdir}", "--mode=eval", "--config.eval.precision=bfloat16"]) == 0
    natural = released["accuracy"]["natural"]
    assert read_report(workdir)["accuracy"] == dict.fromkeys(released["accuracy"], natural)
    assert set(read_report(workdir)["passes"].values()) == {None}  # The release did not count them.


@pytest.mark.slow
def test_training_resumes_and_reaches_the_released_weights(workdir, assert_logits):
    earlier = read_metrics(workdir)
    assert main([f"--workdir={workdir}", "--config.epochs=7", "--config.eval.attacks=pgd10"]) == 0
    # These epochs move the logits by 1.4. The tolerance lets rounding flip a few signs in PGD.
    assert_logits(rv.load(workdir, checkpoint="last"), "resumed", atol=1e-3)
    # A run that started anew would reach the same weights, but would log other timings.
    assert read_metrics(workdir)[: len(earlier)] == earlier
