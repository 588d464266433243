"""Turns a checked config into the data, the model and the recipe that it describes."""

import dataclasses
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import Mesh
from ml_collections import ConfigDict

from robust_vit_jax.classifier import Classifier
from robust_vit_jax.config import configured_network, mask_patch_size, model_sizes
from robust_vit_jax.console import Progress
from robust_vit_jax.create import build_model
from robust_vit_jax.data.dataset import Dataset, Split
from robust_vit_jax.data.loader import Batches, evaluation_batches, training_batches
from robust_vit_jax.data.mixing import Mixing
from robust_vit_jax.data.sources import load_dataset
from robust_vit_jax.devices import chunk_count, fastest_precision, make_mesh
from robust_vit_jax.errors import UserError
from robust_vit_jax.evaluation.attack_names import parse_attacks
from robust_vit_jax.evaluation.evaluator import Evaluator
from robust_vit_jax.preprocessing import Preprocessing
from robust_vit_jax.threat import Threat, checked_threat
from robust_vit_jax.training.objectives import OBJECTIVES
from robust_vit_jax.training.optimizer import clipped_sgd, step_schedule
from robust_vit_jax.training.recipe import Recipe
from robust_vit_jax.training.warmup import Warmup
from robust_vit_jax.weights.fit import Changes

HOLDOUT_ATTACK = "pgd10"


@dataclasses.dataclass(frozen=True)
class Experiment:
    config: ConfigDict
    dataset: Dataset
    train: Split
    holdout: Split
    test: Split
    threat: Threat
    mesh: Mesh

    @property
    def steps_per_epoch(self) -> int:
        return len(self.train) // int(self.config.batch_size)

    @property
    def total_steps(self) -> int:
        return self.steps_per_epoch * int(self.config.epochs)

    @property
    def precision(self) -> str:
        return fastest_precision() if self.config.precision == "auto" else self.config.precision

    def check_trainable(self) -> None:
        batch_size = self.config.batch_size
        if batch_size % self.mesh.size:
            raise UserError(
                f"batch_size={batch_size} does not divide over {self.mesh.size} devices. Choose a "
                f"multiple of {self.mesh.size}."
            )
        if not self.steps_per_epoch:
            raise UserError(
                f"There are {len(self.train)} images to train on, and {len(self.holdout)} held "
                f"out: fewer than one batch of {batch_size}. Lower batch_size, or use more images."
            )

    def initial_model(self) -> Classifier:
        """The model before training."""
        class_names = self.dataset.class_names
        model, _ = configured_model(self.config, self.dataset.channels, len(class_names))
        return model.replace(class_names=class_names)

    def training_batches(self, model: Classifier, steps: range) -> Batches:
        config = self.config
        return training_batches(
            self.train,
            batch_size=config.batch_size,
            image_size=config.data.image_size,
            preprocessing=model.preprocessing,
            padding=config.data.crop_padding,
            flip=config.data.flip,
            seed=config.seed,
            steps=steps,
        )

    def evaluation_batches(self, model: Classifier, split: Split) -> Batches:
        config = self.config
        return evaluation_batches(
            split,
            batch_size=config.eval.batch_size or config.batch_size,
            image_size=config.data.image_size,
            preprocessing=model.preprocessing,
        )

    def test_evaluator(self) -> Evaluator:
        config = self.config
        step_size = config.eval.step_size or config.attack.step_size
        attacks = parse_attacks(config.eval.attacks)
        return Evaluator(self.threat, attacks, step_size, config.seed, self.mesh)

    def holdout_evaluator(self) -> Evaluator:
        # Independent of eval.*, which may change between two parts of a run.
        attacks, step_size = parse_attacks(HOLDOUT_ATTACK), float(self.threat.eps) / 4
        return Evaluator(self.threat, attacks, step_size, self.config.seed, self.mesh)

    def measure(
        self,
        evaluator: Evaluator,
        model: Classifier,
        split: Split,
        progress: Progress | None = None,
    ) -> dict[str, Any]:
        batches = self.evaluation_batches(model, split)
        floats = ((pixels / np.float32(255), labels) for pixels, labels in batches)
        return evaluator.run(model, floats, lambda n: progress.advance(n, n) if progress else None)


def prepare(config: ConfigDict) -> Experiment:
    data, seed = config.data, config.data.split_seed
    dataset = load_dataset(data.name, data.dir, seed)
    pixels = dataset.channels * data.image_size**2
    threat = checked_threat(config.threat.norm, config.threat.eps, pixels, "threat.eps")
    available = dataset.train.limit(data.train_limit, seed)
    held_out = max(1, round(data.holdout * len(available))) if data.holdout else 0
    holdout, train = available.divide(held_out, seed)
    test = dataset.test.limit(config.eval.limit, seed)
    return Experiment(config, dataset, train, holdout, test, threat, make_mesh())


def configured_model(
    config: ConfigDict, channels: int | None = None, num_classes: int | None = None
) -> tuple[Classifier, Changes]:
    """The config's model. What is left out comes from the pretrained weights."""
    model, changes = build_model(
        config.model.name,
        config.model.pretrained,
        {**model_sizes(config), "channels": channels, "num_classes": num_classes},
        config.data.mean or None,
        config.data.std or None,
        jax.random.split(jax.random.key(config.seed))[0],
    )
    if config.data.resize == "square":
        model = model.replace(preprocessing=Preprocessing())
    return model, changes


def make_recipe(config: ConfigDict, steps_per_epoch: int, mesh: Mesh) -> Recipe:
    size, warmup, optimizer = config.data.image_size, config.warmup, config.optimizer
    attacks = OBJECTIVES[config.method].start is not None
    return Recipe(
        key=jax.random.split(jax.random.key(config.seed))[1],
        threat=Threat(config.threat.norm, config.threat.eps),
        step_size=config.attack.step_size,
        beta=config.beta,
        attack_steps=config.attack.steps,
        objective=OBJECTIVES[config.method],
        warmup=Warmup(
            steps=round(warmup.epochs * steps_per_epoch)
            if attacks and (warmup.ard or warmup.prm)
            else 0,
            ard=warmup.ard,
            prm=warmup.prm,
            grid=size // mask_patch_size(config),
            draws=warmup.draws,
        ),
        mixing=Mixing(config.mix.prob, config.mix.mixup_alpha, config.mix.cutmix_alpha),
        optimizer=clipped_sgd(
            _schedule(config, steps_per_epoch),
            optimizer.momentum,
            optimizer.weight_decay,
            optimizer.clip_norm,
        ),
        chunks=chunk_count(mesh, config.batch_size, configured_network(config).tokens),
    )


def _schedule(config: ConfigDict, steps_per_epoch: int) -> optax.Schedule:
    drops = [epoch * steps_per_epoch for epoch in config.optimizer.lr_drops]
    return step_schedule(config.optimizer.lr, drops)
