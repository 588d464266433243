import pytest

import robust_vit_jax as rv
from robust_vit_jax.experiment.health import health_warnings
from tests.support import short_config


def warnings_for(training, holdout=(), warmup=0, chance=10, **changes):
    """Each number is an epoch of 40 steps, of which every second is logged."""
    lines = []
    for epoch, accuracy in enumerate(training):
        steps = range(40 * epoch + 2, 40 * epoch + 41, 2)
        lines += [{"step": step, "loss": 1, "accuracy": accuracy} for step in steps]
        lines += [{"step": steps[-1], "holdout_pgd10": h} for h in holdout[epoch : epoch + 1]]
    return health_warnings(lines, short_config(**changes), 40, 40 * warmup, chance)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"optimizer__clip_norm": 0}, "clipping is off"),
        ({}, "start from scratch"),
        ({"model__pretrained": "a/b"}, "undone the pretrained weights"),
        ({"method": "natural"}, "the learning rate"),
    ],
)
def test_accuracy_at_chance_gets_its_likely_cause(changes, cause):
    (warning,) = warnings_for([11, 9, 12], **changes).values()
    assert "no better than the 10.0%" in warning
    assert cause in warning


def test_chance_is_the_commonest_class():
    assert list(warnings_for([80, 80], chance=80)) == ["chance"]


def test_a_healthy_run_and_the_warmups_own_fall_get_no_warning():
    assert not warnings_for([20, 30, 35], [15, 25, 22])
    assert not warnings_for([95, 60, 30, 33], [1, 10, 25, 26], warmup=3)
    assert not warnings_for([95, 60, 30, 33], warmup=3)
    assert not warnings_for([10, 10], warmup=3)


def test_a_collapse_is_told_from_overfitting_to_the_training_attack():
    assert "from 40.0% to 2.0%" in warnings_for([45, 50, 90], [35, 40, 2])["collapse"]
    assert "Raise attack.steps" in warnings_for([45, 50, 90], [35, 40, 2])["collapse"]
    diverged = warnings_for([45, 50, 50, 18, 18], optimizer__clip_norm=0)
    assert "clipping is off" in diverged["collapse"]


@pytest.mark.slow
def test_a_run_that_learns_nothing_says_so_once(tmp_path, capsys):
    settings = {"epochs": 6, "log_every": 1, "data__holdout": 0, "warmup__epochs": 1}
    rv.train(short_config(optimizer__lr=0, **settings), tmp_path)
    assert capsys.readouterr().err.count("no better than") == 1
