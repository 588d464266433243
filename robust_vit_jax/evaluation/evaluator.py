"""Measures accuracy. The attack proposes an image; the evaluator checks it and classifies it."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from robust_vit_jax.attacks.inputs import Model, as_pytree, check_batch, check_step_size
from robust_vit_jax.attacks.projected_gradient import run_pgd
from robust_vit_jax.classifier import Classifier
from robust_vit_jax.console import log
from robust_vit_jax.devices import make_mesh, replicated, split_by_example
from robust_vit_jax.errors import UserError
from robust_vit_jax.evaluation.attack_names import (
    DEFAULT_ATTACKS,
    NamedAttack,
    parse_attacks,
    title,
)
from robust_vit_jax.evaluation.report import FORMAT_VERSION, versions
from robust_vit_jax.threat import Threat, checked_threat


@dataclasses.dataclass(frozen=True)
class Evaluator:
    threat: Threat
    attacks: Sequence[NamedAttack]
    step_size: float
    seed: int
    mesh: Mesh

    def run(
        self,
        model: Model,
        batches: Iterable[tuple[np.ndarray, np.ndarray]],
        on_batch: Callable[[int], None] = lambda count: None,
    ) -> dict[str, Any]:
        """The report on batches of float images and labels, none larger than the first."""
        if isinstance(model, Classifier):
            model = model.with_precision("float32")
        model = jax.tree.map(self._replicate, as_pytree(model))
        correct: collections.Counter[str] = collections.Counter()
        not_finite: collections.Counter[str] = collections.Counter()
        examples = size = 0
        for images, labels in batches:
            count = len(labels)
            size = size or count + -count % self.mesh.size
            rows = np.minimum(np.arange(size), count - 1)  # Padding repeats the last image.
            batch = (
                images[rows].astype(np.float32),
                labels[rows].astype(np.int32),
                examples + rows,
            )
            for name, right, finite in self._judge_batch(model, batch):
                correct[name] += int(right[:count].sum())
                not_finite[name] += int((~finite[:count]).sum())
            examples += count
            on_batch(count)
        return {
            "format_version": FORMAT_VERSION,
            "examples": examples,
            "accuracy": {name: 100 * right / examples for name, right in correct.items()},
            "threat": {"norm": self.threat.norm, "eps": self.threat.eps},
            "step_size": self.step_size,
            "seed": self.seed,
            "warnings": self.weaknesses() + _not_finite_warnings(not_finite),
            "versions": versions(),
        }

    def weaknesses(self) -> list[str]:
        """What makes these attacks overstate any model's robustness."""
        return [
            f"{title(attack.name)} moves at most {attack.steps * self.step_size:.3g}, less than "
            f"ε = {self.threat.eps:.3g}, so its accuracy is too high. Raise the step size."
            for attack in self.attacks
            if attack.steps * self.step_size < self.threat.eps * (1 - 1e-6)
        ]

    def _replicate(self, leaf: Any) -> Any:
        return jax.device_put(leaf, replicated(self.mesh))

    def _judge_batch(
        self, model: Model, batch: tuple[np.ndarray, ...]
    ) -> list[tuple[str, np.ndarray, np.ndarray]]:
        """For the clean images and each attack: which are right, and which stayed finite."""
        images, labels, indices = jax.device_put(batch, split_by_example(self.mesh))
        key, threat = jax.random.key(self.seed), self.threat
        with jax.default_matmul_precision("highest"):
            clean, finite, _ = jax.device_get(_judge(model, images, images, labels, threat))
            verdicts = [("natural", clean, finite)]
            for name, loss, steps in self.attacks:
                found = run_pgd(
                    model, images, labels, indices, key, threat, steps, self.step_size, loss
                )
                right, finite, cheated = jax.device_get(
                    _judge(model, found, images, labels, threat)
                )
                if cheated.any():
                    raise RuntimeError(f"{title(name)} left the threat model. This is a bug.")
                verdicts.append((name, clean & right, finite))
        return verdicts


@jax.jit
def _judge(
    model: Model, proposed: jax.Array, images: jax.Array, labels: jax.Array, threat: Threat
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """For each image: classified correctly, finite throughout, and outside the threat model."""
    logits = model(proposed)
    finite_pixels = jnp.isfinite(proposed).reshape(len(labels), -1).all(axis=-1)
    finite = finite_pixels & jnp.isfinite(logits).all(axis=-1)
    right = finite & (logits.argmax(axis=-1) == labels)
    return right, finite, finite_pixels & ~threat.contains(proposed, images)


def _not_finite_warnings(counts: collections.Counter[str]) -> list[str]:
    return [
        f"{title(name)}: the logits or gradients of {count} images were NaN or infinite. Those "
        "images count as misclassified."
        for name, count in counts.items()
        if count
    ]


def evaluate(
    model: Model,
    images: jax.typing.ArrayLike,
    labels: jax.typing.ArrayLike,
    *,
    eps: float,
    norm: str = "linf",
    attacks: str | Sequence[str] = DEFAULT_ATTACKS,
    step_size: float | None = None,
    batch_size: int = 64,
    seed: int = 0,
) -> dict[str, Any]:
    """Natural and robust accuracy, as a dictionary laid out like `report.json`.

    Args:
        model: any JAX function from images to logits.
        images: float[examples, ...] in [0, 1].
        labels: int[examples].
        eps: the radius, on the [0, 1] scale.
        norm: `linf` or `l2`.
        attacks: `pgd` or `cw`, each with its number of steps; empty for natural accuracy only.
        step_size: eps / 4 by default.
        batch_size: sets speed and memory only.
        seed: draws the attacks' starts.
    """
    images, labels = np.asarray(images), np.asarray(labels)
    check_batch(as_pytree(model), images, labels)
    threat = checked_threat(norm, eps, images[0].size)
    step_size = eps / 4 if step_size is None else step_size
    check_step_size(step_size)
    if batch_size < 1:
        raise UserError(f"batch_size={batch_size} holds no image. Give 1 or more.")
    evaluator = Evaluator(threat, parse_attacks(attacks), float(step_size), seed, make_mesh())
    starts = range(0, len(labels), batch_size)
    report = evaluator.run(
        model, ((images[i : i + batch_size], labels[i : i + batch_size]) for i in starts)
    )
    for warning in report["warnings"]:
        log.warning("%s", warning)
    return report
