"""Shows a report as tables in a notebook."""

from html import escape
from typing import Any, cast

import jax
import yaml

from robust_vit_jax.evaluation.markdown import accuracy_cells, detail_tables
from robust_vit_jax.evaluation.report import Report
from robust_vit_jax.text import format_length


class ShownReport(dict[str, Any]):
    """A report that is a dictionary in every way, except that Jupyter and Colab show tables."""

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickled report is a plain dictionary, which opens without this package.
        return dict, (dict(self),)

    def _repr_html_(self) -> str:
        report = cast(Report, self)
        threat = report["threat"]
        heading = (
            f"Accuracy in percent on {report['examples']:,} images, over its 95% interval "
            f"({threat['norm']}, ε = {format_length(threat['eps'])})"
        )
        first = _table(heading, *accuracy_cells(report))
        warnings = (f"<p><b>Warning:</b> {escape(text)}</p>" for text in report["warnings"])
        details = (_table(heading, *table) for heading, table in detail_tables(report).items())
        # These classes stop MathJax from reading dollar signs in a user's text as mathematics.
        blocks = "\n".join(
            [f"<p>{escape(report.get('verdict', ''))}</p>", first, *warnings, *details]
        )
        return f'<div class="tex2jax_ignore mathjax_ignore">{blocks}</div>'


# JAX and YAML recognise a dictionary only by its exact type.
jax.tree_util.register_pytree_node(
    ShownReport, lambda report: ([dict(report)], None), lambda _, children: children[0]
)
yaml.SafeDumper.add_representer(ShownReport, yaml.SafeDumper.represent_dict)


def _table(heading: str, header: list[str], rows: list[list[str]]) -> str:
    def row(tag: str, cells: list[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    body = "".join(row("td", cells) for cells in rows)
    table = f"<table><thead>{row('th', header)}</thead><tbody>{body}</tbody></table>"
    return f"<p><b>{escape(heading)}</b></p>{table}"
