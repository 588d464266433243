"""The checkpoints of a work directory. `docs/workdir.md` describes the format."""

import dataclasses
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint.experimental.v1 as ocp

from robust_vit_jax.classifier import Classifier, describe_model, variables, without_weights
from robust_vit_jax.errors import UserError, first_line, unknown
from robust_vit_jax.models.network import variable_shapes

FORMAT_VERSION = 2
FOLDER = "checkpoints"
CHOICES = ("auto", "best", "last")


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A complete checkpoint on disk. `score` is its held-out PGD accuracy, if any was held out."""

    path: Path
    step: int
    score: float | None
    metadata: dict[str, Any]

    def read_model(self) -> Classifier:
        model = without_weights(self.metadata)
        shapes = variable_shapes(model.network)
        return model.replace(
            **{item: self.read(item, like) for item, like in shapes.items() if like}
        )

    def read(self, item: str, like: Any) -> Any:
        """That item's arrays on the default device, whatever devices they were saved from."""
        on_host = jax.tree.map(lambda x: np.empty(x.shape, x.dtype), like)
        try:
            arrays = ocp.load_checkpointables(self.path, {item: on_host})[item]
        except Exception as error:  # Orbax raises plain Exception for unreadable arrays.
            raise _damaged(self.path, error) from error
        return jax.device_put(arrays)


def list_checkpoints(workdir: Path) -> list[Checkpoint]:
    """Oldest first."""
    folders = (workdir / FOLDER).resolve().glob("*")
    return sorted((_open(path) for path in folders if path.name.isdecimal()), key=lambda c: c.step)


def choose_checkpoint(found: list[Checkpoint], which: str) -> tuple[str, Checkpoint]:
    """The `best` or `last` checkpoint and which it is; `auto` is the best if there are scores."""
    if which not in CHOICES:
        raise unknown("checkpoint", which, CHOICES)
    scored = [checkpoint for checkpoint in found if checkpoint.score is not None]
    if scored and which != "last":
        return "best", max(scored, key=lambda checkpoint: (checkpoint.score, checkpoint.step))
    if which == "best":
        raise UserError(
            f"{found[-1].path.parents[1]} held out no images, so it has no best checkpoint. Take "
            "the last."
        )
    return "last", found[-1]


class CheckpointWriter:
    """Saves in the background, and keeps the latest checkpoint and the best."""

    def __init__(self, workdir: Path, metadata: dict[str, Any]) -> None:
        policies = ocp.training.preservation_policies
        best = policies.BestN(
            get_metric_fn=lambda metrics: (metrics["score"], metrics["step"]),
            n=1,
            keep_checkpoints_without_metrics=False,
        )
        self._metadata = metadata
        self._checkpointer = ocp.training.Checkpointer(
            (workdir / FOLDER).resolve(),
            preservation_policy=policies.AnyPreservationPolicy([policies.LatestN(1), best]),
            cleanup_tmp_directories=True,
        )

    def save(
        self, step: int, epoch: int, model: Classifier, momentum: Any, score: float | None
    ) -> None:
        weights = {item: tree for item, tree in variables(model).items() if tree}
        progress = {"format_version": FORMAT_VERSION, "epoch": epoch, "score": score}
        self._checkpointer.save_checkpointables_async(
            step,
            {**weights, "momentum": momentum},
            force=True,
            metrics=None if score is None else {"score": score, "step": step},
            custom_metadata={**progress, **describe_model(model), **self._metadata},
        )

    def close(self) -> None:
        """Waits until all is on disk."""
        self._checkpointer.close()


def _open(path: Path) -> Checkpoint:
    try:
        metadata: Any = ocp.checkpointables_metadata(path).custom_metadata
        version = metadata["format_version"]
    except Exception as error:
        raise _damaged(path, error) from error
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade robust_vit_jax."
        )
    return Checkpoint(path, int(path.name), metadata["score"], metadata)


def _damaged(path: Path, error: Exception) -> UserError:
    return UserError(
        f"Cannot read the checkpoint {path} ({first_line(error)[:200]}). Restore it from a copy, "
        "or move it away to go on from an earlier one."
    )
