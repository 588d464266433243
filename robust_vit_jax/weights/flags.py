"""Reads the settings that a training script saved beside its weights, as a config.json."""

import argparse
from collections.abc import Mapping
from typing import Any


def saved_settings(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Returns what the `args` of a script like timm's, or Lightning's hyperparameters, state."""
    flags, hyper = _plain(saved.get("args")), _plain(saved.get("hyper_parameters"))
    # Lightning fixes no names, and a single `std` is as likely to be that of some noise.
    inputs = {key: hyper[key] for key in ("mean", "std") if _is_list(hyper.get(key))}
    inputs |= {k: flags[k] for k in ("mean", "std", "crop_pct", "interpolation") if flags.get(k)}
    if size := flags.get("input_size") or flags.get("img_size"):
        inputs["input_size"] = [3, *([*size, *size][-2:] if _is_list(size) else [size, size])]
    names = (part.get(key) for part in (flags, hyper) for key in ("model", "arch", "model_name"))
    config = {
        "architecture": next((n for n in (saved.get("arch"), *names) if isinstance(n, str)), None),
        "global_pool": flags.get("gp"),
        "bn_eps": flags.get("bn_eps"),
        "model_args": flags.get("model_kwargs"),
        "image_size": hyper.get("img_size") or hyper.get("image_size"),
        "label_names": _class_names(_plain(saved)) or _class_names(hyper),
        "pretrained_cfg": inputs,
    }
    return {key: value for key, value in config.items() if value}


def _class_names(entries: dict[str, Any]) -> list[str]:
    """Returns the names that a script took from its dataset, in the order of the logits."""
    indices = _plain(entries.get("class_to_idx"))
    if indices and set(map(repr, indices.values())) == set(map(repr, range(len(indices)))):
        return sorted(indices, key=indices.__getitem__)
    names = entries.get("class_names") or entries.get("classes") or ()
    return list(names) if _is_list(names) and all(isinstance(name, str) for name in names) else []


def _plain(flags: Any) -> dict[str, Any]:
    """Returns a namespace or a mapping as a dict, with lists in place of vectors."""
    flags = vars(flags) if isinstance(flags, argparse.Namespace) else flags
    return {
        key: value.tolist() if hasattr(value, "tolist") else value
        for key, value in (flags.items() if isinstance(flags, Mapping) else ())
        if getattr(value, "ndim", 1) <= 1
    }


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)
