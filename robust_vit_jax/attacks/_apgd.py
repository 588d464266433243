"""APGD for evaluation (Croce and Hein, 2020, arXiv 2003.01690)."""

import functools
from typing import Any

import jax
from flax import struct

from robust_vit_jax.attacks._apgd_rules import apgd_rule
from robust_vit_jax.attacks._pgd import loss_and_gradient
from robust_vit_jax.attacks.protocol import Context, Finding, where


class Apgd(struct.PyTreeNode):
    """Auto-PGD, which is PGD that adapts its own step size.

    Attributes:
        steps: the number of gradient steps in a run.
        loss: the loss to maximise, as `loss_number` numbers it.
        draws: the number of random samples of a randomised model to average over. With more than
            one, the attack never stops early.
    """

    steps: int
    loss: int
    draws: int = struct.field(pytree_node=False, default=1)

    @property
    def iterations(self) -> int:
        return self.steps + 1

    def passes(self, classes: int) -> tuple[int, int]:
        return self.draws, self.draws

    def start(self, context: Context) -> Any:
        rule = apgd_rule(context.threat, context.jobs.images, self.steps)
        return rule.random_start(context.run_keys())

    def step(
        self, context: Context, memory: Any, iteration: jax.Array, key: jax.Array
    ) -> tuple[Any, Finding]:
        rule = apgd_rule(context.threat, context.jobs.images, self.steps)
        loss, logits, gradient = self._measure(context, memory.delta, key)
        after, inside = rule.move(memory, loss, gradient, iteration), rule.inside(memory)
        wrong = context.goal.stops(logits, context.jobs)
        broken = wrong & inside & (self.draws == 1)
        proposal = where(broken, memory.delta, after.best.delta)
        finding = Finding.of(proposal, wrong, logits, gradient)
        return after, finding._replace(broken=broken, not_finite=finding.not_finite & inside)

    def _measure(self, context: Context, delta: jax.Array, key: jax.Array) -> tuple[jax.Array, ...]:
        """Returns the loss, the logits and the gradient at δ, averaged over `draws` samples."""
        loss = functools.partial(context.goal.loss, self.loss)
        sample = functools.partial(loss_and_gradient, context, loss, delta)
        if self.draws == 1:
            return sample(key)
        return tuple(x.mean(axis=0) for x in jax.lax.map(sample, jax.random.split(key, self.draws)))
