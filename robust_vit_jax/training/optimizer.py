"""SGD and AdamW with gradient clipping, and the schedules of their learning rate."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from robust_vit_jax.models.network import is_kernel


def step_schedule(lr: float, drop_steps: Sequence[int]) -> optax.Schedule:
    """`lr`, divided by 10 once each of `drop_steps` steps are complete."""
    return optax.piecewise_constant_schedule(
        lr, {s: 0.1 ** drop_steps.count(s) for s in drop_steps}
    )


def cosine_schedule(lr: float, final_lr: float, start: int, end: int) -> optax.Schedule:
    """Holds `lr` until `start`, then follows half a cosine (Loshchilov and Hutter, 2017)."""
    # Given steps, optax would round the angle otherwise, and stored runs would resume inexactly.
    decay = optax.cosine_decay_schedule(lr - final_lr, decay_steps=1)
    return lambda step: final_lr + decay(jnp.clip((step - start) / max(end - start, 1), 0, 1))


def linear_schedule(lr: float, final_lr: float, start: int, end: int) -> optax.Schedule:
    """After a warm-up, this gives one cycle of Smith's triangle (2017, arXiv 1506.01186)."""
    return optax.linear_schedule(lr, final_lr, max(end - start, 1), start)


def ramp(step: Any, steps: int) -> jax.Array:
    """Rises in a line from 1 / `steps` at step 0, and stays at 1."""
    return jnp.minimum((step + 1) / steps, 1.0)


def with_warmup(schedule: optax.Schedule, steps: int) -> optax.Schedule:
    return (lambda step: schedule(step) * ramp(step, steps)) if steps else schedule


def clipped_sgd(
    schedule: optax.Schedule, momentum: float, weight_decay: float, clip_norm: float
) -> optax.GradientTransformation:
    """Clips the global norm (0 for never), then adds weight decay, then applies momentum."""
    return optax.chain(
        _clip(clip_norm), optax.add_decayed_weights(weight_decay), optax.sgd(schedule, momentum)
    )


def clipped_adamw(
    schedule: optax.Schedule, betas: tuple[float, float], weight_decay: float, clip_norm: float
) -> optax.GradientTransformation:
    """Loshchilov and Hutter, 2019, arXiv 1711.05101. Only kernels decay, by rate × decay a step."""

    def kernels(params: Any) -> Any:
        return jax.tree.map_with_path(lambda path, _: is_kernel(path), params)

    adamw = optax.adamw(schedule, *betas, weight_decay=weight_decay, mask=kernels)
    return optax.chain(_clip(clip_norm), adamw)


def _clip(norm: float) -> optax.GradientTransformation:
    return optax.clip_by_global_norm(norm) if norm else optax.identity()
