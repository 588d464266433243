import numpy as np
from PIL import Image

from robust_vit_jax.data.dataset import Split
from robust_vit_jax.data.loader import evaluation_batches, training_batches
from robust_vit_jax.data.transforms import crop_and_flip
from robust_vit_jax.preprocessing import Preprocessing

PIXELS = np.random.default_rng(0).integers(1, 256, (20, 6, 6, 3), np.uint8)
SPLIT = Split(lambda index: (Image.fromarray(PIXELS[index]), index), np.arange(20))


def batches(steps, seed=0):
    settings = {"batch_size": 5, "image_size": 6, "padding": 1, "flip": True}
    return list(
        training_batches(SPLIT, **settings, preprocessing=Preprocessing(), seed=seed, steps=steps)
    )


def test_each_pass_has_every_example_once_in_a_new_order_with_new_crops():
    pixels, labels = (np.concatenate(part) for part in zip(*batches(range(8)), strict=True))
    assert sorted(labels[:20]) == sorted(labels[20:]) == list(range(20))
    assert (labels[:20] != labels[20:]).any()
    assert (pixels[:20][labels[:20].argsort()] != pixels[20:][labels[20:].argsort()]).any()
    assert (pixels.dtype, labels.dtype) == (np.uint8, np.int32)


def test_a_batch_depends_on_the_seed_and_the_step_alone():
    np.testing.assert_equal(batches(range(6, 9)), batches(range(9))[6:])
    assert (batches(range(1), seed=1)[0][1] != batches(range(1))[0][1]).any()


def test_evaluation_sees_every_image_once_unchanged():
    found = list(
        evaluation_batches(SPLIT, batch_size=8, image_size=6, preprocessing=Preprocessing())
    )
    np.testing.assert_array_equal(np.concatenate([pixels for pixels, _ in found]), PIXELS)


def test_augmentation_gives_every_padded_crop_and_its_mirror_and_nothing_else():
    padded, random = np.pad(PIXELS[0], ((1, 1), (1, 1), (0, 0))), np.random.default_rng(0)
    crops = [padded[top : top + 6, left : left + 6] for top in range(3) for left in range(3)]
    expected = {crop[:, ::direction].tobytes() for crop in crops for direction in (1, -1)}
    assert {crop_and_flip(PIXELS[0], random, 1, True).tobytes() for _ in range(500)} == expected
