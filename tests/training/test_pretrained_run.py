import jax
import numpy as np
import pytest

import robust_vit_jax as rv
from robust_vit_jax.training import run
from tests import oracles
from tests.support import short_config


def config_for(tmp_path, num_classes, **changes):
    theirs = oracles.timm_vit(depth=2, img_size=16, patch_size=8, num_classes=num_classes)
    return short_config(model__pretrained=oracles.save(theirs, tmp_path), **changes)


def test_training_starts_from_the_pretrained_weights_and_resumes_without_them(tmp_path):
    config = config_for(tmp_path, 7, epochs=1, optimizer__lr=0, method="natural")
    rv.train(config, tmp_path / "run")
    sizes = {"width": 16, "depth": 2, "heads": 2, "image_size": 8, "patch_size": 4, "channels": 1}
    expected = rv.create_model("vit", pretrained=tmp_path, **sizes).params

    (tmp_path / "model.safetensors").unlink()
    config.epochs = 2
    rv.train(config, tmp_path / "run")
    trained = rv.load(tmp_path / "run", checkpoint="last").params
    assert trained.pop("head")["bias"].shape == (10,)
    del expected["head"]
    jax.tree.map(np.testing.assert_array_equal, trained, expected)


def test_eval_takes_the_pretrained_weights_but_never_a_random_head(tmp_path):
    with pytest.raises(rv.UserError, match="Train first"):
        run.evaluate_run(config_for(tmp_path, 7), tmp_path / "run")
    assert not (tmp_path / "run").exists()
    report = run.evaluate_run(config_for(tmp_path, 10, eval__attacks=""), tmp_path / "run")
    assert (report["checkpoint"], report["examples"]) == ({"kind": "pretrained"}, 37)
