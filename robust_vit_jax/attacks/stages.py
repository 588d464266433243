"""Each attack at its published settings, and the ensembles of AutoAttack."""

import dataclasses
from typing import Any

from robust_vit_jax.attacks._adaptive import AdaptiveApgd, AdaptiveSquare
from robust_vit_jax.attacks._apgd import Apgd
from robust_vit_jax.attacks._fab import Fab
from robust_vit_jax.attacks._minimum_norm import MinimumNorm
from robust_vit_jax.attacks._pgd import Pgd
from robust_vit_jax.attacks._square import Square
from robust_vit_jax.attacks.losses import loss_number
from robust_vit_jax.attacks.protocol import BLIND, ROUGH
from robust_vit_jax.errors import unknown
from robust_vit_jax.threat import NORMS

TARGETS = 9
VERSIONS = ("standard", "plus", "rand", "adaptive", "fast")


@dataclasses.dataclass(frozen=True)
class Stage:
    """An attack that runs `restarts` times for each of `targets` classes, until it succeeds.

    The targets are the wrong classes with the largest clean logits. With 0, it is untargeted.
    With `only_if_misled`, it attacks only the images whose `Finding.misled` had that value before.
    """

    name: str
    attack: Any  # This is an `Attack`, or else `Own`.
    restarts: int = 1
    targets: int = 0
    only_if_misled: int = 0

    def runs(self, classes: int) -> int:
        """Returns the number of runs on an image that resists, given the number of classes."""
        return self.restarts * max(min(self.targets, classes - 1), 1)

    def applies(self, misled: Any) -> Any:
        """Returns whether it attacks each image, given how the gradient misled on that image."""
        return (misled == self.only_if_misled) | (not self.only_if_misled)

    def precision(self, chosen: str, autocast: bool = False) -> str:
        """Returns the precision of its passes, in an evaluation that has chosen the given one."""
        if isinstance(self.attack, Fab | Square | AdaptiveSquare):
            # They act on changes of the logits that bfloat16 would round away. So would autocast,
            # whose logits have 16 bits, where those of our own networks are float32.
            is_coarse = chosen == "bfloat16" or (chosen == "float16" and autocast)
            return "tensorfloat32" if is_coarse else chosen
        # The minimum-norm search ends every image at the boundary, where only float32 will do.
        return chosen if isinstance(self.attack, Pgd | Apgd | AdaptiveApgd) else "float32"

    @property
    def near(self) -> float:
        """The share of the clean margin within which a rounded run is repeated in float32."""
        # Rounding hides Square's smallest gains, which at ε = 1/255 add up to about a tenth.
        return 0.2 if isinstance(self.attack, Square | AdaptiveSquare) else 0.05

    @property
    def needs_gradient(self) -> bool:
        return isinstance(self.attack, Pgd | Apgd | AdaptiveApgd | Fab | MinimumNorm)

    @property
    def searches(self) -> bool:
        """Whether it looks for the nearest adversarial example, even beyond ε."""
        return isinstance(self.attack, MinimumNorm)

    @property
    def has_fixed_length(self) -> bool:
        """Whether every image that resists takes all of its runs and iterations."""
        return isinstance(self.attack, Pgd | Apgd | Fab | Square) and not self.only_if_misled

    @property
    def averages(self) -> bool:
        """Whether it averages the gradient over samples, as a randomised model needs."""
        return isinstance(self.attack, Apgd) and self.attack.draws > 1

    def aimed(self) -> "Stage":
        """Returns this stage for a class that the user chose, which replaces its own targets."""
        attack = self.attack
        if isinstance(attack, Fab):
            attack = attack.replace(targeted=True)
        return dataclasses.replace(self, attack=attack, targets=0)


def apgd_stage(
    loss: str, steps: int = 100, restarts: int = 1, targeted: bool = False, draws: int = 1
) -> Stage:
    """Returns a stage of APGD. If it is `targeted`, it uses the targeted DLR instead of `loss`."""
    suffix = "t" if targeted else {"cross_entropy": "ce"}.get(loss, loss)
    number = loss_number("targeted_dlr" if targeted else loss)
    return Stage(f"apgd_{suffix}", Apgd(steps, number, draws), restarts, TARGETS * targeted)


def fab_stage(steps: int = 100, restarts: int = 1, targeted: bool = False) -> Stage:
    name = "fab_t" if targeted else "fab"
    return Stage(name, Fab(steps, restarts, targeted), restarts, TARGETS * targeted)


def square_stage(queries: int = 5000, restarts: int = 1) -> Stage:
    return Stage("square", Square(queries), restarts)


COMPONENTS = {
    stage.name: stage
    for stage in (
        apgd_stage("cross_entropy"),
        apgd_stage("dlr"),
        apgd_stage("dlr", targeted=True),
        fab_stage(),
        fab_stage(targeted=True),
        square_stage(),
    )
}


def component(name: str, norm: str) -> Stage:
    """Returns an attack of `COMPONENTS` with the settings that AutoAttack has under that norm."""
    stage = COMPONENTS[name]
    if not (NORMS[norm].sparse and isinstance(stage.attack, Apgd)):
        return stage
    # Under L1 a run depends more on its start, so restarts take the place of some targets.
    changes: dict[str, Any] = {"targets": 5} if stage.targets else {"restarts": 5}
    return dataclasses.replace(stage, **changes)


def ensemble(version: str, norm: str, randomized: bool = False) -> list[Stage]:
    """Returns the stages of a version of AutoAttack. Each attacks the survivors of those before."""
    if version == "standard":
        return [component(name, norm) for name in ("apgd_ce", "apgd_t", "fab_t", "square")]
    if version == "plus":
        first = [apgd_stage(loss, restarts=5) for loss in ("cross_entropy", "dlr")]
        rest = [COMPONENTS[name] for name in ("square", "apgd_t", "fab_t")]
        return [*first, fab_stage(restarts=5), *rest]
    if version == "rand":
        draws = 20 if randomized else 1  # A deterministic model would give 20 equal samples.
        return [apgd_stage(loss, draws=draws) for loss in ("cross_entropy", "dlr")]
    if version == "adaptive":
        return [
            *(ensemble("rand", norm, randomized) if randomized else ()),
            Stage("apgd", AdaptiveApgd(budget=1500)),
            Stage("short_square", AdaptiveSquare(Square(5000)), only_if_misled=ROUGH),
            Stage("square", Square(5000), only_if_misled=BLIND),
        ]
    if version == "fast":
        targeted = dataclasses.replace(apgd_stage("dlr", steps=19, targeted=True), targets=3)
        return [apgd_stage("cross_entropy", steps=19), targeted]
    raise unknown("version", version, VERSIONS)


def radius_search(norm: str, randomized: bool) -> list[Stage]:
    """Returns the minimum-norm search, and then the adaptive ensemble for what it leaves at ε.

    A randomised model has no fixed boundary, and a search would only find its luckiest draw.
    """
    search = [] if randomized else [Stage("minimum_norm", MinimumNorm(budget=1200))]
    return [*search, *ensemble("adaptive", norm, randomized)]
