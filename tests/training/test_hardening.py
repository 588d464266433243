"""The parts of the hardening recipe, each by itself."""

import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import robust_vit_jax as rv
from robust_vit_jax.config.derived import configured_network
from robust_vit_jax.config.resolve import resolve
from robust_vit_jax.data.dataset import Split
from robust_vit_jax.data.extra import Extra
from robust_vit_jax.data.splitting import with_every_class
from robust_vit_jax.experiment import sizing
from robust_vit_jax.experiment.build_data import RunData, class_prior
from robust_vit_jax.experiment.build_model import settle_learning_rate
from robust_vit_jax.experiment.build_step import build_step_settings
from robust_vit_jax.models.features import backbone, with_classes, with_head
from robust_vit_jax.runtime.devices import make_mesh
from robust_vit_jax.threat import Threat
from robust_vit_jax.training.objectives import with_prior
from robust_vit_jax.training.probe import fit_probe
from robust_vit_jax.training.step import initial_state, train_step
from tests.support import FAMILIES, random_batch, short_config, slow_except, tiny_model

LABELS = np.repeat([0, 1, 2], [1, 3, 20])
SPLIT = Split(lambda i: (np.full((2, 2, 3), i, np.uint8), LABELS[i]), np.arange(24), labels=LABELS)


def test_the_radius_waits_and_then_grows():
    config = short_config(threat__eps=0.1, warmup__eps_delay=0.4, warmup__eps_epochs=0.8)
    settings = build_step_settings(config, 5, make_mesh())
    radii = [settings.at(jnp.int32(step)).threat.eps for step in range(7)]
    np.testing.assert_allclose(radii, [0, 0, 0.025, 0.05, 0.075, 0.1, 0.1], rtol=1e-6)


def test_the_prior_follows_the_models_order_and_counts_extra_images():
    model = tiny_model(num_classes=4).replace(class_names=tuple("dcab"))
    extra = Extra(SPLIT.only(np.arange(2)), "", rows=8)
    dataset = types.SimpleNamespace(class_names=tuple("abcd"), medium="memory")
    data = RunData(dataset, SPLIT, SPLIT, extra, 1, None, False)
    config = short_config(batch_size=32, model__own_classes=True)
    np.testing.assert_allclose(class_prior(config, data, model), [1, 20, 1 + 4, 3 + 4])


@pytest.mark.parametrize("method", slow_except(["trades"], ["at", "trades", "mart"]))
def test_balanced_softmax_trains_as_a_model_with_the_log_prior_in_its_bias_would(method):
    keys = {"warmup__epochs": 0, "optimizer__weight_decay": 0}
    settings = build_step_settings(short_config(method=method, **keys), 5, make_mesh())
    # Next to x, the KL divergence is so flat that rounding would decide its gradient's signs.
    settings = settings.replace(
        objective=dataclasses.replace(settings.objective, start=Threat.sample)
    )
    model, prior, (images, labels) = tiny_model(), np.array([1, 40, 3, 9, 2]), random_batch(8)

    def shifted(model):
        head = model.params["head"]
        return with_head(model, head["kernel"], head["bias"] + np.log(prior))

    def trained(model, settings):
        state = initial_state(model, settings)
        return jax.jit(train_step)(state, np.uint8(255 * images), labels, settings)[0].model

    found = trained(model, settings.replace(objective=with_prior(settings.objective, prior)))
    expected = trained(shifted(model), settings)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-6), shifted(found), expected)


def test_the_only_image_of_a_class_is_not_held_out():
    train, held = with_every_class(SPLIT.only(np.arange(2, 24)), SPLIT.only(np.arange(2)))
    assert (train.indices[:2].tolist(), held.indices.tolist()) == ([0, 2], [1])


@pytest.mark.parametrize("balanced", [False, True])
def test_the_probe_is_the_minimum_of_its_loss(balanced):
    torch = pytest.importorskip("torch")
    features = 7 + 3 * np.random.default_rng(0).standard_normal((24, 6)) + LABELS[:, None]
    kernel, bias = fit_probe(features, LABELS, 3, balanced)

    weights = 1 / np.bincount(LABELS) if balanced else np.ones(3)
    mean = np.average(features, 0, weights[LABELS])
    variance = np.average((features - mean) ** 2, 0, weights[LABELS]).mean()
    w, b = (torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in (kernel, bias))
    logits, y = torch.tensor(features) @ w + b, torch.tensor(LABELS)
    loss = torch.nn.functional.cross_entropy(logits, y, torch.tensor(weights))
    (loss + 0.005 * variance * w.square().sum()).backward()
    assert max(w.grad.abs().max(), b.grad.abs().max()) < 0.005 < abs(kernel).max() / 10


@pytest.mark.parametrize("kind", slow_except(["distilled"], ["distilled", *FAMILIES]))
def test_a_new_head_reads_the_features_and_classes_can_be_reordered(kind):
    model = tiny_model(kind)
    images, _ = random_batch(2, model.input_shape)
    features = backbone(model)(images)
    kernel = np.random.default_rng(0).standard_normal((features.shape[1], 5), np.float32)
    logits = with_head(model, kernel, np.arange(5.0))(images)
    np.testing.assert_allclose(logits, features @ kernel + np.arange(5), rtol=1e-4, atol=1e-4)
    turned = with_classes(model, np.array([2, 0, 1, 4, 3]))
    assert turned.class_names == tuple("20143")
    np.testing.assert_allclose(turned(images), model(images)[:, [2, 0, 1, 4, 3]], atol=1e-5)


def photos(**keys):
    keys = {key.replace("__", "."): value for key, value in keys.items()}
    return resolve(rv.load_config("configs/photos.py"), keys, training=True)


def test_the_learning_rate_follows_the_size_of_the_weights_unless_it_is_set():
    model = tiny_model()
    for size, keys, rate in (0.02, {}, 1e-4), (0.2, {}, 1e-3), (0.2, {"optimizer__lr": 3e-5}, 3e-5):
        config = photos(model__name="auto", **keys)
        settle_learning_rate(config, jax.tree.map(lambda x, size=size: size * np.sign(x), model))
        assert config.optimizer.lr == rate


@pytest.mark.parametrize(
    ("keys", "images", "seconds_a_token", "size", "steps"),
    [
        ({}, 400, 1e-4, 224, 200),
        ({}, 400, 0.021, 112, 100),
        ({}, 400, 1, 56, 50),
        ({}, 32_000, 0.0035, 84, 200),
        ({"model__name": "vit_small", "model__patch_size": 16}, 400, 0.017, 176, 60),
        ({"model__name": "swin_tiny", "min_epoch_steps": 77}, 400, 1, 224, 77),
    ],
)
def test_slower_hardware_gets_smaller_images_and_then_fewer_steps(
    monkeypatch, keys, images, seconds_a_token, size, steps
):
    monkeypatch.setattr(sizing, "step_seconds", lambda _, network: seconds_a_token * network.tokens)
    config = photos(minutes=12, **keys)
    network = configured_network(config)
    assert sizing.affordable_size(config, network, images) == size
    sizing.choose_epoch_length(config, seconds_a_token * network.clone(image_size=size).tokens)
    assert config.min_epoch_steps == steps


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"max_drop": 5, "data__holdout": 0}, "measured on held-out"),
        ({"max_drop": 5, "eval__checkpoint": "best"}, "chooses the model itself"),
        ({"warmup__eps_delay": 1, "warmup__eps_epochs": 0}, "a sudden attack"),
        ({"warmup__eps_delay": 5}, "none of the 5 epochs"),
        ({"model__probe": True, "model__pretrained": ""}, "needs the features"),
        ({"method": "fare", "model__pretrained": ""}, "none worth keeping"),
        ({"method": "fare", "max_drop": 5}, "no labels, which max_drop needs"),
        ({"method": "fare", "label_smoothing": 0.1}, "no labels, which label_smoothing needs"),
    ],
)
def test_settings_that_cannot_work_are_refused(keys, message):
    with pytest.raises(rv.UserError, match=message):
        photos(**keys)
