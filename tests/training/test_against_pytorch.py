"""Whole training steps, with fixed draws, against the same equations in PyTorch."""

import jax
import numpy as np
import pytest

from robust_vit_jax.devices import make_mesh
from robust_vit_jax.training.experiment import make_recipe
from robust_vit_jax.training.loop import initial_state
from robust_vit_jax.training.recipe import Draws
from robust_vit_jax.training.step import update
from tests import oracles
from tests.oracles import torch
from tests.support import random_batch, short_config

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


def pytorch_step(method, model, optimizer, x, labels, draws):
    y = F.one_hot(labels, 5).float()
    if draws.kept is not None:
        kept = oracles.nchw(draws.kept[None])
        x, y = kept * x + (1 - kept) * x.flip(0), kept.mean() * y + (1 - kept.mean()) * y.flip(0)
    delta = 0 if method == "natural" else pytorch_attack(method, model, x, y, draws)
    clean, logits = model(x), model(x + delta)
    if method == "trades":
        loss = F.cross_entropy(clean, y) + BETA * kl(clean, logits).mean()
    elif method == "mart":
        top, classes = logits.softmax(1).topk(2)
        best_wrong = torch.where(classes[:, 0] == labels, top[:, 1], top[:, 0])
        doubt = 1 - clean.softmax(1)[torch.arange(len(x)), labels]
        penalties = -(1.0001 - best_wrong).log() + BETA * kl(clean, logits) * doubt
        loss = F.cross_entropy(logits, y) + penalties.mean()
    else:
        loss = F.cross_entropy(logits, y)
    optimizer.zero_grad()
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
    optimizer.step()
    return loss.item(), norm.item()


def fixed_draws(method, random, shape):
    kept = np.ones((8, 8, 1), np.float32)
    kept[1:5, 2:8] = 0
    kept = kept if method in ("at", "natural") else None
    if method == "natural":
        return Draws(kept, None, None, None, jax.random.key(0))
    skips = np.array([[0, 1, 0], [0, 0, 1], [1, 0, 0]], bool)
    # As wide for TRADES as for AT: at δ ≈ 0 the sign of its gradient is rounding noise.
    start = random.uniform(-EPS, EPS, shape).astype(np.float32)
    return Draws(kept, start, skips, random.random((3, shape[0], 4, 4)) > 0.4, jax.random.key(0))


@pytest.mark.parametrize("method", ["at", "trades", "mart", "natural"])
def test_two_steps_match(tmp_path, method):
    theirs = oracles.timm_vit()
    optimizer = torch.optim.SGD(theirs.parameters(), lr=0.1, momentum=0.9, weight_decay=DECAY)
    config = short_config(
        method=method,
        threat__eps=EPS,
        attack__step_size=ALPHA,
        optimizer__weight_decay=DECAY,
        optimizer__clip_norm=CLIP,
    )
    recipe = make_recipe(config, steps_per_epoch=5, mesh=make_mesh()).replace(chunks=2)
    state = initial_state(oracles.imported(theirs, tmp_path), recipe)
    images, labels = random_batch(6)
    random = np.random.default_rng(3)

    for _ in range(2):  # The second one shows the momentum.
        draws = fixed_draws(method, random, images.shape)
        state, metrics = jax.jit(update)(state, images, labels, recipe, draws)
        batch = oracles.nchw(images), torch.tensor(labels).long()
        loss, norm = pytorch_step(method, theirs, optimizer, *batch, draws)
        assert norm > CLIP
        assert metrics["loss"] == pytest.approx(loss, rel=1e-5)
        assert metrics["grad_norm"] == pytest.approx(norm, rel=1e-4)

    expected = oracles.imported(theirs, tmp_path)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), state.model, expected)
