import json

import jax
import numpy as np
import pytest
from huggingface_hub.errors import LocalEntryNotFoundError
from PIL import Image

import robust_vit_jax as rv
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


@pytest.mark.parametrize("grid", [8, 20])
def test_positions_are_resized_as_pytorch_resizes_them(tmp_path, grid):
    theirs = oracles.timm_vit(img_size=28)
    ours = oracles.imported(theirs, tmp_path, image_size=2 * grid).params["positions"]
    positions = theirs.pos_embed.detach()[0]
    patches = positions[1:].T.reshape(1, -1, 14, 14)
    resized = torch.nn.functional.interpolate(patches, size=grid, mode="bilinear")
    np.testing.assert_array_equal(ours[0], positions[0])
    np.testing.assert_allclose(ours[1:], resized.reshape(-1, grid**2).T, atol=1e-5)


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
        ({}, {"mlp_ratio": 4}, "has shape"),
        ({"init_values": 0.1}, {}, "no place for"),
        ({"qkv_bias": False}, {}, "has no tensor"),
        ({"reg_tokens": 1}, {}, "one class token"),
        ({}, {"patch_size": 4}, "patch_size that divides 2"),
    ],
)
def test_weights_for_another_model_are_refused(tmp_path, theirs, ours, message):
    with pytest.raises(rv.UserError, match=message):
        oracles.imported(oracles.timm_vit(**theirs), tmp_path, **ours)


def test_damaged_and_missing_files_are_named(tmp_path):
    with pytest.raises(rv.UserError, match="has no model"):
        rv.create_model("vit", pretrained=tmp_path)
    with pytest.raises(rv.UserError, match="do not exist"):
        rv.create_model("vit", pretrained="weights/vit.safetensors")
    file = oracles.save(oracles.timm_vit(), tmp_path) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(rv.UserError, match="not a whole safetensors file"):
        rv.create_model("vit", pretrained=file)


def test_a_hub_name_without_the_network_is_named(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(rv.UserError, match="not in the local cache"):
        rv.create_model("vit", pretrained="nobody/nothing")


@pytest.mark.parametrize("missing", ["config.json", "preprocessor_config.json"])
@pytest.mark.parametrize("error", [LocalEntryNotFoundError, RuntimeError])
def test_a_partial_download_is_not_taken_for_the_model(tmp_path, monkeypatch, missing, error):
    def download(name, file):
        if file == missing:
            raise error("The connection dropped.")
        return tmp_path / file

    transformers_vit(transformers.ViTForImageClassification).save_pretrained(tmp_path)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    with pytest.raises(rv.UserError, match="some/model"):
        rv.create_model("vit", pretrained="some/model", **BODY)


def test_weights_without_a_normalisation_get_a_warning(tmp_path, capsys):
    oracles.imported(oracles.timm_vit(), tmp_path, mean=None)
    assert "does not say how to normalise" in capsys.readouterr().err


def test_vit_base_from_the_hub_matches_transformers_on_photos(real_images):
    name = "google/vit-base-patch16-224"
    files = sorted((real_images / "imagenet-photos").glob("*/*"))[::60]
    photos = [Image.open(file).convert("RGB").resize((224, 224)) for file in files]
    images = np.stack(photos).astype(np.float32) / 255
    labels = np.arange(len(images))
    ours = rv.create_model("vit_base", pretrained=name)
    theirs = transformers.ViTForImageClassification.from_pretrained(name).eval()

    logits, gradient = oracles.logits_and_gradient(
        lambda x: theirs(2 * x - 1).logits, images, labels
    )
    logit_error = np.abs(ours(images) - logits).max()
    gradient_error = relative_error(input_gradient(ours, images, labels), gradient)
    print(f"{len(images)} photos: logits {logit_error:.1e}, gradients {gradient_error:.1e}")
    assert logit_error < 1e-3
    assert gradient_error < 1e-3
