"""The results of an evaluation for each image, from which the report is computed."""

import dataclasses
from typing import NamedTuple

import numpy as np

from robust_vit_jax.attacks.repair import Repair
from robust_vit_jax.attacks.verdicts import Clean, Outcome
from robust_vit_jax.evaluation.attack_names import RADIUS_SEARCH
from robust_vit_jax.threat import Threat

Runs = dict[str, list[Outcome]]  # For each attack, this holds the outcome of each of its stages.


class Breaks(NamedTuple):
    """The nearest verified adversarial example of each image, under the evaluation's own norm.

    Attributes:
        radii: its distance. That is 0 if the clean image is misclassified, and infinite if no
            attack broke it. An image is in the worst case at ε exactly if this is above ε.
        classes: the class that the model takes it for, or −1 if that is unknown.
    """

    radii: np.ndarray
    classes: np.ndarray


@dataclasses.dataclass(frozen=True)
class Results:
    """What an `Evaluator` has found.

    Attributes:
        clean: the model's results on the clean images.
        threat: the evaluation's own threat model.
        outcomes: the attacks under it.
        curve: the attacks at each further radius.
        further: the attacks under each further threat model.
        randomized: whether the model gives different logits at each call.
        takes_key: whether the model takes a random key.
        batch_dependent: whether an image's logits depend on the other images in its batch.
        aimed: whether the attacks aimed at classes that the user chose.
        repair: how the model that was attacked had its gradient repaired.
        differentiable: whether the model that was judged has a gradient.
    """

    clean: Clean
    threat: Threat
    outcomes: Runs
    curve: dict[float, Runs] = dataclasses.field(default_factory=dict)
    further: dict[Threat, Runs] = dataclasses.field(default_factory=dict)
    randomized: bool = False
    takes_key: bool = False
    batch_dependent: bool = False
    aimed: bool = False
    repair: Repair = dataclasses.field(default_factory=Repair)
    differentiable: bool = True

    @property
    def robust(self) -> dict[str, np.ndarray]:
        """Whether each image is classified correctly, under `natural` and under each attack."""
        by_attack = {name: stages[-1].robust for name, stages in self.outcomes.items()}
        return {"natural": self.clean.correct, **by_attack}

    @property
    def every_attack(self) -> list[tuple[str, list[Outcome]]]:
        """The name and outcomes of each attack, under each threat model and at each radius."""
        return [run for _, runs in self._by_threat() for run in runs.items()]

    def within(self, threat: Threat | None = None) -> list[tuple[float, str, list[Outcome]]]:
        """Returns the radius, name and outcomes of each attack that stayed within the threat.

        That is the evaluation's own by default.
        """
        outer = threat or self.threat
        return [
            (float(inner.eps), *run)
            for inner, runs in self._by_threat()
            if inner.norm == outer.norm and inner.eps <= outer.eps
            for run in runs.items()
        ]

    def worst_case(self, threat: Threat | None = None) -> np.ndarray:
        """Returns whether each image survived every attack that stayed `within` the threat."""
        survived = [stages[-1].robust for _, _, stages in self.within(threat)]
        return np.asarray(np.logical_and.reduce([self.clean.correct, *survived]))

    @property
    def searched(self) -> bool:
        """Whether an attack looked for the smallest radius at which each image breaks."""
        return RADIUS_SEARCH in self.outcomes

    def breaks(self) -> Breaks:
        radii = np.where(self.clean.correct, np.inf, 0)
        for radius, _, stages in self.within(Threat(self.threat.norm, np.inf)):
            radii = np.where(stages[-1].robust, radii, np.minimum(radii, radius))
        return Breaks(radii, np.full(len(radii), -1))

    def _by_threat(self) -> list[tuple[Threat, Runs]]:
        curve = [(Threat(self.threat.norm, radius), runs) for radius, runs in self.curve.items()]
        return [(self.threat, self.outcomes), *curve, *self.further.items()]
