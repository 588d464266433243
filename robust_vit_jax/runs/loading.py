"""Opens a model that this package saved, as a model or as pretrained weights."""

import os
from pathlib import Path
from typing import Any

import jax

from robust_vit_jax.errors import UserError, first_line
from robust_vit_jax.models.classifier import Classifier, model_from_description
from robust_vit_jax.models.family import Pretrained
from robust_vit_jax.models.provenance import Provenance, remember
from robust_vit_jax.runs.checkpoints import restore
from robust_vit_jax.runs.workdir import open_workdir
from robust_vit_jax.runtime.console import log
from robust_vit_jax.weights.fit import fit_weights
from robust_vit_jax.weights.read import EXPORT_SECTION, as_pretrained, is_export, read_pretrained


def load(
    path: str | os.PathLike[str], *, checkpoint: str = "auto", module: Any = None
) -> Classifier:
    """Loads the model of a work directory or of an export.

    Args:
        path: the folder. A work directory may be a `gs://` path.
        checkpoint: a work directory's `best` or `last`. `auto` is the best if images were held out.
        module: the Flax module of your own that `train` was given, if any.

    Returns:
        The model, as a `Classifier` that computes in float32.

    Example:
        >>> import robust_vit_jax as rv
        >>> model = rv.create_model("vit", image_size=8, patch_size=4, num_classes=3)
        >>> rv.load(rv.export(model, "exported")).num_classes
        3
    """
    folder = Path(path).expanduser()
    if not folder.is_file():
        with open_workdir(path) as workdir:
            if restored := restore(workdir, checkpoint, module=module):
                return remember(restored.model, restored.provenance)
    if not is_export(folder):
        raise UserError(
            f"{path} has no checkpoint. Give the work directory of a training run, or an export; "
            "create_model takes other weights."
        )
    if checkpoint != "auto":
        raise UserError(f"{path} is an export, which holds one model. Leave out checkpoint.")
    weights = read_pretrained(str(folder))
    try:
        section = weights.config[EXPORT_SECTION]
        model = model_from_description(section, module)
        provenance = Provenance.from_dict(section["provenance"], weights.training_images)
    except (KeyError, TypeError) as error:
        raise UserError(
            f"The config.json in {path} is damaged ({first_line(error)}). Export the model again."
        ) from error
    variables, changes = fit_weights(weights, model.network, keep_head=True, key=jax.random.key(0))
    if changes.adapted or changes.new:
        raise UserError(f"The weights in {path} are not those of its config.json. Export again.")
    log.info("%s", "\n".join(changes.account))
    return remember(model.replace(**variables), provenance)


def read_workdir_weights(source: str) -> Pretrained:
    """Reads the checkpoint that a work directory evaluates, as pretrained weights."""
    cure = "As pretrained weights, give a run that has trained, a local file or a Hub name."
    with open_workdir(source) as workdir:
        config = workdir.saved_config(cure)
        if config and config.model.module:
            raise UserError(
                f"{source} trained a Flax module of your own. Open it with rv.load(workdir, "
                "module=...), and give its weights to rv.train as variables."
            )
        if not (config and (restored := restore(workdir, config.eval.checkpoint))):
            raise UserError(f"{source} has no checkpoint. {cure}")
    log.info("Checkpoint: the %s of %s, step %d.", restored.kind, source, restored.checkpoint.step)
    provenance, done = restored.provenance, restored.found[-1].metadata["epoch"]
    if done < config.epochs:
        unfinished = f"The weights' run had completed {done} of its {config.epochs} epochs."
        provenance = provenance._replace(departures=(*provenance.departures, unfinished))
    return as_pretrained(restored.model, provenance, source)
