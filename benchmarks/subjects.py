"""Loads what the benchmarks of attacks run on: a published network, or a finished run."""

import runpy
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from ml_collections import ConfigDict
from published_networks import NETWORKS, Published, in_jax, load_images, load_network

import robust_vit_jax as rv
from robust_vit_jax.experiment.build_data import build_data
from robust_vit_jax.models.preprocessing import to_pillow
from robust_vit_jax.runs.workdir import open_workdir
from robust_vit_jax.threat import Threat


class Subject(NamedTuple):
    """A network as a JAX `model` and as a PyTorch `module`, with its test images and threat."""

    name: str
    model: Any
    module: torch.nn.Module
    images: np.ndarray
    labels: np.ndarray
    threat: Threat
    published: Published | None = None


def load_subject(name: str, folder: Path, count: int, test_set: str | None = None) -> Subject:
    """Loads the published network of that name from `folder`, or else the work directory `name`.

    A run is tested on the `test_set` in `folder`, if one is named.
    """
    if published := NETWORKS.get(name):
        module, threat = load_network(folder, name), Threat("linf", published.eps)
        images, labels = (array[:count] for array in load_images(folder, published.images))
        return Subject(name, in_jax(module), module, images, labels, threat, published)
    with open_workdir(name) as workdir:
        config = workdir.saved_config()
    model, threat = rv.load(name), Threat(config.threat.norm, config.threat.eps)
    if test_set:
        images, labels = (array[:count] for array in load_images(folder, test_set))
    else:
        images, labels = _own_images(model, config, count)
    return Subject(Path(name).name, model, exported(model), images, labels, threat)


def _own_images(
    model: rv.Classifier, config: ConfigDict, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns a run's test images, then its held-out ones, then its training images."""
    config.eval.limit = count
    data = build_data(config)
    splits = (data.test, data.holdout, data.train)
    places = [(split, place) for split in splits for place in range(len(split))][:count]
    examples = [split[place] for split, place in places]
    images = np.stack([model.preprocess(to_pillow(image)) for image, _ in examples])
    return images, np.array([label for _, label in examples])


def exported(model: rv.Classifier) -> torch.nn.Module:
    with tempfile.TemporaryDirectory() as folder:
        module = runpy.run_path(str(rv.export(model, folder) / "robust_model.py"))["RobustModel"]()
    return module.eval().requires_grad_(False)
