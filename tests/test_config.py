from pathlib import Path

import pytest

import robust_vit_jax as rv
from robust_vit_jax.cli.flags import parse_flags
from robust_vit_jax.config.resolve import default_workdir, flatten, resolve


def test_cifar_vitb_holds_the_papers_settings():
    paper = {
        "method": "at",
        "epochs": 40,
        "batch_size": 64,
        "model.name": "vit_base",
        "model.patch_size": 4,
        "model.pretrained": "google/vit-base-patch16-224",
        "data.name": "cifar10",
        "data.image_size": 32,
        "data.train_limit": 0,
        "data.holdout": 0,
        "data.mean": (0.4914, 0.4822, 0.4465),
        "data.std": (0.2471, 0.2435, 0.2616),
        "data.crop_padding": 4,
        "data.flip": True,
        "mix.prob": 0.3,
        "mix.mixup_alpha": 0.8,
        "mix.cutmix_alpha": 1.0,
        "threat.norm": "linf",
        "threat.eps": 8 / 255,
        "attack.steps": 10,
        "attack.step_size": 2 / 255,
        "warmup.epochs": 10,
        "warmup.ard": True,
        "warmup.prm": True,
        "warmup.draws": "paper",
        "optimizer.lr": 0.1,
        "optimizer.lr_drops": (35, 38),
        "optimizer.momentum": 0.9,
        "optimizer.weight_decay": 1e-4,
        "optimizer.clip_norm": 1.0,
    }
    values = flatten(resolve(rv.load_config("configs/cifar_vitb.py")))
    assert {key: values[key] for key in paper} == paper


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--config.threat.eps=4/255", 4 / 255),
        ("--config.threat.eps 0.0314", 0.0314),
        ("--config.warmup.ard=False", False),
        ("--config.warmup.ard", True),
        ("--config.optimizer.lr_drops=(3,5)", (3, 5)),
        ("--config.optimizer.lr_drops=", ()),
        ("--config.eval.attacks=", ""),
        ("--config.eval.attacks=PGD-20,cw7,pgd20", "pgd20,cw7"),
        ("--config.method=TRADES", "trades"),
        ("--config.model.pretrained=a=b/1", "a=b/1"),
    ],
)
def test_overrides_take_the_keys_type(arguments, expected):
    overrides = parse_flags(arguments.split()).overrides
    (key,) = overrides
    value = flatten(resolve(rv.default_config(), overrides))[key]
    assert (value, type(value)) == (expected, type(expected))


def test_python_may_assign_fractions_and_lists_and_its_slips_are_caught():
    config = rv.default_config()
    config.threat.eps, config.eval.attacks = "4/255", ["pgd20", "cw20"]
    assert (resolve(config).threat.eps, resolve(config).eval.attacks) == (4 / 255, "pgd20,cw20")
    assert config.threat.eps == "4/255"
    config.optimizer.learning_rate = 0.01
    with pytest.raises(rv.UserError, match=r"Unknown config key 'optimizer\.learning_rate'"):
        resolve(config)


def test_a_variant_is_the_argument_of_get_config(tmp_path):
    (tmp_path / "mine.py").write_text("def get_config(method='at'):\n  return {'method': method}")
    assert rv.load_config(tmp_path / "mine.py").method == "at"
    assert rv.load_config(f"{tmp_path}/mine.py:mart").method == "mart"
    assert default_workdir(f"{tmp_path}/mine.py:mart") == Path("runs/mine_mart")
