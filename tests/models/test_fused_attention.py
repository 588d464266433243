"""The call that a GPU gives to cuDNN, here with XLA's attention behind it, and its guard."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from robust_vit_jax.experiment.build_step import with_verified_attention
from robust_vit_jax.models.arithmetic import Arithmetic
from robust_vit_jax.models.attention_guard import fused_attention_problem
from robust_vit_jax.models.fused_attention import FusedAttention
from robust_vit_jax.runtime.devices import make_mesh
from tests.support import short_config, tiny_model

XLA = FusedAttention("xla")


def with_attention(kind, attend):
    model, arithmetic = tiny_model(kind), Arithmetic("bfloat16", "accelerator", attend)
    return model.replace(network=model.network.clone(arithmetic=arithmetic))


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("biased", [False, True])
def test_padding_and_masks_leave_what_pytorch_gives_without_them(biased, devices):
    torch = pytest.importorskip("torch")
    random = np.random.default_rng(0)
    q, k, v, cotangent = random.standard_normal((4, 2, 6, 3, 8), np.float32)
    k[:, 5], v[:, 5], cotangent[:, 5] = 10 * q[:, 0], 1000, 0
    bias = random.standard_normal((3, 5, 5), np.float32) - 100 * np.eye(5, k=1, dtype=np.float32)
    inputs, attend = (
        (q, k, v, bias)[: 3 + biased],
        FusedAttention("xla", make_mesh(devices).abstract_mesh),
    )

    @jax.jit
    def ours(*inputs):
        def call(q, k, v, bias=None):
            return attend(q, k, v, bias, scale=0.3, length=5)

        output, pull_back = jax.vjp(call, *inputs)
        return output, pull_back(cotangent)

    everywhere = jax.NamedSharding(make_mesh(devices), jax.P())
    output, gradients = ours(*jax.device_put(inputs, everywhere))
    leaves = [torch.tensor(x, requires_grad=True) for x in inputs]
    real = [x[:, :5].transpose(1, 2) for x in leaves[:3]]
    expected = torch.nn.functional.scaled_dot_product_attention(*real, *leaves[3:], scale=0.3)
    expected.backward(torch.tensor(cotangent[:, :5]).transpose(1, 2))
    np.testing.assert_allclose(output[:, :5], expected.transpose(1, 2).detach(), atol=1e-5)
    assert np.isfinite(output).all()
    for found, leaf in zip(gradients, leaves, strict=True):
        np.testing.assert_allclose(found, leaf.grad, atol=1e-5)


def test_what_a_kernel_leaves_in_the_paddings_gradient_is_discarded(monkeypatch):
    @jax.custom_vjp
    def careless(x):
        return x

    careless.defvjp(lambda x: (x, None), lambda _, g: (g.at[:, -1].set(jnp.nan),))
    real = jax.nn.dot_product_attention
    monkeypatch.setattr(
        jax.nn,
        "dot_product_attention",
        lambda q, k, v, *rest, **keys: real(q, careless(k), careless(v), *rest, **keys),
    )
    gradient = jax.jit(jax.grad(lambda x: XLA(x, x, x, None, scale=1.0, length=5).sum()))
    assert np.isfinite(gradient(jnp.ones((1, 6, 1, 8)))).all()


def attends_to_padding(q, k, v, bias, *, scale, length):
    return XLA(q, k, v, bias, scale=scale, length=k.shape[1])


def ignores_the_bias(q, k, v, bias, **keys):
    return XLA(q, k, v, 0 * bias, **keys)


def loses_the_bias_gradient(q, k, v, bias, **keys):
    return XLA(q, k, v, jax.lax.stop_gradient(bias), **keys)


def fails_with_a_constant_bias(q, k, v, bias, **keys):
    @jax.custom_vjp
    def faulty(k, bias):
        return k

    def forward(k, bias):
        return k.value, None if bias.perturbed else ()

    def backward(wanted, cotangent):
        return cotangent * (1 if wanted is None else 2), None

    faulty.defvjp(forward, backward, symbolic_zeros=True)
    return XLA(q, faulty(k, bias), v, bias, **keys)


def gives_nan_to_k(q, k, v, bias, **keys):
    return XLA(q, k + jnp.sqrt(0 * k), v, bias, **keys)


def overflows(q, k, v, bias, *, scale, length):
    """cuDNN's fault: a tile's unused keys have the score 0, and their weight multiplies zeros."""

    @jax.custom_vjp
    def faulty(q, k):
        return q

    def backward(saved, cotangent):
        scores = scale * jnp.einsum("bqhd,bkhd->bqhk", *saved).astype(jnp.float32)
        weight = jnp.exp(-jax.nn.logsumexp(scores, axis=-1, keepdims=True))
        return cotangent + (weight * 0).astype(cotangent.dtype), None

    faulty.defvjp(lambda q, k: (q, (q, k)), backward)
    return XLA(faulty(q, k), k, v, bias, scale=scale, length=length)


def test_a_window_of_64_tokens_is_padded_past_the_length_at_which_cudnn_fails():
    calls = set()

    def spy(q, k, v, bias, *, scale, length):
        calls.add((length, k.shape[1]))
        return XLA(q, k, v, bias, scale=scale, length=length)

    network = tiny_model("swin").network.clone(image_size=32, window_size=8)
    images = np.random.default_rng(0).random((2, *[network.image_size] * 2, network.channels))
    weights = network.init(jax.random.key(0), images)
    fused = network.clone(arithmetic=Arithmetic(fused_attention=spy))
    np.testing.assert_allclose(
        jax.jit(fused.apply)(weights, images), jax.jit(network.apply)(weights, images), atol=1e-5
    )
    assert {keys for length, keys in calls if length == 64} == {66}


@pytest.mark.parametrize("kind", ["vit", "swin_padded"])
def test_the_guard_passes_a_right_attention(kind):
    assert fused_attention_problem(tiny_model(kind).network, XLA, 3) is None


@pytest.mark.parametrize(
    ("kind", "attend", "fault"),
    [
        ("vit", attends_to_padding, "its output is off by"),
        ("vit", gives_nan_to_k, "its gradient of k is not finite"),
        ("vit", overflows, "not finite at very low scores"),
        ("swin", ignores_the_bias, "its output is off by"),
        ("swin", loses_the_bias_gradient, "its gradient of the bias is off by 100%"),
        ("swin", fails_with_a_constant_bias, "its gradient of k is off by 100%"),
    ],
)
def test_the_guard_finds_a_wrong_attention(kind, attend, fault):
    assert fault in fused_attention_problem(tiny_model(kind).network, attend, 3)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs a device without cuDNN")
def test_an_attention_that_fails_gives_way_to_the_plain_one_with_a_warning(monkeypatch):
    warnings = []
    monkeypatch.setattr(
        "robust_vit_jax.runtime.console.log.warning", lambda *words: warnings.append(words)
    )
    kept = with_verified_attention(with_attention("vit", XLA), short_config(), make_mesh())
    assert (kept.network.arithmetic.fused_attention, warnings) == (XLA, [])
    plain = with_verified_attention(
        with_attention("vit", FusedAttention("cudnn")), short_config(), make_mesh()
    )
    assert plain.network.arithmetic == Arithmetic("bfloat16", "accelerator")
    ((_, cause),) = warnings
    assert cause.startswith("it fails for inputs of (8, 18, 2, 8)")
