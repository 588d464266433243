"""A user's own Flax module and objective."""

import functools
import json
import shutil
import subprocess
import sys
import types

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import robust_vit_jax as rv
from robust_vit_jax.experiment.user_code import UserCode
from robust_vit_jax.main import main
from robust_vit_jax.models.custom import computes_in_16_bits, custom_network
from robust_vit_jax.models.naming import stable_name
from robust_vit_jax.models.traces import check_same_module, module_trace
from tests.support import assert_same_run, documented_code, read_metrics, short_config, tiny_model


class Small(nn.Module):
    classes: int = 10

    @nn.compact
    def __call__(self, images, train):
        # The names of an optimiser's fields are a user's to take too.
        x = nn.Dense(8, name="count")(images.reshape(len(images), -1))
        x = nn.BatchNorm(use_running_average=not train, name="trace")(x)
        return nn.Dense(self.classes)(nn.Dropout(0.2, deterministic=not train)(x))


def config_for(**changes):
    return short_config(**{"warmup__ard": False, "eval__attacks": "", **changes})


@pytest.mark.slow
@pytest.mark.usefixtures("optimised")
def test_the_examples_in_the_docs_train_robust_models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names, reports = {}, []
    for code in documented_code("Train your own model or objective"):
        exec(code, names)
        reports += [names.pop("report")] if "report" in names else []
    assert len(reports) == 2
    assert all(report["accuracy"]["pgd20"] > 60 for report in reports)
    images = np.random.default_rng(0).random((2, 8, 8, 1), np.float32)
    gradient = jax.jit(jax.grad(lambda x, skip: names["model"](x, skip).max(axis=1).sum()))
    assert not np.allclose(*(gradient(images, jnp.array([drop] * 2)) for drop in (False, True)))


@pytest.mark.slow
def test_a_module_starts_from_its_variables_resumes_and_is_known_again(tmp_path, capsys):
    module, config = Small(), config_for(ema_decay=0.9)
    variables = module.init(jax.random.key(1), jnp.zeros((1, 8, 8, 1)), False)
    kernel = variables["params"]["count"]["kernel"]
    variables["params"]["count"]["kernel"] = kernel.at[0, 0].set(50.0)
    whole = tmp_path / "whole"
    rv.train(config, whole, module=module, variables=variables)
    model = rv.load(whole, module=module)
    assert model.params["module"]["count"]["kernel"][0, 0] > 40
    assert model.batch_stats["module"]["trace"]["mean"].all()

    resumed = shutil.copytree(whole, tmp_path / "resumed")
    shutil.rmtree(resumed / "checkpoints/20")
    rv.train(config, resumed, module=module, variables=variables)
    assert_same_run(resumed, whole, module=module)

    with pytest.raises(rv.UserError, match="with variables"):
        rv.train(config, whole, module=module)
    for mode, cure in (("train", "module="), ("eval", "module="), ("export", "rv.load")):
        assert main([f"--workdir={whole}", f"--mode={mode}"]) == 2
        assert cure in capsys.readouterr().err
    with pytest.raises(rv.UserError, match=r"not Small\(classes=3\)"):
        rv.load(whole, module=Small(3))

    class Edited(Small):
        @nn.compact
        def __call__(self, images, train):
            return nn.Dense(10)(images.reshape(len(images), -1))

    Edited.__name__ = "Small"
    with pytest.raises(rv.UserError, match="other layers"):
        rv.load(whole, module=Edited())

    class Doubled(Small):
        def __call__(self, images, train):
            return 2 * super().__call__(images, train)

    Doubled.__name__ = "Small"
    with pytest.raises(rv.UserError, match="has been edited"):
        rv.train(config, whole, module=Doubled(), variables=variables)


@pytest.mark.slow
def test_an_objective_is_the_loss_and_part_of_the_experiment(tmp_path):
    def constant(model, images, adversarial, targets):
        return jnp.full(len(images), len(images), float), model(adversarial)

    config = config_for(epochs=1, data__holdout=0, method="natural")
    rv.train(config, tmp_path, module=Small(), objective=constant)
    assert {(line["loss"], line["grad_norm"]) for line in read_metrics(tmp_path)} == {(16, 0)}
    with pytest.raises(rv.UserError, match="objective is 'constant' there"):
        rv.train(config, tmp_path, module=Small())

    def edited(model, images, adversarial, targets):
        return jnp.zeros(len(images)), model(adversarial)

    edited.__name__, config.epochs = "constant", 2
    with pytest.raises(rv.UserError, match="constant has been edited"):
        rv.train(config, tmp_path, module=Small(), objective=edited)
    assert (
        rv.train(config, tmp_path, module=Small(), objective=constant)["checkpoint"]["epoch"] == 2
    )


CODE = """
import flax.linen as nn, jax, jax.numpy as jnp, numpy as np, optax

WEIGHTS, KEY = np.array([1, 2, 3, 4, 5.0]), jax.random.key(3)

@jax.custom_vjp
def passed(x):
    return x

passed.defvjp(lambda x: (x, None), lambda _, g: (1.5 * g,))

@jax.jit
def helper(a, b):
    return jnp.minimum(jnp.sum(nn.relu(a - b) ** 2, axis=1), 1000)

def make(beta):
    def loss(model, images, adversarial, targets, scale=0.25):
        logits = passed(model(adversarial + 0.01 * jax.random.normal(KEY, images.shape)))
        plain = optax.softmax_cross_entropy(logits, targets) * (targets @ WEIGHTS)
        return scale * plain + beta * helper(model(images), logits), logits
    return loss

objective = make(6.0)

class Net(nn.Module):
    @nn.compact
    def __call__(self, images, train):
        x = nn.remat(nn.Conv)(4, (3, 3))(images)
        x = nn.MultiHeadAttention(2)(nn.relu(x).reshape(len(x), -1, 4)).mean(1)
        x = nn.BatchNorm(not train, momentum=0.9)(passed(x))
        return nn.Dense(5)(nn.Dropout(0.2, deterministic=not train)(x))
"""


def defined(code, file="cell"):
    exec(compile(code, file, "exec"), names := {"__name__": __name__})
    return names["objective"], custom_network(names["Net"](), 8, 3, 5)


@functools.cache
def record():
    objective, network = defined(CODE)
    code = UserCode(objective=objective).identify(tiny_model(), None)
    return code | {"module": module_trace(network)}


def resume_with(objective, **changes):
    last = types.SimpleNamespace(user_code={"objective": record()["objective"] | changes})
    return UserCode(objective=objective).identify(tiny_model(), last)["objective"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("make(6.0)", "make(6.0001)"),
        ("scale=0.25", "scale=0.5"),
        ("4, 5.0]", "4, 6.0]"),
        ("1000", "2000"),
        ("a - b", "b - a"),
        ("1.5 * g", "g"),
        ("key(3)", "key(4)"),
        ("model(images),", "jax.lax.stop_gradient(model(images)),"),
    ],
)
def test_any_edit_of_what_an_objective_computes_is_refused(old, new):
    with pytest.raises(rv.UserError, match="has been edited"):
        resume_with(defined(CODE.replace(old, new))[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new"),
    [("nn.relu(x)", "nn.gelu(x)"), ("(0.2", "(0.3"), ("=0.9", "=0.8"), ("1.5 * g", "g")],
)
def test_any_edit_of_what_a_module_computes_is_refused(old, new):
    with pytest.raises(rv.UserError, match="has been edited"):
        check_same_module(defined(CODE.replace(old, new))[1], record()["module"])


@pytest.mark.slow
def test_code_is_known_again_in_another_file_and_process_with_other_names_and_comments():
    code = "# A comment.\n" + CODE.replace("helper", "distance").replace("passed", "through")
    objective, network = defined(code, "moved.py")
    assert {"objective": resume_with(objective), "module": module_trace(network)} == record()
    program = "import json, tests.training.test_own as t; print(json.dumps(t.record()))"
    theirs = json.loads(subprocess.check_output([sys.executable, "-c", program]))
    assert all(theirs[part]["operations"] == record()[part]["operations"] for part in record())


@pytest.mark.slow
def test_after_an_upgrade_an_objective_is_known_by_its_values(capsys):
    earlier = {"operations": "other", "environment": "older"}
    objective, network = defined(CODE)
    assert resume_with(objective, **earlier) == record()["objective"]
    with pytest.raises(rv.UserError, match="has been edited"):
        resume_with(defined(CODE.replace("make(6.0)", "make(5.0)"))[0], **earlier)
    check_same_module(network, earlier)
    assert "not its code" in capsys.readouterr().err
    unrecorded = types.SimpleNamespace(user_code={})
    assert "objective" in UserCode(objective=objective).identify(tiny_model(), unrecorded)


class Unusual(nn.Module):
    how: str

    @nn.compact
    def __call__(self, images):
        x = images.reshape(len(images), -1)
        if self.how == "normed":
            x = nn.BatchNorm(use_running_average=True)(x)
        return x.astype(jnp.bfloat16) @ self.param("w", nn.initializers.zeros, (64, 10))


def test_sixteen_bits_are_noticed():
    found = (custom_network(module, 8, 1, 10) for module in (Unusual("plain"), Small()))
    assert list(map(computes_in_16_bits, found)) == [True, False]


def test_objects_that_differ_get_different_names_without_addresses():
    weights = (
        1.0,
        np.float32(2),
        jnp.float32(3),
        (1, 2),
        np.ones(2),
        np.zeros(2),
        nn.relu,
        nn.relu6,
    )
    names = [stable_name(functools.partial(averaged, weight=weight)) for weight in weights]
    assert len(set(names)) == len(weights)
    assert names[-2] == "averaged(weight=relu)"


def averaged(model, images, adversarial, targets):
    logits = model(adversarial)
    return optax.softmax_cross_entropy(logits, targets).mean(), logits


@pytest.mark.parametrize(
    ("changes", "arguments", "message"),
    [
        ({}, {"module": Small}, "an instance"),
        ({}, {"module": Small([10])}, "tuples"),
        ({}, {"module": Small(3)}, "has 10 classes"),
        ({}, {"module": nn.Dropout(0.5)}, "fails on images"),
        ({}, {"module": Small(), "variables": {"params": {}}}, "is missing"),
        ({}, {"module": Unusual("normed")}, "never be in training mode"),
        ({"awp__gamma": 0.01}, {"module": Unusual("plain")}, "named kernel"),
        ({}, {"variables": {}}, "Give module too"),
        ({"warmup__ard": True}, {"module": Small()}, "num_blocks"),
        ({"remat": True}, {"module": Small()}, "nn.remat"),
        ({"model__pretrained": "weights"}, {"module": Small()}, "as variables"),
        ({}, {"module": Small(), "objective": averaged}, "the loss of each example"),
        ({}, {"module": Small(), "objective": lambda model: 0}, "fails"),
        ({}, {"objective": "trades"}, "config.method"),
    ],
)
def test_a_mistake_is_explained_and_leaves_nothing(tmp_path, changes, arguments, message):
    with pytest.raises(rv.UserError, match=message):
        rv.train(config_for(**changes), tmp_path / "run", **arguments)
    assert not (tmp_path / "run").exists()
