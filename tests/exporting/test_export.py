import functools
import json
import re
import runpy
import shutil
import subprocess
import sys

import huggingface_hub
import jax
import numpy as np
import pytest
from PIL import Image

import robust_vit_jax as rv
from robust_vit_jax.config.resolve import flatten
from robust_vit_jax.main import main
from robust_vit_jax.models.preprocessing import Preprocessing
from tests import oracles
from tests.oracles import timm
from tests.support import (
    BEYOND_TIMM,
    SMALL,
    contents,
    random_batch,
    relative_error,
    short_config,
    tiny_model,
)

pytestmark = pytest.mark.slow

NO_VIT = {"model__depth": 0, "model__width": 4, "model__heads": 0}
RUNS = {
    "vit": {},
    "convit": {"model__name": "convit_tiny", "model__depth": 3},
    "swin": {**NO_VIT, "model__name": "swin_tiny", "model__heads": 2, "model__stages": "2,1"}
    | {"model__patch_size": 2, "model__window_size": 2},
    "resnet": {**NO_VIT, "model__name": "resnet18", "model__stages": "1,1,1,1"}
    | {"model__stem": "cifar", "warmup__ard": False},
    "convnext": {**NO_VIT, "model__name": "convnext_tiny", "model__stages": "1,1,1,1"}
    | {"model__enlarged_size": 32, "warmup__ard": False, "method": "natural"},
    "wrn": {**NO_VIT, "model__name": "dm_wrn_28_10", "model__stages": "1,1,1", "warmup__ard": False}
    | {"method": "trades", "layout": "accelerator"},
}

# Runs the code of each folder's model card, and saves the logits of the models that it makes.
IN_TIMM = r"""
import os, re, sys
sys.modules["robust_vit_jax"] = sys.modules["jax"] = None
import numpy as np, torch

for folder in sys.argv[1:]:
    os.chdir(folder)
    sys.path.insert(0, folder)
    sys.modules.pop("robust_model", None)
    images = torch.tensor(np.load("images.npy")).permute(0, 3, 1, 2)
    found = []
    card = open("README.md", encoding="utf-8").read()
    for code in re.findall(r"```python\n(.*?)```", card, re.S):
        if "robustbench" in code:
            continue
        exec(code)
        x = images
        if hasattr(model, "pretrained_cfg"):
            config = model.pretrained_cfg
            mean, std = (torch.tensor(config[name])[:, None, None] for name in ("mean", "std"))
            x = (x - mean) / std
        found.append(model(x).detach().numpy())
    np.save("logits.npy", found)
"""


def config_for(family, **changes):
    quick = {"epochs": 2, "data__holdout": 0, "attack__steps": 1, "eval__attacks": ""}
    quick["attack__step_size"] = 0.1
    return short_config(**{**quick, "data__mean": 0.3, **RUNS[family], **changes})


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Gives the work directory of a family's run, which is trained when it is first asked for."""

    @functools.cache
    def run(family):
        folder = tmp_path_factory.mktemp(family)
        rv.train(config_for(family), folder)
        return folder

    return run


@pytest.fixture
def workdir(trained, tmp_path):
    return shutil.copytree(trained("vit"), tmp_path / "run")


def test_timm_alone_gives_the_same_logits_for_every_family(trained, tmp_path):
    models = {rv.export(trained(f), tmp_path / f"trained {f}"): rv.load(trained(f)) for f in RUNS}
    for kind in SMALL:
        model = oracles.imported(oracles.timm_model(kind), tmp_path, kind, mean=(0.1, 0.2, 0.3))
        if kind == "legacy":  # Small activations, next to which LayerNorm's ε counts.
            small = {name: model.params[name] / 100 for name in ("class_token", "positions")}
            model = model.replace(params=model.params | small)
        models[rv.export(model, tmp_path / kind)] = model
    models |= {rv.export(m := tiny_model(kind), tmp_path / kind): m for kind in BEYOND_TIMM}
    for folder, model in models.items():
        np.save(folder / "images.npy", random_batch(shape=model.input_shape)[0])
    subprocess.run([sys.executable, "-c", IN_TIMM, *models], check=True)

    for folder, model in models.items():
        images, logits = (np.load(folder / f"{name}.npy") for name in ("images", "logits"))
        # The wrapper's, and then timm's own loader's, if that can build the model.
        others = "conv_stem", "wide_cifar", "trained resnet", "trained convnext", "trained wrn"
        assert len(logits) == (1 if folder.name in (*others, *BEYOND_TIMM) else 2)
        # The Hub offers the loader of the library that the card names.
        card = huggingface_hub.ModelCard.load(folder / "README.md").data
        assert card.library_name == ("timm" if len(logits) == 2 else "pytorch")
        for theirs in logits:
            assert relative_error(theirs, model(images)) < 1e-5, folder
        again = rv.load(folder)
        if folder.name == "legacy":
            assert relative_error(again(images), model(images)) < 1e-5
        else:
            jax.tree.map(np.testing.assert_array_equal, again, model)


@pytest.mark.parametrize(("family", "state"), [("swin", "params"), ("resnet", "batch_stats")])
def test_stochastic_depth_and_batch_statistics_resume_to_the_same_bits(
    trained, tmp_path, family, state
):
    rv.train(config_for(family, epochs=1), tmp_path)
    halfway = rv.load(tmp_path)
    rv.train(config_for(family), tmp_path)
    jax.tree.map(np.testing.assert_array_equal, rv.load(tmp_path), rv.load(trained(family)))
    moved = jax.tree.map(lambda a, b: (a != b).any(), halfway, rv.load(tmp_path))
    assert set(map(bool, jax.tree.leaves(getattr(moved, state)))) == {True}


def test_the_wrapper_sets_a_smaller_epsilon_than_timm_can_be_told(tmp_path):
    model = tiny_model()
    small = {name: model.params[name] / 1000 for name in ("class_token", "positions")}
    model = model.replace(params=model.params | small, network=model.network.clone(norm_eps=1e-12))
    wrapper = runpy.run_path(str(rv.export(model, tmp_path) / "robust_model.py"))["RobustModel"]()
    oracles.assert_same_function(model, wrapper)
    assert "this model's 1e-12" in (tmp_path / "README.md").read_text()


@pytest.mark.parametrize("kind", ["legacy", "swin_padded", "wide_cifar"])
def test_an_export_is_pretrained_weights_too(tmp_path, kind):
    model = oracles.imported(oracles.timm_model(kind), tmp_path, kind)
    model = model.replace(
        class_names=tuple("a`\n|é"),
        preprocessing=Preprocessing("shorter_side", background="#808080"),
    )
    name, sizes = SMALL[kind]
    body = {n: sizes.get(n) for n in ("width", "depth", "heads", "mlp_ratio", "stages")}
    again = rv.create_model(name, pretrained=rv.export(model, tmp_path / "out"), **body)
    images, _ = random_batch(shape=model.input_shape)
    assert relative_error(again(images), model(images)) < 1e-5
    assert (again.class_names, again.preprocessing) == (model.class_names, model.preprocessing)
    (tmp_path / "out/config.json").unlink()
    with pytest.raises(rv.UserError, match=r"without its config\.json"):
        oracles.create(kind, tmp_path / "out")


def test_timm_takes_the_preprocessing_from_the_export(tmp_path):
    photo = Image.fromarray(np.random.default_rng(0).integers(0, 256, (150, 231, 3), np.uint8))
    model = tiny_model()
    # 8 / (8 / 93) is just under 93.
    for resize, resized in ("square", 0), ("square", 11), ("shorter_side", 93):
        model = model.replace(preprocessing=Preprocessing(resize, "bicubic", resized))
        theirs = timm.create_model(f"local-dir:{rv.export(model, tmp_path / 'out')}")
        pixels = timm.data.create_transform(**timm.data.resolve_model_data_config(theirs))(photo)
        expected = (model.preprocess(photo) - model.mean) / model.std
        np.testing.assert_allclose(pixels.permute(1, 2, 0), expected, atol=1e-6)


def test_the_card_has_the_recipe_that_trained_and_the_report(workdir, capsys):
    assert main([f"--workdir={workdir}", "--mode=export", "--config.threat.eps=0.2"]) == 0
    assert str(workdir / "export") in capsys.readouterr().out
    card = (workdir / "export/README.md").read_text()
    tables = re.findall(r"(?m)^\|.*", (workdir / "report.md").read_text())
    assert tables == re.findall(r"(?m)^\|.*", card)
    recipe = flatten(json.loads(re.search(r"```json\n(.*?)```", card, re.S)[1]))
    assert recipe.items() <= flatten(json.loads((workdir / "config.json").read_text())).items()
    assert {"optimizer.lr", "optimizer.name", "data.mean", "data.flip"} <= recipe.keys()
    assert "`at` against linf ε = 0.1" in card


def test_exporting_again_loses_nothing(workdir):
    folder = rv.export(workdir)
    first = contents(workdir)
    rv.export(workdir)
    assert contents(workdir) == first

    (folder / "README.md").write_text("Mine")
    rv.export(workdir)
    assert (workdir / "export.earlier/1/README.md").read_text() == "Mine"
    rv.export(tiny_model(), folder)
    assert rv.load(folder).num_classes == 5
    earlier = rv.load(workdir / "export.earlier/2")
    jax.tree.map(np.testing.assert_array_equal, earlier, rv.load(workdir))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda w: rv.export(w, w), "is not an export, and its config.json"),
        (lambda w: rv.export(w, w / "report.md"), "is a file"),
        (lambda w: rv.export(w, "gs://bucket/model"), "not local"),
        (lambda w: rv.export(w, checkpoint="best"), "held-out"),
        (lambda w: rv.export(w / "nowhere"), "not a work directory"),
        (lambda w: rv.export(rv.load(w)), "destination"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(workdir, call, message):
    before = contents(workdir)
    with pytest.raises(rv.UserError, match=message):
        call(workdir)
    assert contents(workdir) == before


def test_pretrained_weights_export_as_they_are_and_never_half_fitted(tmp_path, capsys):
    theirs = oracles.timm_vit(depth=2, patch_size=4)
    weights = oracles.save(theirs, tmp_path)
    config = short_config(model__pretrained=weights, data__mean=0.5, data__std=0.5)
    (tmp_path / "mine.py").write_text(f"def get_config():\n  return {config.to_dict()}")
    arguments = [f"--config={tmp_path}/mine.py", f"--workdir={tmp_path}/run", "--mode=export"]
    assert main([*arguments, "--config.data.image_size=16"]) == 2
    assert "not trained at these sizes" in capsys.readouterr().err
    assert main(arguments) == 0
    oracles.assert_same_function(rv.load(tmp_path / "run/export"), lambda x: theirs(2 * x - 1))
    assert "without further training" in (tmp_path / "run/export/README.md").read_text()


def test_an_export_of_format_version_1_opens(tmp_path):
    model = tiny_model()
    file = rv.export(model, tmp_path / "export") / "config.json"
    config = json.loads(file.read_text())
    config["robust_vit_jax"]["format_version"] = 1
    del config["robust_vit_jax"]["model"]["network"]["stem"]
    file.write_text(json.dumps(config))
    jax.tree.map(np.testing.assert_array_equal, rv.load(file.parent), model)


@pytest.mark.parametrize(
    ("background", "grey", "alpha", "expected"),
    [
        ("auto", 223, 255, 255),
        ("auto", 224, 9, 0),
        ("auto", 255, 0, 255),
        ("none", 0, 255, 50),
        ("", 0, 255, 50),
        ("#808080", 0, 255, 128),
    ],
)
def test_the_wrapper_puts_the_background_behind_the_ink(
    tmp_path, background, grey, alpha, expected
):
    wrapper = runpy.run_path(str(rv.export(tiny_model(), tmp_path) / "robust_model.py"))
    module = wrapper["RobustModel"]()
    module.preprocessing |= {"background": background, "bit_depth": 0}
    image = Image.new("LA", (8, 8), (50, 0))
    image.putpixel((4, 4), (grey, alpha))
    assert round(255 * module.preprocess(image)[0, 0, 0].item()) == expected
    deep = Image.fromarray(np.full((8, 8), 100 * 257, np.uint16))
    assert round(255 * module.preprocess(deep)[0, 0, 0].item()) == 100
