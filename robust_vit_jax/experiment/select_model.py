"""Selects the model that a work directory evaluates or exports."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from ml_collections import ConfigDict

from robust_vit_jax.config.derived import configured_colours, uses_labels
from robust_vit_jax.data.dataset import Dataset
from robust_vit_jax.data.labels import find_classes
from robust_vit_jax.errors import UserError
from robust_vit_jax.evaluation.report import CheckpointFacts
from robust_vit_jax.experiment.build_model import configured_model, settle_config
from robust_vit_jax.experiment.takes_images import TakesImages
from robust_vit_jax.models.classifier import Classifier
from robust_vit_jax.models.provenance import Provenance
from robust_vit_jax.runs.checkpoints import Checkpoint, restore
from robust_vit_jax.runs.run import Run

_Model = TypeVar("_Model", bound=TakesImages)


@dataclasses.dataclass(frozen=True)
class SelectedModel(Generic[_Model]):
    """A model to evaluate or export, with its origin and any warnings about it.

    `checkpoint` is None for pretrained weights. `origin` is the report's `checkpoint` field.
    `trained` is the config that made the checkpoint, even if config.json has since been edited.
    `labels` has the model's label for each class of the dataset that it is to be evaluated on.
    """

    model: _Model
    provenance: Provenance
    checkpoint: Checkpoint | None
    origin: CheckpointFacts
    warnings: list[str]
    trained: ConfigDict | None = None
    unfinished: bool = False
    labels: Sequence[int] = ()


def select_model(
    run: Run, dataset: Dataset | None = None, module: Any = None
) -> SelectedModel[Classifier]:
    """Returns the checkpoint that `eval.checkpoint` names or, without any, `model.pretrained`."""
    config, workdir = run.config, run.folder
    if restored := restore(workdir, config.eval.checkpoint, module=module):
        checkpoint, epoch = restored.checkpoint, restored.checkpoint.metadata["epoch"]
        origin = CheckpointFacts(kind=restored.kind, step=checkpoint.step, epoch=epoch)
        done = restored.found[-1].metadata["epoch"]
        planned = (run.saved or config).epochs
        unfinished = f"Training is unfinished: {done} of {planned} epochs are complete."
        warnings = [unfinished] if done < planned else []
        trained, edited = run.trained_config(checkpoint)
        warnings += [edited] if edited else []
        preprocessing = restored.model.preprocessing.with_colours(configured_colours(config))
        model = restored.model.replace(preprocessing=preprocessing)
        # The order that training was given is that of the weights that it started from.
        order = "" if config.data.classes == trained.data.classes else config.data.classes
        if dataset:
            check_has_head(model, trained)
        labels = _labels(run, model, dataset, True, order)
        facts = checkpoint, origin, warnings, trained, done < planned, labels
        return SelectedModel(model, restored.provenance, *facts)
    if not config.model.pretrained:
        raise UserError(
            f"{workdir} has no checkpoint. Train first, choose another --workdir, or set "
            "model.pretrained."
        )
    if "data.image_size" in config.derived and not run.saved:
        config.data.image_size = 0  # The default size is one to train at.
    model, provenance, changes = configured_model(config, dataset, training=False)
    settle_config(config, model)
    if changes.new:
        raise UserError(
            f"{workdir} has no checkpoint, and part of the pretrained model would be random "
            f"({min(changes.new)}). Train first, or leave out the key that replaces it."
        )
    warnings = [
        f"The weights were not trained at these sizes ({reason}). Set data.image_size and "
        "model.patch_size to 0 for their own."
        for reason in changes.adapted
    ]
    labels = _labels(run, model, dataset, provenance.names_classes, config.data.classes)
    return SelectedModel(model, provenance, None, {"kind": "pretrained"}, warnings, labels=labels)


def check_has_head(model: Classifier, trained: ConfigDict | None) -> None:
    if trained and not uses_labels(trained) and model.num_classes == 1:
        raise UserError(
            "This run hardened a backbone, which has no classes. To train a classifier from it, "
            "give its work directory to robust-vit harden IMAGES --from."
        )


def _labels(
    run: Run, model: Classifier, dataset: Dataset | None, named: bool, order: str
) -> list[int]:
    """Returns the model's label for each of the dataset's classes, or refuses an unknown class."""
    if dataset is None:
        return []
    found = find_classes(dataset, model.class_names, named, order) or [None]
    if None in found:
        raise UserError(
            f"The model in {run.folder} was trained on other classes than this dataset has: it "
            f"does not know {dataset.class_names[found.index(None)]!r}. Name each class as it "
            "does, or set data.classes to a file with the dataset's name for each of its "
            f"{model.num_classes:,} logits."
        )
    return [label for label in found if label is not None]
