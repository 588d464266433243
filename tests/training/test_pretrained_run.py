import json

import jax
import numpy as np
import pytest
from PIL import Image

import robust_vit_jax as rv
from robust_vit_jax.config.resolve import resolve
from robust_vit_jax.experiment.evaluate import evaluate_run
from robust_vit_jax.experiment.select_model import select_model
from robust_vit_jax.runs.run import open_run
from tests import oracles
from tests.support import short_config

pytestmark = pytest.mark.slow
HALVES = {"mean": [0.5], "std": [0.5]}


def config_for(tmp_path, num_classes, **changes):
    theirs = oracles.timm_vit(depth=2, img_size=16, patch_size=8, num_classes=num_classes)
    weights = oracles.save(theirs, tmp_path)
    return short_config(model__pretrained=weights, data__mean=0.5, data__std=0.5, **changes)


def test_training_starts_from_the_pretrained_weights_and_resumes_without_them(tmp_path):
    config = config_for(tmp_path, 7, epochs=1, optimizer__lr=0, method="natural")
    rv.train(config, tmp_path / "run")
    sizes = {"width": 16, "depth": 2, "heads": 2, "image_size": 8, "patch_size": 4, "channels": 1}
    expected = rv.create_model("vit", pretrained=tmp_path, **sizes, **HALVES).params

    (tmp_path / "model.safetensors").unlink()
    config.epochs = 2
    rv.train(config, tmp_path / "run")
    trained = rv.load(tmp_path / "run", checkpoint="last").params
    assert trained.pop("head")["bias"].shape == (10,)
    del expected["head"]
    jax.tree.map(np.testing.assert_array_equal, trained, expected)


def test_eval_takes_the_pretrained_weights_but_never_a_random_head(tmp_path):
    with pytest.raises(rv.UserError, match=r"its logits is for '0'.*data\.classes"):
        evaluate_run(config_for(tmp_path, 7), tmp_path / "run")
    assert not (tmp_path / "run").exists()
    report = evaluate_run(config_for(tmp_path, 10, eval__attacks=""), tmp_path / "run")
    assert (report["checkpoint"], report["examples"]) == ({"kind": "pretrained"}, 37)
    assert "not trained at these sizes (Patch kernel: resized" in report["warnings"][0]


def test_a_resnet_at_another_image_size_gets_a_warning(tmp_path):
    oracles.save(oracles.timm_model("resnet18"), tmp_path)
    (tmp_path / "config.json").write_text('{"pretrained_cfg": {"input_size": [3, 224, 224]}}')
    model = {"name": "resnet18", "width": 4, "stages": "2,1,1,1", "pretrained": tmp_path}
    with open_run(
        resolve({"model": model, "data": {"image_size": 32, **HALVES}}), tmp_path / "run", "export"
    ) as run:
        (warning,) = select_model(run).warnings
    assert "32 pixels a side, not 224" in warning


def test_eval_never_takes_a_random_stem(tmp_path):
    oracles.save(oracles.timm_model("resnet18", num_classes=10), tmp_path)
    model = {"name": "resnet18", "width": 4, "stages": "2,1,1,1", "stem": "cifar"}
    config = {"model": {**model, "pretrained": tmp_path}, "data": {"image_size": 32, **HALVES}}
    with pytest.raises(rv.UserError, match="would be random"):
        evaluate_run(resolve(config), tmp_path / "run")


@pytest.mark.parametrize(("resize", "accuracy"), [("auto", 100), ("square", 50)])
def test_a_run_sees_its_images_through_the_weights_own_preprocessing(tmp_path, resize, accuracy):
    # A dark and a light centre, in surroundings that make both classes one grey when squashed.
    for name, centre in ("dark", 64), ("light", 192):
        pixels = np.full((8, 1024), 128, np.uint8)
        pixels[:, 508:516] = centre
        for split, count in ("train", 16), ("test", 4):
            (tmp_path / "images" / split / name).mkdir(parents=True)
            for index in range(count):
                Image.fromarray(pixels).save(tmp_path / "images" / split / name / f"{index}.png")
    oracles.save(oracles.timm_vit(depth=2, patch_size=4), tmp_path)
    settings = {"input_size": [3, 8, 8], "crop_pct": 1, "interpolation": "nearest", **HALVES}
    (tmp_path / "config.json").write_text(json.dumps({"pretrained_cfg": settings}))
    data = {"data__name": "folder", "data__dir": tmp_path / "images", "data__resize": resize}
    plain = {"data__holdout": 0, "data__crop_padding": 0, "mix__prob": 0, "eval__attacks": ""}
    plain["eval__allow_training_images"] = True
    config = short_config(
        **data, **plain, model__pretrained=tmp_path, method="natural", optimizer__lr_drops=""
    )
    config.epochs = 8 if resize == "auto" else 1
    assert rv.train(config, tmp_path / "run")["accuracy"]["natural"] == accuracy
    seen = rv.load(tmp_path / "run").preprocess(Image.fromarray(pixels))
    assert (seen == np.float32(192 / 255)).all() == (resize == "auto")
