"""An image keeps its side of our own splits, whatever its name and whatever is beside it."""

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies
from PIL import Image

from robust_vit_jax.data.in_memory import Arrays
from robust_vit_jax.evaluation.overlap import is_a_handful
from robust_vit_jax.experiment.build_data import build_data
from tests.support import short_config, write_classes

IMAGES = np.random.default_rng(0).integers(0, 256, (2000, 2, 2, 3), np.uint8)
CONFIG = short_config(data__name="arrays", data__train_limit=0, eval__limit=0)


def sides(data):
    splits = data.train, data.holdout, data.test
    return [{split[i][0].tobytes() for i in range(len(split))} for split in splits]


def split(numbers, config=CONFIG):
    numbers = np.array(numbers)
    return sides(build_data(config, arrays=Arrays(IMAGES[numbers], numbers % 2)))


@hypothesis.given(
    strategies.lists(strategies.integers(0, 60), max_size=80),
    strategies.lists(strategies.integers(0, 200), max_size=80),
)
def test_no_copy_is_on_two_sides_and_no_training_image_becomes_a_test_image(first, added):
    first = [*range(16), *first]
    before, after = split(first), split(added + first[::-1])
    for found in before, after:
        assert sum(map(len, found)) == len(set.union(*found))
    assert not (before[0] | before[1]) & after[2]


def test_a_fifth_is_tested_and_the_seed_chooses_it():
    train, held_out, test = split(range(2000))
    assert len(test) == pytest.approx(400, abs=3 * (2000 * 0.2 * 0.8) ** 0.5)
    assert len(held_out) == round(0.16 * len(train | held_out))
    other = short_config(data__name="arrays", eval__limit=0, data__split_seed=1)
    assert len(split(range(2000), other)[2] & test) < len(test) / 3


def test_a_class_of_two_images_has_one_on_each_side():
    config = short_config(data__name="arrays", data__holdout=0, data__train_limit=0, eval__limit=0)
    data = build_data(config, arrays=Arrays(IMAGES[:200], np.minimum(np.arange(200) // 2, 95)))
    for side in data.train, data.test:
        assert set(side.labels[side.indices]) == set(range(96))


@pytest.mark.parametrize("folder", ["", "train"])
def test_a_copy_in_another_format_stays_with_its_original(tmp_path, folder):
    for file in [*write_classes(tmp_path / folder, {"a": 20, "b": 20}).glob("*/*")]:
        Image.open(file).save(file.with_name(f"copy of {file.stem}.bmp"))
    if folder:
        write_classes(tmp_path / "test", {"a": 1})
    found = sides(build_data(short_config(data__name="folder", data__dir=tmp_path)))
    assert all(found)
    assert sum(map(len, found)) == len(set.union(*found))


@pytest.mark.parametrize(
    ("count", "tested", "whole", "published", "expected"),
    [
        (10, 10_000, 10_000, False, True),
        (1, 100, 10_000, False, True),
        (20, 20, 10_000, False, False),
        (1, 100, 100, False, False),
        (797, 50_000, 50_000, True, True),
        (8, 8, 50_000, True, False),
    ],
)
def test_only_a_handful_of_duplicates_passes(count, tested, whole, published, expected):
    assert is_a_handful(count, tested, whole, published) == expected
