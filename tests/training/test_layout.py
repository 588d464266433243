"""The accelerator's layout against the plain float32 one."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import robust_vit_jax as rv
from benchmarks.layouts import ALLOWED_RATIO, attack_errors, distance, errors, passes
from robust_vit_jax.experiment.build_step import build_step_settings, for_training
from robust_vit_jax.models.arithmetic import Arithmetic
from robust_vit_jax.models.fused_attention import FusedAttention
from robust_vit_jax.runtime.devices import make_mesh
from robust_vit_jax.training import step
from robust_vit_jax.training.step import initial_state, random_samples
from tests.support import (
    FAMILIES,
    random_batch,
    read_metrics,
    short_config,
    slow_except,
    tiny_model,
)

FAST = Arithmetic("bfloat16", "accelerator", FusedAttention("xla"))
KINDS = [*FAMILIES, "dinov2", "dm_wrn"]
VARIANTS = ["conv_stem", "legacy", "distilled", "both_poolings"]
# The objectives are the same for every family, apart from BatchNorm's two calls in training mode.
CASES = [(kind, "at") for kind in KINDS + VARIANTS] + [("resnet18", "trades"), ("vit", "mart")]


def computing(model, arithmetic):
    return model.replace(network=model.network.clone(arithmetic=arithmetic))


@pytest.mark.parametrize(("kind", "method"), slow_except([("vit", "at")], CASES))
def test_logits_and_gradients_are_float32s_but_for_rounding(kind, method):
    model = computing(tiny_model(kind), FAST)
    found = errors(method, model, *random_batch(8, model.input_shape))
    for name, (error, yardstick) in found.items():
        assert 0 < error < ALLOWED_RATIO * yardstick < 1, name


@pytest.mark.parametrize("kind", slow_except(["vit"], KINDS))
def test_an_attacks_gradient_in_float16_is_float32s_but_for_rounding(kind):
    model = tiny_model(kind)
    error, yardstick = attack_errors(model, *random_batch(8, model.input_shape))
    assert 0 < error < ALLOWED_RATIO * yardstick < 1


@pytest.mark.parametrize("kind", slow_except(["vit"], KINDS))
def test_without_rounding_every_array_is_the_same(kind):
    model = tiny_model(kind)
    batch = random_batch(8, model.input_shape)
    unrounded = computing(model, dataclasses.replace(FAST, precision="float32"))
    found, expected = (
        jax.jit(passes, static_argnums=0)("at", m, *batch) for m in (unrounded, model)
    )
    for name in expected:
        largest = np.abs(ravel_pytree(expected[name])[0]).max()
        check = functools.partial(np.testing.assert_allclose, atol=1e-4 * largest, err_msg=name)
        jax.tree.map(check, found[name], expected[name])


def test_after_the_warmup_the_step_has_no_branch_and_no_loop_but_the_attacks():
    config, mesh = short_config(layout="accelerator", precision="auto"), make_mesh(1)
    settings = build_step_settings(config, 5, mesh).replace(chunks=1, accumulation=1)
    state = initial_state(for_training(tiny_model(), config, mesh), settings)
    batch = np.zeros((16, 8, 8, 3), np.uint8), np.zeros(16, np.int32)

    def control_flow(settings):
        program = str(jax.make_jaxpr(step.train_step)(state, *batch, settings))
        return sorted(re.findall(r"= (cond|while|scan|sort)\[", program))

    assert control_flow(settings.after_warmup()) == ["scan"]
    assert "sort" in control_flow(settings)


def test_mixing_is_drawn_alike_in_both_layouts():
    cpu, accelerator = (
        build_step_settings(short_config(layout=layout, mix__prob=1), 5, make_mesh())
        for layout in ("cpu", "accelerator")
    )
    assert (cpu.mixing_lambdas, accelerator.mixing_lambdas.shape) == (None, (20,))

    @jax.jit
    def kept(settings):
        return jax.lax.map(
            lambda at: random_samples(settings, at, (2, 8, 8, 3), 3).kept, jnp.arange(20)
        )

    np.testing.assert_allclose(kept(accelerator), kept(cpu), atol=1e-6)


@pytest.mark.slow
def test_a_run_resumes_from_each_layout_in_the_other(finished, tmp_path):
    # The middle part spans the end of the warm-up, and so both of the accelerator's programs.
    for epochs, layout in ((1, "cpu"), (3, "accelerator"), (4, "cpu")):
        rv.train(short_config(epochs=epochs, layout=layout), tmp_path)
    lines, expected = (
        {line["step"]: line for line in read_metrics(run) if "loss" in line}
        for run in (tmp_path, finished)
    )
    for number, line in expected.items():
        assert lines[number]["warmup_p"] == line["warmup_p"]
        assert lines[number]["loss"] == pytest.approx(line["loss"], rel=1e-3)
    ours, theirs = (rv.load(run, checkpoint="last") for run in (tmp_path, finished))
    assert distance(ours.params, theirs.params) < 1e-3


def test_a_step_that_is_not_finite_changes_no_weight():
    config, mesh = short_config(layout="accelerator", method="natural"), make_mesh(1)
    settings = build_step_settings(config, 5, mesh)
    state = initial_state(for_training(tiny_model(), config, mesh), settings)
    x, labels = random_batch(16)
    update, draws = jax.jit(step.update), random_samples(settings, state.step, x.shape, 3)
    assert distance(update(state, x, labels, settings, draws)[0].model, state.model) > 0
    after, metrics = update(state, x * np.nan, labels, settings, draws)
    assert (distance(after.model, state.model), metrics["skipped_steps"]) == (0, 1)
