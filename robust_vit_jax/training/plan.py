"""What a run is about to do, in words."""

import jax

from robust_vit_jax.classifier import Classifier, parameter_count
from robust_vit_jax.data.dataset import Dataset
from robust_vit_jax.evaluation.diagnostics import shortfall, weaknesses
from robust_vit_jax.evaluation.report import format_length
from robust_vit_jax.models.network import Transformer
from robust_vit_jax.storage import Workdir
from robust_vit_jax.training.assembly import rising_epochs
from robust_vit_jax.training.experiment import Experiment
from robust_vit_jax.training.layout import chosen_layout, chosen_precision


def describe_plan(experiment: Experiment, model: Classifier, workdir: Workdir, step: int) -> str:
    config = experiment.config
    given = "those variables" if experiment.own.variables is not None else "scratch"
    name, origin = config.model.module or model.name, config.model.pretrained or given
    extra = experiment.extra
    more = f", {len(extra.split):,} extra" if extra else ""
    patches = _describe_patches(model)
    lines = {
        "Model": f"{name}, {parameter_count(model):,} parameters{patches}, from {origin}",
        "Data": f"{config.data.name}, {model.num_classes} classes: {len(experiment.train):,} to "
        f"train on{more}, {len(experiment.holdout):,} held out, {len(experiment.test):,} to test",
        "Images": model.preprocessing.describe(config.data.image_size),
        "Augment": experiment.augmentation(model).describe(),
        "Method": _describe_method(experiment),
        "Steps": f"{config.epochs} epochs × {experiment.steps_per_epoch:,} steps × "
        f"{config.batch_size} images" + (f", {extra.rows} of them extra" if extra else ""),
        "Rate": _describe_rates(experiment),
        "Devices": _describe_devices(experiment, model),
        "Workdir": f"{workdir}" + (f", resuming after step {step}" if step else ""),
    }
    return "\n".join(f"{name:<8} {line}" for name, line in lines.items())


def _describe_patches(model: Classifier) -> str:
    network = model.network
    if not isinstance(network, Transformer):
        return ""
    return f", {network.grid}×{network.grid} patches of {network.patch_size} pixels"


def _describe_method(experiment: Experiment) -> str:
    config = experiment.config
    warmup, attacks = config.warmup, config.method != "natural"
    name, steps = config.attack.name, config.attack.steps
    attack = "N-FGSM" if name == "nfgsm" else f"{name.upper()}-{steps}"
    attack += f" with {config.threat.norm} ε = {format_length(config.threat.eps)}"
    attack += f" and step {format_length(config.attack.step_size)}" * (name == "pgd")
    techniques = " and ".join(part.upper() for part in ("ard", "prm") if warmup[part])
    weakened = (
        f"{warmup.epochs:g} epochs ({round(warmup.epochs * experiment.steps_per_epoch):,} steps)"
    )
    parts = {
        config.method: True,
        f"the objective {config.objective}": config.objective,
        attack: attacks,
        f"{techniques} for {weakened}": attacks and techniques and warmup.epochs,
        f"ε growing for {warmup.eps_epochs:g} epochs": warmup.eps_epochs,
        f"AWP with γ = {config.awp.gamma:g}": config.awp.gamma,
        f"label smoothing {config.label_smoothing:g}": config.label_smoothing,
        f"a moving average of decay {config.ema_decay:g}": config.ema_decay,
    }
    return ", ".join(part for part, holds in parts.items() if holds)


def _describe_devices(experiment: Experiment, model: Classifier) -> str:
    config, mesh, workers = experiment.config, experiment.mesh, experiment.workers(model)
    parts = {
        f"{mesh.size} × {mesh.devices.flat[0].device_kind}": True,
        f"{jax.process_count()} processes": jax.process_count() > 1,
        chosen_precision(config, mesh): True,
        "the accelerator's layout": chosen_layout(config, mesh) == "accelerator",
        "sharded parameters": config.shard_parameters,
        f"each batch in {config.accumulation} parts": config.accumulation > 1,
        "rematerialised": config.remat,
        f"{workers} data workers": workers,
    }
    return ", ".join(part for part, holds in parts.items() if holds)


def _describe_rates(experiment: Experiment) -> str:
    optimizer, epochs = experiment.config.optimizer, experiment.config.epochs
    parts, rising = [f"{optimizer.lr:g}"], rising_epochs(experiment.config)
    if rising:
        parts = [f"rising to {optimizer.lr:g} over {rising:g} epochs"]
    if optimizer.name == "adamw":
        parts[0] = f"AdamW, {parts[0]}"
    if optimizer.schedule != "drops":
        shape = "a cosine" if optimizer.schedule == "cosine" else "a line"
        return f"{parts[0]}, then down to {optimizer.final_lr:g} along {shape}"
    for drop in sorted({drop for drop in optimizer.lr_drops if drop < epochs}):
        rate = optimizer.lr * 0.1 ** sum(other <= drop for other in optimizer.lr_drops)
        parts.append(f"{rate:g} after epoch {drop} (step {drop * experiment.steps_per_epoch:,})")
    return ", then ".join(parts)


def ignored_files(dataset: Dataset) -> list[str]:
    """A warning, or none."""
    if not dataset.ignored:
        return []
    return [
        f"Files outside the class folders, or in a format that is not read, are ignored: "
        f"{len(dataset.ignored):,} here. --mode=check lists them."
    ]


def plan_warnings(experiment: Experiment, model: Classifier) -> list[str]:
    """Settings that run, but probably not as their author meant."""
    config, warnings = experiment.config, weaknesses(experiment.test_evaluator())
    warnings += ignored_files(experiment.dataset)
    network = model.network
    # The patches of a tiny image may be few and yet small.
    if isinstance(network, Transformer) and network.grid < 4 and network.patch_size > 4:
        warnings.append(
            f"Patches of {network.patch_size} pixels cut an image into only {network.grid**2} "
            "tokens, too few to learn well. Lower model.patch_size, or raise data.image_size."
        )
    if config.optimizer.name == "adamw" and config.optimizer.lr > 0.01:
        warnings.append(
            f"optimizer.lr={config.optimizer.lr:g} suits SGD, and is large for AdamW. Try 0.001."
        )
    if config.optimizer.warmup_epochs > config.epochs:
        warnings.append("The run ends before the rate's peak. Lower optimizer.warmup_epochs.")
    if config.method == "natural":
        return warnings
    if config.warmup.eps_epochs > config.epochs:
        warnings.append("The run ends before ε has grown to its size. Lower warmup.eps_epochs.")
    if (config.warmup.ard or config.warmup.prm) and config.warmup.epochs > config.epochs:
        warnings.append(
            f"The run ends after {config.epochs} of the warm-up's {config.warmup.epochs:g} epochs, "
            "before the attack is at full strength. Lower warmup.epochs."
        )
    reach = config.attack.steps * config.attack.step_size
    if config.attack.name == "pgd" and (needed := shortfall(reach, experiment.threat)):
        warnings.append(
            f"The training attack moves at most {format_length(reach)}, less than {needed}. Raise "
            "attack.steps or attack.step_size."
        )
    return warnings
