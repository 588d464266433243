"""Writes a report's sections as HTML that holds its figures, and needs no script or other file."""

import base64
from collections.abc import Iterable, Sequence
from html import escape
from importlib import resources

from robust_vit_jax.evaluation import blocks
from robust_vit_jax.evaluation.pictures import encode
from robust_vit_jax.text import rewrite_spans

_OPEN_ROWS = 12
_PAGE = """<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8"/>
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'"/>
<meta name="viewport" content="width=device-width, initial-scale=1"/>
<title>{title}</title>
</head>
<body style="margin: 0; display: flex; justify-content: center">
{body}
</body>
</html>
"""


def to_page(sections: Sequence[blocks.Section]) -> str:
    """Returns the text of `report.html`."""
    return _PAGE.format(title=escape(sections[0].heading), body=to_html(sections))


def to_html(sections: Sequence[blocks.Section]) -> str:
    """Returns one element, whose styles apply to nothing outside it."""
    style = resources.files(__package__).joinpath("report.css").read_text("utf-8")
    parts = [f"<style>\n{style}</style>"]
    for number, (heading, contents) in enumerate(sections):
        title = _element("h2" if number else "h1", heading)
        parts.append("\n".join(["<section>", title, *map(_block, contents), "</section>"]))
    # The last two classes stop MathJax from reading dollar signs in a user's text as mathematics.
    return _within("div", ["\n".join(parts)], "rv-report tex2jax_ignore mathjax_ignore")


def _block(block: blocks.Block) -> str:
    match block:
        case str():
            return _element("p", block)
        case blocks.Headline(text):
            return _element("p", text, "headline")
        case blocks.Note(text):
            return _element("p", text, "note")
        case blocks.Cautions(heading, items):
            listed = _within("ul", (_element("li", item) for item in items))
            return _within("div", [heading and _element("strong", heading), listed], "cautions")
        case blocks.Tiles(tiles):
            return _within("div", map(_tile, tiles), "tiles")
        case blocks.Facts(facts):
            return _within("dl", (_element("dt", x) + _element("dd", facts[x]) for x in facts))
        case blocks.Table():
            return _folded_table(block)
        case blocks.Chart(_, png, description):
            return _within("p", [_image("png", png, description)], "chart")
        case blocks.Gallery(_, examples):
            return _within("div", map(_example, examples), "gallery")


def _tile(tile: blocks.Tile) -> str:
    interval = _element("p", f"95% interval: {tile.interval}", "note")
    return _within("div", [_element("strong", tile.value), _element("p", tile.label), interval])


def _folded_table(table: blocks.Table) -> str:
    """Returns a table. The end of a long one opens at a click, so that it hides no section."""
    caption = table.caption and _element("h3", table.caption)
    first, rest = table.rows[:_OPEN_ROWS], table.rows[_OPEN_ROWS:]
    if len(rest) < 4:
        return caption + _table(table, table.rows)
    more = [_element("summary", f"{len(rest)} more rows"), _table(table, rest)]
    return _within("div", [caption, _table(table, first), _within("details", more)], "folded")


def _table(table: blocks.Table, rows: list[list[str]]) -> str:
    def row(tag: str, cells: list[str]) -> str:
        kinds = ["text"] * table.text_columns + ["number"] * len(cells)
        return _within("tr", map(_element, [tag] * len(cells), cells, kinds)) + "\n"

    head, body = row("th", table.header), (row("td", cells) for cells in rows)
    whole = _within("table", [_within("thead", [head]), _within("tbody", body)])
    return _within("div", [whole], "table")


def _example(example: blocks.Example) -> str:
    figures = (
        _within("figure", [_image(*encode(image), ""), _element("figcaption", caption)])
        for image, caption in zip(example.images, example.captions, strict=True)
    )
    return _within("div", [_element("p", example.title), *figures])


def _image(kind: str, contents: bytes, description: str) -> str:
    data = base64.b64encode(contents).decode()
    return f'<img alt="{escape(description)}" src="data:image/{kind};base64,{data}"/>'


def _element(tag: str, text: str, classes: str = "") -> str:
    # Within <bdi>, a name that is written from right to left cannot reorder the text around it.
    html = rewrite_spans(text, lambda name: f"<bdi>{escape(name)}</bdi>", escape)
    return _within(tag, [html], classes)


def _within(tag: str, html: Iterable[str], classes: str = "") -> str:
    attribute = f' class="{classes}"' if classes else ""
    return f"<{tag}{attribute}>{''.join(html)}</{tag}>"
