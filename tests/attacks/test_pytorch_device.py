"""Where the attacks on a PyTorch module run, and what they leave to PyTorch."""

import os
from types import SimpleNamespace

import jax
import pytest

import robust_vit_jax as rv
from robust_vit_jax.attacks import pool
from robust_vit_jax.attacks.pytorch import TorchModel
from robust_vit_jax.main import main
from robust_vit_jax.runtime import accelerator
from tests.attacks.test_pytorch import IMAGES, LABELS, ROBUST, Linear
from tests.oracles import torch

PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"


@pytest.fixture
def on_gpu_1(monkeypatch):
    """A module that says that it is on the second GPU, for a JAX that may look for GPUs."""
    monkeypatch.setattr(TorchModel, "gpu", 1)
    monkeypatch.setattr(TorchModel, "has_tensor_cores", True)
    config = SimpleNamespace(values={"jax_platforms": None})
    fake = SimpleNamespace(config=config, local_devices=jax.local_devices)
    fake.default_backend = jax.default_backend
    monkeypatch.setattr(accelerator, "jax", fake)
    return fake


def test_jax_takes_the_gpu_that_the_module_is_on(on_gpu_1):
    gpus = [SimpleNamespace(platform="gpu", local_hardware_id=index) for index in (0, 1, 2)]
    on_gpu_1.local_devices = lambda backend=None: jax.local_devices() if backend else gpus
    assert accelerator.device_beside(1) is gpus[1]
    assert accelerator.device_beside(None).platform == "cpu"
    on_gpu_1.config.values["jax_platforms"] = "cuda"  # JAX then has no CPU.
    assert accelerator.device_beside(None) is gpus[0]


def test_a_jax_without_the_modules_gpu_is_refused_unless_the_cpu_is_asked_for(on_gpu_1):
    model, settings = rv.from_torch(Linear()), {"eps": 0.01, "attacks": "apgd_t"}
    with pytest.raises(rv.UserError, match=r"GPU 1, which JAX does not have.*jax\[cuda13\]"):
        rv.evaluate(model, IMAGES, LABELS, **settings)
    assert model.module.backward_passes == 0
    on_gpu_1.config.values["jax_platforms"] = "cpu"
    report = rv.evaluate(model, IMAGES, LABELS, **settings)
    assert (report["precision"], report["accuracy"]["apgd_t"]) == ("float16", 100 * ROBUST.mean())


@pytest.mark.usefixtures("on_gpu_1")
def test_between_two_passes_the_images_stay_in_the_buffers_of_the_modules_device(monkeypatch):
    """The second CPU device stands for the GPU."""
    device, programs, texts = jax.local_devices()[1], pool._programs, []
    monkeypatch.setattr("robust_vit_jax.attacks.capacity.device_beside", {1: device}.get)

    def watched(mesh):
        def advance(attack, context, *others):
            assert context.jobs.images.devices() == {device}
            if not texts:
                texts.append(programs(mesh).advance.lower(attack, context, *others).as_text())
            with jax.transfer_guard_device_to_device("disallow"):
                return programs(mesh).advance(attack, context, *others)

        return programs(mesh)._replace(advance=advance)

    monkeypatch.setattr(pool, "_programs", watched)
    for name in ("numpy", "cpu", "__array__"):
        monkeypatch.setattr(torch.Tensor, name, lambda *_: pytest.fail("A tensor left its device."))
    report = rv.evaluate(rv.from_torch(Linear()), IMAGES, LABELS, eps=0.01, attacks="apgd_t")
    assert report["accuracy"]["apgd_t"] == 100 * ROBUST.mean()
    # One loop holds both passes, and neither is a callback that copies its arrays to the host.
    assert texts[0].count("xla_buffer_python_cpu_callback") == 2
    assert "xla_ffi_python_cpu_callback" not in texts[0]


@pytest.mark.parametrize(
    ("cuda", "before", "after"),
    [(True, None, "false"), (True, "true", "true"), (False, None, None)],
)
def test_jax_is_told_to_leave_the_memory_to_pytorch(monkeypatch, cuda, before, after):
    monkeypatch.setattr(os, "environ", {PREALLOCATE: before} if before else {})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    rv.from_torch(Linear())
    assert os.environ.get(PREALLOCATE) == after


@pytest.mark.parametrize(
    ("module", "words", "expected"),
    [
        ("audit", "audit timm/efficientnet_b0 images", "false"),
        (
            "modes",
            "--config=configs/evaluate.py --mode=eval --config.model.pretrained=m.py:f",
            "false",
        ),
        ("modes", "--config=configs/quickstart.py --mode=eval", None),
    ],
)
def test_the_commands_say_so_before_jax_starts(monkeypatch, tmp_path, module, words, expected):
    seen = []

    def start_jax(*_):
        seen.append(os.environ.get(PREALLOCATE))
        raise rv.UserError("That will do.")

    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if k != PREALLOCATE})
    monkeypatch.setattr(f"robust_vit_jax.cli.{module}.start_jax", start_jax)
    (tmp_path / "images").mkdir()
    folder = [f"--config.data.dir={tmp_path}"] if "evaluate.py" in words else []
    arguments = words.replace("images", str(tmp_path / "images")).split()
    assert main([*arguments, *folder, f"--workdir={tmp_path / 'run'}"]) == 2
    assert seen == [expected]
