"""A checkpoint's preprocessing, against its own library's, to the pixel."""

import json

import numpy as np
import pytest
from PIL import Image

from tests import oracles
from tests.oracles import timm, transformers

SHAPES = [(37, 50), (50, 37), (33, 91), (41, 41), (64, 23), (7, 9), (100, 131)]
PHOTOS = [
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8))
    for shape in SHAPES
]
MEAN, STD = [0.1, 0.2, 0.3], [0.4, 0.5, 0.6]


def imported(folder, name, settings, **changes):
    (folder / name).write_text(json.dumps(settings))
    changes = {"image_size": None, "mean": None, "std": None, **changes}
    return oracles.imported(oracles.timm_model("resnet18"), folder, "resnet18", **changes)


def assert_same_pixels(ours, theirs):
    for photo in PHOTOS:
        pixels = (ours.preprocess(photo) - ours.mean) / ours.std
        np.testing.assert_allclose(pixels.transpose(2, 0, 1), theirs(photo), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    "settings",
    [
        {"crop_pct": 0.875, "interpolation": "bicubic"},
        {"crop_pct": 0.95, "interpolation": "bilinear", "crop_mode": "center"},
        {"crop_pct": 0.9, "interpolation": "lanczos", "crop_mode": "squash"},
        {"crop_pct": 1.0, "interpolation": "bilinear", "crop_mode": "squash"},
    ],
)
def test_timms(tmp_path, settings):
    settings = {"input_size": [3, 20, 20], "mean": MEAN, "std": STD, **settings}
    ours = imported(tmp_path, "config.json", {"pretrained_cfg": settings})
    assert_same_pixels(ours, timm.data.create_transform(**settings))


@pytest.mark.parametrize(
    ("processor", "settings"),
    [
        ("ViT", {"size": 20}),
        ("ViT", {"size": {"height": 20, "width": 20}, "resample": 3, "do_normalize": False}),
        ("ViT", {"size": 20, "rescale_factor": 1 / 127.5}),
        ("ViT", {"size": 20, "do_rescale": False, "image_mean": [120] * 3, "image_std": [60] * 3}),
        ("DeiT", {"size": 23, "crop_size": 20}),
        ("ConvNext", {"size": 20}),
        ("ConvNext", {"size": {"shortest_edge": 384}, "crop_pct": 0.875, "resample": 2}),
    ],
)
def test_transformers(tmp_path, processor, settings):
    settings = {"image_mean": MEAN, "image_std": STD, **settings}
    settings["image_processor_type"] = f"{processor}ImageProcessor"
    ours = imported(tmp_path, "preprocessor_config.json", settings)
    theirs = getattr(transformers, f"{processor}ImageProcessorPil").from_pretrained(tmp_path)
    assert_same_pixels(ours, lambda photo: theirs(photo)["pixel_values"][0])


def test_a_nested_processor_outranks_the_older_file_as_in_transformers(tmp_path):
    older = {"image_processor_type": "ViTImageProcessor", "size": 24}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(older))
    nested = {**older, "size": 20, "image_mean": MEAN, "image_std": STD}
    for settings in ({"image_processor": nested}, {"processor_class": "CLIPProcessor"}):
        ours = imported(tmp_path, "processor_config.json", settings)
        theirs = transformers.ViTImageProcessorPil.from_pretrained(tmp_path)
        assert_same_pixels(ours, lambda photo, theirs=theirs: theirs(photo)["pixel_values"][0])


def test_at_another_size_it_is_the_papers_square(tmp_path):
    from torchvision import transforms

    settings = {"input_size": [3, 20, 20], "crop_pct": 0.5, "mean": [0], "std": [1]}
    ours = imported(tmp_path, "config.json", {"pretrained_cfg": settings}, image_size=8)
    assert_same_pixels(ours, transforms.Compose([transforms.Resize((8, 8)), transforms.ToTensor()]))
