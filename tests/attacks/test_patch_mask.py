import jax
import numpy as np

from robust_vit_jax.attacks.patch_mask import apply_patch_mask, draw_patch_mask


def test_every_mask_hides_exactly_that_many_patches():
    draw = jax.jit(lambda masked: draw_patch_mask(jax.random.key(masked), (3, 5), 4, masked))
    for masked in range(17):
        assert ((~draw(masked)).sum(axis=(2, 3)) == masked).all()


def test_every_patch_is_as_likely_to_be_hidden():
    masks = draw_patch_mask(jax.random.key(0), (10_000,), 4, 4)
    np.testing.assert_allclose(masks.mean(axis=0), 0.75, atol=0.02)


def test_a_mask_covers_whole_patches_in_all_channels():
    mask = np.array([[[True, False], [True, True]]])
    expected = np.ones((2, 6, 6, 3))
    expected[:, :3, 3:] = 0
    np.testing.assert_array_equal(apply_patch_mask(mask, np.ones((2, 6, 6, 3))), expected)
