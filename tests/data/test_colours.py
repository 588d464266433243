"""Images that would turn black, and images of unusual shapes."""

import tracemalloc

import numpy as np
import pytest
from PIL import Image

import robust_vit_jax as rv
from robust_vit_jax.data.decode import read_image
from robust_vit_jax.data.in_memory import Arrays
from robust_vit_jax.data.sources import load_dataset
from robust_vit_jax.data.survey import decoding_warnings, survey
from robust_vit_jax.data.transforms import padded_crop
from robust_vit_jax.experiment.check import check_run
from robust_vit_jax.models.preprocessing import Colours, Preprocessing, pillow_resize
from tests.support import short_config, write_classes

INK = np.pad(np.full((4, 4), 255, np.uint8), 2)
TWELVE_BITS = Image.fromarray(np.linspace(0, 4095, 64).astype(np.uint16).reshape(8, 8))


def drawing(mode):
    if mode == "P":
        image = Image.fromarray(INK // 255).convert("P")
        image.putpalette([0] * 6)
        image.info["transparency"] = 0
        return image
    return Image.fromarray(np.dstack([0 * INK] * (len(mode) - 1) + [INK]))


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("RGBA", "png"), ("LA", "png"), ("P", "png"), ("P", "gif"), ("RGBA", "tif")],
)
def test_ink_shows_on_a_background_and_is_named_without_one(tmp_path, mode, suffix):
    file = write_classes(tmp_path, {"a": 5, "b": 5}) / f"a/ink.{suffix}"
    drawing(mode).save(file)
    assert not read_image(str(file)).any()  # As stored runs have seen it.
    np.testing.assert_array_equal(read_image(str(file), Colours("white"))[..., 1], 255 - INK)

    def warnings(colours):
        split = load_dataset("folder", str(tmp_path), 0, colours=colours).all_for_testing().test
        return decoding_warnings(survey(split, "all"), split, "test")

    (warning,) = warnings(Colours())
    assert f"a/ink.{suffix}" in warning
    assert "data.background=white" in warning
    assert warnings(Colours("white")) == []


def test_a_transparent_grey_of_16_bits_shows_the_background(tmp_path):
    Image.fromarray(INK.astype(np.uint16)).save(tmp_path / "ink.png", transparency=0)
    found = read_image(str(tmp_path / "ink.png"), Colours("white"))
    np.testing.assert_array_equal(found[..., 0], np.where(INK, 1, 255))


def test_a_jpeg_whose_metadata_pillow_refuses_is_surveyed(tmp_path):
    file = write_classes(tmp_path, {"a": 5, "b": 5}) / "a/short.jpg"
    Image.new("RGB", (8, 8), "red").save(file)
    file.write_bytes(b"\xff\xd8\xff\xe2\x00\x0eICC_PROFILE\0" + file.read_bytes()[2:])
    with pytest.raises(Image.UnidentifiedImageError):
        Image.open(file)
    split = load_dataset("folder", str(tmp_path), 0).all_for_testing().test
    assert len(survey(split, "all").labels) == 11


def test_pillow_images_in_memory_are_named_too():
    split = load_dataset("arrays", "", 0, arrays=Arrays(*[[drawing("RGBA")] * 2, [0, 1]] * 2)).train
    assert survey(split, "all").transparent.tolist() == [0, 1]


def test_twelve_bits_fill_the_range_once_they_are_named(tmp_path):
    TWELVE_BITS.save(file := tmp_path / "scan.tif")
    expected = np.asarray(TWELVE_BITS) / 4095 * 255
    assert np.abs(read_image(str(file), Colours(bit_depth=12))[..., 0] - expected).max() <= 0.5
    with pytest.raises(rv.UserError, match=r"more than data\.bit_depth=10 bits"):
        read_image(str(file), Colours(bit_depth=10))


@pytest.mark.slow
def test_a_run_names_such_images_and_its_model_remembers_the_cure(tmp_path, capsys):
    images = write_classes(tmp_path / "images", {"a": 1, "b": 1})
    for index in range(12):
        drawing("RGBA").save(images / f"a/{index}.png")
        TWELVE_BITS.save(images / f"b/{index}.png")
    keys = {"data__name": "folder", "data__dir": images, "data__holdout": 0, "epochs": 1}
    keys |= {"method": "natural", "eval__attacks": ""}
    told = [check_run(short_config(**keys), tmp_path / "run")]
    told.append(" ".join(rv.train(short_config(**keys), tmp_path / "run")["warnings"]))
    told.append(
        " ".join(line for line in capsys.readouterr().err.splitlines() if "training im" in line)
    )
    assert all("data.background=white" in text and "data.bit_depth=12" in text for text in told)

    cured = short_config(**keys, data__background="white", data__bit_depth=12)
    assert "data.b" not in " ".join(rv.train(cured, tmp_path / "cured")["warnings"])
    model = rv.load(rv.export(tmp_path / "cured"))
    np.testing.assert_array_equal(model.preprocess(drawing("LA"))[..., 0], 1 - INK / 255)
    assert model.preprocess(TWELVE_BITS).max() == 1


@pytest.mark.parametrize("shape", [(3, 1000), (1001, 3), (5000, 40)])
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_the_middle_of_a_strip_is_that_of_the_whole_resized_strip(shape, interpolation):
    pixels = np.random.default_rng(0).integers(64, 192, (*shape, 3), np.uint8)
    height, width = (18 * side // min(shape) for side in shape)
    top, left = round((height - 16) / 2), round((width - 16) / 2)
    whole = pillow_resize(pixels, height, width, interpolation)[top : top + 16, left : left + 16]
    found = Preprocessing("shorter_side", interpolation, 18).apply(pixels, 16)
    assert np.abs(found.astype(int) - whole).max() <= 1


@pytest.mark.parametrize("resize", ["square", "shorter_side"])
@pytest.mark.parametrize("shape", [(1, 100_000), (100_000, 1)])
def test_a_strip_is_never_enlarged_whole(resize, shape):
    def small_resize(pixels, height, width, interpolation):
        assert max(height, len(pixels)) * width <= 100_000  # Rows are resized first.
        return pillow_resize(pixels, height, width, interpolation)

    pixels = np.full((*shape, 3), 77, np.uint8)
    found = Preprocessing(resize, resized_size=256).apply(pixels, 224, small_resize)
    np.testing.assert_array_equal(found, np.full((224, 224, 3), 77))


def test_padding_takes_no_memory():
    pixels, random = np.ones((8, 8, 3), np.uint8), np.random.default_rng(0)
    tracemalloc.start()
    cropped = padded_crop(pixels, 8000, random)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (cropped.shape, peak < 1e6) == (pixels.shape, True)
