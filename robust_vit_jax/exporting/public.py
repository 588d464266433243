"""Chooses the facts of a config and of a report that an export may publish.

Everything here is a list of what may pass, so that a new key, field or warning stays private.
"""

import importlib.util
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import huggingface_hub
from ml_collections import ConfigDict

from robust_vit_jax.evaluation.attack_names import is_own
from robust_vit_jax.evaluation.report import Report
from robust_vit_jax.weights import hub
from robust_vit_jax.weights.read import hub_name

# The values of these keys are chosen from this package's own words.
_KEYS_OF_WORDS = {
    *("method", "precision", "layout", "threat.norm", "attack.name", "warmup.draws"),
    *("model.name", "model.stem", "model.activation", "model.shortcut", "model.pooling"),
    *("data.resize", "data.interpolation", "data.background", "data.random_crop"),
    *("optimizer.name", "optimizer.schedule", "optimizer.freeze"),
}
# These fields hold only numbers, and the names of attacks, norms, flags and libraries.
_REPORT_FIELDS = (
    *("examples", "accuracy", "intervals", "worst_case", "stages", "curve", "target_success"),
    *(
        "threat",
        "threats",
        "union",
        "step_size",
        "seed",
        "precision",
        "passes",
        "flags",
        "versions",
    ),
    *("training", "tested_training_images"),
)
_HUB_CONFIGS = hub.CONFIG, hub.OPEN_CLIP_CONFIG
_BY_ATTACK = ("accuracy", "intervals", "attacks", "passes", "target_success")


def public_settings(config: ConfigDict, prefix: str = "") -> dict[str, Any]:
    """Returns the training settings that are numbers, switches or this package's own words."""
    settings = {}
    for name, value in config.items():
        if isinstance(value, ConfigDict):
            if name != "eval":
                settings[name] = public_settings(value, f"{prefix}{name}.")
        elif prefix + name in _KEYS_OF_WORDS or (name != "derived" and _is_numeric(value)):
            settings[name] = value
    return settings


def _is_numeric(value: Any) -> bool:
    items = value if isinstance(value, tuple | list) else [value]
    return all(isinstance(item, int | float) for item in items)


def public_weights(source: str) -> str | None:
    """Returns the Hub name that `model.pretrained` is, or None if it may be a path.

    A path such as runs/first looks like a name, and may have moved since. So only the Hub's cache
    shows that it was one.
    """
    if os.path.lexists(source) or not (name := hub_name(source)):
        return None
    cached = (huggingface_hub.try_to_load_from_cache(name, file) for file in _HUB_CONFIGS)
    return name if any(isinstance(path, str) for path in cached) else None


def public_dataset(name: str) -> str | None:
    """Returns the name of a dataset that this package or TFDS ships, or None for the user's own."""
    name = re.split("[/:]", name)[0]
    if name == "digits":
        return name
    tfds = importlib.util.find_spec("tensorflow_datasets")  # Importing it would take seconds.
    if not (tfds and tfds.origin and re.fullmatch(r"\w+", name)):
        return None
    files = f"datasets/{name}", f"url_checksums/{name}.txt"
    return name if any((Path(tfds.origin).parent / file).exists() for file in files) else None


def public_report(report: Report, class_names: Sequence[str]) -> Report:
    """Returns the report's figures, without its verdict, its warnings and its origins."""
    stored: dict[str, Any] = dict(report)
    # A report calls each class as its test folder did, which need not be as the model does.
    names = [row["class"] if row["class"] in class_names else "?" for row in report["per_class"]]
    per_class = [
        {"class": name, **{field: row[field] for field in ("examples", "accuracy", "worst_case")}}
        for name, row in zip(
            class_names if len(names) == len(class_names) else names,
            stored["per_class"],
            strict=True,
        )
    ]
    figures = {field: stored[field] for field in _REPORT_FIELDS if field in stored}
    figures = _with_numbered_attacks({**figures, "per_class": per_class}, {})
    return cast(Report, {**figures, "verdict": "", "warnings": []})


def _with_numbered_attacks(value: Any, numbers: dict[str, int], field: str = "") -> Any:
    """Replaces the name of each of the user's own attacks with a number."""
    if isinstance(value, list):
        return [_with_numbered_attacks(item, numbers) for item in value]
    if not isinstance(value, dict):
        return value
    if field not in _BY_ATTACK:
        return {key: _with_numbered_attacks(item, numbers, key) for key, item in value.items()}
    return {
        f"Own attack {numbers.setdefault(name, len(numbers) + 1)}" if is_own(name) else name: item
        for name, item in value.items()
    }
