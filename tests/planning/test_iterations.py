"""What XLA's compiler for GPUs makes of the attacks. `make gpu-compiler` installs it."""

import re

import jax
import numpy as np
import pytest

from robust_vit_jax.attacks import pool
from robust_vit_jax.attacks.compiled import fresh_slots
from robust_vit_jax.attacks.goal import Jobs
from robust_vit_jax.attacks.precision import chosen_precision, in_precision
from robust_vit_jax.attacks.protocol import Context, Victim
from robust_vit_jax.attacks.stages import COMPONENTS, ensemble
from robust_vit_jax.config.resolve import resolve
from robust_vit_jax.evaluation.attack_names import stages_of
from robust_vit_jax.experiment.plan import abstract_model, step_cost
from robust_vit_jax.models.classifier import with_rounded_kernels
from robust_vit_jax.models.tuning import for_attacks
from robust_vit_jax.planning import compiler
from robust_vit_jax.planning.gpus import GPUS
from robust_vit_jax.planning.iterations import Iterations
from robust_vit_jax.runtime.devices import batch_sharding, replicated
from robust_vit_jax.threat import Threat

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("gpu_compiler")]
APGD, SQUARE = COMPONENTS["apgd_ce"], COMPONENTS["square"]


def iterations(keys, stages, target="h100", precision="auto", size=8):
    mesh = compiler.compile_only_mesh(GPUS[target], 1)
    precision = chosen_precision(precision, None, mesh)
    compiled = Iterations(abstract_model(resolve(keys)), mesh, size, precision)
    return [compiled.cost(stage, Threat("linf", 0.1)) for stage in stages]


def test_an_iteration_on_vit_b_moves_few_bytes():
    keys = {"model.name": "vit_base", "model.patch_size": 16, "data.image_size": 224}
    apgd, square = compiler.call_with_compiler(iterations, keys, [APGD, SQUARE], "h100", "auto", 64)
    # JAX 0.10.2 makes 20.7 and 8.5 GB of them. In float32, Square moves 26.
    assert 15e9 < apgd.traffic.bytes < 22e9
    assert 6e9 < square.traffic.bytes < 9.5e9


@pytest.mark.parametrize("target", ["t4", "l4", "a100", "h100"])
def test_every_stage_compiles_for_each_cards_tensor_cores(target):
    keys = {"model.name": "vit", "model.depth": 2, "model.stem": "conv", "model.patch_size": 4}
    names = ("pgd20", "fab", "autoattack", "radius")
    stages = [stage for name in names for stage in stages_of(name, "linf", 0.01, False)]
    costs = compiler.call_with_compiler(iterations, keys, stages, target)
    assert len({type(stage.attack) for stage in stages}) == 7
    for stage, cost in zip(stages, costs, strict=True):
        assert cost.flops_in["float32" if stage.searches else "float16"] > 0.99 * cost.flops
        assert ("fmha" in cost.program) == (target != "t4" and not stage.searches)


def test_a_t4_takes_even_the_precisions_that_it_lacks():
    keys = {"model.name": "vit", "model.depth": 2, "model.stem": "conv", "model.patch_size": 4}
    costs = compiler.call_with_compiler(iterations, keys, [APGD, SQUARE], "t4", "bfloat16")
    for cost in costs:
        assert cost.seconds(GPUS["t4"])[0] == pytest.approx(cost.flops / 8.1e12)


@pytest.mark.parametrize(
    ("precision", "rates"), [("bfloat16", (989e12, 495e12)), ("float32", (67e12, 67e12))]
)
def test_each_stage_is_priced_at_the_rate_of_its_own_products(precision, rates):
    keys = {"model.name": "resnet18", "data.image_size": 224}
    apgd, square = compiler.call_with_compiler(iterations, keys, [APGD, SQUARE], "h100", precision)
    forward = 8 * 2 * 1.81e9  # torchvision states 1.81 G multiply-adds for an image.
    assert apgd.seconds(GPUS["h100"])[0] == pytest.approx(2 * forward / rates[0], rel=0.03)
    assert square.seconds(GPUS["h100"])[0] == pytest.approx(forward / rates[1], rel=0.03)


def swins_programs():
    keys = {"model.name": "swin_tiny", "model.stages": (2,), "data.image_size": 224}
    config = resolve(keys | {"attack.steps": 1, "precision": "bfloat16"})
    mesh = compiler.compile_only_mesh(GPUS["h100"], 2)
    return iterations(keys, [APGD])[0], step_cost(config, abstract_model(config), mesh)


def test_cudnn_computes_the_gradient_of_swins_bias_only_for_the_weights():
    def gradients(cost):
        calls = re.findall(r"= \((.*?)\) custom-call.*fmhaScaleBiasSoftmaxBackward", cost.program)
        return sorted(results.count("f16[") for results in calls)

    attack, training = map(gradients, compiler.call_with_compiler(swins_programs))
    assert (attack, training) == ([3, 3], [3, 3, 4, 4])


def rounded_attack_on_h100s():
    mesh = compiler.compile_only_mesh(GPUS["h100"], 2)
    model = abstract_model(resolve({"model.name": "vit", "model.depth": 2}))
    model = model.replace(network=for_attacks(model.network, mesh, "float16"))
    victim = in_precision(Victim(model), jax.eval_shape(with_rounded_kernels, model), "float16")
    numbers, flags = np.zeros(8, np.int32), np.zeros(8, bool)
    jobs = Jobs(np.zeros((8, *model.input_shape), np.float32), *[numbers] * 4, np.float32(numbers))
    key, attack = jax.eval_shape(jax.random.key, 0), ensemble("adaptive", "linf")[0].attack
    context = Context(victim, Threat("linf", 0.1), jobs, key)
    slots = jax.eval_shape(fresh_slots, attack, context)

    def on_the_devices(x):
        x = jax.eval_shape(lambda x: x, x)
        sharding = batch_sharding if x.shape[:1] == (8,) else replicated
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding(mesh))

    arguments = jax.tree.map(on_the_devices, (attack, context, slots, flags, True, 20, key))
    return pool._programs(mesh).advance.lower(*arguments).compile().as_text()


def test_an_attack_in_float16_uses_tensor_cores_and_fused_attention():
    program = compiler.call_with_compiler(rounded_attack_on_h100s)
    products = re.findall(r"= \(?(\w+)\[.*custom_call_target=\"__cublas", program)
    assert products.count("f16") > 20 > 4 >= products.count("f32")  # The head is in float32.
    assert "__cudnn$fmhaSoftmaxBackward" in program
    assert "all-gather" not in program
