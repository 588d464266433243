import jax
import numpy as np
import pytest

import robust_vit_jax as rv
from robust_vit_jax.attacks.prm import apply_patch_mask, sample_patch_mask


def test_every_mask_hides_exactly_that_many_patches():
    draw = jax.jit(lambda masked: sample_patch_mask(jax.random.key(masked), (3, 5), 4, masked))
    for masked in range(17):
        assert ((~draw(masked)).sum(axis=(2, 3)) == masked).all()


def test_every_patch_is_as_likely_to_be_hidden():
    masks = sample_patch_mask(jax.random.key(0), (10_000,), 4, 4)
    np.testing.assert_allclose(masks.mean(axis=0), 0.75, atol=0.02)


def test_a_mask_covers_whole_patches_in_all_channels():
    mask = np.array([[[True, False], [True, True]]])
    expected = np.ones((2, 6, 6, 3))
    expected[:, :3, 3:] = 0
    np.testing.assert_array_equal(apply_patch_mask(mask, np.ones((2, 6, 6, 3))), expected)


def test_the_public_mask_hides_whole_patches_in_the_papers_number():
    images, key = np.zeros((3, 20, 20, 3)), jax.random.key(0)
    mask = np.asarray(rv.attacks.prm_mask(images, key=key, p=0.29, patch_size=2))
    assert mask.shape == (3, 20, 20, 1)
    patches = mask.reshape(3, 10, 2, 10, 2).sum(axis=(2, 4))
    assert set(patches.flat) == {0, 4}
    assert (patches == 0).sum(axis=(1, 2)).tolist() == [29] * 3  # 100 × 0.29 is less, in floats.
    with pytest.raises(rv.UserError, match="do not tile"):
        rv.attacks.prm_mask(images, key=key, p=0.5, patch_size=3)


def test_a_traced_rate_masks_as_many_patches():
    def masked(p):
        mask = rv.attacks.prm_mask(
            np.ones((1, 10, 10, 1)), key=jax.random.key(0), p=p, patch_size=1
        )
        return (~mask).sum()

    rates = np.arange(201) / 200
    np.testing.assert_array_equal(jax.jit(jax.vmap(masked))(rates), np.arange(201) // 2)
