"""Records where a model's weights come from, as far as that affects its evaluation."""

import dataclasses
import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from robust_vit_jax.errors import UserError, first_line

TRAINING_IMAGES = "training_images.npy"


@dataclasses.dataclass(frozen=True, eq=False)
class Provenance:
    """The facts about a model's origin that a report must mention.

    They change nothing that a model computes, so all instances compare equal, and `jax.tree.map`
    can average models of different origins. The price is that a jitted function which returns its
    model gives it the provenance of the first model that it was called with.

    Attributes:
        guesses: what the import of the weights had to assume, in sentences for the report.
        departures: how the model was told to differ from its checkpoint. Training clears these.
        names_classes: False if the class names are only the indices of the logits.
        training_images: the sorted `image_digest` of every image that is known to have been used to
            train or select the model.
    """

    guesses: tuple[str, ...] = ()
    departures: tuple[str, ...] = ()
    names_classes: bool = True
    training_images: np.ndarray | None = None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Provenance)

    def __hash__(self) -> int:
        return 0

    @property
    def warnings(self) -> list[str]:
        return [*self.guesses, *self.departures]

    def to_dict(self) -> dict[str, Any]:
        """Returns what a checkpoint or an export stores. Training images get a separate file."""
        return {"guesses": self.warnings, "names_classes": self.names_classes}

    def trained_on(self, digests: Iterable[int]) -> np.ndarray:
        """Returns, for each image digest, whether it is among the training images."""
        wanted, known = np.fromiter(digests, np.uint64), self.training_images
        if known is None or not len(known):
            return np.zeros(len(wanted), bool)
        return np.asarray(known[np.searchsorted(known, wanted) % len(known)] == wanted)


def stored_provenance(description: Any) -> Provenance:
    """Reads the provenance from the output of `describe_model`, as any release wrote it."""
    stored = description.get("provenance", {})
    return Provenance(tuple(stored.get("guesses", ())), (), stored.get("names_classes", True))


def image_digest(pixels: np.ndarray) -> int:
    """Returns a 64-bit hash of uint8[height, width, channels]. Grey hashes as its RGB copy."""
    if pixels.shape[2] == 1:
        pixels = pixels.repeat(3, axis=2)
    digest = hashlib.sha256(repr(pixels.shape).encode())
    digest.update(np.ascontiguousarray(pixels).data)
    return int.from_bytes(digest.digest()[:8])


def read_training_images(file: Path) -> np.ndarray | None:
    """Reads the training images' digests from a work directory or an export, if it has them."""
    try:
        return np.load(file) if file.exists() else None
    except (ValueError, EOFError) as error:
        raise UserError(
            f"{file} is damaged ({first_line(error)}). Restore it, or delete it to go on without "
            "the check that no test image was trained on."
        ) from error


def overlap_warning(count: int, total: int, example: str) -> str:
    """Returns the warning that some test images were used to train or select the model."""
    return (
        f"{count:,} of the {total:,} test images, such as {example}, are images that the model was "
        "trained on or chosen by, so these figures flatter it. Test on other images."
    )
