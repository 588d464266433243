"""Functions and settings that are easy to misjudge, against a linear model's exact accuracy."""

import sqlite3
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import robust_vit_jax as rv
from robust_vit_jax.config.derived import eval_step_size
from robust_vit_jax.config.resolve import resolve
from robust_vit_jax.evaluation import figures
from tests.toys import KEY, distances, linear_problem

MODEL, IMAGES, LABELS = linear_problem(classes=3, count=60)
EPS = 0.02
EXACT = 100 * np.mean(distances(MODEL, IMAGES, LABELS, "linf") > EPS)


def evaluate(model, attacks="", images=IMAGES, **settings):
    return rv.evaluate(model, images, LABELS, eps=EPS, attacks=attacks, **settings)


def masked(model, value, count=2):
    return lambda x: jnp.pad(model(x), ((0, 0), (0, count)), constant_values=value)


@pytest.mark.parametrize("ruled_out", [0, 1, 2])
def test_the_least_likely_of_three_classes_is_reached(ruled_out):
    # Only the last class can win, and it starts far behind the second.
    weights = np.tile(np.float32([0, 1e-3, 0]), (48, 1))
    weights[:, 2] = np.random.default_rng(0).choice([-1, 1], 48)

    def model(x):
        return (x.reshape(len(x), -1) - 0.5) @ weights + np.float32([0, -0.1, -9.6])

    exact = 100 * np.mean(model(IMAGES)[:, 2] + 48 * 0.2 < 0)
    found = rv.evaluate(
        masked(model, -np.inf, ruled_out), IMAGES, 0 * LABELS, eps=0.2, attacks="apgd_t"
    )
    assert 20 < exact < 80
    assert (found["accuracy"]["apgd_t"], found["flags"]) == (pytest.approx(exact), [])


@pytest.mark.slow
@pytest.mark.parametrize("value", [-np.inf, np.finfo(np.float32).min])
def test_classes_that_are_ruled_out_change_no_attack(value):
    found = evaluate(masked(MODEL, value), "autoattack,fab,apgd_dlr,cw20")
    assert found["worst_case"]["accuracy"] == found["accuracy"]["fab"] == pytest.approx(EXACT)
    assert found["flags"] == []


def test_ruling_out_every_class_is_no_answer():
    assert evaluate(lambda x: MODEL(x) - np.inf)["flags"] == ["not_finite"]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda logits, x: (x, logits),
        lambda logits, x: {"features": x.reshape(len(x), -1), "logits": logits},
        lambda logits, x: {"out": logits, "loss": logits.sum()},
        lambda logits, x: types.SimpleNamespace(logits=logits),
    ],
)
def test_logits_are_found_among_other_outputs(wrap):
    assert evaluate(lambda x: wrap(MODEL(x), x))["accuracy"] == evaluate(MODEL)["accuracy"]


def test_two_outputs_that_could_be_the_logits_are_not_guessed_between():
    with pytest.raises(rv.UserError, match="not clear which"):
        evaluate(lambda x: (x.reshape(len(x), -1), MODEL(x)))


def test_a_module_that_takes_one_image_is_told_of_vmap():
    eqx = pytest.importorskip("equinox")
    linear = eqx.nn.Linear(48, 3, use_bias=False, key=KEY)
    layers = [eqx.nn.Lambda(lambda x: x.ravel() - 0.5), eqx.nn.Dropout(inference=True), linear]
    module = eqx.nn.Sequential(layers)
    with pytest.raises(rv.UserError, match=r"give jax\.vmap\(model\)"):
        evaluate(module)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: MODEL(x) / MODEL(x).std(),
        lambda x: MODEL(x)[::-1],
        lambda x: jax.nn.log_softmax(MODEL(x), axis=0),
        masked(lambda x: MODEL(x - x.mean(0)), -1e9),
    ],
)
def test_a_function_that_mixes_the_images_of_a_batch_is_refused(function):
    with pytest.raises(rv.UserError, match="other images in its batch"):
        evaluate(function)
    with pytest.raises(rv.UserError, match="other images in its batch"):
        rv.attacks.apgd(function, IMAGES, LABELS, key=KEY, eps=EPS)


@pytest.mark.parametrize(
    ("function", "flag"),
    [
        (lambda x: jax.nn.sigmoid(3 * MODEL(x)), "probabilities"),
        (masked(lambda x: MODEL(x) + np.random.default_rng().random(3), -1e9), "randomized"),
    ],
)
def test_outputs_that_are_not_an_images_logits_are_flagged(function, flag):
    assert evaluate(function)["flags"] == [flag]


def test_pixels_a_rounding_outside_the_box_are_brought_into_it():
    images = IMAGES.copy()
    images[:, 0, 0, :2] = -2e-7, 1 + 2e-7
    assert evaluate(MODEL, "pgd20", images) == evaluate(MODEL, "pgd20", images.clip(0, 1))
    with pytest.raises(rv.UserError, match="pixels run from"):
        evaluate(MODEL, images=images - 0.001)


@pytest.mark.parametrize(("step", "words"), [(0, "moves at most 0"), (4 * EPS, "longer than ε")])
def test_a_step_that_does_not_suit_the_radius_gets_a_warning(step, words):
    (warning,) = evaluate(MODEL, "cw20", step_size=step)["warnings"]
    assert words in warning


@pytest.mark.parametrize(
    ("keys", "step"),
    [
        ({}, 2 / 255),
        ({"threat.eps": "4/255"}, 1 / 255),
        ({"threat.eps": "4/255", "attack.steps": 5}, 2 / 255),
        ({"threat.eps": "0.5/255"}, 0.125 / 255),
        ({"threat.eps": 0.3}, 0.075),
        ({"threat.norm": "l2", "threat.eps": 0.5}, 0.125),
        ({"attack.step_size": 0}, 2 / 255),
        ({"attack.steps": 1, "attack.step_size": "10/255"}, 2 / 255),
        ({"eval.step_size": 0.001}, 0.001),
    ],
)
def test_the_default_step_follows_the_threat(keys, step):
    config = resolve(keys)
    assert eval_step_size(config, config.threat.eps) == pytest.approx(step)


def test_without_an_attack_the_page_claims_no_robustness(tmp_path):
    assert "worst_case" in evaluate(MODEL, workdir=tmp_path)
    page = (tmp_path / "report.md").read_text().lower()
    assert not any(words in page for words in ("worst case", "threat", "ε", "step of"))


def test_the_pictures_are_of_all_classes_though_the_images_are_sorted():
    order = np.argsort(LABELS)
    report = rv.evaluate(MODEL, IMAGES[order], LABELS[order], eps=0.2, attacks="pgd20")
    drawn = report.illustrations.pictures
    assert [picture.clean_class for picture in drawn] == ["0", "1", "2"] * 2


def test_a_name_that_is_not_text_is_spelled_out_in_a_figure(tmp_path):
    figures.draw_batch(np.zeros((1, 4, 4, 3), np.uint8), ["caf\udce9"], tmp_path / "batch.png")
    assert (tmp_path / "batch.png").stat().st_size


def test_a_full_disk_is_an_outage_and_keeps_the_verdicts(tmp_path, monkeypatch):
    connect = sqlite3.connect

    def on_a_small_disk(*arguments, **options):
        database = connect(*arguments, **options)
        database.execute("PRAGMA max_page_count = 8")
        return database

    settings = {"eps": 0.2, "attacks": "pgd20", "workdir": tmp_path, "save_adversarial": True}
    with monkeypatch.context() as patch:
        patch.setattr(sqlite3, "connect", on_a_small_disk)
        with pytest.raises(OSError, match="disk is full") as raised:
            rv.evaluate(MODEL, IMAGES, LABELS, **settings)
    assert "delete" not in str(raised.value)
    assert rv.evaluate(MODEL, IMAGES, LABELS, **settings)["accuracy"]["pgd20"] == 0
