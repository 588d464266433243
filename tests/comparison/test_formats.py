import csv
import io
import re

from hypothesis import example, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from robust_vit_jax.comparison.differences import Difference
from robust_vit_jax.comparison.render import differences_to_latex, to_csv, to_latex, to_markdown
from robust_vit_jax.comparison.table import Cell, Line, Table

NAMES = st.text("ab é|_%&$\\<>,;\"'`=+-@*[]{}#^~", min_size=1).map(str.strip).filter(bool)
NASTY = "=a|b \\| _c_ 5% & $d$ <i>, \"e\" 'f' `g` [h](i) --j &amp;"


def table_of(name):
    return Table(["natural"], [Line(name, 2, [Cell(50.0, 1.0)])], name, [name])


def two_lines(name):
    [line] = table_of(name).lines
    return [line, line._replace(differences={"natural": Difference(-1e-9, -1, 2)})]


@settings(max_examples=40)
@given(NAMES)
@example(NASTY)
def test_a_markdown_parser_gives_the_name_back(name):
    table = Table(["natural"], two_lines(name), f"On {name}", [name])
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    texts = [
        "".join(child.content for child in token.children if child.type != "html_inline")
        for token in parser.parse(to_markdown(table))
        if token.type == "inline"
    ]
    assert texts.pop(10).startswith("Difference from the first row")
    cells = ["Run", "Seeds", "Natural", *[name, "2", "50.00 ± 1.00"] * 2]
    differences = ["Run", "Natural", name, "+0.00 (-1.00 to +2.00)"]
    assert texts == [f"On {name}", *cells, *differences, f"Warning: {name}"]


@settings(max_examples=40)
@given(NAMES)
@example(NASTY)
def test_a_csv_parser_gives_the_name_back_and_no_formula(name):
    text = to_csv(table_of(name)).encode().decode("utf-8-sig")
    _, (read, *numbers) = csv.reader(io.StringIO(text))
    assert read == ("'" + name if name[0] in "=+-@" else name)
    assert numbers == ["2", "50.0", "1.0"]


@settings(max_examples=40)
@given(NAMES)
@example(NASTY)
def test_latex_is_left_no_special_character_and_loses_none(name):
    [cell] = re.findall(r"^ \{(.*)\} +& +2 & ", to_latex(table_of(name)), re.MULTILINE)
    tokens = re.findall(r"\\texttt\{\\char34\}|\\text[a-z]+\{\}|\\[#$%&_{}]|-\{\}|.", cell)
    assert len(tokens) == len(name)
    for token, char in zip(tokens, name, strict=True):
        assert token.startswith("\\") if char in "#$%&_{}\\^~<>|\"'`" else token[0] == char
    assert "--" not in cell
    assert f" {{{cell}}} " in differences_to_latex(Table(["natural"], two_lines(name), "", []))


def test_a_newline_in_a_name_or_a_path_stays_on_its_line(make_run, compare):
    run = make_run(folder="two\nlines", report={"warnings": ["Careful."]})
    done = compare(f"a\nb\udcff={run}")
    assert done.rows[0]["name"] == r"a\nb\udcff"
    assert len(done.printed.splitlines()) == 3
    comments = (done.out / "table.tex").read_text("utf-8").partition("\\begin")[0]
    assert [line[0] for line in comments.splitlines()] == ["%", "%"]
