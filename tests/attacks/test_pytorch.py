"""`rv.from_torch`."""

import collections
import gc
import os
import subprocess
import sys
import weakref

import jax
import numpy as np
import pytest

import robust_vit_jax as rv
from tests.oracles import torch
from tests.support import documented_code
from tests.toys import KEY, distances, linear_problem, survivors

nn = torch.nn
MODEL, IMAGES, LABELS = linear_problem(count=40)
WEIGHTS = MODEL.args[0]
ROBUST = distances(MODEL, IMAGES, LABELS, "linf") > 0.01


class Linear(nn.Module):
    """The toy model for NCHW images. It counts its passes, and notes the types that it made."""

    def __init__(self):
        super().__init__()
        by_channel = WEIGHTS.reshape(4, 4, 3, 10).transpose(2, 0, 1, 3).reshape(48, 10)
        self.weights = nn.Parameter(torch.tensor(by_channel))
        self.forward_passes, self.backward_passes, self.types = 0, 0, collections.Counter()

    def forward(self, x):
        x -= 0.5  # Real modules change their input in place, and view it.
        logits = x.view(len(x), -1) @ self.weights
        self.forward_passes += len(x)
        self.types[logits.dtype, False] += len(x)
        if logits.requires_grad:  # A hook on the tensor would be tried as a custom gradient.
            logits.grad_fn.register_prehook(lambda cotangents: self.count_backward(*cotangents))
        return {"logits": logits}

    def count_backward(self, cotangent):
        self.backward_passes += len(cotangent)
        self.types[cotangent.dtype, True] += len(cotangent)


def convolutional():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten(), nn.Linear(16, 10)
    return nn.Sequential(*layers)


def test_logits_and_gradients_are_pytorchs_even_if_it_is_called_twice():
    module = convolutional().eval()
    x = torch.tensor(IMAGES).permute(0, 3, 1, 2).requires_grad_()
    (expected,) = torch.autograd.grad((module(x) * module(1 - x)).sum(), x)
    model = rv.from_torch(module)
    np.testing.assert_allclose(model(IMAGES), module(x).detach(), atol=1e-6)
    with torch.inference_mode():
        found = jax.jit(jax.grad(lambda x: (model(x) * model(1 - x)).sum()))(IMAGES)
    np.testing.assert_allclose(found, expected.permute(0, 2, 3, 1), atol=1e-6)
    assert all(parameter.grad is None for parameter in module.parameters())


@pytest.mark.slow
def test_every_attack_finds_the_closed_form_and_the_report_counts_the_modules_passes():
    module = Linear().eval()
    model, settings = rv.from_torch(module), {"eps": 0.01, "batch_size": 16}
    found = rv.attacks.fab(model, torch.tensor(IMAGES), LABELS, key=KEY, steps=3, **settings)
    np.testing.assert_array_equal(survivors(MODEL, found, IMAGES, LABELS, 0.01), ROBUST)

    def count(attacks):
        module.forward_passes = module.backward_passes = 0
        report = rv.evaluate(model, IMAGES, LABELS, attacks=attacks, **settings)
        return report, np.array([module.forward_passes, module.backward_passes])

    (short, checks), (report, passes) = count("pgd1"), count("autoattack")
    assert report["accuracy"]["autoattack"] == pytest.approx(100 * ROBUST.mean())
    assert report["warnings"] == []
    checks -= list(short["passes"]["pgd1"].values())
    # A second forward pass for each gradient, or any pass for a free slot, would show here.
    assert (passes - checks).tolist() == list(report["passes"]["autoattack"].values())


def test_pgd_is_the_same_as_in_jax_also_inside_a_function_and_jit():
    model, settings = rv.from_torch(Linear().eval()), {"key": KEY, "eps": 0.01}
    expected = rv.attacks.pgd(MODEL, IMAGES, LABELS, **settings)
    found = jax.jit(lambda x: rv.attacks.pgd(lambda x: model(x), x, LABELS, **settings))(IMAGES)
    np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_16_bit_passes_run_under_autocast_and_verdicts_do_not(name):
    module = Linear().eval()
    settings = {"eps": 0.01, "attacks": "apgd_t", "precision": name}
    report = rv.evaluate(rv.from_torch(module), IMAGES, LABELS, **settings)
    assert report["accuracy"]["apgd_t"] == pytest.approx(100 * ROBUST.mean())
    assert {(getattr(torch, name), True), (torch.float32, False)} <= module.types.keys()
    # Only the few runs that are repeated take their gradients in float32.
    assert module.types[getattr(torch, name), True] > 0.9 * module.backward_passes


class Doubling(torch.autograd.Function):
    forward = staticmethod(lambda _, x: 2 * x)
    backward = staticmethod(lambda _, cotangent: cotangent.mul_(2))


def test_a_backward_pass_that_works_in_place_leaves_the_callers_array_alone():
    module, ones = Linear(), jax.numpy.ones((len(IMAGES), 10))
    model = rv.from_torch(lambda x: Doubling.apply(module(x)["logits"]))
    (gradient,) = jax.vjp(model, IMAGES)[1](ones)
    np.testing.assert_allclose(gradient[0].ravel(), 2 * WEIGHTS.sum(axis=1), atol=1e-5)
    assert (ones == 1).all()


class Masking(Linear):
    def forward(self, x):
        return super().forward(x)["logits"].masked_fill(torch.zeros(10, dtype=bool), -1e9)


def test_a_module_that_fails_in_float16_runs_in_tf32():
    seen, module = set(), Masking().eval()
    with pytest.raises(RuntimeError, match="overflow"), torch.autocast("cpu", torch.float16):
        module(torch.zeros(1, 3, 4, 4))
    module.register_forward_hook(
        lambda *_: seen.add(
            (torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32)
        )
    )
    settings = {"eps": 0.01, "attacks": "apgd_t", "precision": "float16"}
    report = rv.evaluate(rv.from_torch(module), IMAGES, LABELS, **settings)
    assert report["accuracy"]["apgd_t"] == pytest.approx(100 * ROBUST.mean())
    assert seen == {(True, True), (False, False)}
    assert torch.get_float32_matmul_precision() == "highest"


def state_of(module):
    tensors = {name: tensor.tolist() for name, tensor in module.state_dict().items()}
    return tensors, [(part.training, sorted(vars(part))) for part in module.modules()]


class Merging(nn.Linear):
    """Like LoRA, it changes its weights with its mode, and like LeViT it caches a tensor."""

    def train(self, mode=True):
        if not mode:
            self.weight.data += 0.1 * self.weight.data.sign()
            self.gain = torch.tensor(2.0)
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) * (1 if self.training else self.gain)


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return torch.utils.checkpoint.checkpoint(super().forward, x, use_reentrant=False)


def partly_training():
    module = nn.Sequential(convolutional(), nn.Dropout()).eval()
    module[0][1].train()
    return module


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "make",
    [
        partly_training,
        lambda: Checkpointed(convolutional(), nn.Dropout()),
        lambda: nn.Sequential(convolutional(), Merging(10, 10)),
        lambda: torch.jit.script(convolutional()),
    ],
)
def test_a_module_runs_in_evaluation_mode_and_is_left_as_it_was(make):
    module = make()
    before, x = state_of(module), torch.tensor(IMAGES).permute(0, 3, 1, 2).requires_grad_()
    found = jax.grad(lambda x: (rv.from_torch(module)(x) ** 2).sum())(IMAGES).block_until_ready()
    assert state_of(module) == before
    (expected,) = torch.autograd.grad((module.eval()(x) ** 2).sum(), x)
    np.testing.assert_allclose(found, expected.permute(0, 2, 3, 1), atol=1e-6)


def test_training_mode_changes_no_attack_and_survives_an_error():
    module, settings = nn.Sequential(nn.Dropout(), Linear()), {"key": KEY, "eps": 0.01}
    model, before = rv.from_torch(module), state_of(module)
    found = rv.attacks.pgd(model, IMAGES, LABELS, **settings)
    np.testing.assert_allclose(found, rv.attacks.pgd(MODEL, IMAGES, LABELS, **settings), atol=1e-6)
    ours, exact = (
        rv.evaluate(MODEL, IMAGES, LABELS, eps=0.01, attacks="pgd20", source=source)
        for source in (model, MODEL)
    )
    assert (ours["accuracy"], ours["flags"]) == (exact["accuracy"], [])
    module[1].register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        rv.evaluate(model, IMAGES, LABELS, eps=0.01)
    assert state_of(module) == before


def test_the_module_runs_without_tf32_and_the_users_setting_is_restored():
    seen, module = set(), Linear().eval()
    module.register_forward_hook(lambda *_: seen.add(torch.backends.cudnn.allow_tf32))
    rv.from_torch(module)(IMAGES).block_until_ready()
    assert (seen, torch.backends.cudnn.allow_tf32) == ({False}, True)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_module_that_cannot_change_its_mode_runs():
    module = convolutional().eval()
    can_freeze = hasattr(torch.jit, "freeze")  # PyTorch 2.16 no longer can.
    frozen = [torch.jit.freeze(torch.jit.script(module))] if can_freeze else []
    batch = {0: torch.export.Dim.AUTO}
    exported = torch.export.export(module, (torch.zeros(2, 3, 4, 4),), dynamic_shapes=[batch])
    for wrapped in (exported.module(), *frozen):
        assert rv.evaluate(rv.from_torch(wrapped), IMAGES, LABELS, eps=0, attacks="")["flags"] == []


class Squeezing(Linear):
    def forward(self, x):
        return super().forward(x)["logits"].squeeze().log_softmax(dim=1)


def test_a_module_that_fails_on_a_single_image_gets_two():
    image, label, settings = IMAGES[1:2], LABELS[1:2], {"key": KEY, "eps": 0.01}
    found = rv.attacks.pgd(rv.from_torch(Squeezing().eval()), image, label, **settings)
    np.testing.assert_allclose(found, rv.attacks.pgd(MODEL, image, label, **settings), atol=1e-6)


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_an_error_in_the_middle_of_an_attack_is_raised_as_itself(error):
    def fail_later(module, *_):
        if module.backward_passes > 100:
            raise error

    module = Linear().eval()
    module.register_forward_hook(fail_later)
    with pytest.raises(error):
        rv.evaluate(rv.from_torch(module), IMAGES, LABELS, eps=0.01, attacks="pgd20")


def test_16_bit_weights_are_judged_in_float32_unless_the_code_insists():
    module, settings = Linear().bfloat16(), {"eps": 0.01, "attacks": ""}
    images = linear_problem(count=2000)[1]
    labels = MODEL.func(module.weights.detach().double().numpy(), images.transpose(0, 3, 1, 2))
    labels, model = labels.argmax(axis=-1), rv.from_torch(module)
    assert (model(images).argmax(axis=-1) != labels).any()
    report = rv.evaluate(model, images, labels, batch_size=2000, **settings)
    assert (report["accuracy"], report["warnings"]) == ({"natural": 100}, [])
    assert module.weights.dtype == torch.bfloat16
    module.register_forward_pre_hook(lambda _, inputs: inputs[0].bfloat16())
    (warning,) = rv.evaluate(model, IMAGES, LABELS, **settings)["warnings"]
    assert "not in float32" in warning


def test_compiled_programs_do_not_keep_a_module_alive():
    module = Linear().eval()
    rv.attacks.pgd(rv.from_torch(module), IMAGES, LABELS, key=KEY, eps=0.01, steps=1)
    module = weakref.ref(module)
    gc.collect()
    assert module() is None


def test_the_programs_of_a_wrapper_last_as_long_as_it_does():
    model, client = rv.from_torch(Linear().eval()), jax.devices()[0].client
    counts = []
    for _ in range(2):
        rv.attacks.pgd(model, IMAGES, LABELS, key=KEY, eps=0.01, steps=1)
        gc.collect()
        counts.append(len(client.live_executables()))
    del model
    gc.collect()
    assert counts[0] == counts[1] > len(client.live_executables())


def test_on_a_tpu_the_module_gets_copies_on_the_host(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    model = rv.from_torch(Linear().eval())
    assert "pure_callback" in str(jax.make_jaxpr(model)(IMAGES))
    found, expected = (jax.grad(lambda x, f=f: (f(x) ** 2).sum())(IMAGES) for f in (model, MODEL))
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="It needs Linux.")
def test_a_module_runs_on_one_core():
    script = """if True:
        import os; os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        import numpy as np, robust_vit_jax as rv, torch
        model = rv.from_torch(torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3072, 10)))
        images = np.random.default_rng(0).random((200, 32, 32, 3), np.float32)
        for _ in range(20):
            rv.evaluate(model, images, np.arange(200) % 10, eps=0.01, attacks="")
    """
    subprocess.run([sys.executable, "-c", script], timeout=300, check=True)


@pytest.mark.parametrize("kind", [torch.bfloat16, torch.float16])
def test_images_may_be_16_bit_tensors(kind):
    images = torch.tensor(IMAGES).to(kind)
    labels = MODEL(images.float().numpy()).argmax(axis=-1)
    assert rv.evaluate(MODEL, images, labels, eps=0.01, attacks="")["accuracy"]["natural"] == 100


class Detached(Linear):
    def forward(self, x):
        return super().forward(x.detach())


def test_plain_pgd_names_a_module_without_a_gradient_but_square_runs():
    model, settings = rv.from_torch(Detached().eval()), {"key": KEY, "eps": 0.02}
    with pytest.raises(rv.UserError, match=r"cannot be differentiated.*detach"):
        rv.attacks.pgd(model, IMAGES, LABELS, **settings)
    found = rv.attacks.square(model, IMAGES, LABELS, queries=100, **settings)
    assert survivors(MODEL, found, IMAGES, LABELS, 0.02).sum() < ROBUST.sum() + 5


@pytest.mark.parametrize(
    ("model", "images", "message"),
    [
        (Linear(), IMAGES, r"Give rv\.from_torch"),
        (lambda x: torch.tanh(x), IMAGES, r"give rv\.from_torch"),
        (MODEL, torch.zeros(40, 3, 8, 8, requires_grad=True), r"NCHW.*rv\.from_torch"),
        (rv.from_torch(Linear()), np.zeros((40, 5, 5, 3)), "fails on images of shape"),
    ],
)
def test_mistakes_are_named(model, images, message):
    with pytest.raises(rv.UserError, match=message):
        rv.evaluate(model, images, LABELS, eps=0.01)


@pytest.mark.parametrize("reach", ["closure", "list", "method"])
def test_a_function_runs_its_modules_in_evaluation_mode_and_their_own_type(reach):
    module = nn.Sequential(convolutional(), nn.Dropout()).double()
    hidden, before = [module], state_of(module)
    functions = {
        "closure": lambda x: nn.Identity()(module(x)),
        "list": lambda x: hidden[0](x),
        "method": module.forward,
    }
    model = rv.from_torch(functions[reach])
    found = jax.grad(lambda x: (model(x) ** 2).sum())(IMAGES).block_until_ready()
    assert state_of(module) == before
    x = torch.tensor(IMAGES).double().permute(0, 3, 1, 2).requires_grad_()
    (expected,) = torch.autograd.grad((module.eval()(x) ** 2).sum(), x)
    np.testing.assert_allclose(found, expected.permute(0, 2, 3, 1), atol=1e-6)


def test_only_a_module_or_a_function_is_wrapped():
    with pytest.raises(rv.UserError, match="not a OrderedDict"):
        rv.from_torch(Linear().state_dict())


@pytest.mark.slow
@pytest.mark.parametrize(("index", "library"), list(enumerate(["torch", "flax.nnx", "equinox"])))
def test_the_examples_in_the_docs_run(index, library):
    pytest.importorskip(library, exc_type=ImportError)
    setup, *examples = documented_code("Evaluate a model from another framework")
    assert len(examples) == 3
    exec(setup + examples[index], names := {})
    assert (names["report"]["examples"], names["report"]["flags"]) == (8, [])
