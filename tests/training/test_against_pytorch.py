"""Whole training steps, with fixed draws, against the same equations in PyTorch."""

import copy

import jax
import numpy as np
import optax
import pytest

from robust_vit_jax.experiment.build_step import build_step_settings
from robust_vit_jax.runtime.devices import make_mesh
from robust_vit_jax.training.step import RandomSamples, attack, initial_state, update
from tests import oracles
from tests.oracles import torch
from tests.support import random_batch, short_config, slow_except

F = torch.nn.functional
EPS, ALPHA, BETA, DECAY, CLIP = 0.1, 0.04, 6.0, 0.01, 0.5


def kl(clean_logits, logits):
    return F.kl_div(logits.log_softmax(1), clean_logits.softmax(1), reduction="none").sum(1)


def pytorch_attack(method, model, x, y, draws):
    delta = oracles.nchw(draws.start).clamp(-x, 1 - x)
    for skip, mask in zip(draws.skips, draws.masks, strict=True):
        delta = (
            delta * torch.tensor(np.kron(mask, np.ones((2, 2))))[:, None].float()
        ).requires_grad_()
        logits = oracles.with_skips(model, skip)(x + delta)
        loss = kl(model(x), logits).sum() if method == "trades" else F.cross_entropy(logits, y)
        (gradient,) = torch.autograd.grad(loss, delta)
        delta = (delta.detach() + ALPHA * gradient.sign()).clamp(-EPS, EPS).clamp(-x, 1 - x)
    return delta


def pytorch_step(method, model, optimizer, x, labels, draws, smoothing=0.0, gamma=0.0):
    y = F.one_hot(labels, 5).float()
    if draws.kept is not None:
        kept = oracles.nchw(draws.kept[None])
        x, y = kept * x + (1 - kept) * x.flip(0), kept.mean() * y + (1 - kept.mean()) * y.flip(0)
    delta = 0 if method == "natural" else pytorch_attack(method, model, x, y, draws)

    def backward():
        clean, logits = model(x), model(x + delta)
        loss = F.cross_entropy(
            clean if method == "trades" else logits, y, label_smoothing=smoothing
        )
        if method == "trades":
            loss += BETA * kl(clean, logits).mean()
        elif method == "mart":
            top, classes = logits.softmax(1).topk(2)
            best_wrong = torch.where(classes[:, 0] == labels, top[:, 1], top[:, 0])
            doubt = 1 - clean.softmax(1)[torch.arange(len(x)), labels]
            loss += (-(1.0001 - best_wrong).log() + BETA * kl(clean, logits) * doubt).mean()
        optimizer.zero_grad()
        loss.backward()
        return loss

    loss = backward()
    if gamma:
        weights = copy.deepcopy(model.state_dict())
        for name, p in model.named_parameters():
            if name.endswith("weight") and p.ndim > 1:
                layers = 3 if "qkv" in name else 1
                for w, g in zip(p.data.chunk(layers), p.grad.chunk(layers), strict=True):
                    w += gamma * w.norm() * g / g.norm()
        loss = backward()
        model.load_state_dict(weights)
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
    optimizer.step()
    return loss.item(), norm.item()


def fixed_draws(method, random, shape):
    kept = np.ones((8, 8, 1), np.float32)
    kept[1:5, 2:8] = 0
    kept = kept if method in ("at", "natural") else None
    if method == "natural":
        return RandomSamples(kept, None, None, None, jax.random.key(0))
    skips = np.array([[0, 1, 0], [0, 0, 1], [1, 0, 0]], bool)
    # As wide for TRADES as for AT: at δ ≈ 0 the sign of its gradient is rounding noise.
    start = random.uniform(-EPS, EPS, shape).astype(np.float32)
    return RandomSamples(
        kept, start, skips, random.random((3, shape[0], 4, 4)) > 0.4, jax.random.key(0)
    )


@pytest.mark.parametrize(
    ("method", "smoothing", "gamma"),
    slow_except(
        ["at", "trades"],
        [("at", 0, 0), ("trades", 0, 0), ("mart", 0, 0), ("natural", 0.2, 0), ("mart", 0.1, 0.02)],
    ),
)
def test_two_steps_and_their_average_match(tmp_path, method, smoothing, gamma):
    theirs = oracles.timm_vit()
    average = copy.deepcopy(theirs)
    optimizer = torch.optim.SGD(theirs.parameters(), lr=0.1, momentum=0.9, weight_decay=DECAY)
    config = short_config(
        method=method,
        threat__eps=EPS,
        attack__step_size=ALPHA,
        optimizer__weight_decay=DECAY,
        optimizer__clip_norm=CLIP,
        label_smoothing=smoothing,
        ema_decay=0.15,
        awp__gamma=gamma,
        awp__after_epochs=0.2 if gamma else 0,  # One step.
    )
    settings = build_step_settings(config, steps_per_epoch=5, mesh=make_mesh()).replace(chunks=2)
    state = initial_state(oracles.imported(theirs, tmp_path), settings)
    images, labels = random_batch(6)
    random = np.random.default_rng(3)

    for step, decay in enumerate((1 / 10, 0.15)):  # The second one shows the momentum.
        draws = fixed_draws(method, random, images.shape)
        state, metrics = jax.jit(update)(state, images, labels, settings, draws)
        batch = oracles.nchw(images), torch.tensor(labels).long()
        loss, norm = pytorch_step(method, theirs, optimizer, *batch, draws, smoothing, step * gamma)
        for old, new in zip(average.parameters(), theirs.parameters(), strict=True):
            old.data = decay * old.data + (1 - decay) * new.data
        assert norm > CLIP
        assert metrics["loss"] == pytest.approx(loss, rel=1e-5)
        assert metrics["grad_norm"] == pytest.approx(norm, rel=1e-4)

    expected = [oracles.imported(model, tmp_path) for model in (theirs, average)]
    found = [state.model, state.result]
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), found, expected)


def test_fare_has_the_same_loss_and_gradients_and_leaves_the_head(tmp_path):
    theirs, frozen = oracles.timm_vit(), oracles.timm_vit()
    with torch.no_grad():  # Training has moved the model away from the frozen one.
        for parameter in theirs.parameters():
            parameter += 0.02 * torch.randn_like(parameter)
    keys = {"threat__eps": EPS, "attack__step_size": ALPHA, "optimizer__clip_norm": 0}
    config = short_config(method="fare", optimizer__weight_decay=DECAY, **keys)
    settings = build_step_settings(config, steps_per_epoch=5, mesh=make_mesh()).replace(chunks=2)
    start = oracles.imported(theirs, tmp_path)
    state = initial_state(start, settings)._replace(initial=oracles.imported(frozen, tmp_path))
    images, labels = random_batch(6)
    draws = fixed_draws("fare", np.random.default_rng(3), images.shape)
    draws = draws._replace(skips=None, masks=None)
    state, metrics = jax.jit(update)(state, images, labels, settings, draws)

    def features(model, x):
        return model.forward_head(model.forward_features(x), pre_logits=True)

    x = oracles.nchw(images)
    clean, delta = features(frozen, x).detach(), oracles.nchw(draws.start).clamp(-x, 1 - x)

    def fare(delta):
        return F.mse_loss(features(theirs, x + delta), clean, reduction="none").sum(1).mean()

    for _ in range(3):
        (gradient,) = torch.autograd.grad(fare(delta.requires_grad_()), delta)
        delta = (delta.detach() + ALPHA * gradient.sign()).clamp(-EPS, EPS).clamp(-x, 1 - x)
    (loss := fare(delta)).backward()
    torch.optim.SGD(theirs.parameters(), lr=0.1, weight_decay=DECAY).step()
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert "accuracy" not in metrics
    expected = oracles.imported(theirs, tmp_path)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), state.model, expected)
    np.testing.assert_array_equal(
        state.model.params["head"]["kernel"], start.params["head"]["kernel"]
    )


def test_two_steps_of_apgd_under_ard_and_prm_match(tmp_path):
    theirs, (images, labels) = oracles.timm_vit(), random_batch(16)
    draws = fixed_draws("at", np.random.default_rng(4), images.shape)
    draws = draws._replace(start=0 * images, skips=draws.skips[:2], masks=draws.masks[:2])
    x, y = oracles.nchw(images), torch.tensor(labels).long()

    def probe(delta, skip):
        delta = delta.clone().requires_grad_()
        losses = F.cross_entropy(oracles.with_skips(theirs, skip)(x + delta), y, reduction="none")
        return losses.detach(), torch.autograd.grad(losses.sum(), delta)[0].sign()

    def project(delta):
        return delta.clamp(-EPS, EPS).clamp(-x, 1 - x)

    loss0, sign0 = probe(0 * x, draws.skips[0])
    mask = torch.tensor(np.kron(draws.masks[1], np.ones((2, 2))))[:, None].float()
    first = mask * project(2 * EPS * sign0)
    loss1, sign1 = probe(first, draws.skips[1])
    # The first checkpoint follows one step: where that failed, it goes back and halves the next.
    rose = (loss1 > loss0)[:, None, None, None]
    here, move = first * rose, torch.where(rose, 2 * EPS * sign1, EPS * sign0)
    second = project(here + 0.75 * (project(here + move) - here) + 0.25 * here)
    best = torch.stack([loss0, loss1, probe(second, [False] * 3)[0]]).argmax(0)
    expected = torch.stack([0 * x, first, second])[best, torch.arange(len(x))]
    assert len(best.unique()) > 1

    config = short_config(attack__name="apgd", attack__steps=2, threat__eps=EPS)
    settings = build_step_settings(config, steps_per_epoch=5, mesh=make_mesh())
    ours, targets = oracles.imported(theirs, tmp_path), np.eye(5, dtype=np.float32)[labels]
    delta = jax.jit(attack)(ours, images, targets, settings, draws)
    np.testing.assert_allclose(oracles.nchw(delta), expected, atol=1e-6)


@pytest.mark.parametrize("schedule", ["cosine", "cyclic"])
def test_adamw_and_the_schedules_match(schedule):
    settings = {"name": "adamw", "lr": 0.01, "beta2": 0.95, "weight_decay": 0.5, "clip_norm": 2}
    settings |= {
        "schedule": schedule,
        "final_lr": 0.001,
        "warmup_epochs": int(schedule == "cosine"),
    }
    config = short_config(**{f"optimizer__{name}": value for name, value in settings.items()})
    optimizer, random = (
        build_step_settings(config, 5, make_mesh()).optimizer,
        np.random.default_rng(0),
    )
    ours = {name: random.standard_normal((3, 2), np.float32) for name in ("kernel", "bias")}
    theirs = {name: torch.tensor(value, requires_grad=True) for name, value in ours.items()}
    groups = [{"params": theirs["kernel"]}, {"params": theirs["bias"], "weight_decay": 0}]
    adamw, rates = (
        torch.optim.AdamW(groups, 0.01, (0.9, 0.95), weight_decay=0.5),
        torch.optim.lr_scheduler,
    )
    rising = 5 if schedule == "cosine" else 10
    up = rates.LinearLR(adamw, 1 / rising, 1, rising - 1)
    down = (
        rates.CosineAnnealingLR(adamw, 15, 0.001)
        if rising == 5
        else rates.LinearLR(adamw, 1, 0.1, 10)
    )
    scheduler, state = rates.SequentialLR(adamw, [up, down], [rising]), optimizer.init(ours)

    for _ in range(20):
        gradient = {name: random.standard_normal((3, 2), np.float32) for name in ours}
        updates, state = optimizer.update(gradient, state, ours)
        ours = optax.apply_updates(ours, updates)
        for name, parameter in theirs.items():
            parameter.grad = torch.tensor(gradient[name])
        torch.nn.utils.clip_grad_norm_(theirs.values(), 2)
        adamw.step(), scheduler.step()
        for name in ours:
            np.testing.assert_allclose(ours[name], theirs[name].detach(), atol=2e-6)
