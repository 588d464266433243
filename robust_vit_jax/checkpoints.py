"""Reads the checkpoints of a work directory. `docs/workdir.md` describes the format."""

import dataclasses
import itertools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint.experimental.v1 as ocp
from etils import epath

from robust_vit_jax.buckets import bucket_files, in_bucket, reaching
from robust_vit_jax.checkpoint_paths import readable
from robust_vit_jax.classifier import Classifier, variables, with_provenance, without_weights
from robust_vit_jax.console import log
from robust_vit_jax.errors import UserError, first_line, may_pass, unknown
from robust_vit_jax.hosts import is_leader
from robust_vit_jax.models.network import variable_shapes
from robust_vit_jax.provenance import TRAINING_IMAGES, read_training_images
from robust_vit_jax.storage import CHECKPOINTS, DAMAGED, Workdir, appears

FORMAT_VERSION = 3
CHOICES = ("auto", "best", "last")
LATE_SCORE = "score"  # A file, since a checkpoint is saved before it is measured.


class _Damaged(Exception):
    def __init__(self, path: epath.Path, reason: str) -> None:
        super().__init__(f"Cannot read the checkpoint {path} ({reason[:200]}).")
        self.path = path


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A complete checkpoint. `score` is its held-out PGD accuracy, if that was measured."""

    path: epath.Path
    step: int
    score: float | None
    metadata: dict[str, Any]

    def read_model(self, module: Any = None) -> Classifier:
        model = without_weights(self.metadata, module)
        shapes = variable_shapes(model.network)
        return model.replace(
            **{item: self.read(item, like) for item, like in shapes.items() if like}
        )

    def read_the_rest(self, model: Classifier) -> dict[str, Any]:
        """The items that only training needs. Each has the shape of one of the model's."""
        own = variables(model)
        items = self.metadata.get("checksums", ["momentum"])  # Older ones may list none.
        return {
            item: self.read(item, model.batch_stats if "batch_stats" in item else model.params)
            for item in items
            if item not in own
        }

    def read(self, item: str, like: Any) -> Any:
        """That item's arrays on the default device, whatever devices they were saved from."""
        return jax.device_put(self.read_to_host(item, like))

    def read_to_host(self, item: str, like: Any) -> Any:
        on_host = jax.tree.map(lambda x: np.empty(x.shape, x.dtype), like)
        try:
            with readable(self.path) as path:
                arrays = ocp.load_checkpointables(path, {item: on_host})[item]
        except Exception as error:  # Orbax raises plain Exception for unreadable arrays.
            raise _failure(self.path, error, first_line(error)) from error
        words = (np.asarray(leaf).view(np.uint32) for leaf in jax.tree.leaves(arrays))
        found = sum(int(x.sum(dtype=np.uint32)) for x in words) % 2**32  # As `checksum` has it.
        if self.metadata.get("checksums", {}).get(item, found) != found:
            raise _Damaged(self.path, f"the checksum of its {item} is wrong")
        return arrays


@dataclasses.dataclass(frozen=True)
class Restored:
    """A checkpoint that could be read, which `kind` it is, and all that have metadata."""

    kind: str
    checkpoint: Checkpoint
    model: Classifier
    rest: dict[str, Any]
    found: list[Checkpoint]
    damaged: list[epath.Path]


@jax.jit
def checksum(tree: Any) -> jax.Array:
    """The sum of float32 arrays' bits, modulo 2³². It is the same however they are sharded."""
    words = (jax.lax.bitcast_convert_type(leaf, jnp.uint32) for leaf in jax.tree.leaves(tree))
    return jnp.stack([x.sum(dtype=jnp.uint32) for x in words]).sum(dtype=jnp.uint32)


def checkpoint_folder(workdir: Workdir) -> epath.Path:
    folder = f"{workdir}/{CHECKPOINTS}"
    return epath.Path(folder if in_bucket(folder) else os.path.realpath(folder))


def restore(
    workdir: Workdir, which: str, *, whole: bool = False, module: Any = None
) -> Restored | None:
    """The `best` or `last` checkpoint that is intact; `auto` is the best if there are scores.

    `whole` reads what training needs too. `module` is the user's own, if the run has one.
    """
    if which not in CHOICES:
        raise unknown("checkpoint", which, CHOICES)
    found, damaged = [], []
    for path in _finished(workdir):
        try:
            found.append(_open(path))
        except _Damaged as error:
            damaged.append(error)
    while found:
        kind, checkpoint = _choose(found, which, workdir)
        try:
            model = checkpoint.read_model(module)
            rest = checkpoint.read_the_rest(model) if whole else {}
        except _Damaged as error:
            damaged.append(error)
            found.remove(checkpoint)
            continue
        for problem in damaged:
            log.warning("%s Using that of step %d.", problem, checkpoint.step)
        record = read_training_images(workdir / TRAINING_IMAGES)
        model = with_provenance(model, training_images=record)
        return Restored(kind, checkpoint, model, rest, found, [d.path for d in damaged])
    if damaged:
        raise UserError(
            f"{damaged[0]} There is no other to go on from. Restore it from a copy, or choose "
            "another --workdir."
        ) from damaged[0]
    return None


def read_back(path: epath.Path, items: Mapping[str, Any]) -> None:
    """Raises unless the checkpoint holds items of those shapes, with the right checksums."""
    if not is_leader():
        appears(path)
    try:
        checkpoint = _open(path)
        for item, like in items.items():
            checkpoint.read_to_host(item, like)
    except _Damaged as error:
        raise OSError(f"{error} It has only just been saved; the earlier ones are kept") from error


def has_checkpoint(workdir: Workdir) -> bool:
    return bool(_finished(workdir))


def best_step(scores: Mapping[int, float | None]) -> int | None:
    """The latest of those with the highest score, if any has one."""
    scored = [(score, step) for step, score in scores.items() if score is not None]
    return max(scored)[1] if scored else None


def set_aside(paths: Sequence[epath.Path]) -> None:
    """Damaged checkpoints would count as the newest, and stand in the way of their steps."""
    for path in paths:
        folder = path.parent.parent / DAMAGED
        folder.mkdir(exist_ok=True)
        places = (folder / f"{path.name}.{number}" for number in itertools.count(1))
        place = next(place for place in places if not place.exists())
        if in_bucket(path):
            bucket_files().mv(os.fspath(path), os.fspath(place), recursive=True)
        else:
            path.rename(place)
        log.info("Moved %s to %s.", path, place)


def _finished(workdir: Workdir) -> list[epath.Path]:
    """Oldest first."""
    folder = checkpoint_folder(workdir)
    with reaching(folder):
        paths = [p for p in folder.iterdir() if p.name.isdecimal()] if folder.is_dir() else []
        # Orbax ends a save on a disk by renaming its folder, and in a bucket with this file.
        paths = [p for p in paths if not in_bucket(p) or (p / "commit_success.txt").exists()]
    return sorted(paths, key=lambda path: int(path.name))


def _choose(found: list[Checkpoint], which: str, workdir: Workdir) -> tuple[str, Checkpoint]:
    best = best_step({c.step: c.score for c in found})
    if best is not None and which != "last":
        return "best", next(checkpoint for checkpoint in found if checkpoint.step == best)
    if which == "best":
        raise UserError(
            f"{workdir} has measured no held-out images, so it has no best checkpoint. Take the "
            "last."
        )
    return "last", found[-1]


def _open(path: epath.Path) -> Checkpoint:
    try:
        with readable(path) as opened:
            metadata: Any = ocp.checkpointables_metadata(opened).custom_metadata
        version, score = metadata["format_version"], metadata.get("score")
        if score is None and (path / LATE_SCORE).exists():
            score = float((path / LATE_SCORE).read_text())
    except Exception as error:
        raise _failure(path, error, "its metadata is damaged") from error
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade robust_vit_jax."
        )
    return Checkpoint(path, int(path.name), score, metadata)


def _failure(path: epath.Path, error: Exception, reason: str) -> Exception:
    if may_pass(error):
        return OSError(f"Cannot read the checkpoint {path} just now ({first_line(error)[:200]})")
    return _Damaged(path, reason)
