import jax.numpy as jnp
import numpy as np
import pytest

import robust_vit_jax as rv
from robust_vit_jax.config.resolve import resolve
from robust_vit_jax.experiment.build_step import build_step_settings
from robust_vit_jax.runtime.devices import make_mesh


def steps_taken(gradient, count, **settings):
    changes = {f"optimizer.{name}": value for name, value in settings.items()}
    config = resolve(rv.load_config("configs/cifar_vitb.py"), changes)
    optimizer, params = build_step_settings(config, 2, make_mesh()).optimizer, jnp.zeros(())
    state, steps = optimizer.init(params), []
    for _ in range(count):
        step, state = optimizer.update(jnp.float32(gradient), state, params)
        steps.append(-float(step))
    return steps


def test_the_rate_drops_after_35_and_38_epochs():
    expected = np.repeat([0.1] * 35 + [0.01] * 3 + [0.001] * 2, 2)
    np.testing.assert_allclose(steps_taken(1, 80, momentum=0), expected, rtol=1e-5)


@pytest.mark.parametrize(("clip_norm", "expected"), [(1, 0.1), (0, 5), (100, 5)])
def test_a_clip_norm_of_zero_turns_clipping_off(clip_norm, expected):
    assert steps_taken(50, 1, clip_norm=clip_norm) == pytest.approx([expected])
