"""Attacks whose passes are rounded, while their verdicts are in float32."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import robust_vit_jax as rv
from robust_vit_jax.attacks import precision
from robust_vit_jax.attacks.gradient_scaling import with_scaled_gradient
from robust_vit_jax.attacks.losses import cross_entropy
from robust_vit_jax.attacks.protocol import Victim
from robust_vit_jax.runtime.devices import make_mesh
from tests.support import slow_except, tiny_model
from tests.toys import distances, linear_problem, survivors

MODEL, IMAGES, LABELS = linear_problem()
PAIR, EPS = linear_problem(2)[0], 0.02
WEIGHTS, SLOPE = PAIR.args[0], np.diff(PAIR.args[0])


def at_radii(multiples):
    """Images of class 0, which `PAIR` gets wrong from those multiples of ε on."""
    images = IMAGES[: len(multiples)]
    surplus = -np.diff(PAIR(images)) - EPS * np.c_[multiples] * np.abs(SLOPE).sum()
    images = images + np.float32(surplus * SLOPE.T / np.sum(SLOPE**2)).reshape(images.shape)
    labels = np.zeros(len(images), int)
    np.testing.assert_allclose(distances(PAIR, images, labels, "linf") / EPS, multiples, rtol=1e-3)
    return images, labels


def with_fault(fault, weights, x):
    """The linear model, which has that fault wherever an attack lets JAX round."""
    if jax.config.jax_default_matmul_precision in (None, "highest"):
        return PAIR.func(weights, x)
    return fault(weights, x)


def timid(weights, x):
    return PAIR.func(weights, x) - jnp.array([0.1, 0])


def blunt(weights, x):
    """Takes a value that holds 1.2% of the slope for one that pulls the other way."""
    shares = np.abs(SLOPE[:, 0]) / np.abs(SLOPE).sum()
    return PAIR.func(jnp.asarray(weights).at[np.abs(shares - 0.012).argmin()].multiply(-1), x)


def overflowing(weights, x):
    return jnp.nan * PAIR.func(weights, x)


FAULTY = {
    fault: jax.tree_util.Partial(functools.partial(with_fault, fault), WEIGHTS)
    for fault in (timid, blunt, overflowing)
}
ATTACKS = ["pgd20", "apgd_ce", "fab_t", "square", "autoattack_adaptive"]
CASES = [(attack, fault) for attack in ATTACKS for fault in FAULTY]


@pytest.mark.parametrize(("attack", "fault"), slow_except(["pgd20"], CASES))
def test_a_run_that_rounding_may_have_decided_is_repeated_in_float32(attack, fault, tmp_path):
    multiples = np.tile([0.5, 0.99, 1.01, 2], 20)  # More wait for float32 than the host holds.
    images, labels = at_radii(multiples)
    settings = {"attacks": attack, "workdir": tmp_path, "save_adversarial": True, "batch_size": 4}
    report = rv.evaluate(FAULTY[fault], images, labels, eps=EPS, precision="float16", **settings)
    with np.load(tmp_path / "adversarial.npz") as saved:
        robust = survivors(PAIR, saved["images"], images, labels, EPS)
    np.testing.assert_array_equal(robust, multiples > 1)
    assert (report["accuracy"][attack], report["flags"]) == (50, [])


@pytest.mark.slow
def test_the_ensemble_that_returns_images_follows_the_same_rule():
    traced = set()

    def noted(weights, x):
        traced.add(jax.config.jax_default_matmul_precision)
        return blunt(weights, x)

    multiples, model = np.array([0.5, 0.99, 1.01, 2]), functools.partial(with_fault, noted, WEIGHTS)
    images, labels = at_radii(multiples)
    settings = {"key": jax.random.key(0), "eps": EPS, "version": "fast", "precision": "float16"}
    found = rv.attacks.autoattack(model, images, labels, **settings)
    np.testing.assert_array_equal(survivors(PAIR, found, images, labels, EPS), multiples > 1)
    assert traced == {"tensorfloat32"}


def beside_a_close_second(weights, x):
    """Has a third class, which always trails the first by a little."""
    logits = with_fault(blunt, weights, x)
    return jnp.concatenate([logits, logits[:, :1] - 0.01], axis=1)


def test_an_aimed_run_is_near_by_its_margin_to_the_target():
    model = jax.tree_util.Partial(beside_a_close_second, WEIGHTS)
    settings = {"eps": EPS, "attacks": "cw20", "targets": 1, "precision": "float16"}
    report = rv.evaluate(model, *at_radii([0.99, 1.01] * 4), **settings)
    assert report["target_success"]["cw20"] == 50


def test_a_model_whose_probabilities_hide_how_near_it_is_loses_no_strength():
    model = jax.tree_util.Partial(
        lambda w, x: jax.nn.softmax(50 * with_fault(blunt, w, x)), WEIGHTS
    )
    settings = {"eps": EPS, "attacks": "pgd20", "precision": "float16"}
    assert rv.evaluate(model, *at_radii([0.99, 1.01] * 4), **settings)["accuracy"]["pgd20"] == 50


@pytest.mark.slow
@pytest.mark.parametrize(
    ("attack", "eps"), [("square", 0.002), ("fab_t", 0.0002), ("apgd_ce", 0.0002)]
)
def test_autocast_loses_nothing_although_its_logits_are_coarse(attack, eps):
    """The logits are near 25, where float16 has steps of 1/64, and a pixel moves them by less."""
    torch = pytest.importorskip("torch")
    layer, images = torch.nn.Linear(3 * 16 * 16, 2), linear_problem(2, 16, (16, 16, 3))[1]
    slope = 0.1 * np.random.default_rng(1).standard_normal((16, 16, 3), np.float32)
    multiples = np.tile([0.2, 0.5, 0.7, 1.2], 4)
    surplus = np.sum((images - 0.5) * slope, (1, 2, 3)) - eps * multiples * np.abs(slope).sum()
    images -= np.float32(surplus[:, None, None, None] * slope / np.sum(slope**2))
    weight = torch.tensor(np.stack([slope, 0 * slope])).permute(0, 3, 1, 2).flatten(1)
    layer.load_state_dict({"weight": weight, "bias": 25 - weight.sum(1) / 2})
    model = rv.from_torch(torch.nn.Sequential(torch.nn.Flatten(), layer))
    report = rv.evaluate(model, images, [0] * 16, eps=eps, attacks=attack, precision="float16")
    assert report["accuracy"] == {"natural": 100, attack: 25}


@pytest.mark.parametrize(("multiple", "runs"), [(1.02, 2), (1.08, 1)])
def test_only_an_image_that_is_near_to_breaking_costs_a_second_run(multiple, runs):
    settings = {"eps": EPS, "attacks": "pgd20", "precision": "float16", "batch_size": 4}
    report = rv.evaluate(PAIR, *at_radii([multiple] * 8), **settings)
    assert report["passes"]["pgd20"] == {"forward": 8 * 21 * runs, "backward": 8 * 20 * runs}


def test_of_several_targets_only_the_near_one_is_repeated():
    row = np.argmax(distances(MODEL, IMAGES, LABELS, "linf") > 0.02)
    image, label = IMAGES[row:][:1], LABELS[row:][:1]
    eps = 0.99 * distances(MODEL, image, label, "linf")[0]
    report = rv.evaluate(MODEL, image, label, eps=eps, attacks="apgd_t", precision="float16")
    assert report["passes"]["apgd_t"]["backward"] == (9 + 1) * 101


def in_float16(weights, x):
    return jnp.float32(jnp.float16(x.reshape(len(x), -1) - 0.5) @ jnp.float16(weights))


def test_scaling_keeps_the_gradient_of_a_confident_image_in_float16():
    images, labels = at_radii([1, 5, 20])
    narrow = jax.tree_util.Partial(in_float16, 3 * WEIGHTS)

    def gradient(model):
        return np.float64(jax.grad(lambda x: cross_entropy(model(x), labels).sum())(images))

    assert not gradient(narrow)[2].any()
    expected = gradient(functools.partial(PAIR.func, 3 * WEIGHTS))
    found = gradient(functools.partial(with_scaled_gradient, narrow))
    for row, exact in zip(found, expected, strict=True):
        assert np.linalg.norm(row - exact) < 0.05 * np.linalg.norm(exact)


@pytest.mark.parametrize("factor", [1e-7, 2000])
def test_a_gradient_beyond_the_range_of_float16_is_nan(factor):
    model = jax.tree_util.Partial(in_float16, factor * WEIGHTS)
    gradient = jax.grad(lambda x: with_scaled_gradient(model, x)[0, 0])(IMAGES[:2])
    assert np.isnan(gradient[0]).all()
    assert not gradient[1].any()  # Nothing was asked of this image.


def test_a_tpu_is_asked_for_three_passes_in_every_product_but_the_heads():
    model, shape = tiny_model("conv_stem"), (2, 8, 8, 3)
    victim = precision.rounded_victim(model, Victim(model), "tensorfloat32", make_mesh(), shape)
    gradient = jax.jit(jax.grad(lambda x: victim(x, None).sum())).trace(np.zeros(shape, "float32"))
    lines = gradient.lower(lowering_platforms=("tpu",)).as_text().splitlines()
    for operation, most_exact in (("stablehlo.dot_general", 2), ("stablehlo.convolution", 0)):
        found = [re.search(r"HIGH\w*|$", line)[0] for line in lines if operation in line]
        assert len(found) - most_exact <= found.count("HIGH") > 1
        assert set(found) <= {"HIGH", "HIGHEST"}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_a_classifiers_passes_use_the_accelerators_arithmetic_and_are_as_strong(name, capsys):
    model = tiny_model(image_size=4, num_classes=10)
    attacked = precision.rounded_victim(model, Victim(model), name, make_mesh(), (8, 4, 4, 3))
    program = jax.jit(lambda victim: victim(IMAGES, None)).lower(attacked).as_text()
    assert ("xf16>" in program, "xbf16>" in program) == (name == "float16", name == "bfloat16")
    labels, settings = model(IMAGES).argmax(axis=-1), {"eps": 0.03, "attacks": "pgd20"}
    exact, fast = (
        rv.evaluate(model, IMAGES, labels, precision=each, **settings) for each in ("auto", name)
    )
    assert (exact["precision"], fast["precision"]) == ("float32", name)
    assert "Fused attention" not in capsys.readouterr().err
    assert exact["accuracy"]["natural"] == fast["accuracy"]["natural"] == 100
    assert 10 < fast["accuracy"]["pgd20"] <= exact["accuracy"]["pgd20"] < 90
    assert fast["accuracy"]["pgd20"] == pytest.approx(exact["accuracy"]["pgd20"], abs=1)


@pytest.mark.slow
@pytest.mark.usefixtures("optimised")
def test_square_loses_nothing_although_float16_hides_its_smallest_gains():
    model = rv.create_model("vit", image_size=32, patch_size=16, width=32, depth=2, num_classes=2)
    image, eps = np.random.default_rng(0).uniform(0.1, 0.9, (1, 32, 32, 3)), 1 / 255
    slope = np.asarray(jax.grad(lambda x: jnp.diff(model(x))[0, 0])(np.float32(image)))
    lead = 0.4 * eps * np.abs(slope).sum() + np.diff(model(image))[0, 0]
    head = model.params["head"] | {"bias": jnp.array([lead, 0])}
    model = model.replace(params=model.params | {"head": head})
    images = image - np.linspace(-0.2, 0.4, 24)[:, None, None, None] * eps * np.sign(slope)
    exact, fast = (
        rv.evaluate(model, images, [0] * 24, eps=eps, attacks="square", precision=name)["accuracy"]
        for name in ("float32", "float16")
    )
    assert 10 < fast["square"] <= exact["square"] < 90


@pytest.mark.parametrize(
    ("platform", "built_in", "expected"),
    [
        ("cpu", True, "float32"),
        ("gpu", True, "float16"),
        ("gpu", False, "tensorfloat32"),
        ("tpu", True, "tensorfloat32"),
    ],
)
def test_auto_never_has_fewer_bits_than_tf32(monkeypatch, platform, built_in, expected):
    for module in ("attacks.precision", "runtime.devices"):
        monkeypatch.setattr(f"robust_vit_jax.{module}.platform_of", lambda mesh: platform)
    model = tiny_model() if built_in else MODEL
    assert precision.chosen_precision("auto", model, make_mesh()) == expected


def test_a_misspelt_precision_is_refused():
    with pytest.raises(rv.UserError, match="Did you mean 'bfloat16'"):
        precision.chosen_precision("bf16", MODEL, make_mesh())
