"""Asks, in one message, for all that a checkpoint leaves open."""

from robust_vit_jax.errors import UserError
from robust_vit_jax.models.family import Untold
from robust_vit_jax.models.preprocessing import CLIP, IMAGENET

NORMALIZATION = "mean and std"
HOW_LARGE = Untold("how large its images are", "their side in pixels")
HOW_TO_NORMALIZE = Untold(
    "how to normalise images",
    "those that it was trained with: 0 and 1 for raw pixels, or {} and {} for ImageNet's".format(
        *(",".join(map(str, values)) for values in IMAGENET)
    ),
)
HOW_CLIP_NORMALIZES = HOW_TO_NORMALIZE._replace(
    answers="those that it was trained with, which for most CLIPs are {} and {}".format(
        *(",".join(map(str, values)) for values in CLIP)
    )
)
# A question is filed under the argument of `create_model`, which is mostly a key of `model` too.
_KEYS = {NORMALIZATION: "data.mean and data.std", "image_size": "data.image_size"}


class Questions(UserError):
    """The error for a `source` of weights that leaves open what is `asked`."""

    source: str
    asked: dict[str, Untold]


def config_key(name: str) -> str:
    """Returns the key that answers the question of that name."""
    return name if "." in name else _KEYS.get(name, f"model.{name}")


def how_to_resize(obstacle: str) -> Untold:
    question = f"how to get square images, since its preprocessing {obstacle}"
    return Untold(question, "square or crop, whichever is nearer")


def questions(source: str, asked: dict[str, Untold], by_config: bool = False) -> Questions:
    """Returns the error that names every key to set. A dotted key has no argument in Python."""
    unknown = ", nor ".join(untold.question for untold in asked.values())
    cures = " ".join(f"Set {config_key(name)} to {each.answers}." for name, each in asked.items())
    if not (by_config or any("." in name for name in asked)):
        cures += f" In create_model, give {' and '.join(asked)}."
    error = Questions(f"{source} does not say {unknown}. {cures}")
    error.source, error.asked = source, asked
    return error
