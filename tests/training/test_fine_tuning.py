"""Freezing, layer-wise decay, Nesterov momentum, a new head, and a run as another's start."""

import copy
import json
import re

import flax.linen as nn
import jax
import numpy as np
import pytest

import robust_vit_jax as rv
from robust_vit_jax.config.derived import configured_network, mask_patch_size
from robust_vit_jax.experiment.build_step import build_step_settings, for_training
from robust_vit_jax.experiment.check import check_run
from robust_vit_jax.main import main
from robust_vit_jax.models.classifier import variables
from robust_vit_jax.models.parts import named_parts
from robust_vit_jax.runtime.devices import make_mesh
from robust_vit_jax.training import step
from robust_vit_jax.weights.names import to_timm
from tests import oracles
from tests.oracles import torch
from tests.support import random_batch, short_config, slow_except, tiny_model

# For each kind: what is frozen, and patterns of timm's names for each layer, from the input on.
CASES = {
    "dinov2": (
        "stem,block1",
        2,
        [r"patch_embed|\w+_token|pos_embed", *(rf"blocks\.{i}" for i in range(3)), "norm|head"],
    ),
    "convnext": (
        "block1-2,stem",
        3,
        [
            "stem",
            "stages.0",
            "stages.1.(down|blocks.0)",
            "stages.1",
            "stages.2",
            "stages.3",
            "head",
        ],
    ),
    "resnet18": (
        "stem,stage1",
        3,
        ["conv1|bn1", "layer1.0", "layer1.1", "layer2", "layer3", "layer4", "fc"],
    ),
}


@pytest.mark.parametrize(
    ("kind", "name"),
    slow_except(["dinov2"], [("dinov2", "sgd"), ("convnext", "adamw"), ("resnet18", "sgd")]),
)
def test_steps_are_those_of_pytorchs_parameter_groups(tmp_path, kind, name):
    freeze, frozen_layers, layers = CASES[kind]
    theirs, mesh = oracles.timm_model(kind), make_mesh(1)
    model, before = oracles.imported(theirs, tmp_path, kind), copy.deepcopy(theirs.state_dict())
    keys = {"name": name, "freeze": freeze, "layer_decay": 0.6, "nesterov": name == "sgd"}
    keys |= {"lr": 0.1 if name == "sgd" else 0.003, "weight_decay": 0.1, "clip_norm": 0.5}
    changes = {f"optimizer__{key}": value for key, value in keys.items()}
    config = short_config(method="natural", mix__prob=0, **changes)
    settings = build_step_settings(config, 5, mesh, network=model.network)
    settings = settings.replace(chunks=1, accumulation=1)
    state = step.initial_state(for_training(model, config, mesh), settings)

    def layer_of(name):
        return next(index for index, pattern in enumerate(layers) if re.match(pattern, name))

    groups = []
    for key, parameter in theirs.train().named_parameters():
        if parameter.requires_grad_(layer_of(key) >= frozen_layers).requires_grad:
            rate = keys["lr"] * 0.6 ** (len(layers) - 1 - layer_of(key))
            decay = 0.1 * (name == "sgd" or parameter.ndim > 1)
            groups.append({"params": [parameter], "lr": rate, "weight_decay": decay})
    for key, layer in theirs.named_modules():
        if isinstance(layer, torch.nn.BatchNorm2d) and layer_of(key) < frozen_layers:
            layer.eval()
    sgd = {"momentum": 0.9, "nesterov": True}
    optimizer = torch.optim.SGD(groups, **sgd) if name == "sgd" else torch.optim.AdamW(groups)

    x, labels = random_batch(8, model.input_shape)
    update, samples = jax.jit(step.update), step.random_samples(settings, state.step, x.shape, 0)
    for _ in range(2):
        state, _ = update(state, x, labels, settings, samples)
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(
            theirs(oracles.nchw(x)), torch.tensor(labels).long()
        )
        loss.backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
        optimizer.step()

    for key, ours in to_timm(model.network, variables(state.model)).items():
        moved, expected = (
            ours - before[key].numpy(),
            (theirs.state_dict()[key] - before[key]).numpy(),
        )
        assert moved.any() == (layer_of(key) >= frozen_layers), key
        assert np.linalg.norm(moved - expected) <= 0.01 * np.linalg.norm(expected), key


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["blocks1"], "no part 'blocks1'. Choose from: stem, block1 to block6, stage1 to stage3, "),
        (["block4-7"], "no part 'block4-7'"),
        (["backbone", "head"], "leaves nothing to train"),
    ],
)
def test_a_wrong_part_is_named_with_the_right_ones(names, message):
    with pytest.raises(rv.UserError, match=message):
        named_parts(tiny_model("swin").network, names)


@pytest.mark.parametrize(
    ("patch", "enlarged", "masked"), [(14, 224, 2), (14, 112, 4), (16, 224, 4)]
)
def test_prm_masks_the_patches_of_an_enlarging_model_if_pixels_tile_them(patch, enlarged, masked):
    keys = {"model__patch_size": patch, "model__enlarged_size": enlarged}
    config = short_config(data__image_size=32, **keys)
    assert mask_patch_size(config, configured_network(config)) == masked


def test_a_new_head_replaces_one_of_the_same_size_and_nothing_else(tmp_path):
    kept, new = (oracles.imported(oracles.timm_vit(), tmp_path, new_head=flag) for flag in (0, 1))
    same = jax.tree.map(np.array_equal, kept.params, new.params)
    assert same.pop("head") == {"kernel": False, "bias": False}
    assert all(jax.tree.leaves(same))


@pytest.mark.slow
def test_a_linear_probe_on_a_work_directory_changes_only_the_head(finished, tmp_path, capsys):
    config = short_config(model__name="auto", model__pretrained=finished, model__new_head=True)
    config.epochs, config.warmup.epochs, config.optimizer.freeze = 1, 1, "backbone"
    config.model.width = config.model.depth = config.model.heads = 0
    config.awp.gamma = 0.01
    report = rv.train(config, tmp_path)
    same = jax.tree.map(np.array_equal, rv.load(tmp_path).params, rv.load(finished).params)
    assert not any(same.pop("head").values())
    assert all(jax.tree.leaves(same))
    assert (report["model"]["name"], report["tested_training_images"]) == ("vit", 0)

    # The run resumes and exports from its own checkpoints.
    assert json.loads((tmp_path / "config.json").read_text())["model"]["name"] == "auto"
    assert main([f"--workdir={tmp_path}", "--config.epochs=2"]) == 0
    assert main([f"--workdir={tmp_path}", "--mode=export"]) == 0
    assert "frozen: backbone" in capsys.readouterr().err


@pytest.mark.slow
def test_auto_drops_or_refuses_ard_once_it_knows_that_there_is_no_attention(tmp_path):
    weights = rv.export(tiny_model("wrn"), tmp_path / "weights")
    sizes = {f"model__{size}": 0 for size in ("width", "depth", "heads")}
    config = short_config(model__name="auto", model__pretrained=weights, **sizes)
    with pytest.raises(rv.UserError, match=r"has no attention\. Set warmup\.ard=false"):
        rv.train(config, tmp_path / "run")
    assert not (tmp_path / "run").exists()
    assert ", PRM for 3 epochs" in check_run(config, tmp_path / "run")  # There it is derived.


@pytest.mark.slow
def test_a_users_module_is_frozen_by_the_names_of_its_layers(tmp_path):
    class Two(nn.Module):
        fixed: bool = True

        @nn.compact
        def __call__(self, x, train=False):
            x = nn.Dense(4, name="features")(x.reshape(len(x), -1))
            return nn.Dense(10, name="out")(nn.BatchNorm(self.fixed or not train, name="norm")(x))

    start = Two().init(jax.random.key(1), np.zeros((1, 8, 8, 1)))
    config = short_config(
        epochs=1, method="natural", optimizer__freeze="features,norm", eval__attacks=""
    )
    with pytest.raises(rv.UserError, match="batch statistics of norm"):
        rv.train(config, tmp_path, module=Two(fixed=False), variables=start)
    rv.train(config, tmp_path, module=Two(), variables=start)
    trained = rv.load(tmp_path, module=Two()).params["module"]
    same = jax.tree.map(np.array_equal, trained, start["params"])
    assert (all(same["features"].values()), any(same["out"].values())) == (True, False)
