"""What a run is about to do, in words."""

from pathlib import Path

from robust_vit_jax.checkpoints import Checkpoint
from robust_vit_jax.classifier import Classifier, parameter_count
from robust_vit_jax.evaluation.diagnostics import weaknesses
from robust_vit_jax.evaluation.report import format_length
from robust_vit_jax.training.experiment import Experiment


def describe_plan(
    experiment: Experiment, model: Classifier, workdir: Path, resumed: Checkpoint | None
) -> str:
    config, mesh = experiment.config, experiment.mesh
    attack = (
        f", PGD-{config.attack.steps} with {config.threat.norm} ε = "
        f"{format_length(config.threat.eps)} and step {format_length(config.attack.step_size)}"
    )
    techniques = " and ".join(name.upper() for name in ("ard", "prm") if config.warmup[name])
    if techniques and config.warmup.epochs:
        attack += f", {techniques} for {config.warmup.epochs:g} epochs"
    origin = config.model.pretrained or "scratch"
    lines = {
        "Model": f"{model.name}, {parameter_count(model):,} parameters, from {origin}",
        "Data": f"{config.data.name}, {model.num_classes} classes: {len(experiment.train):,} to "
        f"train on, {len(experiment.holdout):,} held out, {len(experiment.test):,} to test",
        "Images": model.preprocessing.describe(config.data.image_size),
        "Method": config.method + ("" if config.method == "natural" else attack),
        "Steps": f"{config.epochs} epochs × {experiment.steps_per_epoch:,} steps × "
        f"{config.batch_size} images",
        "Devices": f"{mesh.size} × {mesh.devices.flat[0].device_kind}, {experiment.precision}",
        "Workdir": f"{workdir}" + (f", resuming after step {resumed.step}" if resumed else ""),
    }
    return "\n".join(f"{name:<8} {line}" for name, line in lines.items())


def plan_warnings(experiment: Experiment) -> list[str]:
    """Settings that run, but probably not as their author meant."""
    config, warnings = experiment.config, weaknesses(experiment.test_evaluator())
    if config.method == "natural":
        return warnings
    if (config.warmup.ard or config.warmup.prm) and config.warmup.epochs > config.epochs:
        warnings.append(
            f"The run ends after {config.epochs} of the warm-up's {config.warmup.epochs:g} epochs, "
            "before the attack is at full strength. Lower warmup.epochs."
        )
    reach = config.attack.steps * config.attack.step_size
    if reach < config.threat.eps * (1 - 1e-6):
        warnings.append(
            f"The training attack moves at most {format_length(reach)}, less than ε. Raise "
            "attack.steps or attack.step_size."
        )
    return warnings
