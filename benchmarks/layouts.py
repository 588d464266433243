"""Compares the accelerator's layout with the plain float32 one, for `accelerator.py` and tests."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import robust_vit_jax as rv
from robust_vit_jax.attacks.losses import cross_entropy
from robust_vit_jax.attacks.precision import rounded_victim
from robust_vit_jax.attacks.protocol import Victim
from robust_vit_jax.config.resolve import resolve
from robust_vit_jax.experiment.build_step import for_training, with_verified_attention
from robust_vit_jax.models.classifier import with_rounded_kernels
from robust_vit_jax.runtime.devices import compiler_options, make_mesh
from robust_vit_jax.training.objectives import OBJECTIVES, attack_gradient, training_gradient

# A layer rounds its activations a few times, where the yardstick rounds its weights once.
ALLOWED_RATIO = 4


def passes(method: str, model: rv.Classifier, x: jax.Array, labels: jax.Array) -> dict[str, Any]:
    """What a training step asks of its model. ARD drops every third block."""
    objective, y = OBJECTIVES[method], jax.nn.one_hot(labels, model.num_classes)
    skip = jnp.arange(model.num_blocks) % 3 == 1 if model.num_blocks else None
    attacked, x_adv = with_rounded_kernels(model), 0.7 * x + 0.3 * x[::-1]
    target = objective.attack_target(attacked, x, y)
    batch = x, x_adv, y, jnp.arange(len(x))
    _, measured = training_gradient(
        objective, 6.0, model, jax.random.key(0), model.batch_stats, *batch
    )
    return {
        "logits": attacked(x),
        "input gradient": attack_gradient(OBJECTIVES["at"], attacked, skip, x_adv, target)[1],
        "weight gradient": measured.gradient,
    }


def distance(found: Any, expected: Any) -> float:
    """Between two trees, as a share of the second's length."""
    found, expected = (
        np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])
        for tree in (found, expected)
    )
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def errors(method: str, fast: rv.Classifier, *batch: np.ndarray) -> dict[str, tuple[float, float]]:
    """Of each pass: the model's error, and the yardstick, float32's with its weights rounded."""
    options = compiler_options(make_mesh(1))
    run = jax.jit(functools.partial(passes, method), compiler_options=options)
    plain = fast.with_precision("float32")
    rounded = jax.tree.map(lambda w: np.asarray(w).astype(jnp.bfloat16).astype(np.float32), plain)
    expected, *others = (run(model, *batch) for model in (plain, fast, rounded))
    return {
        name: (distance(others[0][name], expected[name]), distance(others[1][name], expected[name]))
        for name in expected
    }


def attack_errors(model: rv.Classifier, x: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """As `errors`, for the input gradient in float16, which evaluations take on a GPU."""
    mesh, exact = make_mesh(1), Victim(model)

    @functools.partial(jax.jit, compiler_options=compiler_options(mesh))
    def gradient(victim: Victim) -> jax.Array:
        return jax.grad(lambda x: cross_entropy(victim(x, jax.random.key(0)), labels).sum())(x)

    rounded = jax.tree.map(lambda w: np.asarray(w).astype(np.float16).astype(np.float32), exact)
    fast, expected = rounded_victim(model, exact, "float16", mesh, x.shape), gradient(exact)
    return distance(gradient(fast), expected), distance(gradient(rounded), expected)


def check(name: str, sizes: dict[str, Any]) -> tuple[list[str], bool]:
    """The cells of that model's row, and whether its fast path is in use and right."""
    config, mesh = resolve({"layout": "accelerator", "batch_size": 8}), make_mesh(1)
    model, random = rv.create_model(name, num_classes=10, **sizes), np.random.default_rng(0)
    # Away from the zeros of a new model, behind which a fault could hide.
    params = jax.tree.map(
        lambda w: w + random.normal(0, 0.02, w.shape), jax.device_get(model.params)
    )
    model = model.replace(params=jax.device_put(params))
    wanted = for_training(model, config, mesh)
    fast = with_verified_attention(wanted, config, mesh)
    images = random.random((config.batch_size, *model.input_shape), np.float32)
    found = errors("at", fast, images, np.arange(config.batch_size))
    found["attack in float16"] = attack_errors(model, images, np.arange(config.batch_size))
    arithmetic, kept = fast.network.arithmetic, fast.network == wanted.network
    attention = getattr(arithmetic.fused_attention, "implementation", "none")
    right = all(error < ALLOWED_RATIO * yardstick for error, yardstick in found.values())
    pairs = ["{:.2%} / {:.2%}".format(*found[name]) for name in sorted(found)]
    return [
        arithmetic.precision,
        attention if kept else "refused by its guard",
        *pairs,
    ], right and kept
