"""What a new run must know of its pretrained weights before it reads any image."""

from typing import Any

from robust_vit_jax.models.preprocessing import stated_colours
from robust_vit_jax.runs.workdir import is_workdir, open_workdir
from robust_vit_jax.weights.read import EXPORT_SECTION, read_config


def inherited_settings(source: str) -> dict[str, Any]:
    """Returns how a run or an export reads and splits images, as `data` keys. It reads no weights.

    Other weights state none of these.
    """
    splitting = {}
    if is_workdir(source):
        with open_workdir(source) as workdir:
            config = workdir.saved_config("As pretrained weights, give a run that has trained.")
        stated = config and config.data.to_dict()
        if stated and stated["name"] != "digits":  # Another split would test on few new images.
            splitting = {"split_by": stated["split_by"]}
    else:
        stated = read_config(source).get(EXPORT_SECTION, {}).get("preprocessing")
    if not stated:
        return {}
    colours = stated_colours(stated.get("background", ""), stated.get("bit_depth", 16))
    return vars(colours) | splitting
