"""The results of an evaluation for each image, from which the report is computed."""

import dataclasses
import functools

import numpy as np

from robust_vit_jax.attacks.repair import Repair
from robust_vit_jax.attacks.verdicts import Breaks, Clean, Outcome
from robust_vit_jax.evaluation.attack_names import RADIUS_SEARCH
from robust_vit_jax.threat import Threat

Runs = dict[str, list[Outcome]]  # For each attack, this holds the outcome of each of its stages.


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
        digest: a hash of the images and their labels in order, as the model got them.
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
    digest: str = ""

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
        """Returns the radius, name and outcomes of each attack under the threat's norm.

        In these outcomes, only an example within the threat keeps an image from being `robust`.
        The threat is the evaluation's own by default. The radius search comes first, since its
        examples are the nearest, and attacks at a larger radius than the threat's come last.
        """
        outer, found = threat or self.threat, []
        for inner, runs in self._by_threat():
            for name, stages in runs.items() if inner.norm == outer.norm else ():
                robust, outcomes = self.clean.correct, []
                for outcome in stages:
                    robust = robust & (outcome.breaks.radii > outer.eps)
                    outcomes.append(dataclasses.replace(outcome, robust=robust))
                found.append((float(inner.eps), name, outcomes))
        return sorted(found, key=lambda run: (run[0] > outer.eps, run[1] != RADIUS_SEARCH))

    def worst_case(self, threat: Threat | None = None) -> np.ndarray:
        """Returns whether each image is correct, and no attack broke it `within` the threat."""
        survived = [stages[-1].robust for _, _, stages in self.within(threat)]
        return np.asarray(np.logical_and.reduce([self.clean.correct, *survived]))

    @property
    def searched(self) -> bool:
        """Whether an attack looked for the smallest radius at which each image breaks."""
        return any(stages[0].stage.searches for stages in self.outcomes.values())

    def breaks(self) -> Breaks:
        """Returns the nearest examples that any attack found under the evaluation's own norm."""
        clean = self.clean
        mistakes = np.where(clean.finite & ~clean.correct, clean.predictions, -1)
        unattacked = Breaks(np.where(clean.correct, np.inf, 0), mistakes)
        found = (outcome.breaks for _, _, stages in self.within() for outcome in stages)
        return functools.reduce(Breaks.or_nearer, found, unattacked)

    def _by_threat(self) -> list[tuple[Threat, Runs]]:
        curve = [(Threat(self.threat.norm, radius), runs) for radius, runs in self.curve.items()]
        return [(self.threat, self.outcomes), *curve, *self.further.items()]
