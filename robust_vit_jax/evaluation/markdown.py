"""Writes a report's sections as Markdown."""

import re
from collections.abc import Iterator, Sequence

from tabulate import tabulate

from robust_vit_jax.evaluation import blocks
from robust_vit_jax.evaluation.details import accuracy_tables
from robust_vit_jax.evaluation.pictures import contact_sheet
from robust_vit_jax.evaluation.report import Report
from robust_vit_jax.text import rewrite_spans, verbatim

# An underscore within a word is no markup.
_MARKUP = re.compile(r"[\\`*\[\]<>&$~#]|(?<![^\W_])_|_(?![^\W_])")


def to_markdown(sections: Sequence[blocks.Section]) -> str:
    """Returns the text of `report.md`, which links to its figures."""
    paragraphs = []
    for number, (heading, parts) in enumerate(sections):
        paragraphs.append(f"{'##' if number else '#'} {heading}")
        paragraphs += [paragraph for block in parts for paragraph in _paragraphs(block)]
    return "\n\n".join(paragraphs) + "\n"


def linked_figures(sections: Sequence[blocks.Section]) -> Iterator[tuple[str, bytes]]:
    """Yields the path and the contents of each figure that `to_markdown` links to."""
    for block in (block for section in sections for block in section.blocks):
        if isinstance(block, blocks.Chart):
            yield block.file, block.png
        elif isinstance(block, blocks.Gallery):
            yield block.file, contact_sheet(block.examples)


def accuracy_table(report: Report) -> str:
    """Returns a table of the accuracies, above their intervals, and one of any further threats."""
    return "\n\n".join(map(_table, accuracy_tables(report)))


def pipe_table(header: list[str], rows: list[list[str]], text_columns: int = 0) -> str:
    """Returns a Markdown table. The first `text_columns` are aligned left, and the others right."""
    alignment = ["left"] * text_columns + ["right"] * (len(header) - text_columns)
    return tabulate(rows, header, "pipe", colalign=alignment, disable_numparse=True)


def _paragraphs(block: blocks.Block) -> Iterator[str]:
    match block:
        case str(text) | blocks.Note(text):
            yield _text(text)
        case blocks.Headline(text):
            yield f"**{_text(text)}**"
        case blocks.Cautions(heading, items):
            if heading:
                yield f"**{heading}:**"
            yield "\n".join(f"- {_text(item)}" for item in items)
        case blocks.Tiles(tiles):  # Another bullet keeps these apart from the cautions above.
            yield "\n".join(f"* **{x.value}** {x.label} (95% interval {x.interval})" for x in tiles)
        case blocks.Facts(facts):
            yield "\n".join(f"- {label}: {_text(fact)}" for label, fact in facts.items())
        case blocks.Table():
            if block.caption:
                yield f"### {_text(block.caption)}"
            yield _table(block)
        case blocks.Chart(file, _, description):
            yield f"![{description}]({file})"
        case blocks.Gallery(file, examples):
            yield f"![The examples below, from left to right]({file})"
            yield "\n".join(
                f"{number}. {_text('. '.join([title, *captions]))}."
                for number, (title, _, captions) in enumerate(examples, 1)
            )


def _table(table: blocks.Table) -> str:
    # A vertical bar ends a cell even inside a code span.
    header, *rows = (
        [_text(cell).replace("|", "\\|") for cell in row] for row in (table.header, *table.rows)
    )
    return pipe_table(header, rows, table.text_columns)


def _text(text: str) -> str:
    return rewrite_spans(text, verbatim, lambda prose: _MARKUP.sub(r"\\\g<0>", prose))
