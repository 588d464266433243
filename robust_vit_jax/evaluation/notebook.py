"""Shows a report in a notebook."""

from typing import Any, cast

from robust_vit_jax.evaluation.report import Report
from robust_vit_jax.evaluation.sections import Illustrations, sections
from robust_vit_jax.evaluation.webpage import to_html


class ShownReport(dict[str, Any]):
    """A report as a dictionary, which Jupyter and Colab show as `report.html` would look."""

    illustrations = Illustrations()

    def _repr_html_(self) -> str:
        return to_html(sections(cast(Report, self), self.illustrations))
