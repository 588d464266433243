"""Adversarial training and robustness evaluation for Vision Transformers.

The names below are the public interface. Everything else may change between releases.
"""

from robust_vit_jax import attacks
from robust_vit_jax.classifier import Classifier
from robust_vit_jax.config import default_config
from robust_vit_jax.config_files import load_config
from robust_vit_jax.create import create_model
from robust_vit_jax.errors import UserError
from robust_vit_jax.evaluation.interface import evaluate
from robust_vit_jax.exporting.run import export
from robust_vit_jax.loading import load
from robust_vit_jax.paper import paper_config
from robust_vit_jax.training.run import train

__all__ = [
    "Classifier",
    "UserError",
    "attacks",
    "create_model",
    "default_config",
    "evaluate",
    "export",
    "load",
    "load_config",
    "paper_config",
    "train",
]
