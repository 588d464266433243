"""Each fast path against the plain way to the same numbers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.interpreters.partial_eval import dce_jaxpr

from robust_vit_jax.models import vit
from robust_vit_jax.models.arithmetic import Arithmetic
from robust_vit_jax.models.convolution import convolve, convolve_depthwise
from tests.support import random_batch, relative_error, tiny_model


@pytest.mark.parametrize(("size", "stride"), [(1, 2), (3, 1), (3, 2)])
def test_a_convolution_by_matmul_is_xlas(size, stride):
    random = np.random.default_rng(0)
    x, kernel = (random.standard_normal(s, np.float32) for s in ((2, 7, 6, 5), (size, size, 5, 4)))

    def plain(x, kernel):
        padding, layout = [(size // 2,) * 2] * 2, ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(x, kernel, (stride,) * 2, padding, None, None, layout)

    def with_gradients(function):
        y, backward = jax.vjp(function, x, kernel)
        return y, *backward(jnp.cos(y))

    ours = jax.jit(lambda: with_gradients(lambda x, k: convolve(x, k, stride, Arithmetic())))
    assert " convolution(" not in ours.lower().compile().as_text()
    for actual, expected in zip(ours(), with_gradients(plain), strict=True):
        assert relative_error(actual, expected) < 1e-5


def test_a_depthwise_convolution_by_shifts_is_xlas():
    random = np.random.default_rng(0)
    x, kernel = (random.standard_normal(s, np.float32) for s in ((2, 6, 6, 5), (7, 7, 1, 5)))

    def plain(x, kernel):
        layout = ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, layout, 5)

    def with_gradients(function):
        y, backward = jax.vjp(function, x, kernel)
        return y, *backward(jnp.cos(y))

    ours = jax.jit(lambda: with_gradients(lambda x, k: convolve_depthwise(x, k, Arithmetic())))
    for actual, expected in zip(ours(), with_gradients(plain), strict=True):
        assert relative_error(actual, expected) < 1e-5


def test_a_dropped_gradient_is_one_that_was_stopped_and_is_not_computed(monkeypatch):
    model, (images, _), skip = tiny_model(), random_batch(), jnp.array([True, False, True])

    def derivatives(network):
        def logits(params, x):
            return network.apply({"params": params}, x, skip)

        return jax.grad(lambda *at: jnp.sin(logits(*at)).sum(), (0, 1))(model.params, images)

    found = [jax.jit(derivatives, static_argnums=0)(model.network.clone(remat=r)) for r in (0, 1)]
    backward = jax.make_jaxpr(jax.grad(lambda x: model(x, skip).sum()))(images)
    backward, _ = dce_jaxpr(backward.jaxpr, [True])  # As jit does.
    # A product for each of the four projections, and two for each of attention's own.
    products = [[str(branch).count("dot_general") for branch in c] for c in _branches(backward)]
    assert list(filter(any, products)) == [[8, 0]] * 2  # The stacked blocks, and the last.

    def stopped(layer, drop, *inputs):
        value = layer(*inputs)
        return jnp.where(drop, jax.lax.stop_gradient(value), value)

    monkeypatch.setattr(vit, "call_with_ard", stopped)
    expected = jax.jit(lambda: derivatives(model.network))()
    for ours in found:
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), ours, expected)


def _branches(jaxpr):
    for equation in jaxpr.eqns:
        if equation.primitive.name == "cond":
            yield equation.params["branches"]
        elif hasattr(equation.params.get("jaxpr"), "jaxpr"):
            yield from _branches(equation.params["jaxpr"].jaxpr)


def test_one_traced_model_is_differentiated_in_its_images_and_its_weights_by_turns():
    model, (images, _), skip = tiny_model(), random_batch(3), jnp.array([True, False, True])

    def total(model, x):
        return model(x, skip).sum()

    # JAX keeps one trace of the model for all three.
    for function, wanted in ((total, 1), (total, 0), (jax.checkpoint(total), 1)):
        found = jax.eval_shape(jax.grad(function, wanted), model, images)
        assert found == jax.eval_shape(lambda x: x, (model, images)[wanted])
