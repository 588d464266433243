"""Turns a checked config into the data, the model and the recipe that it describes."""

import contextlib
import dataclasses
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import Mesh
from ml_collections import ConfigDict

from robust_vit_jax.classifier import Classifier
from robust_vit_jax.config import configured_network, mask_patch_size, model_sizes
from robust_vit_jax.create import build_model
from robust_vit_jax.data.dataset import Dataset, Split
from robust_vit_jax.data.loader import Batches, evaluation_batches, training_batches
from robust_vit_jax.data.mixing import Mixing
from robust_vit_jax.data.sources import load_dataset
from robust_vit_jax.data.subset import read_subset, select
from robust_vit_jax.devices import chunk_count, fastest_precision, make_mesh
from robust_vit_jax.errors import UserError
from robust_vit_jax.evaluation.attack_names import parse_attacks
from robust_vit_jax.evaluation.evaluator import Evaluator, Examples
from robust_vit_jax.evaluation.outputs import evaluate_into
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

    def examples(self, model: Classifier, split: Split, among: Split) -> Examples:
        """The images of `split`, a part of `among`, as that model takes them."""
        size = self.config.data.image_size

        def read(places: np.ndarray, batch_size: int) -> Batches:
            part = split.only(split.indices[places])
            batches = evaluation_batches(
                part, batch_size=batch_size, image_size=size, preprocessing=model.preprocessing
            )
            with contextlib.closing(batches):
                for pixels, labels in batches:
                    yield pixels / np.float32(255), labels

        indices = np.searchsorted(among.indices, split.indices)
        return Examples(read, indices, model.input_shape, self.dataset.class_names)

    def test_examples(self, model: Classifier) -> Examples:
        return self.examples(model, self.test, self.dataset.test)

    def test_evaluator(self) -> Evaluator:
        config, settings = self.config, self.config.eval
        return Evaluator(
            self.threat,
            parse_attacks(settings.attacks),
            settings.step_size or config.attack.step_size,
            config.seed,
            self.mesh,
            settings.batch_size or config.batch_size,
            settings.curve,
            settings.save_adversarial,
        )

    def measure_holdout(self, model: Classifier) -> dict[str, Any]:
        # Independent of eval.*, which may change between two parts of a run.
        evaluator = dataclasses.replace(
            self.test_evaluator(),
            attacks=[HOLDOUT_ATTACK],
            step_size=float(self.threat.eps) / 4,
            curve=(),
            save_adversarial=False,
            show_progress=False,
        )
        return evaluate_into(
            None, evaluator, model, self.examples(model, self.holdout, self.holdout)
        )


def prepare(config: ConfigDict, *, untrained: bool = False) -> Experiment:
    """`untrained` says that the model has seen none of these images, so any may be a test image."""
    data, seed = config.data, config.data.split_seed
    listed = read_subset(config.eval.subset) if config.eval.subset else None
    dataset = load_dataset(data.name, data.dir, seed)
    pixels = dataset.channels * data.image_size**2
    threat = checked_threat(config.threat.norm, config.threat.eps, pixels, "threat.eps")
    available = dataset.train.limit(data.train_limit, seed)
    held_out = max(1, round(data.holdout * len(available))) if data.holdout else 0
    holdout, train = available.divide(held_out, seed)
    if listed and untrained and dataset.drawn_test:
        every = np.union1d(dataset.train.indices, dataset.test.indices)
        dataset = dataclasses.replace(dataset, test=dataset.test.only(every))
    test = select(dataset.test, listed, config.eval.subset) if listed else dataset.test
    test = test.limit(config.eval.limit, seed)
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
