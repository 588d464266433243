import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from robust_vit_jax.experiment.build_step import build_step_settings
from robust_vit_jax.runtime.devices import make_mesh, replicated
from robust_vit_jax.threat import Threat
from robust_vit_jax.training import step
from robust_vit_jax.training.sharding import jit_train_step
from robust_vit_jax.training.step import RandomSamples, initial_state, random_samples
from tests.support import input_gradient, random_batch, short_config, slow_except, tiny_model

ALPHA, EPS = 0.03, 0.1
MODEL = tiny_model()
X = np.clip(random_batch()[0], 0.2, 0.8)  # Away from the box, so that only the ball clips.
LABELS = random_batch()[1]
Y = np.eye(5, dtype=np.float32)[LABELS]
START = np.random.default_rng(2).uniform(-EPS, EPS, X.shape).astype(np.float32)
PIXELS = (255 * random_batch()[0]).astype(np.uint8)
attack = jax.jit(step.attack)


def draws_of(start, skips, masks):
    return RandomSamples(None, start, skips, masks, jax.random.key(0))


def settings_for(**changes):
    config = short_config(batch_size=4, model__patch_size=2, attack__step_size=ALPHA, **changes)
    return build_step_settings(config, steps_per_epoch=5, mesh=make_mesh())


def test_a_masked_patch_loses_its_perturbation_and_then_steps_like_any_other():
    masks = np.ones((1, 4, 4, 4), bool)
    masks[0, :, 1, 2] = False
    delta = attack(MODEL, X, Y, settings_for(attack__steps=1), draws_of(START, None, masks))

    start = START.copy()
    start[:, 2:4, 4:6] = 0
    direction = np.sign(input_gradient(MODEL, X + start, LABELS))
    np.testing.assert_allclose(delta, np.clip(start + ALPHA * direction, -EPS, EPS), atol=1e-7)
    np.testing.assert_allclose(np.abs(delta[:, 2:4, 4:6]), ALPHA)


def test_a_patch_that_is_masked_at_the_last_step_ends_at_one_step_size():
    masks = np.ones((6, 4, 4, 4), bool)
    masks[-1, 0, 0, 0] = False
    delta = attack(MODEL, X, Y, settings_for(attack__steps=6), draws_of(START, None, masks))
    np.testing.assert_allclose(np.abs(delta[0, :2, :2]), ALPHA)
    assert np.abs(delta[1:, :2, :2]).max() == pytest.approx(EPS)


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_with_every_block_skipped_the_attack_stays_at_its_start(norm):
    start = START / 100
    draws = draws_of(start, np.ones((3, 3), bool), None)
    np.testing.assert_array_equal(
        attack(MODEL, X, Y, settings_for(threat__norm=norm, threat__eps=0.1), draws), start
    )


def test_ard_leaves_the_training_gradient_alone():
    settings, update = settings_for(threat__eps=0), jax.jit(step.update)
    results = [
        update(initial_state(MODEL, settings), X, LABELS, settings, draws_of(START, skips, None))[0]
        for skips in (np.ones((3, 3), bool), np.zeros((3, 3), bool))
    ]
    jax.tree.map(np.testing.assert_array_equal, *results)


@pytest.mark.parametrize(
    ("method", "norm"),
    slow_except([("at", "linf")], [("at", "linf"), ("trades", "linf"), ("at", "l2")]),
)
def test_delta_stays_in_the_ball_and_the_box(method, norm):
    base, x = settings_for(method=method, threat__norm=norm, threat__eps=0.1), random_batch()[0]
    drawn_attack = jax.jit(
        lambda r, at: step.attack(MODEL, x, Y, r, random_samples(r, at, x.shape, 3))
    )

    @settings(max_examples=40)
    @given(st.integers(0, 999), st.integers(0, 20), st.floats(0, 0.9), st.floats(0, 0.9))
    def check(seed, at_step, eps, step_size):
        settings = base.replace(
            key=jax.random.key(seed), threat=Threat(norm, eps), step_size=step_size
        )
        delta = np.asarray(drawn_attack(settings, at_step))
        lengths = np.linalg.norm(delta.reshape(4, -1), np.inf if norm == "linf" else 2, axis=1)
        assert lengths.max() <= eps + 1e-6
        assert 0 <= (x + delta).min() <= (x + delta).max() <= 1

    check()


@pytest.mark.parametrize(
    ("method", "spread", "mixes"),
    [("at", EPS / 3**0.5, True), ("trades", 0.001, False), ("mart", 0.001, False)],
)
def test_each_method_has_its_own_start_and_only_at_mixes(method, spread, mixes):
    first, second = (
        random_samples(settings_for(method=method), jnp.int32(s), (64, 8, 8, 3), 3) for s in (0, 1)
    )
    assert first.start.std() == pytest.approx(spread, rel=0.03)
    assert (first.kept is not None) == mixes
    assert (first.start != second.start).mean() > 0.99


@pytest.mark.slow
def test_two_devices_in_chunks_take_the_step_that_one_device_takes_and_donate_the_state():
    results = []
    for devices, chunks in ((1, 1), (2, 2)):
        mesh, settings = make_mesh(devices), settings_for(mix__prob=1).replace(chunks=chunks)
        state = initial_state(jax.tree.map(jnp.copy, MODEL), settings)._replace(step=jnp.int32(10))
        state = jax.device_put(state, replicated(mesh))
        results.append(jax.device_get(jit_train_step(mesh)(state, PIXELS, LABELS, settings)))
        assert all(leaf.is_deleted() for leaf in jax.tree.leaves(state))
    assert results[0][1]["grad_norm"] > 1  # So that clipping took part.
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-6), *results)


def test_in_bfloat16_all_matmuls_but_the_heads_round_their_operands_and_nothing_else():
    settings = settings_for()
    state = initial_state(MODEL.with_precision("bfloat16"), settings)
    lowered = jax.jit(step.train_step).lower(state, PIXELS, LABELS, settings)
    pattern = r"dot_general.*: \(tensor<(\S+)>, tensor<(\S+)>\) -> tensor<(\S+)>"
    products = [[t.split("x") for t in types] for types in re.findall(pattern, lowered.as_text())]
    body = [types for types in products if not any("5" in dimensions for dimensions in types)]
    assert len(body) > 50
    assert {tuple(t[-1] for t in types) for types in body} == {("bf16", "bf16", "f32")}
    assert {str(leaf.dtype) for leaf in jax.tree.leaves(lowered.out_info)} == {"float32", "int32"}


def test_nfgsm_steps_by_eps_from_noise_of_twice_eps_and_is_clipped_to_the_box_alone():
    settings, x = (
        settings_for(attack__name="nfgsm", attack__steps=1, warmup__epochs=0),
        PIXELS / np.float32(255),
    )
    draws = random_samples(settings, jnp.int32(0), x.shape, 3)
    assert np.abs(draws.start).max() == pytest.approx(2 * EPS, rel=0.01)
    assert draws.start.std() == pytest.approx(2 * EPS / 3**0.5, rel=0.05)
    noisy = np.clip(x + draws.start, 0, 1)
    expected = np.clip(noisy + EPS * np.sign(input_gradient(MODEL, noisy, LABELS)), 0, 1)
    np.testing.assert_allclose(x + attack(MODEL, x, Y, settings, draws), expected, atol=1e-6)
    assert np.abs(expected - x).max() > 2.9 * EPS


@pytest.mark.parametrize(("method", "spread"), [("at", 0), ("trades", 0.001)])
def test_apgd_starts_at_the_image_unless_the_gradient_is_zero_there(method, spread):
    start = random_samples(
        settings_for(method=method, attack__name="apgd"), jnp.int32(0), X.shape, 3
    ).start
    assert start.std() == pytest.approx(spread, rel=0.1)


def test_eps_and_the_step_size_grow_in_a_line_and_then_stay(monkeypatch):
    monkeypatch.setattr(step, "update", lambda state, x, labels, settings, draws: (settings, draws))
    settings = settings_for(warmup__eps_epochs=2, warmup__epochs=0, mix__prob=0)
    for number, share in ((0, 0.1), (4, 0.5), (9, 1), (50, 1)):
        state = initial_state(MODEL, settings)._replace(step=jnp.int32(number))
        used, draws = step.train_step(state, PIXELS, LABELS, settings)
        assert (used.threat.eps, used.step_size) == pytest.approx((share * EPS, share * ALPHA))
        assert np.abs(draws.start).max() == pytest.approx(share * EPS, rel=0.02)
