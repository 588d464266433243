import json
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from IPython.core.formatters import DisplayFormatter
from PIL import Image

import robust_vit_jax as rv
from robust_vit_jax.attacks.verdicts import Breaks, Clean, Outcome
from robust_vit_jax.evaluation import diagnostics
from robust_vit_jax.evaluation.attack_names import stages_of
from robust_vit_jax.evaluation.evaluator import Evaluator
from robust_vit_jax.evaluation.intervals import wilson_interval
from robust_vit_jax.evaluation.markdown import to_markdown
from robust_vit_jax.evaluation.results import Results
from robust_vit_jax.evaluation.sections import sections
from robust_vit_jax.evaluation.summary import summarize
from robust_vit_jax.threat import Threat
from tests.toys import distances, linear_problem, survivors

MODEL, IMAGES, LABELS = linear_problem()
REACH = distances(MODEL, IMAGES, LABELS, "linf")
PAPER = "pgd20,cw20,pgd100,autoattack"


def percent(flags):
    return pytest.approx(100 * np.mean(flags))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    options = {"curve": [0.02, 0.005], "workdir": folder, "save_adversarial": True}
    report = rv.evaluate(MODEL, IMAGES, LABELS, eps=0.01, attacks=PAPER, **options)
    assert report == json.loads((folder / "report.json").read_text())
    return folder


def test_the_figures_are_the_closed_form_ones(folder):
    report, robust = json.loads((folder / "report.json").read_text()), REACH > 0.01
    assert list(report["accuracy"]) == list(report["intervals"]) == ["natural", *PAPER.split(",")]
    assert report["accuracy"]["autoattack"] == report["worst_case"]["accuracy"] == percent(robust)
    assert report["intervals"]["autoattack"] == wilson_interval(robust.sum(), len(robust))
    stages = report["stages"]["autoattack"]
    assert list(stages) == ["apgd_ce", "apgd_t", "fab_t", "square"]
    assert stages["apgd_ce"] >= stages["apgd_t"] >= stages["square"] == percent(robust)
    for label, row in enumerate(report["per_class"]):
        own = label == LABELS
        assert (row["class"], row["examples"]) == (str(label), own.sum())
        assert row["accuracy"]["natural"] == percent(REACH[own] > 0)
        assert row["worst_case"] == percent(robust[own])
    assert [point["eps"] for point in report["curve"]] == [0, 0.005, 0.02]
    for point in report["curve"]:
        assert point["accuracy"] == percent(point["eps"] < REACH)
    assert (report["flags"], report["warnings"]) == ([], [])


def test_the_page_shows_its_figures(folder):
    page = (folder / "report.md").read_text()
    for name in ("examples", "accuracy_against_eps"):
        assert f"](figures/{name}.png)" in page
        assert np.asarray(Image.open(folder / f"figures/{name}.png")).std() > 10
    for text in ("PGD-100 |", "AutoAttack |", "Worst case", "APGD-T", "no sign of a masked"):
        assert text in page


def test_saved_images_reproduce_the_worst_case(folder):
    with np.load(folder / "adversarial.npz") as saved:
        images = saved["images"]
        assert images.dtype == np.float32
        np.testing.assert_array_equal(survivors(MODEL, images, IMAGES, LABELS, 0.01), REACH > 0.01)
        np.testing.assert_array_equal(saved["predictions"], MODEL(images).argmax(axis=-1))
        np.testing.assert_array_equal(saved["labels"], LABELS)
        attacked = (REACH > 0) & (REACH < 0.01)
        np.testing.assert_array_equal(saved["attacks"] != "", attacked)
        np.testing.assert_array_equal(images[~attacked], IMAGES[~attacked])


def test_the_worst_case_is_per_image():
    right = np.ones(4, bool)
    clean = Clean(np.zeros(4, int), np.zeros(4, int), right, None, None, np.zeros(2), False)
    outcomes = {}
    for kept, name in zip(np.eye(2, 4) == 0, ["pgd20", "cw20"], strict=True):
        breaks = Breaks(np.where(kept, np.inf, 0.1), np.where(kept, -1, 1))
        outcomes[name] = [Outcome(*stages_of(name, "linf", 0.1, False), kept, kept, breaks)]
    evaluator = Evaluator(Threat("linf", 0.1), list(outcomes), 0.1, 0, None, 4)
    report = summarize(evaluator, Results(clean, evaluator.threat, outcomes), ())
    assert report["accuracy"] == {"natural": 100, "pgd20": 75, "cw20": 75}
    assert report["worst_case"]["accuracy"] == report["per_class"][0]["worst_case"] == 50


def test_the_pictures_are_adversarial_and_carry_their_predictions():
    drawn = rv.evaluate(MODEL, IMAGES, LABELS, eps=0.01, attacks="pgd20").illustrations.pictures
    assert len(drawn) == 6
    for clean, adversarial, *names, _ in drawn:
        assert 0 < np.abs(adversarial - clean).max() < 0.0101
        assert names == [str(k) for k in MODEL(np.stack([clean, adversarial])).argmax(axis=-1)]
        assert names[0] != names[1]


@pytest.mark.parametrize(("hits", "count"), [(0, 7), (7, 7), (33, 120)])
def test_an_intervals_bounds_are_1_96_of_their_own_standard_errors_away(hits, count):
    low, high = np.array(wilson_interval(hits, count)) / 100
    assert 0 <= low < high <= 1
    for bound in (low, high):
        error = np.sqrt(bound * (1 - bound) / count)
        assert abs(hits / count - bound) == pytest.approx(1.959964 * error)


@pytest.mark.slow
def test_a_gradient_that_is_not_repaired_is_flagged_and_square_takes_over(monkeypatch):
    monkeypatch.setattr("robust_vit_jax.evaluation.evaluator.repaired", lambda victim, *_: victim)

    def model(x):
        return MODEL(jnp.round(255 * x) / 255)

    report = rv.evaluate(model, IMAGES, LABELS, eps=0.03, attacks=PAPER)
    assert report["accuracy"]["pgd100"] > 50
    assert report["accuracy"]["autoattack"] <= 100 * np.mean(REACH > 0.03 - 1 / 255) < 15
    assert report["flags"] == ["zero_gradients", "square", "pgd_is_far_weaker"]
    assert all(warning in to_markdown(sections(report)) for warning in report["warnings"])


@pytest.mark.slow
def test_scaled_logits_do_not_blunt_pgd():
    scaled, plain = (
        rv.evaluate(model, IMAGES, LABELS, eps=0.01, attacks="pgd20")
        for model in (jax.tree.map(lambda w: 1000 * w, MODEL), MODEL)
    )
    assert (
        100 * np.mean(REACH > 0.01) - 1e-9
        <= scaled["accuracy"]["pgd20"]
        <= plain["accuracy"]["pgd20"]
    )
    assert scaled["flags"] == ["repaired"]


@pytest.mark.parametrize(
    ("model", "flag"),
    [
        (lambda x: jax.nn.softmax(MODEL(x)), "repaired"),
        (lambda x, key: MODEL(x + 0.01 * jax.random.normal(key, x.shape)), "randomized"),
        (lambda x: MODEL(x + np.random.normal(0, 0.01, x.shape)), "randomized"),
    ],
)
def test_a_model_that_only_looks_robust_is_flagged(model, flag):
    assert rv.evaluate(model, IMAGES, LABELS, eps=0.01, attacks="pgd20")["flags"] == [flag]


def test_rand_is_no_answer_to_noise_that_jit_freezes():
    def model(x):
        return MODEL(x + np.random.normal(0, 0.01, x.shape))

    assert rv.evaluate(model, IMAGES, LABELS, eps=0.01, attacks="rand")["flags"] == ["randomized"]


def test_an_image_lost_to_a_nan_is_not_saved_as_adversarial(tmp_path):
    images = IMAGES.copy()
    images[:, 0, 0] = 0
    settings = {"eps": 0.01, "attacks": "fab_t", "workdir": tmp_path, "save_adversarial": True}
    report = rv.evaluate(lambda x: MODEL(jnp.sqrt(x)), images, LABELS, **settings)
    assert (report["flags"], report["accuracy"]["fab_t"]) == (["not_finite"], 0)
    with np.load(tmp_path / "adversarial.npz") as saved:
        np.testing.assert_array_equal(saved["predictions"], MODEL(images**0.5).argmax(axis=-1))
        assert set(saved["attacks"]) == {""}


def test_a_key_that_is_bound_already_is_left_alone():
    def noisy(key, x):
        return MODEL(x + 0 * jax.random.normal(key, x.shape))

    bound = jax.tree_util.Partial(noisy, jax.random.key(0))
    report = rv.evaluate(bound, IMAGES, LABELS, eps=0.01, attacks="")
    assert report["accuracy"]["natural"] == percent(REACH > 0)


def test_a_weaker_pgd_100_is_flagged():
    assert "PGD-100 is weaker" in diagnostics._more_steps_are_weaker({"pgd100": 41, "pgd20": 40})
    assert diagnostics._more_steps_are_weaker({"pgd100": 39, "pgd20": 40}) is None


def test_fast_is_labelled():
    report = rv.evaluate(MODEL, IMAGES, LABELS, eps=0.01, attacks="fast")
    assert list(report["accuracy"]) == ["natural", "autoattack_fast"]
    assert "not comparable with published numbers" in report["warnings"][0]


def test_a_report_is_a_dictionary_that_a_notebook_shows_with_its_figures():
    report = rv.evaluate(
        MODEL, IMAGES, LABELS, eps=0.01, attacks="pgd20", curve=[0.02], curve_attacks="cw20"
    )
    report["warnings"].append("<script>a user's text</script>")
    assert json.loads(json.dumps(report)) == report
    page = ElementTree.fromstring(DisplayFormatter().format(report)[0]["text/html"])
    *_, accuracies, curve, _ = ([cell.text for cell in t.iter("td")] for t in page.iter("table"))
    expected = report["worst_case"]["accuracy"], *report["accuracy"].values()
    assert accuracies[:3] == [f"{value:.2f}" for value in expected]
    assert curve[1:3] == [f"{point['accuracy']:.2f}" for point in report["curve"]]
    assert report["warnings"][0] in "".join(page.itertext())
    assert len(list(page.iter("img"))) == 1 + 3 * 6
