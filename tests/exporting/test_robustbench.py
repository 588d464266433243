"""The model card's call of RobustBench, against that library's own signature and transforms."""

import ast
import re
import runpy
import sys
import types
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import robust_vit_jax as rv
from robust_vit_jax.models.preprocessing import Preprocessing
from tests.oracles import robustbench, torch

PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 256, (256, 343, 3), np.uint8))


def definition(file, name):
    """A top-level statement of RobustBench, whose modules would import every model's libraries."""
    source = Path(robustbench("resnet").__file__).parents[2] / file
    for node in ast.parse(source.read_text()).body:
        if name in (getattr(node, "name", ""), *(t.id for t in getattr(node, "targets", ()))):
            return node


@pytest.mark.parametrize(
    ("classes", "size", "preprocessing", "expected"),
    [
        (1000, 224, Preprocessing(), "Res224"),
        (1000, 224, Preprocessing("shorter_side", "bilinear", 256), "Res256Crop224"),
        (1000, 224, Preprocessing("shorter_side", "bicubic", 256), "BicubicRes256Crop224"),
        (1000, 224, Preprocessing("shorter_side", "bicubic", 256, "down"), "own"),
        (1000, 32, Preprocessing("square", "bicubic", 37), "own"),
        (10, 32, Preprocessing(), None),
        (100, 64, Preprocessing(), "own"),
    ],
)
def test_the_cards_call_gives_robustbench_the_models_own_pixels(
    tmp_path, monkeypatch, classes, size, preprocessing, expected
):
    from torchvision import transforms

    sizes = {"image_size": size, "patch_size": 32, "width": 4, "depth": 1, "num_classes": classes}
    model = rv.create_model("vit", **sizes)
    model = model.replace(preprocessing=preprocessing)
    card = (rv.export(model, tmp_path) / "README.md").read_text()
    (code,) = (c for c in re.findall(r"```python\n(.*?)```", card, re.S) if "robustbench" in c)

    called = {}
    stand_in = types.SimpleNamespace(benchmark=lambda model, **keys: (called.update(keys), 0))
    monkeypatch.setitem(sys.modules, "robustbench.eval", stand_in)
    exec(code, runpy.run_path(str(tmp_path / "robust_model.py")) | {"torch": torch})
    assert set(called) <= {arg.arg for arg in definition("eval.py", "benchmark").args.args}
    datasets = ast.unparse(definition("model_zoo/enums.py", "BenchmarkDataset"))
    assert repr(called["dataset"]) in datasets

    named = eval(
        ast.unparse(definition("data.py", "PREPROCESSINGS").value), {"transforms": transforms}
    )
    given = called["preprocessing"]
    assert ("own" if callable(given) else given) == expected
    photo = PHOTO if classes == 1000 else PHOTO.crop((0, 0, 32, 32))
    pixels = (given if callable(given) else named[given])(photo)
    np.testing.assert_allclose(pixels.permute(1, 2, 0), model.preprocess(photo), atol=1e-6)
