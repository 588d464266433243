"""Formats users' text and perturbation sizes for messages and reports."""

import math
import re
import unicodedata
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from pathlib import PureWindowsPath

LEVELS = 255  # From black to white, an 8-bit image has this many grey levels.
# Control characters, line breaks, what reverses the text after it, and bytes that are not UTF-8.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_CODE_SPAN = re.compile(r"(?<!`)(`+)(?!`)(.+?)(?<!`)\1(?!`)")
_FOLDERS = re.compile(r"(?<![\w.:/…])(?:~|gs:/)?/(?:[^\s/]+/)+")


def printable(text: str) -> str:
    """Returns the text on one line, with an escape for each character that is unsafe to print."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def verbatim(text: str) -> str:
    """Returns a Markdown code span that the text cannot break out of."""
    text = printable(text)
    longest = max((len(run) for run in re.findall("`+", text)), default=0)
    fence, space = "`" * (longest + 1), " " if longest else ""
    return f"{fence}{space}{text}{space}{fence}"


def verbatim_cell(text: str) -> str:
    """Returns a table's cell that the text cannot break out of."""
    # In Markdown, a vertical bar ends a cell even inside a code span.
    return verbatim(text).replace("|", "\\|")


def verbatim_path(path: str) -> str:
    """Returns a code span with only the end of a path, if the rest tells where a user keeps it."""
    parsed = PureWindowsPath(path)  # This kind knows the separators of every system.
    located = parsed.root or path.startswith(("~/", "../")) or "://" in path
    return verbatim(f"…/{parsed.name}" if located else path)


def without_folders(text: str) -> str:
    """Returns a message with only the end of each absolute path that it quotes."""
    return rewrite_spans(text, verbatim_path, lambda prose: _FOLDERS.sub("…/", prose))


def rewrite_spans(text: str, span: Callable[[str], str], prose: Callable[[str], str]) -> str:
    """Applies `span` to what each span of `verbatim` holds, and `prose` to the text between."""
    first, *rest = _CODE_SPAN.split(printable(text))
    parts = [prose(first)]
    for fence, quoted, after in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        padded = len(fence) > 1 and quoted[0] == quoted[-1] == " " and quoted.strip()
        parts += [span(quoted[1:-1] if padded else quoted), prose(after)]
    return "".join(parts)


def counted(count: int, singular: str, plural: str = "") -> str:
    return f"{count:,} {singular if count == 1 else plural or f'{singular}s'}"


def spreadsheet_text(text: str) -> str:
    """Returns a CSV cell's text on one line, marked so that no spreadsheet runs it as a formula."""
    text = printable(text)
    visible = (char for char in text if unicodedata.category(char) not in ("Zs", "Cf"))
    return f"'{text}" if next(visible, "") in ("=", "+", "-", "@") else text


def format_length(length: float) -> str:
    """Formats a radius or a step size, such as 8/255 if it is a whole number of grey levels."""
    levels = length * 255
    is_whole = 0.5 < levels < 50 and abs(levels - round(levels)) < 1e-6
    return f"{round(levels)}/255" if is_whole else f"{length:.4g}"


def format_levels(length: float, unit: str = "") -> str:
    """Formats a length as a number of grey levels, to three digits and with no exponent."""
    number = f"{Decimal(f'{LEVELS * length:.3g}'):,f}"
    return f"{number} {unit}{'' if number == '1' else 's'}" if unit else number


def exact_length(length: float) -> str:
    """Formats a length as `format_length` does, but with every digit that matters in float32."""
    short = format_length(length)
    return short if math.isclose(Fraction(short), length, rel_tol=1e-7) else f"{length:.7g}"
