"""The version of a checkpoint's metadata, and its upgrade. docs/workdir.md describes the format."""

from collections.abc import Mapping
from typing import Any

from robust_vit_jax.config import stored as stored_config
from robust_vit_jax.config.resolve import flatten
from robust_vit_jax.errors import UserError
from robust_vit_jax.weights.read import upgrade_provenance

CHECKPOINT_VERSION = 4


def upgrade(stored: Mapping[str, Any], step: int, name: str) -> dict[str, Any]:
    """Returns the metadata of the checkpoint `name` with every field that is written today.

    Its `config` has the keys that the checkpoint vouches for, by their dotted names. A checksum
    or a count that was not recorded is None.
    """
    if (version := stored["format_version"]) > CHECKPOINT_VERSION:
        raise UserError(
            f"{name} has format version {version}, and this release reads up to "
            f"{CHECKPOINT_VERSION}. Upgrade robust_vit_jax."
        )
    if "config" in stored:
        config = stored_config.upgrade(stored["config"])
    else:
        config = flatten({"threat": stored["threat"]})
    return {
        "checksums": dict.fromkeys(("params", "batch_stats", "momentum")),
        "skipped_steps": 0,
        "extra_fingerprint": None,
        "content_fingerprint": None,
        "data_rules": 1,
        "precisions": ["not recorded"],
        "training_images": None,
        "user_code": {},
        "budget": None,
        "steps_per_epoch": step / max(stored["epoch"], 1),  # This is exact at the end of an epoch.
        **stored,
        "config": config,
        "provenance": upgrade_provenance(stored.get("provenance", {})),
    }
