"""The image towers of open_clip, against that library on disturbed weights."""

import argparse
import json
import runpy

import numpy as np
import pytest
from PIL import Image

import robust_vit_jax as rv
from tests.oracles import assert_same_function, open_clip_model, save_open_clip, torch

open_clip = pytest.importorskip("open_clip")

ANSWERS = {"heads": 2, "activation": "quick_gelu", "mean": [0], "std": [1]}
CLIPA = {"no_ln_pre": True, "pool_type": "avg", "final_ln_after_pool": True}
CONVNEXT = {
    "timm_model_name": "convnext_tiny",
    "timm_model_kwargs": {"depths": (1, 2, 1, 1), "dims": (8, 16, 32, 64)},
    "timm_pool": "",
    "image_size": 32,
}
TIMM_VIT = {
    "timm_model_name": "vit_base_patch16_clip_224",
    "timm_model_kwargs": dict(img_size=8, patch_size=2, embed_dim=16, depth=3, num_heads=2),
}


def backbone(source, **arguments):
    return rv.create_model("auto", pretrained=source, num_classes=5, **arguments)


def projecting(ours, projection):
    """The model with open_clip's projection as its head, so that it should compute the tower."""
    head = {"kernel": projection.detach().numpy(), "bias": np.zeros(5, np.float32)}
    return ours.replace(params=ours.params | {"head": head})


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"quick_gelu": True},
        slow({"pool_type": "avg", "ls_init_value": 0.5, "norm_kwargs": {"eps": 0.1}}),
        slow({"final_ln_after_pool": True, "block_type": "custom", "head_width": 4}),
        slow(CLIPA),
    ],
    ids=str,
)
def test_a_tower_computes_open_clips_function(tmp_path, options):
    theirs, config = open_clip_model(**options)
    ours = backbone(save_open_clip(theirs, config, tmp_path))
    assert_same_function(projecting(ours, theirs.visual.proj), theirs.encode_image)

    theirs.visual.proj, head = None, torch.tensor(np.array(ours.params["head"]["kernel"]))
    assert_same_function(ours, lambda x: theirs.visual(x) @ head)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"quick_gelu": True}, CLIPA], ids=["clip", "clipa"])
def test_a_tower_is_exported_to_timm(tmp_path, options):
    ours = backbone(save_open_clip(*open_clip_model(**options), tmp_path))
    wrapper = runpy.run_path(str(rv.export(ours, tmp_path / "export") / "robust_model.py"))
    assert_same_function(ours, wrapper["RobustModel"]())


@pytest.mark.parametrize("kind", ["whole", "tower", "training", "named"])
def test_a_bare_file_is_asked_about_once_and_then_loads(tmp_path, kind):
    theirs, _ = open_clip_model(quick_gelu=True)
    parallel = {f"module.{name}": tensor for name, tensor in theirs.state_dict().items()}
    saved = {
        "whole": theirs.state_dict(),
        "tower": theirs.visual.state_dict(),
        "training": {"epoch": 3, "state_dict": parallel},
        "named": {"state_dict": parallel, "args": argparse.Namespace(model="vit_base")},
    }
    torch.save(saved[kind], tmp_path / "fare.pt")
    with pytest.raises(rv.UserError, match=r"model\.activation .*model\.heads .*0\.48145466,"):
        backbone(tmp_path / "fare.pt")
    ours = backbone(tmp_path / "fare.pt", **ANSWERS)
    assert_same_function(projecting(ours, theirs.visual.proj), theirs.visual)


@pytest.mark.parametrize(
    "stated",
    [{}, {"mean": [0.1, 0.2, 0.3], "resize_mode": "squash", "interpolation": "bilinear"}],
)
def test_a_photo_is_prepared_as_in_open_clip(tmp_path, stated):
    theirs, config = open_clip_model()
    torch.save(theirs.state_dict(), tmp_path / "mine.pt")
    settings = {"model_cfg": config, "preprocess_cfg": stated}
    (tmp_path / "open_clip_config.json").write_text(json.dumps(settings))
    *_, transform = open_clip.create_model_and_transforms(f"local-dir:{tmp_path}")
    ours = backbone(tmp_path)
    photo = Image.fromarray(np.random.default_rng(0).integers(0, 256, (24, 34, 3), np.uint8))
    pixels = (ours.preprocess(photo) - np.array(ours.mean)) / np.array(ours.std)
    np.testing.assert_allclose(pixels, transform(photo).permute(1, 2, 0), atol=1e-5)


@pytest.mark.slow
def test_positions_are_resized_as_in_open_clip(tmp_path):
    folder = save_open_clip(*open_clip_model(**CLIPA), tmp_path)
    theirs = open_clip.create_model(f"local-dir:{folder}", force_image_size=6).eval().visual
    assert_same_function(projecting(backbone(folder, image_size=6), theirs.proj), theirs)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [CONVNEXT, TIMM_VIT | {"timm_proj": "mlp"}, TIMM_VIT | {"timm_proj": None}],
    ids=["linear", "mlp", "own head"],
)
def test_a_timm_tower_gets_a_new_head_on_its_features(tmp_path, options):
    theirs, config = open_clip_model(**options)
    ours, trunk = backbone(save_open_clip(theirs, config, tmp_path)), theirs.visual.trunk
    trunk.reset_classifier(0)
    head = torch.tensor(np.array(ours.params["head"]["kernel"]))
    assert_same_function(ours, lambda x: trunk(x) @ head)


@pytest.mark.parametrize("options", [{}, CONVNEXT], ids=["vit", "convnext"])
def test_a_layer_beside_a_tower_is_not_taken_for_its_head(tmp_path, options):
    tower = open_clip_model(**options)[0].visual
    probe = torch.nn.ModuleDict({"encoder": tower, "fc": torch.nn.Linear(5, 5)})
    torch.save(probe.state_dict(), tmp_path / "probe.pt")
    with pytest.raises(rv.UserError, match=r"whether tensors such as fc\.bias"):
        backbone(tmp_path / "probe.pt")


@pytest.mark.parametrize(
    ("options", "keeps_config", "cause"),
    [
        ({"layers": (1, 1, 1, 1), "width": 4, "image_size": 32}, False, "is a ModifiedResNet"),
        ({"layers": (1, 1, 1, 1), "width": 4, "image_size": 32}, True, "is a ModifiedResNet"),
        ({"attentional_pool": True, "attn_pooler_heads": 1}, False, "attentional pooling"),
        ({"pool_type": "avg_all"}, True, "has pool_type avg_all"),
        ({"act_kwargs": {"approximate": "tanh"}}, True, "has act_kwargs .*tanh"),
        ({"qk_norm": True}, True, "has qk_norm True"),
        ({"qk_norm": True}, False, r"no place for, such as blocks\.0\.attn\.ln_k"),
        ({"image_size": (4, 16)}, True, "no square grid"),
        (CLIPA, False, "does not say how it pools"),
        (CONVNEXT | {"timm_model_name": "convnext_xxlarge"}, True, "architecture convnext_xx"),
    ],
)
def test_a_tower_that_we_do_not_compute_is_refused(tmp_path, options, keeps_config, cause):
    save_open_clip(*open_clip_model(**options), tmp_path)
    if not keeps_config:
        (tmp_path / "open_clip_config.json").unlink()
    with pytest.raises(rv.UserError, match=cause):
        backbone(tmp_path)


@pytest.mark.parametrize(
    ("wrong", "cause"), [({"width": 32}, "another model"), ({"head_width": 0}, "Restore it")]
)
def test_settings_that_cannot_be_the_towers_are_refused(tmp_path, wrong, cause):
    theirs, config = open_clip_model()
    config["vision_cfg"] |= wrong
    with pytest.raises(rv.UserError, match=cause):
        backbone(save_open_clip(theirs, config, tmp_path))
