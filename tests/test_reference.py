"""The public interface: its docstrings and their examples, the pages made from them, its import."""

import doctest
import inspect
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

import robust_vit_jax as rv
from docs import generate
from robust_vit_jax import compare, main
from robust_vit_jax.config.keys import KEYS
from robust_vit_jax.config.resolve import flatten, parse

ROOT = Path(__file__).parents[1]
FUNCTIONS = {name: f for name, f in generate.public_objects() if inspect.isfunction(f)}


@pytest.mark.parametrize("page", generate.PAGES)
def test_the_generated_pages_are_up_to_date(page):
    assert (ROOT / "docs" / page).read_text() == generate.PAGES[page](), "Run make docs."


def test_the_table_of_keys_gives_defaults_that_parse_to_the_defaults():
    rows = dict(re.findall(r"(?m)^\| `(\S+)` \| (?:`(.*?)`|empty) \|", generate.keys_page()))
    assert list(rows) == list(KEYS)
    assert parse(rows) == rv.default_config()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_public_function_describes_each_argument_and_its_result(name):
    text = inspect.getdoc(FUNCTIONS[name])
    parameters = [p for p in inspect.signature(FUNCTIONS[name]).parameters if p != "self"]
    assert re.findall(r"(?m)^    (\w+): ", text.partition("\nReturns:\n")[0]) == parameters
    assert re.search(r"\nReturns:\n.+\nExample:\n", text, re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_example_gives_what_it_shows(name, tmp_path, monkeypatch):
    if name == "from_torch":
        pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(FUNCTIONS[name]), {}, name, "", 0)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example)
    assert attempted > 1
    assert not failed


@pytest.mark.parametrize("program", [main, compare])
def test_both_programs_print_the_version_of_the_installed_package(program, capsys):
    with pytest.raises(SystemExit, match="0"):
        program.main(["--version"])
    assert capsys.readouterr().out.split()[1] == rv.__version__
    assert rv.__version__ == metadata.version("robust_vit_jax")


def test_keys_shows_every_key_in_its_group_with_its_default(capsys):
    with pytest.raises(SystemExit, match="0"):
        main.main(["--keys"])
    text = capsys.readouterr().out
    shown = dict(re.findall(r"(?m)^  --config\.(\S+)=(.*)$", text))
    assert list(shown) == list(KEYS)
    assert flatten(parse(shown)) == flatten(rv.default_config())
    assert "\nthreat keys, with their defaults:\n  --config.threat.norm=linf\n" in text


USE = """
import logging, os, signal, sys, warnings

def state():
    logger = logging.getLogger("robust_vit_jax")
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    hooks = sys.excepthook, sys.unraisablehook, handlers
    return list(logger.handlers), logger.level, logger.propagate, hooks

before = state(), dict(os.environ), list(warnings.filters)
import robust_vit_jax as rv
assert (state(), dict(os.environ), list(warnings.filters)) == before
assert "jax" not in sys.modules
for name in sys.argv[1:]:
    getattr(rv, name)
assert state() == before[0]
if "orbax" not in sys.modules:
    assert not logging.root.handlers  # Importing Orbax adds one.
heavy = {"grain", "matplotlib", "orbax", "tensorboard", "tensorflow", "torch"}
print(*sorted(heavy & set(sys.modules)))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("names", "loaded"),
    [
        (
            "attacks evaluate from_torch Classifier create_model default_config load_config "
            "paper_config",
            "",
        ),
        ("load export", "orbax"),
        ("train", "grain orbax"),
    ],
)
def test_an_import_changes_nothing_and_loads_only_what_is_used(names, loaded):
    output = subprocess.check_output([sys.executable, "-c", USE, *names.split()], text=True)
    assert output.strip() == loaded
