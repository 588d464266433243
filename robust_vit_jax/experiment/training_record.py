"""What a run's report shows of its training: a few facts, and the curves of its accuracies."""

import math
import statistics

from robust_vit_jax.evaluation.figures import TrainingCurves
from robust_vit_jax.evaluation.report import TrainingFacts
from robust_vit_jax.experiment.select_model import SelectedModel
from robust_vit_jax.runs.metrics import HOLDOUT_NATURAL, HOLDOUT_ROBUST, Curves

_LAST_BATCHES = 8


def training_facts(selected: SelectedModel, curves: Curves, log_every: int) -> TrainingFacts | None:
    """Returns the report's `training`, whose accuracy is that of the last logged batches."""
    if (checkpoint := selected.checkpoint) is None:
        return None
    stored = checkpoint.metadata
    facts = TrainingFacts(
        unfinished=selected.unfinished, precisions=stored["precisions"], threat=stored["threat"]
    )
    if stored["training_images"]:
        facts["images"] = stored["training_images"]
    if selected.trained and selected.trained.model.probe:
        facts["probe"] = True
    if stored["budget"]:
        facts["budget"] = stored["budget"]
    logged = curves.get("accuracy", {}).items()
    usable = {step: x for step, x in logged if step <= checkpoint.step and math.isfinite(x)}
    # A run that was extended has also logged the step at which it first ended.
    regular = [x for step, x in usable.items() if step % log_every == 0]
    if accuracies := regular or list(usable.values()):
        facts["accuracy"] = statistics.fmean(accuracies[-_LAST_BATCHES:])
    return facts


def training_curves(selected: SelectedModel, curves: Curves) -> TrainingCurves:
    """Returns the accuracies that the run logged, by the epoch."""
    if not (selected.checkpoint and selected.trained):
        return {}
    natural = selected.trained.method == "natural"
    legends = {
        "accuracy": "Training batches" if natural else "Training batches, attacked",
        HOLDOUT_NATURAL: "Held-out images",
        HOLDOUT_ROBUST: "Held-out images, under PGD-10",
    }
    steps = selected.checkpoint.metadata["steps_per_epoch"]
    return {
        legend: {step / steps: value for step, value in curves[field].items()}
        for field, legend in legends.items()
        if field in curves
    }
