"""SGD with gradient clipping."""

from collections.abc import Sequence

import optax


def step_schedule(lr: float, drop_steps: Sequence[int]) -> optax.Schedule:
    """`lr`, divided by 10 once each of `drop_steps` steps are complete."""
    return optax.piecewise_constant_schedule(
        lr, {s: 0.1 ** drop_steps.count(s) for s in drop_steps}
    )


def clipped_sgd(
    schedule: optax.Schedule, momentum: float, weight_decay: float, clip_norm: float
) -> optax.GradientTransformation:
    """Clips the global norm (0 for never), then adds weight decay, then applies momentum."""
    return optax.chain(
        optax.clip_by_global_norm(clip_norm) if clip_norm else optax.identity(),
        optax.add_decayed_weights(weight_decay),
        optax.sgd(schedule, momentum),
    )
