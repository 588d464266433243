"""Which model a work directory stands for, when it is evaluated or exported."""

import dataclasses
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from robust_vit_jax.checkpoints import Checkpoint, choose_checkpoint, list_checkpoints
from robust_vit_jax.classifier import Classifier
from robust_vit_jax.data.dataset import Dataset
from robust_vit_jax.errors import UserError
from robust_vit_jax.training.experiment import configured_model
from robust_vit_jax.training.workdir import saved_config


@dataclasses.dataclass(frozen=True)
class Choice:
    """`origin` is the report's `checkpoint` field. Pretrained weights have no `checkpoint`."""

    model: Classifier
    checkpoint: Checkpoint | None
    origin: dict[str, Any]
    warnings: list[str]


def choose_model(config: ConfigDict, workdir: Path, channels: int | None = None) -> Choice:
    """The work directory's model or, where it has none, `model.pretrained`."""
    if checkpoints := list_checkpoints(workdir):
        kind, checkpoint = choose_checkpoint(checkpoints, config.eval.checkpoint)
        origin = {"kind": kind, "step": checkpoint.step, "epoch": checkpoint.metadata["epoch"]}
        done, planned = checkpoints[-1].metadata["epoch"], (saved_config(workdir) or config).epochs
        unfinished = f"Training is unfinished: {done} of {planned} epochs are complete."
        warnings = [unfinished] if done < planned else []
        return Choice(checkpoint.read_model(), checkpoint, origin, warnings)
    if not config.model.pretrained:
        raise UserError(
            f"{workdir} has no checkpoint. Train first, choose another --workdir, or set "
            "model.pretrained."
        )
    model, changes = configured_model(config, channels)
    if changes.new:
        raise UserError(
            f"{workdir} has no checkpoint, and part of the pretrained model would be random "
            f"({min(changes.new)}). Train first, or set model.stem=auto."
        )
    warnings = [
        f"The weights were not trained at these sizes ({reason}). Set data.image_size and "
        "model.patch_size to their own."
        for reason in changes.adapted
    ]
    return Choice(model, None, {"kind": "pretrained"}, warnings)


def check_fits_dataset(chosen: Choice, config: ConfigDict, workdir: Path, dataset: Dataset) -> None:
    ours, theirs = chosen.model.class_names, dataset.class_names
    if chosen.checkpoint:
        if ours != theirs:
            raise UserError(
                f"The model in {workdir} was trained on other classes than this dataset has. Set "
                "data.dir to images in class folders of the same names."
            )
        trained_on = chosen.checkpoint.metadata["data_fingerprint"]
        if dataset.drawn_test and dataset.fingerprint != trained_on:
            raise UserError(
                f"These are not the files that {workdir} was trained on, so a test set drawn from "
                "them may hold training images. Restore the files, or give a data.dir with train/ "
                "and test/."
            )
    elif len(ours) != len(theirs):
        raise UserError(
            f"{workdir} has no checkpoint, and {config.model.pretrained} tells {len(ours)} classes "
            f"apart where the dataset has {len(theirs)}. Train first."
        )
    elif ours != theirs and set(ours) == set(theirs):
        raise UserError(
            f"{config.model.pretrained} has the dataset's classes in another order. Rename the "
            "class folders so that they sort as the model's classes do."
        )
