import jax
import numpy as np
import pytest

from robust_vit_jax.training.mixing import Mixing, mix


def draws(mixing, count=6000):
    keys = jax.random.split(jax.random.key(0), count)
    return np.asarray(jax.jit(jax.vmap(lambda key: mixing.sample(key, 16, 24)))(keys))[..., 0]


def test_three_batches_in_ten_are_mixed_half_of_them_each_way():
    kept = draws(Mixing(0.3, 0.8, 1.0))
    assert (kept.min(axis=(1, 2)) == 0).mean() == pytest.approx(0.15, abs=0.02)
    shares = kept[(kept[:, 0, 0] > 0) & (kept[:, 0, 0] < 1)]
    assert len(shares) / len(kept) == pytest.approx(0.15, abs=0.02)
    assert (shares == shares[:, :1, :1]).all()
    assert shares.var() == pytest.approx(1 / (4 * (2 * 0.8 + 1)), rel=0.1)  # Of Beta(0.8, 0.8).


def test_cutmix_cuts_one_box_whose_mean_area_is_timms():
    cut = draws(Mixing(1.0, 0.0, 1.0)) == 0
    rows, columns = cut.any(axis=2), cut.any(axis=1)
    np.testing.assert_array_equal(cut, rows[:, :, None] & columns[:, None, :])
    assert np.abs(np.diff(rows.astype(int))).sum(axis=1).max() == 2

    mixup = pytest.importorskip("timm.data.mixup")
    np.random.seed(0)
    shares = [mixup.cutmix_bbox_and_lam((16, 24), np.random.rand())[1] for _ in range(6000)]
    assert 1 - cut.mean() == pytest.approx(np.mean(shares), abs=0.01)


def test_targets_are_mixed_in_the_proportion_of_the_pixels():
    images = np.arange(2, dtype=np.float32)[:, None, None, None] * np.ones((16, 24, 3))
    for kept in draws(Mixing(1.0, 0.8, 1.0), 20):
        mixed, targets = mix(images, np.eye(2), kept[..., None])
        np.testing.assert_allclose(
            np.asarray(mixed, float).mean(axis=(1, 2, 3)), targets[:, 1], atol=1e-5
        )
        np.testing.assert_allclose(targets.sum(axis=1), 1, atol=1e-6)
