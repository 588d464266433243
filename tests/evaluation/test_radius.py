"""The radius at which each image breaks, against closed forms and a solver."""

import csv
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import robust_vit_jax as rv
from robust_vit_jax.attacks import pool
from robust_vit_jax.evaluation.journal import check_none_unfinished
from tests.evaluation.test_upgrade import as_of_release
from tests.toys import distances, linear_problem

MODEL, IMAGES, LABELS = linear_problem()
EXACT = distances(MODEL, IMAGES, LABELS, "linf")
CORRECT = EXACT > 0


@pytest.fixture
def search(tmp_path):
    """Evaluates, and returns the report with the radii and the classes of images.csv."""

    def evaluate(model=MODEL, images=IMAGES, labels=LABELS, **settings):
        settings = {"eps": 0.01, "attacks": "radius"} | settings
        report = rv.evaluate(model, images, labels, workdir=tmp_path, **settings)
        with open(tmp_path / "images.csv", encoding="utf-8-sig") as file:
            rows = list(csv.DictReader(file))
        radii = np.array([float(row["radius"] or "inf") for row in rows])
        return report, radii, np.array([int(row["adversarial_class"] or -1) for row in rows])

    return evaluate


def assert_just_above(radii, exact):
    assert (radii[exact <= 0] == 0).all()
    ratios = radii[exact > 0] / exact[exact > 0]
    assert ratios.min() >= 1
    assert np.median(ratios) < 1.005
    assert ratios.max() < 1.02


@pytest.mark.parametrize("norm", ["linf", "l2", "l1"])
def test_images_on_the_faces_of_the_box_get_the_solvers_radius(search, monkeypatch, norm):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    from radius_linear import exact_radii

    images = np.clip(4 * IMAGES - 1.5, 0, 1)
    logits = MODEL(images.astype(np.float64))
    _, radii, classes = search(MODEL, images, logits.argmax(axis=1), norm=norm, eps=0)
    exact = np.array([exact_radii(*MODEL.args, logits[i], images[i], norm) for i in range(12)])
    assert_just_above(radii[:12], exact.min(axis=1))
    assert (classes[:12] == exact.argmin(axis=1)).all()


def test_a_linear_model_of_two_classes_takes_two_iterations(search):
    model, images, labels = linear_problem(classes=2)
    report, radii, _ = search(model, images, labels, eps=0)
    assert_just_above(radii, distances(model, images, labels, "linf"))
    assert report["passes"]["radius"]["backward"] == 2 * np.sum(radii > 0)
    assert report["accuracy"]["radius"] == report["accuracy"]["natural"]


def test_a_steep_class_is_found_though_its_logit_is_the_lowest(search):
    images = 0.5 + (IMAGES - 0.5) / 100
    weights = np.random.default_rng(1).standard_normal((48, 120)).astype(np.float32) / 10
    weights[:, 77] *= 20
    bias = np.where(np.arange(120) == 0, 1, np.where(np.arange(120) == 77, -1, 0))
    _, radii, classes = search(
        lambda x: (x.reshape(len(x), -1) - 0.5) @ weights + bias, images, 0 * LABELS, eps=0
    )
    slope = weights[:, 77].astype(np.float64) - weights[:, 0]
    assert_just_above(radii, (2 - (images.reshape(-1, 48) - 0.5) @ slope) / np.abs(slope).sum())
    assert (classes == 77).all()


@pytest.mark.slow
def test_a_curved_boundary_is_followed_past_nans_that_lie_beyond_epsilon(search):
    def ball(x):  # The logit is a concave function of the distance, so a probe falls short.
        distance = jnp.sqrt(jnp.sum((x - 0.5) ** 2, axis=(1, 2, 3)))
        return jnp.where(distance > 2.2, jnp.nan, distance**-4 - 2.0**-4)

    report, radii, _ = search(ball, labels=0 * LABELS + 1, norm="l2", eps=0.1)
    exact = 2 - np.linalg.norm(IMAGES.reshape(-1, 48) - 0.5, axis=1)
    assert (radii >= exact).all()
    assert np.median(radii / exact) < 1.01
    assert (report["accuracy"]["radius"], "not_finite" in report["flags"]) == (100, False)


def test_an_image_that_nothing_breaks_has_no_radius(search):
    unreachable = jax.tree.map(lambda w: 0 * w, MODEL)
    _, radii, classes = search(unreachable, labels=0 * LABELS, eps=0)
    assert np.isinf(radii).all()
    assert (classes == -1).all()


def test_the_radii_agree_with_the_worst_case_the_curve_and_the_saved_images(search, tmp_path):
    report, radii, classes = search(
        attacks="pgd20,radius", curve=[0.005, 0.02], curve_attacks="pgd1", save_adversarial=True
    )
    assert_just_above(radii, EXACT)
    for point in [{"eps": 0.01, **report["worst_case"]}, *report["curve"]]:
        assert point["accuracy"] == pytest.approx(100 * np.mean(radii > point["eps"]))
    saved, broken = np.load(tmp_path / "adversarial.npz"), CORRECT & (radii <= 0.01)
    lengths = np.abs(saved["images"] - IMAGES).max(axis=(1, 2, 3))
    assert (lengths == np.where(broken, radii, 0)).all()
    assert (MODEL(saved["images"]).argmax(axis=1) == classes)[broken].all()


def test_the_pictures_are_the_nearest_examples(search):
    report, radii, _ = search(attacks="pgd20,radius")
    drawn = report.illustrations.pictures
    lengths = [np.abs(adversarial - clean).max() for clean, adversarial, *_ in drawn]
    assert lengths
    assert set(map(float, lengths)) <= set(radii[radii < 0.01])


def test_an_own_attack_has_measured_radii_which_count_at_a_smaller_epsilon(search, tmp_path):
    def short(model, images, labels, key):
        return rv.attacks.pgd(MODEL, images, labels, key=key, eps=0.004)

    report, radii, classes = search(
        attacks="", curve=[0.02], curve_attacks={"short": short}, save_adversarial=True
    )
    broken = CORRECT & (radii < np.inf)
    assert broken.any()
    assert (EXACT[broken] <= radii[broken]).all()
    assert radii[broken].max() < 0.00401
    assert report["worst_case"]["accuracy"] == pytest.approx(100 * np.mean(radii > 0.01))
    assert (np.load(tmp_path / "adversarial.npz")["predictions"] == classes)[broken].all()


def test_a_search_on_a_twin_that_errs_goes_on_until_the_model_itself_is_wrong(search, monkeypatch):
    twin = jax.tree.map(lambda w: w + 0.003 * np.roll(w, 1), MODEL)
    attack = pool.Pool.attack
    monkeypatch.setattr(
        pool.Pool, "attack", lambda self, *a: attack(self, *a[:4], self.victim.replace(model=twin))
    )
    _, radii, _ = search(eps=0)
    assert (radii >= EXACT).all()
    assert np.max((radii - EXACT)[CORRECT]) < 0.001


def test_a_search_resumes_with_the_same_radii(search, attacked):
    attacked.limit = 40
    with pytest.raises(KeyboardInterrupt):
        search()
    report, radii, _ = search()
    assert len(attacked) == len(set(attacked))
    assert_just_above(radii, EXACT)
    assert report["accuracy"]["radius"] == pytest.approx(100 * np.mean(EXACT > 0.01))


def test_the_verdicts_of_an_older_journal_have_their_epsilon_as_the_radius(search, tmp_path):
    expected, measured, _ = search(attacks="pgd20")
    with as_of_release(tmp_path, 3) as database:
        database.execute("ALTER TABLE verdicts DROP COLUMN radius")
        database.execute("DELETE FROM verdicts WHERE place >= 60")
    report, radii, _ = search(attacks="pgd20")
    assert report["accuracy"] == expected["accuracy"]
    old = CORRECT & (measured < np.inf) & (np.arange(len(radii)) < 60)
    assert (radii == np.where(old, 0.01, measured)).all()
    check_none_unfinished(tmp_path)


def test_a_randomised_model_gets_no_search_and_no_radius_from_a_lucky_draw(search):
    def noisy(x, key):
        return MODEL(x) + jax.random.normal(key, (len(x), 10))

    report, radii, _ = search(noisy, eps=0, curve=[0.02], curve_attacks={"idle": lambda m, x, y: x})
    assert set(radii) == {0, 0.02, np.inf}
    assert "radii" not in report
    assert "minimum_norm" not in report["stages"]["radius"]
    assert any("is randomised, so there was no search" in line for line in report["warnings"])


@pytest.mark.parametrize("setting", [{"targets": (LABELS + 1) % 10}, {"source": MODEL}])
def test_targets_and_a_source_are_refused(setting):
    with pytest.raises(rv.UserError, match="neither targets nor source"):
        rv.evaluate(MODEL, IMAGES, LABELS, eps=0.01, attacks="radius", **setting)
