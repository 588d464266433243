"""Formats users' text and perturbation sizes for messages and reports."""

import math
import re
import unicodedata
from decimal import Decimal
from fractions import Fraction

LEVELS = 255  # From black to white, an 8-bit image has this many grey levels.
# Control characters, line breaks, what reverses the text after it, and bytes that are not UTF-8.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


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


def format_levels(length: float) -> str:
    """Formats a length as a number of grey levels, to three digits and with no exponent."""
    return f"{Decimal(f'{LEVELS * length:.3g}'):,f}"


def exact_length(length: float) -> str:
    """Formats a length as `format_length` does, but with every digit that matters in float32."""
    short = format_length(length)
    return short if math.isclose(Fraction(short), length, rel_tol=1e-7) else f"{length:.7g}"
