"""The default attacks, and the worst case that leads every report, against closed forms."""

import jax
import numpy as np
import pytest

import robust_vit_jax as rv
from robust_vit_jax.evaluation import details
from robust_vit_jax.evaluation.curves import curve_of
from tests.toys import distances, linear_problem, survivors

MODEL, IMAGES, LABELS = linear_problem()
REACH = distances(MODEL, IMAGES, LABELS, "linf")
WEAK = {"step_size": 1e-6}  # PGD then finds little beyond its random start.


def percent(flags):
    return pytest.approx(100 * np.mean(flags))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("norm", "eps", "classes", "shape"),
    [("l1", 0.2, 10, (4, 4, 3)), ("l2", 0.1, 3, (1, 1, 3)), ("linf", 0.05, 2, (5,))],
)
def test_the_defaults_find_the_closed_form_without_a_warning(norm, eps, classes, shape):
    model, images, labels = linear_problem(classes, 40, shape)
    reach = distances(model, images, labels, norm)
    report = rv.evaluate(model, images, labels, eps=eps, norm=norm, curve=[eps / 2])
    assert report["worst_case"]["accuracy"] == percent(reach > eps)
    assert report["curve"][1]["accuracy"] == percent(reach > eps / 2)
    assert np.mean(reach > eps) < np.mean(reach > eps / 2) < np.mean(reach > 0)
    assert report["warnings"] == []


@pytest.mark.slow
def test_the_defaults_see_through_noise_that_only_spoils_one_samples_gradient(monkeypatch):
    # The repair would remove this noise, and leave nothing to average.
    monkeypatch.setattr("robust_vit_jax.evaluation.evaluator.repaired", lambda victim, *_: victim)

    def model(x, key):
        noise = 3 * jax.random.normal(key, x.shape) * (x - jax.lax.stop_gradient(x))
        return MODEL(x + noise) + 0.01 * jax.random.normal(key, (len(x), 1))

    report = rv.evaluate(model, IMAGES[:40], LABELS[:40], eps=0.01)
    stages = report["stages"]["autoattack_adaptive"]
    assert report["worst_case"]["accuracy"] == percent(REACH[:40] > 0.01)
    assert stages["apgd_dlr"] < report["accuracy"]["pgd20"]
    assert report["flags"] == []
    assert "averaged over samples" in report["warnings"][0]


@pytest.mark.slow
def test_the_defaults_aim_and_transfer():
    model, images, labels = linear_problem(2, 40)
    robust = distances(model, images, labels, "linf") > 0.02
    aimed = rv.evaluate(model, images, labels, eps=0.02, targets=1 - labels)
    assert aimed["target_success"]["autoattack_adaptive"] == percent(~robust)
    transferred = rv.evaluate(model, images, labels, eps=0.02, source=model)
    assert transferred["accuracy"]["autoattack_adaptive"] == percent(robust)
    assert aimed["flags"] == transferred["flags"] == []


def test_the_curve_is_no_higher_than_the_main_attacks_allow():
    report = rv.evaluate(
        MODEL,
        IMAGES,
        LABELS,
        eps=0.01,
        attacks="apgd_t",
        curve=[0.011],
        curve_attacks="pgd1",
        **WEAK,
    )
    point = report["curve"][1]
    assert point["accuracy"] == percent(REACH > 0.01)
    assert point["accuracy"] < point["attacks"]["pgd1"]
    *_, table, _ = details.results(report)
    first, _ = table.rows
    assert first == ["Worst case", "90.00", f"{point['accuracy']:.2f}"]
    line = np.transpose(curve_of(report)[:2])
    assert line.tolist() == [[0, 90], *([x, point["accuracy"]] for x in (0.01, 0.011))]


def test_what_the_curve_breaks_at_a_smaller_radius_counts_in_the_worst_case(tmp_path):
    settings = {"curve": [0.009, 0.02], "curve_attacks": "apgd_t", "save_adversarial": True, **WEAK}
    report = rv.evaluate(
        MODEL, IMAGES, LABELS, eps=0.01, attacks="pgd1", workdir=tmp_path, **settings
    )
    ((header, (cells, _), *_),) = details.accuracy_tables(report)
    assert (header[0], cells[0]) == ("Worst case", f"{100 * np.mean(REACH > 0.009):.2f}")
    assert report["worst_case"]["accuracy"] < report["accuracy"]["pgd1"]
    with np.load(tmp_path / "adversarial.npz") as saved:
        kept = survivors(MODEL, saved["images"], IMAGES, LABELS, 0.01)
    np.testing.assert_array_equal(kept, REACH > 0.009)


def test_a_radius_of_zero_costs_no_attack(attacked):
    report = rv.evaluate(MODEL, IMAGES, LABELS, eps=0)
    assert (report["worst_case"]["accuracy"], attacked) == (percent(REACH > 0), [])
    assert report["verdict"].startswith("This radius is too small")
