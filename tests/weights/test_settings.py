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
    assert warnings_of(model) == []


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ({"args": {"model": "MyNet", "mean": torch.zeros(3)}, "model_ema": {}}, "'mynet' is unk"),
        ({"args": {"crop_pct": 0.5}, "model_ema": {"updates": torch.ones(1)}}, "no interpolation"),
        ({"args": {"img_size": 8, "crop_pct": 0.5, "interpolation": ""}}, "no interpolation"),
    ],
)
def test_another_scripts_checkpoint_loads_and_logs_its_defaults(tmp_path, capsys, parts, words):
    model = create("vit", training_checkpoint(tmp_path, module := timm_vit(), **parts))
    assert_same_function(model, module)
    assert words in capsys.readouterr().err
    assert warnings_of(model) == []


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
        ({"preprocessor_config": {"image_processor_type": "ViTImageProcessor"}}, {}, "(0.5, 0.5"),
        ({"preprocessor_config": {"size": 16}}, {}, "preprocessing ends at 16"),
        ({"config": {"input_size": [3, 8, 8], "crop_mode": "border"}}, {}, "pads images"),
    ],
)
def test_a_departure_reaches_the_report_and_outlives_an_export(tmp_path, files, changes, words):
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


def test_a_head_that_was_trained_for_regression_is_not_kept(tmp_path):
    (save(timm_vit(), tmp_path) / "config.json").write_text('{"problem_type": "regression"}')
    with pytest.raises(rv.UserError, match="no classification head"):
        create("vit", tmp_path)


def test_json_files_describe_a_file_of_another_name_only_if_it_is_alone(tmp_path):
    file = training_checkpoint(tmp_path, timm_vit())
    (tmp_path / "config.json").write_text('{"mean": [0.25], "std": [1]}')
    assert create("vit", file, mean=None).mean == (0.25,) * 3
    save(timm_vit(), tmp_path)
    with pytest.raises(rv.UserError, match="how to normalise"):
        create("vit", file, mean=None)


@pytest.mark.parametrize(
    ("size", "changes", "parts"),
    [
        ((4, 16), {}, {"args": {"img_size": [4, 16]}}),  # 2×8 patches are as many as 4×4.
        ((4, 16), {}, {"args": {"input_size": [3, 4, 16]}}),
        ((4, 16), {}, {"args": {"model_kwargs": {"img_size": (4, 16)}}}),
        ((4, 16), {}, {"hyper_parameters": {"image_size": (4, 16)}}),
        ((6, 10), {}, {}),  # So are 3×5 patches and the class token.
        ((6, 10), {"init_values": 1}, {"arch": "vit_small_patch14_dinov2"}),
        ((8, 16), {"patch_size": (2, 4)}, {}),
    ],
)
def test_an_oblong_grid_is_not_read_as_a_square(tmp_path, size, changes, parts):
    file = training_checkpoint(tmp_path, timm_vit(img_size=size, **changes), **parts)
    with pytest.raises(rv.UserError, match=r"no square grid|oblong patches"):
        rv.create_model("auto", pretrained=file, heads=2, mean=[0], std=[1])


def test_a_class_token_without_a_position_can_be_stated_as_the_refusal_says(tmp_path):
    save(module := timm_vit(no_embed_class=True), tmp_path)
    with pytest.raises(rv.UserError, match="no square grid") as refusal:
        create("vit", tmp_path)
    (tmp_path / "config.json").write_text(re.search("{.*}", str(refusal.value))[0])
    assert_same_function(create("vit", tmp_path), module)


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("config", {"image_size": [4, 16]}),
        ("config", {"pretrained_cfg": {"input_size": [3, 4, 16]}}),
        ("preprocessor_config", {"size": {"height": 4, "width": 16}}),
    ],
)
def test_a_json_file_can_show_that_a_grid_is_oblong(tmp_path, name, contents):
    (save(timm_vit(img_size=(4, 16)), tmp_path) / f"{name}.json").write_text(json.dumps(contents))
    with pytest.raises(rv.UserError, match="no square grid"):
        create("vit", tmp_path)


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("config", {"pretrained_cfg": {"mean": [127.5], "std": [63.75]}}),
        ("preprocessor_config", {"image_mean": [127.5], "image_std": [63.75]}),
        ("preprocessor_config", {"image_mean": [0.5], "image_std": [0.25], "do_rescale": False}),
        ("args", {"mean": [127.5], "std": [1]}),
        ("args", {"mean": [0], "std": [255]}),
        ("hyper_parameters", {"mean": [127.5], "std": [63.75]}),
    ],
)
def test_a_stated_normalisation_on_the_wrong_scale_is_asked_about(tmp_path, name, contents):
    if "config" in name:
        (tmp_path / f"{name}.json").write_text(json.dumps(contents))
    file = training_checkpoint(tmp_path, timm_vit(), **{name: contents})
    with pytest.raises(rv.UserError, match=r"255.* Set data\.mean and data\.std"):
        create("vit", file, mean=None, std=None)
    assert warnings_of(create("vit", file, mean=[0.5], std=[0.25])) == []


@pytest.mark.parametrize("keys", [{"mean": [123.7]}, {"std": [58.4]}, {"mean": [0], "std": [255]}])
def test_arguments_for_pixels_up_to_255_are_refused(tmp_path, keys):
    with pytest.raises(rv.UserError, match="Divide both by 255"):
        create("vit", save(timm_vit(), tmp_path), **keys)


def test_a_normalising_layer_is_used_unless_the_settings_state_a_second_normalisation(tmp_path):
    module, unset = timm_vit(), {"mean": None, "std": None}
    module.register_buffer("mean", torch.zeros(3))
    module.register_buffer("std", torch.full((3,), 127.5))
    for mean, std in ((0, 1), (0, 0.5), (0, 127.5)):
        file = training_checkpoint(tmp_path, module, args={"mean": [mean], "std": [std]})
        assert create("vit", file, **unset).std == (0.5,) * 3
    file = training_checkpoint(tmp_path, module, args={"mean": [0.4], "std": [0.2]})
    with pytest.raises(rv.UserError, match=r"or both\. Set data\.mean"):
        create("vit", file, **unset)
