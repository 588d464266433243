"""What a checkpoint says of itself agrees with what we compute, or is refused, or is reported."""

import argparse
import inspect
import json
import re

import pytest

import robust_vit_jax as rv
from robust_vit_jax.models.catalog import FAMILIES
from robust_vit_jax.weights import architecture
from tests.oracles import assert_same_function, create, save, timm, timm_model, timm_vit, torch
from tests.support import random_batch


def warnings_of(model):
    return rv.evaluate(model, *random_batch(2, model.input_shape), eps=0, attacks="")["warnings"]


def training_checkpoint(tmp_path, module, **parts):
    torch.save({"state_dict": module.state_dict(), "epoch": 3, **parts}, tmp_path / "last.pth.tar")
    return tmp_path / "last.pth.tar"


@pytest.mark.parametrize(
    ("kind", "parts", "message"),
    [
        ("resnet18", {"arch": "resnetblur18"}, "architecture resnetblur18"),
        ("resnet18", {"args": argparse.Namespace(model="resnet18", gp="max")}, "global_pool max"),
        ("resnet18", {"args": {"bn_eps": 1e-3}}, "bn_eps 0.001"),
        ("resnet18", {"args": {"model_kwargs": {"act_layer": "silu"}}}, "act_layer silu"),
        ("resnet18", {"args": {"model_kwargs": {"new_idea": 1}}}, "new_idea 1"),
        ("vit", {"arch": "vit_base_patch16_siglip_224"}, "architecture vit_base"),
        ("vit", {"args": {"model_kwargs": {"block_fn": "ResPostBlock"}}}, "block_fn ResPost"),
        ("vit", {"arch": "vit_base_patch16_rpn_224"}, "architecture vit_base"),
        ("convnext", {"arch": "convnext_xxlarge"}, "architecture convnext_xxlarge"),
        ("swin", {"arch": "swin_s3_tiny_224"}, "architecture swin_s3"),
    ],
)
def test_a_training_checkpoint_of_another_function_is_refused(tmp_path, kind, parts, message):
    with pytest.raises(rv.UserError, match=message):
        create(kind, training_checkpoint(tmp_path, timm_model(kind), **parts))


def test_a_training_checkpoint_gives_its_average_and_its_own_normalisation(tmp_path):
    live, average = timm_vit(), timm_vit()
    with torch.no_grad():
        live.head.weight.zero_()
    flags = argparse.Namespace(model="vit_tiny_patch16_224.augreg", mean=[0.0], std=[1.0], gp=None)
    vars(flags).update(img_size=8, crop_pct=0.8, interpolation="bicubic")
    file = training_checkpoint(tmp_path, live, args=flags, model_ema=average.state_dict())
    model = create("vit", file, mean=None, std=None)
    assert_same_function(model, average)
    assert model.preprocessing.describe(8).startswith("bicubic resize of the shorter side to 10,")
    (warning,) = warnings_of(model)
    assert "under model_ema, which are taken" in warning


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ({"args": {"model": "ViT_B_16", "mean": torch.zeros(3)}, "model_ema": {}}, "`vit_b_16`"),
        ({"model_ema": {"module": {}, "updates": 5}}, "and under `model_ema`"),
        ({"args": {"img_size": 8, "crop_pct": 0.5, "interpolation": ""}}, "no interpolation"),
    ],
)
def test_another_scripts_checkpoint_loads_with_its_doubt(tmp_path, parts, words):
    model = create("vit", training_checkpoint(tmp_path, module := timm_vit(), **parts))
    assert_same_function(model, module)
    (warning,) = warnings_of(model)
    assert words in warning


def test_every_argument_of_timms_classes_has_been_judged():
    classes = {
        "vit": timm.models.VisionTransformer,
        "convit": timm.models.ConVit,
        "swin": timm.models.SwinTransformer,
        "convnext": timm.models.ConvNeXt,
        "resnet": timm.models.ResNet,
    }
    allowed = f"{architecture._SHOWN_BY_TENSORS}|{architecture._WITHOUT_EFFECT}"
    for family, kind in classes.items():
        names = set(inspect.signature(kind).parameters) - {
            *architecture._ANY,
            *FAMILIES[family].supported_settings,
        }
        refused = {name for name in names if not re.fullmatch(allowed, name)}
        assert refused <= {"kwargs", "block", "hybrid_backbone"}, family


def test_timms_name_tells_the_number_of_heads(tmp_path):
    save(timm_vit(embed_dim=192, num_heads=3, depth=1), tmp_path)
    (tmp_path / "config.json").write_text('{"architecture": "deit_tiny_patch16_224"}')
    with pytest.raises(rv.UserError, match="has heads 3, but vit has heads 2"):
        create("vit", tmp_path, width=192, depth=1)


@pytest.mark.parametrize(
    ("files", "changes", "words"),
    [
        ({}, {"mean": None}, "does not say how to normalise"),
        ({}, {"heads": None}, "does not say how many heads"),
        ({"config": {"architecture": "MyNet"}}, {}, "architecture `mynet`"),
        ({"config": {"problem_type": "regression"}}, {}, "trained for `regression`"),
        ({"preprocessor_config": {"image_processor_type": "ViTImageProcessor"}}, {}, "(0.5, 0.5"),
        ({"preprocessor_config": {"size": 16}}, {}, "preprocessing that ends at 16"),
    ],
)
def test_a_guess_reaches_the_report_and_outlives_an_export(tmp_path, files, changes, words):
    module = save(timm_vit(num_heads=2), tmp_path)
    for name, contents in {"config": {}, **files}.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(contents))
    model = create("vit", module, **changes)
    for opened in (model, rv.load(rv.export(model, tmp_path / "export"))):
        (warning,) = warnings_of(opened)
        assert words in warning


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("config", {"auto_map": {"AutoModel": "own.Net"}}),
        ("preprocessor_config", {"do_flip_channel_order": True}),
    ],
)
def test_code_or_steps_that_we_do_not_run_are_refused(tmp_path, name, contents):
    (save(timm_vit(), tmp_path) / f"{name}.json").write_text(json.dumps(contents))
    with pytest.raises(rv.UserError, match=next(iter(contents))):
        create("vit", tmp_path)


def test_an_export_whose_normalisation_was_edited_for_timm_is_refused(tmp_path):
    file = rv.export(create("vit", save(timm_vit(), tmp_path)), tmp_path / "export") / "config.json"
    config = json.loads(file.read_text())
    config["pretrained_cfg"]["mean"] = [0.5] * 3
    file.write_text(json.dumps(config))
    with pytest.raises(rv.UserError, match="two different normalisations"):
        create("vit", file.parent)


def test_a_swin_from_transformers_is_refused_only_where_it_would_be_padded(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"embed_dim": 8, "depths": [2, 2, 2], "num_heads": [2, 4, 8], "window_size": 4}
    config = transformers.SwinConfig(image_size=40, patch_size=2, num_labels=5, **sizes)
    transformers.SwinForImageClassification(config).save_pretrained(tmp_path)
    with pytest.raises(rv.UserError, match="need padding"):
        create("swin", tmp_path, image_size=40)
    assert create("swin", tmp_path, image_size=32).input_shape == (32, 32, 3)


def test_a_wrappers_prefix_is_dropped_unless_the_wrapper_has_tensors_of_its_own(tmp_path):
    module, nn = timm_vit(), torch.nn
    wrapper = nn.ModuleDict({"net": nn.ModuleDict({"backbone": module})})
    assert_same_function(create("vit", save(wrapper, tmp_path)), module)
    wrapper.register_buffer("mean", torch.zeros(3))
    with pytest.raises(rv.UserError, match=r"under 'net\.backbone\.', .* such as mean"):
        create("vit", save(wrapper, tmp_path))
