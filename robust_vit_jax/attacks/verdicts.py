"""The results of attacks on each image, and their tally over the stages of an ensemble."""

import contextlib
import dataclasses
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

import numpy as np

from robust_vit_jax.attacks.goal import Goal
from robust_vit_jax.attacks.stages import Stage


class Example(NamedTuple):
    """A test image to attack, with its row of `Clean`.

    `place` is its index in the test set. `targets` are its wrong classes from the likeliest down
    or, for an aimed attack, the chosen class alone.
    """

    place: int
    image: np.ndarray
    label: int
    targets: np.ndarray
    lead: float

    def is_broken_by(self, prediction: int, goal: Goal) -> bool:
        return bool(prediction == self.targets[0] if goal.aimed else prediction != self.label)


class Verdict(NamedTuple):
    """The result of one stage for one image.

    Attributes:
        place: the image's index in the test set.
        broken: whether the attack reached its goal within ε, or met NaN logits or gradients.
        prediction: the class that the model predicts for the attack's last proposal.
        not_finite: whether it met such a NaN.
        zero_gradient: whether a run's first gradient was all zeros.
        misled: how the gradient seems to have misled the attack; see `Finding`.
        forward: the number of forward passes that it took, or None if that was not recorded.
        backward: the number of backward passes, likewise.
        radius: the distance of the last proposal from the clean image; see `Pool.radius`.
        image: the last proposal, if it was asked for and is finite.
    """

    place: int
    broken: bool
    prediction: int
    not_finite: bool
    zero_gradient: bool
    misled: int
    forward: int | None
    backward: int | None
    radius: float
    image: np.ndarray | None = None


class Breaks(NamedTuple):
    """The nearest verified adversarial example of each image.

    Attributes:
        radii: its distance. That is 0 if the clean image is misclassified, and infinite if no
            attack broke it. An image is in the worst case at ε exactly if this is above ε.
        classes: the class that the model takes it for, or −1 if that is unknown.
    """

    radii: np.ndarray
    classes: np.ndarray

    def or_nearer(self, other: "Breaks") -> "Breaks":
        """Returns the nearer example of each image or, at the same distance, the better known."""
        better = np.where(self.classes < 0, other.radii <= self.radii, other.radii < self.radii)
        return Breaks(*(np.where(better, *pair) for pair in zip(other, self, strict=True)))


class Clean(NamedTuple):
    """The model's results on the clean images.

    Attributes:
        labels: the true classes.
        predictions: the predicted classes.
        finite: whether each image's logits are finite.
        targets: each image's wrong classes, from the likeliest down, for the targeted attacks.
            For an aimed attack, it is the user's target alone.
        leads: by how much each image's largest logit exceeds the next, or the user's target.
        first_logits: the logits of the first image.
        probabilities: whether the model's outputs look like probabilities rather than logits.
    """

    labels: np.ndarray
    predictions: np.ndarray
    finite: np.ndarray
    targets: np.ndarray
    leads: np.ndarray
    first_logits: np.ndarray
    probabilities: bool

    @property
    def classes(self) -> int:
        return len(self.first_logits)

    @property
    def correct(self) -> np.ndarray:
        return np.asarray(self.finite & (self.predictions == self.labels))

    def example(self, place: int, image: np.ndarray) -> Example:
        return Example(place, image, self.labels[place], self.targets[place], self.leads[place])

    def short_of(self, goal: Goal) -> np.ndarray:
        """Returns bool[examples]: where the clean image leaves an attack something to do."""
        if goal.aimed:
            return np.asarray(self.finite & (self.predictions != self.targets[:, 0]))
        return self.correct

    @staticmethod
    def joined(batches: "Sequence[Clean]") -> "Clean":
        """Concatenates the results of consecutive batches."""
        columns = zip(*(batch[:-2] for batch in batches), strict=True)
        probabilities = all(batch.probabilities for batch in batches)
        return Clean._make([*map(np.concatenate, columns), batches[0].first_logits, probabilities])


@dataclasses.dataclass(frozen=True)
class Outcome:
    """The result of one stage on the whole test set.

    Attributes:
        stage: the stage.
        resisted: bool[examples], where neither this stage nor one before it reached its goal.
        robust: bool[examples], where besides none of them caused a wrong prediction. It differs
            from `resisted` only for an aimed attack, which may end in a third class.
        breaks: the examples that this stage found, within ε or not.
        attacked: the number of images that this stage attacked.
        broken: the number of those on which it reached its goal.
        not_finite: the number on which it met a NaN.
        zero_gradients: the number on which it met a zero gradient.
        passes: its forward and backward passes, or None if some were not recorded.
    """

    stage: Stage
    resisted: np.ndarray
    robust: np.ndarray
    breaks: Breaks
    attacked: int = 0
    broken: int = 0
    not_finite: int = 0
    zero_gradients: int = 0
    passes: tuple[int, int] | None = None


def run_stages(
    stages: Sequence[Stage],
    clean: Clean,
    resisted: np.ndarray,
    attack: Callable[[Stage, np.ndarray], Generator[Verdict, None, None]],
    aimed: bool,
) -> list[Outcome]:
    """Runs each stage on the images that resisted those before it, starting from `resisted`.

    `attack(stage, wanted)` yields a verdict on each image for which `wanted` is true.
    """
    outcomes, robust, misled = [], resisted & clean.correct, np.zeros(len(resisted), int)
    for stage in stages:
        wanted = resisted & stage.applies(misled)
        broken, wrong, not_finite, zero = np.zeros((4, len(wanted)), bool)
        passes = np.zeros((len(wanted), 2))
        breaks = Breaks(np.full(len(wanted), np.inf), np.full(len(wanted), -1))
        with contextlib.closing(attack(stage, wanted)) as verdicts:
            for verdict in verdicts:
                index = verdict.place
                broken[index] |= bool(verdict.broken)
                mistaken = verdict.prediction != clean.labels[index]
                wrong[index] |= aimed and mistaken
                if (mistaken or verdict.broken) and verdict.radius <= breaks.radii[index]:
                    breaks.radii[index] = verdict.radius
                    breaks.classes[index] = -1 if verdict.not_finite else verdict.prediction
                not_finite[index], zero[index] = verdict.not_finite, verdict.zero_gradient
                passes[index] = verdict.forward, verdict.backward
                misled[index] = verdict.misled
        resisted, robust = resisted & ~broken, robust & ~broken & ~wrong
        forward, backward = passes.sum(axis=0)  # NumPy has turned any None into a NaN.
        counts: list[Any] = [int(flags.sum()) for flags in (wanted, broken, not_finite, zero)]
        counts.append(None if np.isnan(forward) else (int(forward), int(backward)))
        outcomes.append(Outcome(stage, resisted, robust, breaks, *counts))
    return outcomes
