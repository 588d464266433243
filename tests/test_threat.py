import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from robust_vit_jax.threat import NORMS, Threat

SHAPE = (3, 4, 4, 2)
norms = st.sampled_from(list(NORMS))


def floats(low, high):
    return arrays(np.float32, SHAPE, elements=st.floats(low, high, width=32, allow_subnormal=False))


def lengths(delta, norm):
    rows = np.asarray(delta, np.float64).reshape(len(delta), -1)
    return np.linalg.norm(rows, float(norm.removeprefix("l")), axis=1)


@given(norms, st.floats(0, 0.9), floats(0, 1), floats(-2, 2))
def test_a_projection_is_in_the_ball_and_the_box_and_stays_there(norm, eps, images, delta):
    threat = Threat(norm, eps)
    projected = threat.project(delta, images)
    assert (lengths(projected, norm) <= eps + 1e-6).all()
    assert ((images + projected >= 0) & (images + projected <= 1)).all()
    assert threat.contains(images + projected, images).all()
    np.testing.assert_allclose(threat.project(projected, images), projected, atol=1e-6)


@pytest.mark.parametrize("norm", list(NORMS))
@pytest.mark.parametrize("scale", [0, 1e-30, 1, 1e30])
def test_a_step_has_the_step_size_unless_the_gradient_is_zero(norm, scale):
    gradient = scale * np.random.default_rng(0).standard_normal(SHAPE, np.float32)
    moved = Threat(norm, 1.0).step(np.zeros(SHAPE, np.float32), gradient, 0.25)
    np.testing.assert_allclose(lengths(moved, norm), 0.25 if scale else 0, rtol=1e-5)
    np.testing.assert_array_equal(np.sign(moved), np.sign(gradient))


@pytest.mark.parametrize("norm", list(NORMS))
def test_samples_fill_the_ball_uniformly(norm):
    samples = Threat(norm, 0.2).sample(jax.random.key(0), (20_000, 3))
    assert lengths(samples, norm).max() <= 0.2 + 1e-6
    assert (lengths(samples, norm) < 0.1).mean() == pytest.approx(1 / 8, abs=0.01)
    assert np.abs(samples.mean(axis=0)).max() < 0.003


@pytest.mark.parametrize("norm", list(NORMS))
def test_contains_refuses_each_way_out(norm):
    images = np.array([[0.5, 0.5], [0.5, 0.5], [1, 0.5], [0, 0.5], [0.5, 0.5]], np.float32)
    moves = np.array([[0.1, 0], [0.1001, 0], [0.01, 0], [-0.01, 0], [np.nan, 0]], np.float32)
    assert Threat(norm, 0.1).contains(images + moves, images).tolist() == [True] + [False] * 4
