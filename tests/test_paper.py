"""The shipped configs, against the settings that the paper and its code state."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import robust_vit_jax as rv
from robust_vit_jax.config.resolve import flatten, resolve
from robust_vit_jax.experiment.build_step import build_step_settings
from robust_vit_jax.experiment.plan import abstract_model
from robust_vit_jax.runtime.devices import make_mesh
from robust_vit_jax.training.step import initial_state, train_step

ROOT = Path(__file__).parents[1]
SHIPPED = sorted(f"configs/{file.name}" for file in ROOT.glob("configs/*.py"))
OF_THE_PAPER = [name for name in SHIPPED if re.match("configs/(cifar(?!_dinov2)|image)", name)]
VARIANTS = [
    "configs/cifar_deit.py:small,mart",
    "configs/cifar_convit.py:small,trades,released",
    "configs/cifar_dinov2.py:cpu",
    "configs/photos.py:cpu",
]


def values(name):
    return flatten(resolve(rv.load_config(f"configs/{name}")))


def differences(name, base):
    new, old = values(name), values(base)
    return {key: value for key, value in new.items() if value != old[key] and key != "derived"}


@pytest.mark.slow
@pytest.mark.parametrize("name", SHIPPED + VARIANTS)
def test_every_config_traces_a_training_step(name):
    named = {"model.name": "deit_tiny", "data.image_size": 224} if "evaluate" in name else {}
    config = resolve(rv.load_config(name), named, training=True)
    settings = build_step_settings(config, steps_per_epoch=100, mesh=make_mesh())
    model = abstract_model(config)
    state = jax.eval_shape(initial_state, model, settings)
    pixels = jax.ShapeDtypeStruct((config.batch_size, *model.input_shape), jnp.uint8)
    labels = jax.ShapeDtypeStruct((config.batch_size,), jnp.int32)
    after, metrics = jax.eval_shape(train_step, state, pixels, labels, settings)
    assert after == state
    assert metrics["loss"].shape == ()
    if name in OF_THE_PAPER:  # PRM's patch is 4 pixels at 32×32, and 16 at 224×224.
        assert settings.warmup.grid == {32: 8, 224: 14}[config.data.image_size]
        assert config.eval.attacks == "pgd20,cw20,pgd100,autoattack"


def test_the_datasets_differ_as_the_paper_says():
    assert differences("imagenette_vitb.py", "cifar_vitb.py") == {
        "data.name": "imagenette/full-size",
        "data.image_size": 224,
        "data.resize": "square",
        "data.mean": (0.485, 0.456, 0.406),
        "data.std": (0.229, 0.224, 0.225),
        "model.patch_size": 16,
    }
    assert differences("imagenet_vitb.py", "imagenette_vitb.py") == {
        "data.name": "imagenet2012",
        "model.pretrained": "google/vit-base-patch16-224-in21k",
        "epochs": 10,
        "batch_size": 512,
        "threat.eps": 4 / 255,
        "attack.steps": 5,
        "warmup.epochs": 2,
        "optimizer.lr_drops": (5, 7),
        "model.new_head": False,
    }


def test_the_families_differ_as_the_paper_says():
    assert differences("imagenet_swinb.py", "imagenet_vitb.py") == {
        "model.name": "swin_base",
        "model.pretrained": "microsoft/swin-base-patch4-window7-224-in22k",
        "model.patch_size": 4,
        "model.window_size": 7,
        "optimizer.momentum": 0.5,
    }
    assert differences("cifar_wrn50.py", "cifar_vitb.py:vanilla") == {
        "model.patch_size": 0,
        "model.name": "wide_resnet50_2",
        "model.pretrained": "timm/wide_resnet50_2.racm_in1k",
        "model.stem": "cifar",
    }
    assert values("imagenette_resnet50.py")["model.stem"] == "imagenet"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("imagenet_vitb.py:vanilla", {"warmup.ard": False, "warmup.prm": False}),
        ("cifar_resnet50.py:noclip", {"optimizer.clip_norm": 0}),
        ("cifar_deit.py:ard,trades", {"warmup.prm": False, "method": "trades"}),
        ("cifar_deit.py:ard,prm,tiny", {}),
        (
            "cifar_convit.py:prm,base",
            {
                "warmup.ard": False,
                "model.name": "convit_base",
                "model.pretrained": "timm/convit_base.fb_in1k",
            },
        ),
        (
            "imagenet_swinb.py:released",
            {"warmup.draws": "released", "attack.step_size": 1 / 255, "optimizer.lr_drops": (5, 8)},
        ),
    ],
)
def test_a_variant_changes_what_it_names_alone(name, expected):
    assert differences(name, name.partition(":")[0]) == expected


def test_each_published_row_has_a_config_of_its_own_and_each_config_is_documented():
    page = (ROOT / "docs/paper.md").read_text()
    rows = re.findall(r"^\| .*`--config=configs/(\S+)`.*\d\d\.\d\d", page, re.MULTILINE)
    assert len({str(values(row)) for row in rows}) == len(rows) == 8 + 4
    assert all(Path(name).name in page for name in OF_THE_PAPER)
