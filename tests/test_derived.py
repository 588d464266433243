"""Settings follow what they depend on, in every shipped config, until a run has stored them."""

import copy
import json
import pickle

import pytest

import robust_vit_jax as rv
from robust_vit_jax.config.checks import check_new_run
from robust_vit_jax.config.resolve import flatten, resolve
from robust_vit_jax.experiment.select_model import select_model
from robust_vit_jax.runs.run import open_run
from tests.support import tiny_model
from tests.test_paper import SHIPPED

TRAINED = [name for name in SHIPPED if "evaluate" not in name]
TRAINED += ["configs/photos.py:cpu", "configs/cifar_dinov2.py:cpu", "configs/cifar_vitb.py:l2"]
TRAINED += ["configs/imagenet_vitb.py:released"]
IN_EPOCHS = ("warmup.epochs", "warmup.eps_epochs", "optimizer.warmup_epochs")


def changed(name, **changes):
    """The config after those changes, which flags and assignments must agree on."""
    changes = {key.replace("__", "."): value for key, value in changes.items()}
    assigned = rv.load_config(name)
    assigned.update_from_flattened_dict(changes)
    by_flags = resolve(rv.load_config(name), changes, training=True)
    assert resolve(assigned) == by_flags
    check_new_run(by_flags)
    return by_flags


@pytest.mark.parametrize("name", TRAINED)
def test_a_shipped_config_follows_its_keys(name):
    base = changed(name)
    scaled = changed(name, epochs=3 * base.epochs, threat__eps=2 * base.threat.eps)
    assert scaled.attack.step_size == pytest.approx(2 * base.attack.step_size)
    assert [scaled[key] for key in IN_EPOCHS] == pytest.approx([3 * base[k] for k in IN_EPOCHS])
    assert scaled.optimizer.lr_drops == pytest.approx([3 * x for x in base.optimizer.lr_drops])
    assert changed(name, optimizer__name="adamw").optimizer.lr <= 1e-3
    assert changed(name, optimizer__name="sgd").optimizer.lr >= 0.1
    assert changed(name, method="natural", epochs=1).attack.name == "pgd"
    assert changed(name, threat__norm="l1", threat__eps=5).attack.step_size >= 5 / 4
    for make in (
        lambda: changed(name, threat__norm="l1"),
        lambda: resolve(base, {"threat.norm": "l1"}),
    ):
        with pytest.raises(rv.UserError, match=r"Set threat\.eps"):
            make()


def test_a_value_reads_as_a_number_and_follows_until_it_is_assigned():
    config = rv.default_config()
    config.threat.eps = "4/255"
    for other in copy.deepcopy(config), pickle.loads(pickle.dumps(config)):
        other.threat.eps = 0.4
        assert (other.attack.step_size, config.attack.step_size) == (0.1, 1 / 255)
    config.attack.step_size *= 2
    assert resolve(config, {"threat.eps": 0.1}).attack.step_size == 2 / 255


def test_references_of_ml_collections_follow_flags_too():
    config = rv.default_config()
    config.optimizer.warmup_epochs = config.get_ref("epochs") / 10
    config.attack.step_size = config.threat.get_ref("eps") / 8
    config.beta = config.optimizer.get_ref("lr") * 2
    found = resolve(pickle.loads(pickle.dumps(config)), {"epochs": "20", "threat.eps": 0.4})
    assert (found.optimizer.warmup_epochs, found.attack.step_size, found.beta) == (2, 0.05, 0.2)
    assert "python/object" not in repr(config)


@pytest.mark.parametrize("function", [lambda c: c.epoch, lambda c: c.beta])
def test_a_faulty_function_is_named(function):
    rv.derive(config := rv.default_config(), "beta", function)
    with pytest.raises(rv.UserError, match="Cannot derive beta"):
        resolve(config)


def test_nothing_is_refused_over_a_value_that_nobody_chose():
    assert not changed("cifar_vitb.py", model__name="resnet18").warmup.ard
    assert changed("photos.py:cpu", attack__steps=3).attack.name == "pgd"
    stored = changed("quickstart.py", threat__norm="l1", threat__eps=12)
    assert resolve(stored, {"threat.norm": "linf", "threat.eps": 0.1}).attack.step_size > 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"attack.step_size": "1/255", "threat.eps": "16/255"}, "moves at most 10/255"),
        ({"optimizer.freeze": "stem"}, "random weights"),
        ({"optimizer.name": "adamw", "optimizer.lr": 0.1}, "a rate for SGD"),
    ],
)
def test_settings_that_cannot_do_what_they_say_are_refused(changes, message):
    with pytest.raises(rv.UserError, match=message):
        check_new_run(resolve(changes))


def test_a_stored_evaluation_takes_the_answers_that_it_lacks(tmp_path):
    with open_run(resolve({}), tmp_path, "eval") as run:
        run.save_config()
        (tmp_path / "report.md").write_text("")
    with open_run(resolve({"data.mean": 0.4}), tmp_path, "eval") as run:
        assert run.config.data.mean == (0.4,)


def test_a_run_keeps_what_was_derived_and_not_what_was_given(tmp_path):
    def opened(**flags):
        config = resolve(rv.load_config("configs/quickstart.py"), flags)
        with open_run(config, tmp_path, "train") as run:
            run.save_config()
            (tmp_path / "metrics.jsonl").write_text("{}\n")
            return flatten(run.config)

    rate = {"optimizer.lr": 0.03}
    first = opened(epochs=12, **rate)
    assert first["warmup.epochs"] == 2
    for epochs in 60, 60, 90:
        assert opened(epochs=epochs, **rate) == first | {"epochs": epochs}
    with pytest.raises(rv.UserError, match=r"optimizer\.lr is 0.03 there and 0.1 here"):
        opened(epochs=90)


PHOTOS_THEN = {"data.random_crop": "padded", "data.min_crop_area": 0.08, "data.image_size": 56}
PHOTOS_THEN |= {"min_epoch_steps": 50, "data.color_jitter": 0, "data.randaugment_ops": 0}
PHOTOS_THEN |= {"data.balanced": False, "model.probe": False, "eval.before": False}
PHOTOS_THEN |= {"warmup.eps_delay": 0, "optimizer.relative_lr": 0}
CIFAR_THEN = {"model.enlarged_size": 56, "model.probe": False}
CIFAR_THEN |= {"warmup.eps_epochs": 0.5, "warmup.eps_delay": 0}


@pytest.mark.parametrize(
    ("name", "then"),
    [("configs/photos.py", PHOTOS_THEN), ("configs/cifar_dinov2.py:cpu", CIFAR_THEN)],
)
def test_a_run_from_before_its_recipe_was_tuned_resumes_with_its_own(name, then, tmp_path):
    stored = resolve(rv.load_config(name), then).to_dict()
    del stored["derived"]
    (tmp_path / "config.json").write_text(json.dumps(stored))
    (tmp_path / "metrics.jsonl").write_text("{}\n")
    config = resolve(rv.load_config(name))
    assert all(flatten(config)[key] != value for key, value in then.items())
    with open_run(config, tmp_path, "train") as run:
        assert {key: flatten(run.config)[key] for key in then} == then


@pytest.mark.parametrize(
    ("name", "flags", "sizes"),
    [
        ("evaluate.py", {}, (24, 6)),
        (None, {"model.name": "auto"}, (24, 6)),
        ("evaluate.py", {"data.image_size": 48}, (48, 6)),
        ("quickstart.py", {"model.name": "auto", "data.image_size": 24}, (24, 6)),
        ("cifar_vitb.py", {"model.name": "auto", "data.image_size": 24}, (24, 6)),
        ("photos.py", {"model.name": "auto", "data.image_size": 0}, (24, 6)),
    ],
)
def test_weights_keep_their_own_sizes(tmp_path, name, flags, sizes):
    weights = rv.export(tiny_model(image_size=24, patch_size=6), tmp_path / "weights")
    config = resolve(rv.load_config(name) if name else {}, {"model.pretrained": weights, **flags})
    with open_run(config, tmp_path / "run", "predict") as run:
        network = select_model(run).model.network
    assert (network.image_size, network.patch_size) == sizes
    assert (run.config.data.image_size, run.config.model.patch_size) == sizes
