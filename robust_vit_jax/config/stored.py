"""Brings a stored config, from config.json or from a checkpoint, to today's keys."""

from collections.abc import Mapping
from typing import Any

from robust_vit_jax.config.keys import KEYS
from robust_vit_jax.config.resolve import flatten

# Each key that a stored config can lack, with the value that describes what runs did without it.
# These are facts about stored runs, so they stay as they are when a default changes.
_BEFORE_THE_KEY_EXISTED = {
    "min_epoch_steps": 0,
    "checkpoint_minutes": 30.0,
    "minutes": 0.0,
    "max_drop": 100.0,
    "objective": "",
    # These were constants. The command that started such a run still resumes it with those.
    "derived": (
        *("attack.name", "attack.steps", "attack.step_size", "optimizer.lr", "optimizer.final_lr"),
        *("optimizer.lr_drops", "optimizer.warmup_epochs", "optimizer.weight_decay"),
        *("optimizer.momentum", "warmup.epochs", "warmup.eps_epochs", "warmup.patch_size"),
        *("model.patch_size", "model.new_head", "data.image_size", "data.crop_padding"),
        *("data.background", "data.bit_depth", "data.split_by", "data.skip_files"),
        *("eval.allow_training_images", "model.name", "warmup.ard"),
        *("data.random_crop", "data.min_crop_area", "data.color_jitter", "data.randaugment_ops"),
        *("min_epoch_steps", "data.balanced", "model.probe", "warmup.eps_delay", "eval.before"),
        *("optimizer.relative_lr", "model.enlarged_size"),
    ),
    "label_smoothing": 0.0,
    "ema_decay": 0.0,
    "layout": "auto",
    "accumulation": 1,
    "remat": False,
    "shard_parameters": False,
    "model.module": "",
    "model.architecture": "",
    "model.new_head": False,
    "model.own_classes": False,
    "model.probe": False,
    "model.enlarged_size": 0,
    "model.stages": (),
    "model.window_size": 0,
    "model.stem": "auto",
    "model.activation": "auto",
    "model.shortcut": "auto",
    "model.pooling": "auto",
    "model.norm_eps": 0.0,
    "data.layout": "auto",
    "data.label_column": "",
    "data.split_column": "",
    "data.literal_labels": False,
    "data.classes": "",
    "data.skip_files": True,
    "data.balanced": False,
    "data.split_by": "position",
    "data.resize": "auto",
    "data.resized_size": 0,
    "data.interpolation": "auto",
    "data.background": "",
    "data.bit_depth": 16,
    "data.random_crop": "padded",
    "data.min_crop_area": 0.08,
    "data.randaugment_ops": 0,
    "data.randaugment_magnitude": 9,
    "data.color_jitter": 0.0,
    "data.erase_prob": 0.0,
    "data.extra_images": "",
    "data.extra_share": 0.7,
    "data.workers": "auto",
    "attack.name": "pgd",
    "warmup.eps_epochs": 0.0,
    "warmup.eps_delay": 0.0,
    "awp.gamma": 0.0,
    "awp.after_epochs": 0.0,
    "optimizer.name": "sgd",
    "optimizer.relative_lr": 0.0,
    "optimizer.schedule": "drops",
    "optimizer.warmup_epochs": 0.0,
    "optimizer.final_lr": 0.0,
    "optimizer.nesterov": False,
    "optimizer.layer_decay": 1.0,
    "optimizer.freeze": (),
    "optimizer.beta2": 0.999,
    "eval.allow_training_images": True,
    "eval.threats": "",
    "eval.subset": "",
    "eval.curve": (),
    "eval.curve_attacks": "autoattack_fast",
    "eval.precision": "float32",
    "eval.save_adversarial": False,
    "eval.before": False,
}


def upgrade(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the value of every key in a stored config, by its dotted name.

    Raises:
        ValueError: if it lacks a key that every release wrote. No default ever stands in.
    """
    values = flatten(stored)
    if values.get("model.pretrained"):  # Before data.resize, the weights' own crop was not used.
        values.setdefault("data.resize", "square")
    if "derived" not in values and not (
        values.get("model.patch_size") or values.get("warmup.patch_size")
    ):  # PRM then ignored the size of the weights' own patches.
        values["warmup.patch_size"] = 16 if values.get("data.image_size", 0) > 64 else 4
    values.pop("eval.whole_folder", None)
    values = _BEFORE_THE_KEY_EXISTED | values
    if missing := [name for name in KEYS if name not in values]:
        raise ValueError(f"it lacks the key {missing[0]}")
    return values
