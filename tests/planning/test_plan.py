"""What XLA's compiler for GPUs makes of the step. `make gpu-compiler` installs it."""

import dataclasses
import re
from unittest import mock

import pytest

from robust_vit_jax.config.resolve import resolve
from robust_vit_jax.experiment.plan import abstract_model, plan_run, step_cost
from robust_vit_jax.main import main
from robust_vit_jax.planning import compiler
from robust_vit_jax.planning.gpus import GPUS
from tests.support import write_classes

QUICKSTART = "--config=configs/quickstart.py"
# ViT-B at 224×224, with three of its blocks and two steps of the attack.
VIT = {"model.name": "vit_base", "model.depth": 3, "model.patch_size": 16, "attack.steps": 2}
VIT |= {"data.image_size": 224, "batch_size": 128, "precision": "bfloat16"}


def on_h100(keys, devices=1, in_warmup=False):
    config, mesh = resolve(keys), compiler.compile_only_mesh(GPUS["h100"], devices)
    return step_cost(config, abstract_model(config), mesh, in_warmup=in_warmup)


@pytest.mark.slow
@pytest.mark.usefixtures("gpu_compiler")
def test_a_vits_step_moves_few_bytes_and_never_waits_for_the_host():
    step, warmup = (compiler.call_with_compiler(on_h100, VIT, 1, early) for early in (False, True))
    # JAX 0.10.2 makes 31.3 GB of it, in 621 kernels.
    assert 20e9 < step.traffic.bytes < 34e9
    assert step.traffic.kernels < 680
    assert (step.traffic.branches, step.traffic.unknown_loops) == (0, 0)
    assert warmup.traffic.bytes < 1.15 * step.traffic.bytes
    assert "__cudnn$fmhaSoftmaxBackward" in step.program
    # Two whole blocks and the last one's keys and values, in 2 × 2 passes and 3 for the weights.
    rows, width = 128 * 198, 768
    forward = 2 * rows * (2 * (12 * width**2 + 2 * 198 * width) + 3 * width**2)
    assert step.flops == pytest.approx(7 * forward, rel=0.05)


@pytest.mark.slow
@pytest.mark.usefixtures("gpu_compiler")
@pytest.mark.parametrize(
    "model",
    [
        {"model.name": "vit", "model.depth": 2},
        {"model.name": "swin_tiny", "model.stages": (2,), "model.window_size": 3},
    ],
)
def test_eight_devices_gather_nothing(model):
    keys = {"attack.steps": 1, "precision": "bfloat16", **model}
    program = compiler.call_with_compiler(on_h100, keys, 8, True).program
    assert "fmha" in program
    assert "all-reduce" in program
    assert "all-gather" not in program


def with_and_without_cudnn(keys):
    real = on_h100(keys, devices=2)
    with mock.patch("robust_vit_jax.planning.program.compiles_cudnn_attention", return_value=False):
        return real, on_h100(keys, devices=2)


@pytest.mark.slow
@pytest.mark.usefixtures("gpu_compiler")
@pytest.mark.parametrize(
    "model",
    [{"name": "vit_base", "depth": 2, "patch_size": 16}, {"name": "swin_tiny", "stages": (2,)}],
)
def test_the_stand_in_for_cudnn_has_its_counts(model):
    keys = {"model": model, "data.image_size": 224, "method": "natural", "precision": "bfloat16"}
    real, stand_in = compiler.call_with_compiler(with_and_without_cudnn, keys)
    assert "fmha" in real.program
    assert "fmha" not in stand_in.program
    assert stand_in.flops == real.flops
    assert stand_in.traffic.bytes == pytest.approx(real.traffic.bytes, rel=0.03)
    assert stand_in.memory == pytest.approx(real.memory, rel=0.05)


@pytest.mark.slow
@pytest.mark.usefixtures("gpu_compiler")
def test_a_vit_is_planned_with_fused_attention(tmp_path, capsys):
    """`make test-newest` runs this too."""
    flags = ["--mode=plan", "--target=h100", "--devices=2", "--config.model.depth=2"]
    assert main([QUICKSTART, f"--workdir={tmp_path}", *flags]) == 0
    assert "It fits." in capsys.readouterr().out
    texts = {file.stem: file.read_text() for file in (tmp_path / "plan").iterdir()}
    assert texts.keys() == {"train_step", "apgd_ce", "square"}
    for name in ("train_step", "apgd_ce"):
        assert re.search("fmhaSoftmaxBackward|stand_in_attention_backward", texts[name])


def programs_on_h100s(models):
    keys = {"attack.steps": 1, "precision": "bfloat16", "warmup.epochs": 0}
    return [on_h100(keys | model, devices=2).program for model in models]


@pytest.mark.slow
@pytest.mark.usefixtures("gpu_compiler")
def test_the_later_families_compile_to_cudnns_kernels_and_gather_nothing():
    dinov2 = {"name": "dinov2_small_reg", "depth": 2, "patch_size": 14, "enlarged_size": 56}
    convnext = {"name": "convnext_tiny", "width": 16, "stages": (1, 1, 1, 1)}
    wide = {"name": "dm_wrn_28_10", "width": 16, "stages": (1, 1)}
    models = [{"model": model} for model in (dinov2, convnext, wide)]
    programs = compiler.call_with_compiler(programs_on_h100s, models)
    for program, kernel in zip(programs, ("fmha", "conv", "conv"), strict=True):
        assert f"__cudnn${kernel}" in program
        assert "all-gather" not in program


@pytest.mark.slow
@pytest.mark.usefixtures("gpu_compiler")
def test_a_plan_that_does_not_fit_names_the_keys_to_try(tmp_path):
    keys = {"model.name": "vit", "model.depth": 1, "batch_size": 4096, "method": "natural"}
    keys |= {"eval.attacks": "pgd20"}
    small = dataclasses.replace(GPUS["l4"], memory=2**28)
    words = plan_run(resolve(keys), {"data.name": "cifar10"}, str(tmp_path), small, 1)
    assert re.findall(r"--config\.(\w+)", words) == ["accumulation", "remat"]
    training, evaluation = map(float, re.findall(r"([\d.]+) GiB on each device", words))
    assert training > 0.75 / 4 >= evaluation


@pytest.mark.slow
@pytest.mark.usefixtures("gpu_compiler")
def test_the_command_needs_no_data_or_weights_and_leaves_a_run_possible(tmp_path, capsys):
    absent = ["--config.data.name=imagenet2012", "--config.model.pretrained=missing.safetensors"]
    flags = ["--mode=plan", "--target=A100", "--devices=2", "--config.model.depth=1", *absent]
    assert main([QUICKSTART, f"--workdir={tmp_path}", *flags]) == 0
    words = capsys.readouterr().out
    assert all(part in words for part in ("2 × A100", "It fits.", "from FLOPs", "from bytes"))
    assert [path.name for path in tmp_path.iterdir()] == ["plan"]


@pytest.mark.slow
@pytest.mark.usefixtures("gpu_compiler")
def test_the_recipe_for_photos_is_planned_even_without_labels(tmp_path, capsys):
    write_classes(tmp_path, {"loose": 50})
    flags = ["--mode=plan", "--target=l4", "--config.model.depth=1", "--config.method=fare"]
    flags += [f"--workdir={tmp_path / 'run'}", f"--config.data.dir={tmp_path / 'loose'}"]
    assert main(["--config=configs/photos.py:cpu", *flags]) == 0
    assert "It fits." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--mode=plan", "Give --target, one of: h100, a100"),
        ("--mode=plan --target=h10", "Did you mean 'h100'"),
        ("--mode=plan --target=l4 --devices=0", "Give 1 or more"),
        ("--mode=plan --target=l4 --devices=3", "does not divide over 3 devices"),
        ("--mode=plan --target=l4 --config.objective=mine", "trains with the objective mine"),
        ("--devices=2", "are for --mode=plan"),
        ("--mode=plan --target=l4", "-m pip install --no-deps --target"),
    ],
)
def test_a_mistake_or_a_missing_compiler_is_explained(
    flags, message, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(compiler, "has_compiler", lambda: False)
    assert main([QUICKSTART, f"--workdir={tmp_path}/run", *flags.split()]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
