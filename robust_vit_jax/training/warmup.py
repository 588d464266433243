"""The warm-up: its schedule, and the draws of ARD and PRM."""

import dataclasses

import jax
import jax.numpy as jnp

from robust_vit_jax.attacks.prm import draw_patch_mask


@dataclasses.dataclass(frozen=True)
class Warmup:
    """Weakens the attack over the first `steps` training steps, R·n_w in the paper.

    `grid` is the number of PRM patches along a side. The paper draws one skip vector for the batch
    and a patch mask for each example; the authors' released code draws a skip vector at each PGD
    step and shares the mask across the batch.
    """

    steps: int
    ard: bool
    prm: bool
    grid: int
    draws: str = "paper"

    def rate(self, step: jax.Array) -> jax.Array:
        """p = max(0, 1 − (step + 1) / (R·n_w)), with steps counted from 0."""
        return self._steps_left(step) / max(self.steps, 1)

    def masked_patches(self, step: jax.Array) -> jax.Array:
        """⌊J·p⌋, in integers: in floats a whole J·p can round to the number below."""
        return self.grid**2 * self._steps_left(step) // max(self.steps, 1)

    def draw_skips(
        self, key: jax.Array, step: jax.Array, attack_steps: int, blocks: int
    ) -> jax.Array | None:
        """bool[attack_steps, blocks], or None without ARD."""
        if not (self.ard and self.steps):
            return None
        rows = 1 if self.draws == "paper" else attack_steps
        skips = jax.random.bernoulli(key, self.rate(step), (rows, blocks))
        return jnp.broadcast_to(skips, (attack_steps, blocks))

    def draw_masks(
        self, key: jax.Array, step: jax.Array, attack_steps: int, batch: int
    ) -> jax.Array | None:
        """bool[attack_steps, batch or 1, grid, grid], or None without PRM."""
        if not (self.prm and self.steps):
            return None
        leading = (attack_steps, batch if self.draws == "paper" else 1)
        masked = self.masked_patches(step)
        # Shuffling is a sort, which is worth avoiding for most of the run.
        return jax.lax.cond(
            masked > 0,
            lambda: draw_patch_mask(key, leading, self.grid, masked),
            lambda: jnp.ones((*leading, self.grid, self.grid), bool),
        )

    def _steps_left(self, step: jax.Array) -> jax.Array:
        return jnp.maximum(self.steps - (step + 1), 0)
