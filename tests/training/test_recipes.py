"""The newer recipes in whole runs. Their equations are in test_against_pytorch and test_step."""

import shutil

import jax
import numpy as np
import pytest
from sklearn.datasets import load_digits

import robust_vit_jax as rv
from robust_vit_jax.config.derived import configured_network
from robust_vit_jax.config.resolve import resolve
from robust_vit_jax.experiment.check import check_run
from robust_vit_jax.experiment.evaluate import evaluate_run
from robust_vit_jax.models.network import variable_shapes
from robust_vit_jax.runs import checkpoints
from robust_vit_jax.runs.workdir import Workdir
from tests.support import assert_same_run, short_config, tiny_model

EVERYTHING = {
    "label_smoothing": 0.1,
    "ema_decay": 0.9,
    "shard_parameters": True,
    "model__stem": "conv",
    "data__extra_share": 0.25,
    "data__color_jitter": 0.2,
    "data__erase_prob": 0.2,
    "attack__name": "apgd",
    "attack__steps": 2,
    "attack__step_size": 0.05,
    "warmup__eps_epochs": 3.5,
    "awp__gamma": 0.005,
    "optimizer__name": "adamw",
    "optimizer__lr": 0.003,
    "optimizer__schedule": "cosine",
    "optimizer__warmup_epochs": 1,
    "eval__attacks": "",
}


@pytest.mark.slow
def test_all_of_them_together_resume_to_the_same_bits_and_export_the_average(tmp_path):
    digits, extra = load_digits(), tmp_path / "extra.npz"
    np.savez(extra, image=(digits.images[:30] * 15).astype(np.uint8), label=digits.target[:30])
    config, whole = short_config(data__extra_images=extra, **EVERYTHING), tmp_path / "whole"
    assert "16 images, 4 of them extra" in check_run(config, whole)
    rv.train(config, whole)
    resumed = shutil.copytree(whole, tmp_path / "resumed")
    shutil.rmtree(resumed / "checkpoints/20")
    moved = shutil.copy(extra, tmp_path / "moved.npz")
    rv.train(resolve(config, {"data.extra_images": moved}), resumed)
    assert_same_run(resumed, whole)

    last = checkpoints.restore(Workdir(str(whole), whole), "last", whole=True)
    assert set(last.rest) == {"live_params", "momentum", "second_moment"}
    assert (last.rest["live_params"]["head"]["bias"] != last.model.params["head"]["bias"]).all()
    exported = rv.load(rv.export(whole, checkpoint="last"))
    jax.tree.map(np.testing.assert_array_equal, exported.params, last.model.params)

    with pytest.raises(rv.UserError, match="epochs is 4 there and 5 here"):
        rv.train(resolve(config, {"epochs": 5}), whole)  # The cosine would be another.
    np.savez(extra, image=(digits.images[:30] * 14).astype(np.uint8), label=digits.target[:30])
    with pytest.raises(rv.UserError, match="not what it was trained with"):
        rv.train(config, whole)
    extra.unlink()
    report = evaluate_run(config, whole)
    assert report["data"]["extra_images"]
    assert report["step_size"] == config.threat.eps / 4


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"method": "natural", "attack__name": "apgd"}, "runs no attack"),
        ({"method": "natural", "warmup__eps_epochs": 1}, "runs no attack"),
        ({"attack__name": "nfgsm"}, "attack.steps=1"),
        (
            {"attack__name": "nfgsm", "attack__steps": 1, "threat__norm": "l2", "threat__eps": 1},
            "linf alone",
        ),
        ({"optimizer__final_lr": 0.01}, "schedule is drops"),
        ({"optimizer__schedule": "cosine", "optimizer__warmup_epochs": 4}, "leaves none"),
        ({"optimizer__schedule": "cyclic", "optimizer__final_lr": 1}, "above the peak"),
        ({"optimizer__name": "adamw", "optimizer__momentum": 1}, "less than 1"),
        ({"awp__after_epochs": 1}, "AWP is off"),
        ({"awp__gamma": 0.01, "awp__after_epochs": 4}, "would start after"),
        ({"data__extra_images": "more.npz", "data__extra_share": 0.99}, "some of each kind"),
        ({"model__stem": "conv", "model__patch_size": 1}, "cannot give patches of 1"),
        ({"model__stem": "cifar"}, "stem for a ViT"),
        ({"model__name": "convit_tiny", "model__depth": 3, "model__stem": "conv"}, "has no stem"),
        ({"model__name": "custom"}, "module=..."),
        ({"objective": "mine"}, "as objective= to rv.train"),
    ],
)
def test_a_combination_without_sense_is_refused_before_any_work(tmp_path, changes, reason):
    with pytest.raises(rv.UserError, match=reason):
        rv.train(short_config(**changes), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_papers_conv_stem_has_its_channels():
    network = configured_network(resolve(rv.load_config("configs/singh.py:small")))
    params = variable_shapes(network)["params"]
    kernels = [params["stem"][f"conv{stage}"]["kernel"].shape for stage in range(4)]
    assert kernels == [(3, 3, 3, 48), (3, 3, 48, 96), (3, 3, 96, 192), (3, 3, 192, 384)]
    assert params["embed"]["kernel"].shape == (384, 384)


def test_plain_weights_get_a_new_conv_stem_and_keep_the_rest(tmp_path):
    plain = tiny_model(patch_size=4)
    sizes = {"width": 16, "depth": 3, "heads": 2, "mlp_ratio": 2.0}
    model = rv.create_model(
        "vit", pretrained=rv.export(plain, tmp_path / "a"), stem="conv", **sizes
    )
    assert model.params["embed"]["kernel"].shape == (96, 16)
    jax.tree.map(np.testing.assert_array_equal, model.params["blocks"], plain.params["blocks"])
    with pytest.raises(rv.UserError, match="Set stem=conv and patch_size=4"):
        rv.create_model("vit", pretrained=rv.export(model, tmp_path / "b"), patch_size=2, **sizes)
