"""The models of Flax NNX and Equinox."""

import equinox as eqx
import jax.numpy as jnp
import pytest

import robust_vit_jax as rv
from tests.toys import KEY, distances, linear_problem

MODEL, IMAGES, LABELS = linear_problem(count=40)
WEIGHTS = MODEL.args[0]
ROBUST = distances(MODEL, IMAGES, LABELS, "linf") > 0.01


def training_in_nnx():
    # Flax 0.12.12 cannot import NNX beside JAX 0.12.2. This package uses only Linen.
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class InNnx(nnx.Module):
        def __init__(self):
            rngs = nnx.Rngs(0)
            self.weights = nnx.Param(jnp.asarray(WEIGHTS))
            self.norm, self.dropout = nnx.BatchNorm(10, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

        def __call__(self, x):
            return self.dropout(self.norm((x.reshape(len(x), -1) - 0.5) @ self.weights[...]))

    return InNnx()


def in_equinox():
    linear = eqx.nn.Linear(48, 10, use_bias=False, key=KEY)
    linear = eqx.tree_at(lambda layer: layer.weight, linear, WEIGHTS.T)
    layers = eqx.nn.Lambda(lambda x: x.ravel() - 0.5), linear, eqx.nn.Dropout(0.5)
    return eqx.filter_vmap(eqx.nn.inference_mode(eqx.nn.Sequential(layers)))


@pytest.mark.parametrize("make", [training_in_nnx, in_equinox])
def test_nnx_and_equinox_models_have_the_closed_form(make):
    report = rv.evaluate(make(), IMAGES, LABELS, eps=0.01, attacks="apgd_t")
    assert (report["accuracy"]["apgd_t"], report["flags"]) == (100 * ROBUST.sum() / 40, [])


def test_an_nnx_model_stays_in_training_mode_and_is_named_if_a_function_hides_it():
    model = training_in_nnx()
    rv.evaluate(model, IMAGES, LABELS, eps=0.01, attacks="")
    assert (model.dropout.deterministic, model.norm.use_running_average) == (False, False)
    assert not model.norm.mean[...].any()
    with pytest.raises(rv.UserError, match=r"eval\(\)"):
        rv.evaluate(lambda x: model(x), IMAGES, LABELS, eps=0.01)
