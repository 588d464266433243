"""Checkpoints as transformers, Google and the paper's authors save them."""

import json
import re

import numpy as np
import pytest

import robust_vit_jax as rv
from robust_vit_jax.models.preprocessing import CIFAR10, IMAGENET
from robust_vit_jax.weights.names import rename
from tests import oracles
from tests.oracles import torch, transformers
from tests.support import slow_except

VIT = {
    "hidden_size": 16,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "intermediate_size": 32,
    "image_size": 8,
    "patch_size": 2,
}
SWIN = {"embed_dim": 8, "depths": [2, 2, 2], "num_heads": [2, 4, 8], "window_size": 4}
RESNET = {"depths": [2, 1, 1, 1], "hidden_sizes": [16, 32, 64, 128]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "model_class", "sizes"),
    [
        ("vit", "ViTForImageClassification", VIT),
        ("distilled", "DeiTForImageClassification", VIT),
        ("distilled", "DeiTForImageClassificationWithTeacher", VIT),
        ("swin", "SwinForImageClassification", {**SWIN, "image_size": 32, "patch_size": 2}),
        ("resnet50", "ResNetForImageClassification", RESNET),
        (
            "resnet18",
            "ResNetForImageClassification",
            {**RESNET, "hidden_sizes": [4, 8, 16, 32], "layer_type": "basic"},
        ),
    ],
)
def test_transformers_models_load_as_saved_and_as_state_dicts(tmp_path, kind, model_class, sizes):
    model_class = getattr(transformers, model_class)
    torch.manual_seed(0)
    theirs = oracles.shaken(model_class(model_class.config_class(**sizes, num_labels=5)))
    theirs.save_pretrained(tmp_path)
    oracles.assert_same_function(oracles.create(kind, tmp_path), lambda x: theirs(x).logits)
    oracles.assert_same_function(
        oracles.imported(theirs, tmp_path, kind), lambda x: theirs(x).logits
    )


def torchvision_network(kind, **changes):
    models = pytest.importorskip("torchvision").models
    torch.manual_seed(0)
    if kind == "vit":
        return oracles.shaken(
            models.VisionTransformer(8, 2, 3, 2, 16, 32, num_classes=5, **changes)
        )
    if kind == "swin":
        sizes = {**SWIN, "patch_size": [2, 2], "window_size": [4, 4], **changes}
        return oracles.shaken(models.SwinTransformer(**sizes, num_classes=5))
    stages = [(8, 16, 1), (16, 32, 2), (32, 64, 1), (64, None, 1)]
    blocks = [models.convnext.CNBlockConfig(*stage) for stage in stages]
    return oracles.shaken(models.ConvNeXt(blocks, num_classes=5))


@pytest.mark.parametrize("kind", slow_except(["vit"], ["vit", "swin", "convnext"]))
def test_torchvisions_models_load(tmp_path, kind):
    theirs = torchvision_network(kind)
    oracles.assert_same_function(oracles.imported(theirs, tmp_path, kind), theirs)


def test_the_mlps_of_torchvisions_published_vits_load(tmp_path):
    theirs, rules = (
        torchvision_network("vit"),
        [(r"mlp\.0", "mlp.linear_1"), ("mlp.3", "mlp.linear_2")],
    )
    state = {rename(name, rules): tensor for name, tensor in theirs.state_dict().items()}
    theirs.load_state_dict(state)  # This confirms that they are names of torchvision's.
    torch.save(state, tmp_path / "vit.pth")
    oracles.assert_same_function(oracles.create("vit", tmp_path), theirs)


def test_torchvisions_models_of_another_function_are_refused(tmp_path):
    models = pytest.importorskip("torchvision").models
    swins, stem = models.swin_transformer, [models.vision_transformer.ConvStemConfig(8, 3, 2)]
    version_2 = {"block": swins.SwinTransformerBlockV2, "downsample_layer": swins.PatchMergingV2}
    for kind, theirs, ours, words in (
        ("swin", version_2, {}, "none of ours"),
        ("swin", {}, {"image_size": 40}, "need padding"),  # It pads, and then shifts.
        ("swin", {}, {"image_size": 16}, "need padding"),  # Its last window does not shrink.
        ("vit", {"conv_stem_configs": stem}, {}, "that no ViT of ours has"),
        ("vit", {"representation_size": 16}, {}, "no classification head that can be kept"),
    ):
        with pytest.raises(rv.UserError, match=words):
            oracles.imported(torchvision_network(kind, **theirs), tmp_path, kind, **ours)
    tuned = oracles.imported(
        torchvision_network("swin"), tmp_path, "swin", image_size=16, new_head=True
    )
    assert tuned.input_shape == (16, 16, 3)


@pytest.mark.parametrize("pickled", [False, True])
def test_shards_load_from_their_folder_or_any_of_its_files(tmp_path, pickled):
    theirs = oracles.save_in_shards(tmp_path, pickled)
    *_, shard = sorted(tmp_path.glob("*-of-*"))
    for source in (tmp_path, shard, *tmp_path.glob("*.index.json")):
        oracles.assert_same_function(oracles.create("vit", source), theirs)
    shard.unlink()
    with pytest.raises(rv.UserError, match=f"{shard.name}, which is missing"):
        oracles.create("vit", tmp_path)


def test_an_index_cannot_point_out_of_its_folder(tmp_path):
    index = {"weight_map": {"cls_token": "../other.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(rv.UserError, match="files of its own folder"):
        oracles.create("vit", tmp_path)


def google_arrays(**extra):
    """Random weights of the small ViT, under the names and in the shapes of Google's files."""
    shapes = {
        "cls": (1, 1, 16),
        "embedding/kernel": (2, 2, 3, 16),
        "embedding/bias": (16,),
        "Transformer/posembed_input/pos_embedding": (1, 17, 16),
        "Transformer/encoder_norm/scale": (16,),
        "Transformer/encoder_norm/bias": (16,),
        "head/kernel": (16, 5),
        "head/bias": (5,),
        **extra,
    }
    attention = "MultiHeadDotProductAttention_1"
    layers = {
        **{f"{attention}/{part}": ((16, 2, 8), (2, 8)) for part in ("query", "key", "value")},
        f"{attention}/out": ((2, 8, 16), (16,)),
        "MlpBlock_3/Dense_0": ((16, 32), (32,)),
        "MlpBlock_3/Dense_1": ((32, 16), (16,)),
        "LayerNorm_0": ((16,), (16,)),
        "LayerNorm_2": ((16,), (16,)),
    }
    for block in range(3):
        for layer, (weight, bias) in layers.items():
            prefix = f"Transformer/encoderblock_{block}/{layer}"
            shapes[f"{prefix}/{'scale' if 'Norm' in layer else 'kernel'}"] = weight
            shapes[f"{prefix}/bias"] = bias
    random = np.random.default_rng(0)
    return {name: random.normal(0, 0.4, shape).astype(np.float32) for name, shape in shapes.items()}


@pytest.mark.parametrize("prefix", ["", "opt/target/"])
def test_googles_npz_gives_what_timm_makes_of_it(tmp_path, capsys, prefix):
    file = tmp_path / "ViT.npz"
    np.savez(file, **{prefix + name: array for name, array in google_arrays().items()})
    theirs = oracles.timm_vit()
    theirs.load_pretrained(str(file))
    ours = oracles.create("vit", file, mean=None, std=None)
    oracles.assert_same_function(ours, lambda x: theirs(2 * x - 1))
    assert "Warning" not in capsys.readouterr().err
    with pytest.raises(rv.UserError, match="has heads 2"):
        oracles.create("vit", file, heads=4)


def test_a_head_behind_a_pre_logits_layer_is_never_kept(tmp_path, capsys):
    arrays = google_arrays(**{"pre_logits/kernel": (16, 16), "pre_logits/bias": (16,)})
    np.savez(tmp_path / "ViT.npz", **arrays)
    with pytest.raises(rv.UserError, match="no classification head that can be kept"):
        oracles.create("vit", tmp_path)
    ours = oracles.create("vit", tmp_path, num_classes=5)
    assert (ours.params["head"]["bias"] == 0).all()
    assert "Dropped the pre-logits layer" in capsys.readouterr().err


def as_timm_0_5(module):
    """A Swin's state dict with its buffers, and with merging at the end of the stage before."""
    state = {**dict(module.named_buffers()), **module.state_dict()}
    return {
        re.sub(r"(\d)(?=\.downsample)", lambda m: str(int(m[1]) - 1), name).replace(
            "head.fc", "head"
        ): tensor
        for name, tensor in state.items()
    }


@pytest.mark.parametrize(
    ("kind", "changes", "normalization"),
    [
        ("swin", {}, IMAGENET),
        ("legacy", {}, IMAGENET),
        ("convit", {"img_size": 32}, CIFAR10),
    ],
)
def test_the_authors_checkpoints_load(tmp_path, kind, changes, normalization):
    theirs = oracles.timm_model(kind, **changes)
    state = as_timm_0_5(theirs) if kind == "swin" else theirs.state_dict()
    saved = {
        "state_dict": {f"module.{name}": tensor for name, tensor in state.items()},
        "epoch": 10,
        "opt": torch.optim.SGD(theirs.parameters(), lr=0.1, momentum=0.9).state_dict(),
    }
    torch.save(saved, tmp_path / "checkpoint_10")
    size = {"image_size": None} if changes else {}
    keys = dict(zip(("mean", "std"), normalization, strict=True))
    ours = oracles.create(kind, tmp_path / "checkpoint_10", **keys, **size)
    mean, std = (torch.tensor(values)[:, None, None] for values in normalization)
    oracles.assert_same_function(ours, lambda x: theirs((x - mean) / std))


def test_a_folder_that_timm_saved_brings_its_own_settings(tmp_path):
    theirs = oracles.timm_model("swin")
    oracles.timm.models._hub.save_for_hf(theirs, tmp_path, {"label_names": list("edcba")})
    config = json.loads((tmp_path / "config.json").read_text())["pretrained_cfg"]
    ours = rv.create_model("swin_tiny", pretrained=tmp_path, width=8, heads=2, stages=(2, 2, 2))
    assert (ours.input_shape, ours.class_names) == ((32, 32, 3), tuple("edcba"))
    mean, std = (torch.tensor(config[name])[:, None, None] for name in ("mean", "std"))
    oracles.assert_same_function(ours, lambda x: theirs((x - mean) / std))
