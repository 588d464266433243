"""Attacks on any JAX function from [0, 1] images to logits."""

from robust_vit_jax.attacks.projected_gradient import pgd

__all__ = ["pgd"]
