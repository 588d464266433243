"""Asks, in one message, for all that a checkpoint leaves open."""

from robust_vit_jax.errors import UserError
from robust_vit_jax.models.family import Untold

NORMALIZATION = "mean and std"
# A question is filed under the argument of `create_model`, which is mostly a key of `model` too.
_KEYS = {NORMALIZATION: "data.mean and data.std", "image_size": "data.image_size"}


def questions(source: str, asked: dict[str, Untold]) -> UserError:
    """Returns the error that names every key to set. A dotted key has no argument in Python."""
    keys = {name: name if "." in name else _KEYS.get(name, f"model.{name}") for name in asked}
    unknown = ", nor ".join(untold.question for untold in asked.values())
    cures = " ".join(f"Set {keys[name]} to {untold.answers}." for name, untold in asked.items())
    in_python = f" In create_model, give {' and '.join(asked)}."
    by_config = any("." in name for name in asked)
    return UserError(f"{source} does not say {unknown}. {cures}{'' if by_config else in_python}")
