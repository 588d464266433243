"""Which model a work directory stands for, when it is evaluated or exported."""

import dataclasses
from typing import Any

from ml_collections import ConfigDict

from robust_vit_jax.checkpoints import Checkpoint, restore
from robust_vit_jax.classifier import Classifier
from robust_vit_jax.console import verbatim
from robust_vit_jax.data.dataset import Dataset
from robust_vit_jax.data.labels import find_classes
from robust_vit_jax.errors import UserError
from robust_vit_jax.storage import Workdir
from robust_vit_jax.training.experiment import Experiment
from robust_vit_jax.training.initial import configured_model
from robust_vit_jax.training.workdir import saved_config, trained_config

_GUESSED = "The labels are a guess: {}. If that is wrong, so is every figure."


@dataclasses.dataclass(frozen=True)
class Choice:
    """`origin` is the report's `checkpoint` field. Pretrained weights have no `checkpoint`.

    `trained` is the config that made the checkpoint, whatever config.json says now.
    """

    model: Classifier
    checkpoint: Checkpoint | None
    origin: dict[str, Any]
    warnings: list[str]
    trained: ConfigDict | None = None
    unfinished: bool = False


def choose_model(
    config: ConfigDict, workdir: Workdir, channels: int | None = None, module: Any = None
) -> Choice:
    """The work directory's model or, where it has none, `model.pretrained`."""
    if restored := restore(workdir, config.eval.checkpoint, module=module):
        kind, checkpoint = restored.kind, restored.checkpoint
        origin = {"kind": kind, "step": checkpoint.step, "epoch": checkpoint.metadata["epoch"]}
        done = restored.found[-1].metadata["epoch"]
        planned = (saved_config(workdir) or config).epochs
        unfinished = f"Training is unfinished: {done} of {planned} epochs are complete."
        warnings = [unfinished] if done < planned else []
        trained, edited = trained_config(checkpoint, workdir)
        warnings += [edited] if edited else []
        return Choice(restored.model, checkpoint, origin, warnings, trained, done < planned)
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


def find_labels(
    chosen: Choice, config: ConfigDict, workdir: Workdir, dataset: Dataset
) -> list[int]:
    """The model's label for each of the dataset's classes. A guess goes into the warnings."""
    ours, theirs = chosen.model.class_names, dataset.class_names
    found, guess = find_classes(theirs, ours, named=chosen.model.provenance.names_classes)
    if None not in found:
        if guess:
            chosen.warnings.append(_GUESSED.format(guess))
        return [label for label in found if label is not None]
    stranger = theirs[found.index(None)]
    if chosen.checkpoint:
        raise UserError(
            f"The model in {workdir} was trained on other classes than this dataset has: it does "
            f"not know {stranger!r}. Set data.dir to images in class folders of the same names."
        )
    if len(ours) != len(theirs):
        raise UserError(
            f"{workdir} has no checkpoint, and {config.model.pretrained} tells {len(ours)} classes "
            f"apart, none of them the dataset's {stranger!r}. Train first, or name each class "
            "folder as the model does or, for an ImageNet-1K model, by its wnid."
        )
    # Other names for the same classes, it must be hoped. Those that match can refute that.
    for place, label in enumerate(found):
        if label not in (None, place):
            raise UserError(
                f"{config.model.pretrained} has {theirs[place]!r} in another place than the "
                f"dataset, and does not know {stranger!r}. Name each class folder as it does."
            )
    guess = (
        f"the model does not know {verbatim(stranger)}, so the classes are paired in their order"
    )
    chosen.warnings.append(_GUESSED.format(guess))
    return list(range(len(ours)))


def choose_test_set(chosen: Choice, experiment: Experiment, workdir: Workdir) -> Experiment:
    """Of images that come with no test set, all are tested if they cannot be a training set."""
    if not experiment.dataset.drawn_test:
        return experiment
    dataset = experiment.dataset
    other_images = dataset.named_for_testing or len(dataset.class_names) < chosen.model.num_classes
    if chosen.checkpoint is None:
        if not (other_images or experiment.listed) and len(dataset.test):
            if experiment.config.data.name == "folder":
                chosen.warnings.append(
                    "The test set is the fifth of the folder that training would hold out. To test "
                    "every image, name the folder test."
                )
            return experiment
    elif same := experiment.as_trained(chosen.checkpoint.metadata["data_fingerprint"]):
        return same
    elif (
        other_images
        and experiment.config.data.dir != (saved_config(workdir) or experiment.config).data.dir
    ):
        chosen.warnings.append(
            "Every image in the folder was tested. Any that the model was trained on flatter it."
        )
    else:
        raise UserError(
            f"These are not the files that {workdir} was trained on, so a test set drawn from "
            "them may hold training images. Restore the files or, if these are all new to the "
            "model, put them in another folder, named test."
        )
    return dataclasses.replace(experiment, dataset=dataset.all_for_testing())
