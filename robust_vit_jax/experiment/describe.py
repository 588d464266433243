"""Describes a run before it starts."""

import math

import jax
from ml_collections import ConfigDict

from robust_vit_jax.config.derived import has_budget, rising_epochs, uses_labels
from robust_vit_jax.config.own_code import FROM_PYTHON, is_own_attack
from robust_vit_jax.evaluation.attack_names import RADIUS_SEARCH
from robust_vit_jax.experiment.build_data import (
    RunData,
    build_augmentation,
    data_workers,
    describe_reading,
)
from robust_vit_jax.experiment.build_step import chosen_layout, chosen_precision
from robust_vit_jax.experiment.sizing import search_seconds
from robust_vit_jax.experiment.start import Start
from robust_vit_jax.models.classifier import Classifier, describe_preprocessing, parameter_count
from robust_vit_jax.models.network import Transformer
from robust_vit_jax.runs.run import Run
from robust_vit_jax.runtime.devices import make_mesh
from robust_vit_jax.text import counted, format_length
from robust_vit_jax.training.attacks import training_attack


def describe_run(run: Run, start: Start, origin: str) -> str:
    """Returns a summary of the run. `origin` names initial weights that are not pretrained."""
    config, data, model, step = run.config, start.data, start.model, start.step
    name, origin = config.model.module or model.name, config.model.pretrained or origin
    extra, network, patches = data.extra, model.network, ""
    if isinstance(network, Transformer):
        patches = f", {network.grid}×{network.grid} patches of {network.patch_size} pixels"
    more = f", {len(extra.split):,} extra" if extra else ""
    classes = f"{model.num_classes} classes" if uses_labels(config) else "without labels"
    later = "" if uses_labels(config) else " a later run on"
    classes += " that count equally" if config.data.balanced else ""
    lines = {
        "Model": f"{name}, {parameter_count(model):,} parameters{patches}, from {origin}",
        "Head": "a linear probe on the frozen features" if config.model.probe else "",
        "Data": f"{config.data.name}, {classes}: {len(data.train):,} to train on{more}, "
        f"{len(data.holdout):,} held out, {len(data.test):,} to test{later}",
        "": describe_reading(config, data.dataset),
        "Images": describe_preprocessing(model),
        "Augment": build_augmentation(config, model).describe(),
        "Method": _describe_method(config, data),
        "Steps": _describe_steps(config, data),
        "Rate": _describe_schedule(config, data) + _describe_fine_tuning(config),
        "Devices": _describe_devices(config, data, model),
        "Time": _describe_time(config, start),
        "Workdir": f"{run.folder}" + (f", resuming after step {step}" if step else ""),
    }
    return "\n".join(f"{name:<8} {line}" for name, line in lines.items() if line)


def _describe_steps(config: ConfigDict, data: RunData) -> str:
    size, extra_rows = config.batch_size, data.extra.rows if data.extra else 0
    words = f"{config.epochs} epochs × {data.steps_per_epoch:,} steps × {size} images"
    if extra_rows:
        words += f", {extra_rows} of them extra"
    if data.steps_per_epoch * size > len(data.train):
        passes = config.epochs * data.steps_per_epoch * (size - extra_rows) / len(data.train)
        words += f", or {passes:.1f} passes over the training set"
    return words


def _describe_time(config: ConfigDict, start: Start) -> str:
    if start.step_seconds is None:
        return ""
    minutes = math.ceil(start.step_seconds * config.epochs * start.data.steps_per_epoch / 60)
    then = ", and then the evaluation" if uses_labels(config) else ""
    if then and config.eval.attacks == RADIUS_SEARCH:
        more = math.ceil(search_seconds(config, start.step_seconds, len(start.data.test)) / 60)
        then = f", and roughly {more} to evaluate"
    return f"about {counted(minutes, 'minute')} of training{then}"


def _describe_method(config: ConfigDict, data: RunData) -> str:
    warmup, attacks = config.warmup, config.method != "natural"
    kind = training_attack(config.attack.name)
    attack = kind.title if kind.single_step else f"{kind.title}-{config.attack.steps}"
    if is_own_attack(config.attack.name):
        attack = f"the attack {config.attack.name.removeprefix(FROM_PYTHON)}"
    attack += f" with {config.threat.norm} ε = {format_length(config.threat.eps)}"
    if kind.takes_step_size:
        attack += f" and step {format_length(config.attack.step_size)}"
    techniques = " and ".join(name.upper() for name in ("ard", "prm") if warmup[name])
    duration = f"{warmup.epochs:g} epochs ({round(warmup.epochs * data.steps_per_epoch):,} steps)"
    duration += _beyond(config, warmup.epochs)
    growing = f"ε growing for {warmup.eps_epochs:g} epochs{_beyond(config, warmup.eps_epochs)}"
    growing += f" after {warmup.eps_delay:g} at 0" if warmup.eps_delay else ""
    phrases = {
        config.method: True,
        f"the objective {config.objective}": config.objective,
        attack: attacks,
        f"{techniques} for {duration}": attacks and techniques and warmup.epochs,
        growing: warmup.eps_epochs,
        f"losing at most {config.max_drop:g} points on the held-out images": has_budget(config),
        f"AWP with γ = {config.awp.gamma:g}": config.awp.gamma,
        f"label smoothing {config.label_smoothing:g}": config.label_smoothing,
        f"a moving average of decay {config.ema_decay:g}": config.ema_decay,
    }
    return ", ".join(phrase for phrase, applies in phrases.items() if applies)


def _beyond(config: ConfigDict, epochs: float) -> str:
    return ", which is longer than the run" if epochs > config.epochs else ""


def _describe_devices(config: ConfigDict, data: RunData, model: Classifier) -> str:
    mesh, workers = make_mesh(), data_workers(config, data, model)
    phrases = {
        f"{mesh.size} × {mesh.devices.flat[0].device_kind}": True,
        f"{jax.process_count()} processes": jax.process_count() > 1,
        chosen_precision(config, mesh): True,
        "the accelerator's layout": chosen_layout(config, mesh) == "accelerator",
        "sharded parameters": config.shard_parameters,
        f"each batch in {config.accumulation} micro-batches": config.accumulation > 1,
        "rematerialised": config.remat,
        f"{workers} data workers": workers,
    }
    return ", ".join(phrase for phrase, applies in phrases.items() if applies)


def _describe_schedule(config: ConfigDict, data: RunData) -> str:
    optimizer, epochs = config.optimizer, config.epochs
    phrases, rising = [f"{optimizer.lr:g}"], rising_epochs(config)
    if rising:
        phrases = [f"rising to {optimizer.lr:g} over {rising:g} epochs{_beyond(config, rising)}"]
    if optimizer.name == "adamw":
        phrases[0] = f"AdamW, {phrases[0]}"
    if optimizer.schedule != "drops":
        shape = "a cosine" if optimizer.schedule == "cosine" else "a line"
        return f"{phrases[0]}, then down to {optimizer.final_lr:g} along {shape}"
    for drop in sorted({drop for drop in optimizer.lr_drops if drop < epochs}):
        lr = optimizer.lr * 0.1 ** sum(other <= drop for other in optimizer.lr_drops)
        phrases.append(f"{lr:g} after epoch {drop:g} (step {round(drop * data.steps_per_epoch):,})")
    return ", then ".join(phrases)


def _describe_fine_tuning(config: ConfigDict) -> str:
    optimizer = config.optimizer
    phrases = {
        "Nesterov momentum": optimizer.nesterov,
        f"a layer-wise decay of {optimizer.layer_decay:g}": optimizer.layer_decay != 1,
        f"frozen: {', '.join(optimizer.freeze)}": optimizer.freeze,
    }
    return "".join(f"; {phrase}" for phrase, applies in phrases.items() if applies)
