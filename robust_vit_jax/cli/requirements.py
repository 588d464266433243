"""`--require`: the figures that a model must reach, for a CI job to pass."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from ml_collections import ConfigDict

from robust_vit_jax.cli.exit_status import Unmet
from robust_vit_jax.config.derived import image_values
from robust_vit_jax.config.own_code import attack_columns
from robust_vit_jax.config.parsers import number
from robust_vit_jax.errors import UserError, unknown
from robust_vit_jax.evaluation.attack_names import RADIUS_SEARCH
from robust_vit_jax.evaluation.report import Report
from robust_vit_jax.threat import checked_threat

_FIGURES = {
    "natural": "the natural accuracy",
    "robust": "the robust accuracy",
    "radius": "the median radius",
}
_EXAMPLE = '--require "robust>=30,natural>=75,radius>=1/255"'


class Requirement(NamedTuple):
    """The least that a figure may be. `written` is how the user put it."""

    figure: str
    least: float
    written: str

    def shortfall(self, report: Report) -> str:
        """Returns a sentence on how the report misses this, or "" if it does not."""
        if self.figure != "natural" and "no_gradient" in report["flags"]:
            value, shown = -math.inf, "could not be measured, since the model has no gradient"
        elif self.figure != "radius":
            robust = report["worst_case"]["accuracy"]
            value = robust if self.figure == "robust" else report["accuracy"]["natural"]
            shown = f"is {math.floor(100 * value) / 100:g}%"  # Rounding up could seem to meet it.
        elif "radii" not in report or not report["accuracy"]["natural"]:
            value, shown = -math.inf, "could not be measured"
        else:
            value = math.inf if (median := report["radii"]["median"]) is None else median
            shown = f"is {255 * value:.4g}/255" if "/255" in self.written else f"is {value:.4g}"
        met = value >= self.least * (1 - 1e-12)
        return "" if met else f"{self.written} is not met: {_FIGURES[self.figure]} {shown}."


def judged(results: str, report: Report, requirements: Sequence[Requirement]) -> str:
    """Returns the text of the results and the requirements that are met, or raises `Unmet`."""
    if shortfalls := [text for each in requirements if (text := each.shortfall(report))]:
        raise Unmet(results, "\n".join(shortfalls))
    met = ", ".join(each.written for each in requirements)
    return f"{results}\nMet: {met}" if met else results


def parse_requirements(values: Sequence[str], config: ConfigDict) -> list[Requirement]:
    """Parses each --require, and checks that the config's evaluation will measure its figures."""
    requirements = [_parse(part, config) for value in values for part in value.split(",")]
    attacks = attack_columns(config.eval.attacks)
    for figure, _, written in requirements:
        if (figure == "robust" and not attacks) or (
            figure == "radius" and RADIUS_SEARCH not in attacks
        ):
            raise UserError(
                f"No attack would measure {written}. Add {RADIUS_SEARCH} to eval.attacks."
            )
    return requirements


def _parse(text: str, config: ConfigDict) -> Requirement:
    written = re.sub(r"\s*(>=|%)\s*", r"\1", text.strip())
    malformed = UserError(
        f"{written!r} is no requirement. Write {_EXAMPLE}, with the quotes, or the shell takes > "
        "for a redirection."
    )
    if not (match := re.fullmatch(r"(\w+)>=([\d./e+-]+)(%?)", written, re.IGNORECASE)):
        raise malformed
    if (figure := match[1].lower()) not in _FIGURES:
        raise UserError(f"--require: {unknown('figure', figure, _FIGURES)}")
    try:
        least = number()(match[2])
    except ValueError:
        raise malformed from None
    if figure == "radius":
        if match[3]:
            raise malformed
        checked_threat(config.threat.norm, least, image_values(config), "radius>")
    elif least > 100 or (0 < least <= 1 and not match[3]):
        # A fraction that was taken for a percentage would let any model pass.
        meant = f"{figure}>={100 * least:g} or {written}%" if least <= 1 else f"{figure}>=75"
        raise UserError(f"--require takes accuracies in percent. For {written}, write {meant}.")
    return Requirement(figure, least, written)
