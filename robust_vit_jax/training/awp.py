"""AWP, Adversarial Weight Perturbation: Wu, Xia and Wang, 2020, arXiv 2004.05884."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from robust_vit_jax.models.network import STACKED, is_kernel


@dataclasses.dataclass(frozen=True)
class WeightPerturbation:
    """One step of ascent to the edge of ‖v_l‖ ≤ γ‖w_l‖, for the kernel of each layer l."""

    gamma: float = 0.0
    first_step: int = 0

    def apply(self, params: Any, gradient_at: Callable[[Any], Any], step: jax.Array) -> Any:
        """w + v, where v_l = γ·‖w_l‖·g_l / ‖g_l‖."""
        if not self.gamma:
            return params

        def perturbed() -> Any:
            return jax.tree.map_with_path(self._layer, params, gradient_at(params))

        if not self.first_step:
            return perturbed()
        return jax.lax.cond(step >= self.first_step, perturbed, lambda: params)

    def _layer(self, path: tuple[Any, ...], weight: jax.Array, gradient: jax.Array) -> jax.Array:
        if not is_kernel(path):
            return weight
        axes = tuple(range(1 if STACKED.fullmatch(path[0].key) else 0, weight.ndim))
        size, slope = (jnp.sqrt(jnp.sum(x * x, axes, keepdims=True)) for x in (weight, gradient))
        return weight + self.gamma * size * gradient / jnp.where(slope == 0, 1.0, slope)
