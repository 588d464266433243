"""Runs the notebook in a kernel of its own. It downloads ViT-B from the Hugging Face Hub."""

import importlib.util
import os
import re
import subprocess
from pathlib import Path

import huggingface_hub.constants
import jax
import jaxlib
import nbclient
import nbformat
import pytest

import robust_vit_jax as rv
from tests.programs import AS_A_USER

FILE = Path(__file__).parents[1] / "notebooks/explore.ipynb"
NOTEBOOK = nbformat.read(FILE, 4)
CHECKS = """
assert vit(adversarial).argmax() == 1 != label[0] and abs(delta).max() <= eps + 1e-6
natural, robust = (reports[name]["accuracy"] for name in ("natural", "robust"))
assert min(natural["natural"], robust["natural"]) > 90, reports
assert robust["radius"] > max(70, natural["radius"] + 20), reports
assert difference == 0
"""


def test_the_installation_keeps_the_installed_jax_and_shows_why_it_fails(monkeypatch):
    commands, find_spec = [], importlib.util.find_spec

    def pip(command, **options):
        commands.append(command)
        return subprocess.CompletedProcess(command, 1, "", "The user requested jax")

    monkeypatch.setattr(subprocess, "run", pip)
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name: None if name == rv.__name__ else find_spec(name)
    )
    monkeypatch.chdir(Path(__file__).parents[1] / "notebooks")
    with pytest.raises(RuntimeError, match="The user requested jax"):
        exec(NOTEBOOK.cells[1].source, {})
    assert commands[0][-3:] == ["..", f"jax=={jax.__version__}", f"jaxlib=={jaxlib.__version__}"]


def test_it_ships_with_small_outputs_that_tell_nothing_of_a_machine():
    cells = [cell for cell in NOTEBOOK.cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell.outputs]
    assert all("data" in output or output.get("name") == "stdout" for output in outputs)
    kinds = [kind.partition("/")[0] for output in outputs for kind in output.get("data", ())]
    assert sorted(kinds) == ["image"] * 4 + ["text"]
    texts = (output.get("text") or output.data.get("text/html", "") for output in outputs)
    words = re.sub(r"base64,[^\"]+|</\w+>", "", " ".join(texts))
    assert not re.findall(r"(?<![\w.])/\w+/\S*", words)
    assert FILE.stat().st_size < 500_000


@pytest.mark.slow
def test_it_runs_and_shows_what_it_says(real_images, tmp_path):
    notebook = nbformat.from_dict({**NOTEBOOK, "cells": [*NOTEBOOK.cells]})
    notebook.cells.append(nbformat.v4.new_code_cell(CHECKS))
    # As in a user's process, and with the Hub's downloads where they were.
    environment = {**os.environ, **AS_A_USER, "HF_HOME": huggingface_hub.constants.HF_HOME}
    nbclient.NotebookClient(notebook, timeout=600).execute(cwd=str(tmp_path), env=environment)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert sum("image/png" in output.get("data", ()) for output in outputs) == 4
    assert any("Robustness report" in out.get("data", {}).get("text/html", "") for out in outputs)
    assert any("runs on [CpuDevice" in output.get("text", "") for output in outputs)
