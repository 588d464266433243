"""SGD and AdamW with gradient clipping, and the schedules of their learning rate."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from robust_vit_jax.models.network import Network, is_kernel
from robust_vit_jax.models.parts import learning_rate_factors, map_by_part


def step_schedule(lr: float, drop_steps: Sequence[int]) -> optax.Schedule:
    """Returns a schedule that starts at `lr`, and divides it by 10 at each of `drop_steps`.

    A drop takes effect once that many steps are complete.
    """
    factors = {step: 0.1 ** drop_steps.count(step) for step in drop_steps}
    return optax.piecewise_constant_schedule(lr, factors)


def cosine_schedule(lr: float, final_lr: float, start: int, end: int) -> optax.Schedule:
    """Returns a schedule that holds `lr` until `start`, and reaches `final_lr` at `end`.

    In between it follows half a cosine (Loshchilov and Hutter, 2017).
    """
    decay = optax.cosine_decay_schedule(lr - final_lr, decay_steps=1)
    return lambda step: final_lr + decay(_progress(step, start, end))


def linear_schedule(lr: float, final_lr: float, start: int, end: int) -> optax.Schedule:
    """Returns a schedule that holds `lr` until `start`, and goes linearly to `final_lr` at `end`.

    After a warm-up, this gives one cycle of the triangular schedule (Smith, 2017, arXiv
    1506.01186).
    """
    decay = optax.linear_schedule(lr, final_lr, transition_steps=1)
    return lambda step: decay(_progress(step, start, end))


def _progress(step: Any, start: int, end: int) -> jax.Array:
    """Returns the fraction of the steps from `start` to `end` that are complete.

    Given step counts, optax's schedules round differently, and stored runs would resume inexactly.
    """
    return jnp.clip((step - start) / max(end - start, 1), 0, 1)


def ramp(step: Any, steps: int) -> jax.Array:
    """Returns a factor that rises linearly from 1 / `steps` at step 0 to 1, and stays there."""
    return jnp.minimum((step + 1) / steps, 1.0)


def with_warmup(schedule: optax.Schedule, steps: int) -> optax.Schedule:
    """Returns the schedule with a linear warm-up of the learning rate over that many steps."""
    return (lambda step: schedule(step) * ramp(step, steps)) if steps else schedule


def clipped_sgd(
    schedule: optax.Schedule,
    momentum: float,
    weight_decay: float,
    clip_norm: float,
    nesterov: bool = False,
) -> optax.GradientTransformation:
    """Returns SGD that clips the global gradient norm, adds weight decay, then applies momentum.

    A `clip_norm` of 0 turns clipping off.
    """
    sgd = optax.sgd(schedule, momentum, nesterov)
    return optax.chain(_clip(clip_norm), optax.add_decayed_weights(weight_decay), sgd)


def clipped_adamw(
    schedule: optax.Schedule, betas: tuple[float, float], weight_decay: float, clip_norm: float
) -> optax.GradientTransformation:
    """Returns AdamW (Loshchilov and Hutter, 2019, arXiv 1711.05101) with gradient clipping.

    Only kernels decay, by the learning rate times `weight_decay` at each step.
    """

    def kernels(params: Any) -> Any:
        return jax.tree.map_with_path(lambda path, _: is_kernel(path), params)

    adamw = optax.adamw(schedule, *betas, weight_decay=weight_decay, mask=kernels)
    return optax.chain(_clip(clip_norm), adamw)


def with_rates_by_part(
    optimizer: optax.GradientTransformation, network: Network, layer_decay: float
) -> optax.GradientTransformation:
    """Returns the optimiser with a learning rate that decays by layer, and is 0 in frozen parts."""
    if layer_decay == 1 and not network.frozen:
        return optimizer
    factor_of = learning_rate_factors(network, layer_decay).__getitem__
    scale = optax.stateless(lambda steps, _: map_by_part(network, steps, factor_of, jnp.multiply))
    return optax.chain(optimizer, scale)


def _clip(norm: float) -> optax.GradientTransformation:
    return optax.clip_by_global_norm(norm) if norm else optax.identity()
