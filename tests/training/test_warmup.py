import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from robust_vit_jax.training.warmup import Warmup

KEY = jax.random.key(0)


def warmup(**changes):
    return Warmup(**{"steps": 10, "ard": True, "prm": True, "grid": 4, **changes})


@pytest.mark.parametrize(("batches", "epochs", "grid"), [(7, 7, 14), (781, 10, 8), (1, 1, 2)])
def test_the_schedule_is_the_papers(batches, epochs, grid):
    exact = [
        1 - min(Fraction(t, epochs) + Fraction(a + 1, batches * epochs), 1)
        for t in range(epochs + 2)
        for a in range(batches)
    ]
    schedule, steps = warmup(steps=batches * epochs, grid=grid), jnp.arange(len(exact))
    np.testing.assert_allclose(schedule.rate(steps), [float(p) for p in exact], rtol=2e-7, atol=0)
    assert schedule.masked_patches(steps).tolist() == [math.floor(grid**2 * p) for p in exact]


def test_no_warmup_means_a_rate_of_zero_and_no_draws():
    none, step = warmup(steps=0), jnp.int32(0)
    assert none.rate(step) == 0
    assert none.sample_skips(KEY, step, 3, 12) is None
    assert none.sample_masks(KEY, step, 3, 4) is None


def test_each_technique_has_its_own_switch():
    step = jnp.int32(0)
    assert warmup(ard=False).sample_skips(KEY, step, 3, 12) is None
    assert not warmup(ard=False).sample_masks(KEY, step, 3, 4).all()
    assert warmup(prm=False).sample_masks(KEY, step, 3, 4) is None
    assert warmup(prm=False).sample_skips(KEY, step, 3, 12).any()


@pytest.mark.parametrize(("step", "p"), [(0, 0.9), (6, 0.3), (9, 0), (50, 0)])
def test_draws_follow_the_rate(step, p):
    assert warmup().sample_skips(KEY, step, 1, 10_000).mean() == pytest.approx(
        p, abs=0.015 * bool(p)
    )
    assert ((~warmup().sample_masks(KEY, step, 3, 4)).sum(axis=(2, 3)) == int(16 * p)).all()


def distinct(array, leading):
    return len(np.unique(np.reshape(array, (leading, -1)), axis=0))


def test_the_paper_draws_skips_once_and_a_mask_for_each_example_and_step():
    assert distinct(warmup().sample_skips(KEY, 4, 3, 64), 3) == 1
    assert distinct(warmup(grid=8).sample_masks(KEY, 4, 3, 5), 15) == 15


def test_the_released_code_draws_skips_and_one_mask_at_each_step():
    assert distinct(warmup(draws="released").sample_skips(KEY, 4, 3, 64), 3) == 3
    masks = warmup(draws="released", grid=8).sample_masks(KEY, 4, 3, 5)
    assert masks.shape == (3, 1, 8, 8)
    assert distinct(masks, 3) == 3
