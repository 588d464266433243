"""What a new run must know of its pretrained weights before it reads any image."""

from robust_vit_jax.models.preprocessing import Colours, stated_colours
from robust_vit_jax.runs.workdir import is_workdir, open_workdir
from robust_vit_jax.weights.read import EXPORT_SECTION, read_config


def inherited_colours(source: str) -> Colours:
    """Returns how a run or an export reads transparent and 16-bit images. It reads no weights."""
    if is_workdir(source):
        with open_workdir(source) as workdir:
            config = workdir.saved_config("As pretrained weights, give a run that has trained.")
        stated = config.data.to_dict() if config else {}
    else:
        stated = read_config(source).get(EXPORT_SECTION, {}).get("preprocessing", {})
    return stated_colours(stated.get("background", ""), stated.get("bit_depth", 16))
