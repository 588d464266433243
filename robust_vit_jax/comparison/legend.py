"""Gives each row its style of line, and a figure its legend of the rows' names."""

import textwrap
from collections.abc import Sequence
from typing import Any

from robust_vit_jax.evaluation.figures import new_figure

_DASHES = ("-", "--", ":", "-.")
_CHARACTERS_PER_INCH = 9


def row_style(index: int) -> dict[str, Any]:
    """Returns the style of the table's row of that index, which is the same in every figure."""
    return {"color": f"C{index % 10}", "linestyle": _DASHES[index // 10 % len(_DASHES)]}


def figure_with_legend(
    width: int, height: float, labels: Sequence[str], styles: Sequence[dict[str, Any]]
) -> Any:
    """Returns a figure with that many inches of room above its legend."""
    from matplotlib.lines import Line2D  # Matplotlib is slow to import.

    labels = [textwrap.fill(label, _CHARACTERS_PER_INCH * width) for label in labels]
    figure = new_figure(width, height + 0.22 * sum(label.count("\n") + 1 for label in labels))
    # The labels are set afterwards, since some Matplotlib releases drop any that starts with _.
    handles = [Line2D([], [], label="row", **style) for style in styles]
    legend = figure.legend(handles=handles, loc="outside lower center", frameon=False)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False)
    return figure
