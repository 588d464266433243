"""Small models, configs and datasets for the tests."""

import json
import os
import re
import zlib
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from PIL import Image

import robust_vit_jax as rv
from robust_vit_jax.config.resolve import resolve

SIZES = {"width": 16, "depth": 3, "heads": 2, "mlp_ratio": 2.0, "image_size": 8, "patch_size": 2}
# A small network of each kind, as a name and arguments of create_model. tests/oracles.py has each
# in timm.
_RESNET = {"width": 4, "stages": (2, 1, 1, 1)}
_CONVNEXT = {"width": 8, "stages": (1, 2, 1, 1), "image_size": 38}
SMALL = {
    "vit": ("vit", SIZES),
    "conv_stem": ("vit", {**SIZES, "stem": "conv", "patch_size": 4}),
    "legacy": ("vit_small_legacy", SIZES),
    "distilled": ("deit_tiny", SIZES),
    "dinov2": ("dinov2_small_reg", SIZES),
    "clip": ("clip_base", {**SIZES, "activation": "quick_gelu"}),
    "deit3_mean": ("deit3_small", SIZES),
    "convnext": ("convnext_tiny", _CONVNEXT),
    "convit": ("convit_tiny", {**SIZES, "depth": 4, "heads": 4}),
    # Stages of 16, 8 and 4 tokens a side: the last is one window, and does not shift.
    "swin": (
        "swin_tiny",
        {
            "width": 8,
            "heads": 2,
            "stages": (2, 2, 2),
            "image_size": 32,
            "patch_size": 2,
            "window_size": 4,
        },
    ),
    # Stages of 9, 5 and 3: windows and merging pad, and the last window shrinks.
    "swin_padded": (
        "swin_tiny",
        {
            "width": 8,
            "heads": 2,
            "stages": (2, 3, 1),
            "image_size": 18,
            "patch_size": 2,
            "window_size": 4,
        },
    ),
    "resnet18": ("resnet18", {**_RESNET, "image_size": 64}),
    "resnet50": ("resnet50", {**_RESNET, "image_size": 45}),
    "wide_cifar": ("wide_resnet50_2", {**_RESNET, "image_size": 32, "stem": "cifar"}),
}
FAMILIES = ["vit", "convit", "swin_padded", "convnext", "resnet18"]  # One of each.
# timm's loader cannot build these.
BEYOND_TIMM = {
    "enlarged": ("vit", {**SIZES, "patch_size": 7, "enlarged_size": 21}),
    "both_poolings": ("dinov2_small_reg", {**SIZES, "pooling": "token_and_mean"}),
    "convnext_stem": ("convnext_tiny", {**_CONVNEXT, "stem": "conv"}),
    "convnext_deep_stem": ("convnext_base", {**_CONVNEXT, "stem": "conv"}),
    "no_pool": ("resnet18", {**_RESNET, "image_size": 16, "stem": "cifar_no_pool"}),
    "wrn": ("wrn_28_10", {"width": 8, "stages": (2, 1, 1), "image_size": 16}),
    "dm_wrn": ("dm_wrn_28_10", {"width": 8, "stages": (2, 1, 1), "image_size": 18}),
    "preact": ("preact_resnet18", {**_RESNET, "image_size": 16, "shortcut": "raw"}),
    "dm_preact": ("dm_preact_resnet18", {**_RESNET, "image_size": 16}),
}


def slow_except(quick, cases):
    """Marks each case as slow, unless it or its first value is among the `quick` ones."""
    rows = [case if isinstance(case, tuple) else (case,) for case in cases]
    return [
        pytest.param(*row, marks=() if row in quick or row[0] in quick else pytest.mark.slow)
        for row in rows
    ]


def tiny_model(kind="vit", **changes):
    """A model whose parameters are far from their initial zeros and ones."""
    name, sizes = (SMALL | BEYOND_TIMM)[kind]
    model = rv.create_model(name, **{**sizes, "num_classes": 5, **changes})
    random = np.random.default_rng(0)
    # Nothing normalises the sums of a pre-activation network, so more would saturate its softmax.
    spread = 0.05 if model.network.family == "preact_resnet" else 0.2

    def shake(leaf):
        return np.asarray(leaf) + spread * random.standard_normal(leaf.shape, np.float32)

    return model.replace(params=jax.device_put(jax.tree.map(shake, model.params)))


def random_batch(count=4, shape=(8, 8, 3), classes=5):
    """Images with many pixels at exactly 0 and 1, and labels."""
    random = np.random.default_rng(1)
    images = random.uniform(-0.2, 1.2, (count, *shape)).clip(0, 1).astype(np.float32)
    return images, random.integers(classes, size=count, dtype=np.int32)


def relative_error(actual, expected):
    return np.abs(np.asarray(actual) - np.asarray(expected)).max() / np.abs(expected).max()


# Four epochs of five steps on digits, three of them in the warm-up.
SHORT_RUN = {
    "epochs": 4,
    "batch_size": 16,
    "log_every": 3,
    "precision": "float32",
    "model.width": 16,
    "model.depth": 2,
    "model.heads": 2,
    "data.train_limit": 100,
    "data.holdout": 0.16,
    "data.crop_padding": 1,
    "mix.prob": 0.5,
    "attack.steps": 3,
    "attack.step_size": 0.04,
    "warmup.epochs": 3,
    "optimizer.lr_drops": "3",
    "eval.attacks": "pgd10",
    "eval.limit": 37,
}


def short_config(**changes):
    """Keyword `a__b` sets the key `a.b`."""
    changes = {name.replace("__", "."): value for name, value in changes.items()}
    return resolve(rv.load_config("configs/quickstart.py"), {**SHORT_RUN, **changes})


def documented_code(heading):
    """The Python examples in one section of docs/python.md."""
    page = (Path(__file__).parents[1] / "docs/python.md").read_text()
    section = page.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return re.findall(r"```python\n(.*?)```", section, re.DOTALL)


def read_metrics(workdir):
    return [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def write_classes(root, counts, size=8):
    """Class folders of different images, each of a grey that tells its class but for one pixel."""
    for name, count in counts.items():
        (root / name).mkdir(parents=True)
        for index in range(count):
            image = Image.new("RGB", (size, size), (ord(name[0]),) * 3)
            mark = zlib.crc32(os.fsencode(f"{root.name}/{name}/{index}")).to_bytes(4)
            image.putpixel((size - 1, size - 1), tuple(mark[:3]))
            image.save(root / name / f"{index}.png")
    return root


@jax.jit
def input_gradient(model, images, labels, skip=None):
    def loss(x):
        return optax.softmax_cross_entropy_with_integer_labels(model(x, skip), labels).sum()

    return jax.grad(loss)(images)


def without_timing(workdir):
    return [{**line, "images_per_second": None} for line in read_metrics(workdir)]


def assert_same_run(workdir, expected, **options):
    for which in ("last", "best"):
        models = (rv.load(folder, checkpoint=which, **options) for folder in (workdir, expected))
        jax.tree.map(np.testing.assert_array_equal, *models)
    assert (workdir / "report.json").read_text() == (expected / "report.json").read_text()
