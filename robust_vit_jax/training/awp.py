"""AWP, Adversarial Weight Perturbation: Wu, Xia and Wang, 2020, arXiv 2004.05884."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from robust_vit_jax.models.network import STACKED, is_kernel


@dataclasses.dataclass(frozen=True)
class WeightPerturbation:
    """Perturbs the kernel w_l of each layer l by one step of gradient ascent, of length γ‖w_l‖.

    It applies from training step `first_step` on. A `gamma` of 0 turns it off.
    """

    gamma: float = 0.0
    first_step: int = 0

    def apply(self, params: Any, gradient_at: Callable[[Any], Any], step: jax.Array) -> Any:
        """Returns the perturbed weights w + v, where v_l = γ·‖w_l‖·g_l / ‖g_l‖ for gradient g."""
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
        w_norm, g_norm = (jnp.sqrt(jnp.sum(x * x, axes, keepdims=True)) for x in (weight, gradient))
        return weight + self.gamma * w_norm * gradient / jnp.where(g_norm == 0, 1.0, g_norm)
