import itertools
import json

import jax
import numpy as np
import pytest

import robust_vit_jax as rv
from robust_vit_jax.models.classifier import variables
from robust_vit_jax.weights.names import to_timm
from tests import oracles
from tests.oracles import torch, transformers
from tests.support import SIZES, input_gradient, random_batch, relative_error

BODY = {size: SIZES[size] for size in ("width", "depth", "heads", "mlp_ratio")}


def transformers_vit(kind, **changes):
    config = transformers.ViTConfig(
        hidden_size=16,
        num_hidden_layers=3,
        num_attention_heads=2,
        intermediate_size=32,
        image_size=8,
        patch_size=2,
        id2label=dict(enumerate("edcba")),
        **changes,
    )
    return oracles.shaken(kind(config))


def test_a_transformers_folder_brings_its_own_settings(tmp_path):
    theirs = transformers_vit(transformers.ViTForImageClassification, layer_norm_eps=0.01)
    theirs.save_pretrained(tmp_path)
    normalization = {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.4, 0.5, 0.6]}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(normalization))
    mean, std = (torch.tensor(values)[:, None, None] for values in normalization.values())
    ours = rv.create_model("vit", pretrained=tmp_path, **BODY)

    batch = random_batch()
    logits, gradient = oracles.logits_and_gradient(
        lambda x: theirs((x - mean) / std).logits, *batch
    )
    assert relative_error(ours(batch[0]), logits) < 1e-5
    assert relative_error(input_gradient(ours, *batch), gradient) < 1e-4
    assert ours.class_names == tuple("edcba")


def test_a_headless_checkpoint_gets_a_new_head_and_loses_its_pooler(tmp_path):
    theirs = transformers_vit(transformers.ViTModel)
    theirs.save_pretrained(tmp_path)
    with pytest.raises(rv.UserError, match="no classification head"):
        rv.create_model("vit", pretrained=tmp_path, **BODY)
    ours = rv.create_model("vit", pretrained=tmp_path, num_classes=3, mean=[0], std=[1], **BODY)
    images, _ = random_batch()
    features = theirs(oracles.nchw(images)).last_hidden_state[:, 0].detach().numpy()
    assert relative_error(ours(images), features @ ours.params["head"]["kernel"]) < 1e-5


@pytest.mark.parametrize("channels", [3, 1])
def test_a_summed_kernel_sees_a_small_image_as_the_old_one_saw_it_enlarged(tmp_path, channels):
    theirs = oracles.timm_vit(img_size=32, patch_size=8)
    ours = oracles.imported(theirs, tmp_path, channels=channels)
    images, _ = random_batch(shape=(8, 8, channels))
    enlarged = images.repeat(4, axis=1).repeat(4, axis=2).repeat(3 // channels, axis=3)
    assert relative_error(ours(images), theirs(oracles.nchw(enlarged)).detach().numpy()) < 1e-5


@pytest.mark.parametrize("patch_size", [4, 16])
def test_a_kernel_of_any_size_sees_a_patch_as_the_old_one_saw_it_resized(tmp_path, patch_size):
    theirs = oracles.timm_vit(img_size=28, patch_size=14)
    ours = oracles.imported(theirs, tmp_path, image_size=2 * patch_size, patch_size=patch_size)
    images, _ = random_batch(shape=ours.input_shape)
    fine = oracles.nchw(images.repeat(14, axis=1).repeat(14, axis=2))
    expected = theirs(torch.nn.functional.avg_pool2d(fine, patch_size))
    assert relative_error(ours(images), expected.detach().numpy()) < 1e-5


def test_an_enlarging_model_is_the_large_one_behind_pytorchs_resize(tmp_path):
    theirs = oracles.timm_vit(img_size=28, patch_size=14)
    ours = oracles.imported(theirs, tmp_path, patch_size=14, enlarged_size=28)
    assert ours.input_shape == (8, 8, 3)
    enlarge = torch.nn.Upsample(28, mode="bilinear")
    oracles.assert_same_function(ours, lambda x: theirs(enlarge(x)))


@pytest.mark.parametrize("grid", [3, 9])
def test_positions_of_a_later_vit_are_resized_as_timm_resizes_them(tmp_path, grid):
    theirs = oracles.timm_model("dinov2", img_size=12)
    ours = oracles.imported(theirs, tmp_path, "dinov2", image_size=2 * grid)
    theirs.set_input_size(img_size=(2 * grid,) * 2)
    oracles.assert_same_function(ours, theirs)


@pytest.mark.parametrize("grid", [8, 20])
def test_positions_are_resized_as_pytorch_resizes_them(tmp_path, grid):
    theirs = oracles.timm_vit(img_size=28)
    ours = oracles.imported(theirs, tmp_path, image_size=2 * grid).params["positions"]
    positions = theirs.pos_embed.detach()[0]
    patches = positions[1:].T.reshape(1, -1, 14, 14)
    resized = torch.nn.functional.interpolate(patches, size=grid, mode="bilinear")
    np.testing.assert_array_equal(ours[0], positions[0])
    np.testing.assert_allclose(ours[1:], resized.reshape(-1, grid**2).T, atol=1e-5)


def test_positions_of_a_convit_have_no_class_token(tmp_path):
    theirs = oracles.timm_model("convit", img_size=14)
    ours = oracles.imported(theirs, tmp_path, "convit").params["positions"]
    patches = theirs.pos_embed.detach()[0].T.reshape(1, -1, 7, 7)
    resized = torch.nn.functional.interpolate(patches, size=4, mode="bilinear")
    np.testing.assert_allclose(ours, resized.reshape(-1, 16).T, atol=1e-5)


@pytest.mark.parametrize("window", [2, 7])
def test_each_offset_keeps_its_bias_in_another_window(tmp_path, window):
    theirs = oracles.timm_model("swin")
    ours = oracles.imported(theirs, tmp_path, "swin", window_size=window)
    old = theirs.layers[0].blocks[1].attn.relative_position_bias_table.detach().reshape(7, 7, 2)
    table = np.reshape(
        ours.params["stage0"]["attention"]["position_table"][1], (2 * window - 1, -1, 2)
    )
    for dy, dx in itertools.product(range(1 - window, window), repeat=2):
        nearest = old[3 + np.clip(dy, -3, 3), 3 + np.clip(dx, -3, 3)]
        np.testing.assert_array_equal(table[window - 1 + dy, window - 1 + dx], nearest)


def test_a_resnet_for_grey_images_sees_them_as_the_old_one_did(tmp_path):
    theirs = oracles.timm_model("resnet18")
    ours = oracles.imported(theirs, tmp_path, "resnet18", channels=1)
    images, _ = random_batch(shape=(64, 64, 1))
    expected = theirs(oracles.nchw(images.repeat(3, axis=3))).detach().numpy()
    assert relative_error(ours(images), expected) < 1e-5


@pytest.mark.parametrize(
    ("kind", "changes", "logged"),
    [
        ("resnet18", {"stem": "cifar"}, {"conv1.weight": "Stem: a new 3×3"}),
        ("vit", {"num_classes": 2}, {"head.weight": "Head: new", "head.bias": "Head: new"}),
        (
            "convit",
            {"patch_size": 1},
            {"patch_embed.proj.weight": "Patch kernel: resized", "pos_embed": "Positions: resized"},
        ),
        (
            "swin",
            {"image_size": 16},
            {
                f"layers.2.blocks.{block}.attn.relative_position_bias_table": "4 to one of 2"
                for block in (0, 1)
            },
        ),
    ],
)
def test_every_tensor_that_changes_is_logged(tmp_path, capsys, kind, changes, logged):
    theirs = oracles.timm_model(kind)
    ours = oracles.imported(theirs, tmp_path, kind, **changes)
    tensors, lines = to_timm(ours.network, variables(ours)), capsys.readouterr().err.splitlines()
    old = theirs.state_dict()
    assert {name for name in tensors if not np.array_equal(tensors[name], old[name])} == set(logged)
    assert any(f" {len(tensors) - len(logged)} tensors loaded as they" in line for line in lines)
    for name, reason in logged.items():
        assert any(name in line and reason in line for line in lines)


def test_half_precision_files_load_as_float32(tmp_path):
    theirs = oracles.timm_vit().bfloat16()
    ours = oracles.imported(theirs, tmp_path)
    assert all(leaf.dtype == np.float32 for leaf in jax.tree.leaves(ours))
    np.testing.assert_array_equal(ours.params["head"]["bias"], theirs.head.bias.detach().float())


@pytest.mark.parametrize(
    ("theirs", "ours", "message"),
    [
        ({"depth": 4}, {}, "has depth 4"),
        ({"embed_dim": 32}, {}, "has width 32"),
        ({}, {"mlp_ratio": 4}, "has mlp_ratio 2.0, .* Leave out mlp_ratio"),
        ({"init_values": 0.1}, {}, "has layer_scale True, .* choose auto"),
        ({"qkv_bias": False}, {}, "has qkv_bias False"),
        ({"qk_norm": True}, {}, "no place for, such as blocks.0.attn.k_norm.* rv.from_torch"),
        ({"final_norm": False}, {}, "has no tensor norm.bias"),
    ],
)
def test_weights_for_another_model_are_refused(tmp_path, theirs, ours, message):
    with pytest.raises(rv.UserError, match=message):
        oracles.imported(oracles.timm_vit(**theirs), tmp_path, **ours)


@pytest.mark.parametrize(
    ("theirs", "name", "message"),
    [
        ("swin", "vit_base", "is a Swin, but vit_base is a ViT"),
        ("convit", "deit_tiny", "is a ConViT, but deit_tiny is a ViT"),
        ("vit", "resnet50", "is a ViT, but resnet50 is a ResNet"),
        ("swin", "swin_tiny", r"has stages \(2, 2, 2\)"),
    ],
)
def test_another_family_is_named(tmp_path, theirs, name, message):
    with pytest.raises(rv.UserError, match=message):
        rv.create_model(name, pretrained=oracles.save(oracles.timm_model(theirs), tmp_path))


@pytest.mark.parametrize(
    ("theirs", "ours", "config", "message"),
    [
        ("wide_cifar", "resnet50", {}, "has widen 2"),
        ("resnet18", "resnet50", {}, "has bottleneck False"),
        ("resnet50", "resnet50", {"architecture": "resnetblur50"}, "architecture resnetblur50"),
        ("resnet50", "resnet50", {"downsample_in_bottleneck": True}, "does not compute"),
        ("vit", "vit", {"hidden_act": "gelu_new"}, "hidden_act gelu_new"),
        ("vit", "vit", {"global_pool": "max"}, "global_pool max"),
        ("vit", "vit", {"model_args": {"num_heads": 4}}, "has heads 4"),
        ("vit", "vit", {"pretrained_cfg": {"mean": "grey", "std": 1}}, "JSON files"),
        ("vit", "vit", {"robust_vit_jax": {"format_version": 99}}, "Upgrade"),
        ("swin", "swin", {"layer_norm_eps": 1e-12}, "layer_norm_eps 1e-12"),
    ],
)
def test_a_near_relative_is_refused(tmp_path, theirs, ours, config, message):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(rv.UserError, match=message):
        oracles.imported(oracles.timm_model(theirs), tmp_path, ours)


def test_numbers_that_numpy_lacks_are_refused(tmp_path):
    with pytest.raises(rv.UserError, match="NumPy cannot read"):
        oracles.imported(oracles.timm_vit().to(torch.float8_e4m3fn), tmp_path)


def test_an_unknown_network_and_a_diverged_one_are_refused(tmp_path):
    layer = torch.nn.Linear(2, 2)
    with pytest.raises(rv.UserError, match="architecture that is none of ours"):
        oracles.imported(layer, tmp_path)
    torch.nn.init.constant_(layer.bias, torch.nan)
    with pytest.raises(rv.UserError, match="holds NaN"):
        oracles.imported(layer, tmp_path)
