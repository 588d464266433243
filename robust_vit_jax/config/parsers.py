"""Parsers for config values. Each takes a Python value or command-line text.

A parser raises ValueError or TypeError on other input. Its docstring says what it accepts, and
completes the error message "KEY is VALUE, but must be ...".
"""

import math
from collections.abc import Callable, Collection, Sequence
from numbers import Integral
from os import PathLike, fspath
from typing import Any

from PIL import ImageColor

from robust_vit_jax.errors import unknown

Parser = Callable[[Any], Any]


def _described(description: str, parser: Parser) -> Parser:
    parser.__doc__ = description
    return parser


def number(low: float = 0, high: float = math.inf) -> Parser:
    def parse(value: Any) -> float:
        if isinstance(value, str) and "/" in value:
            top, bottom = map(float, value.split("/"))
            value = top / bottom if bottom else math.nan
        parsed = float(value)
        if isinstance(value, bool) or not (math.isfinite(parsed) and low <= parsed <= high):
            raise ValueError
        return parsed

    span = f"{low:g} to {high:g}" if high < math.inf else f"{low:g} up"
    return _described(f"a number from {span}, as a decimal or a fraction", parse)


def integer(low: int = 0, high: int | None = None) -> Parser:
    def parse(value: Any) -> int:
        if isinstance(value, bool) or not isinstance(value, str | Integral):
            raise TypeError
        if not low <= int(value) <= (high or 2**31 - 1):
            raise ValueError
        return int(value)

    return _described(f"a whole number from {low} " + (f"to {high}" if high else "up"), parse)


def or_auto(parser: Parser) -> Parser:
    def parse(value: Any) -> Any:
        return "auto" if str(value).lower() == "auto" else parser(value)

    return _described(f"auto or {parser.__doc__}", parse)


def boolean(value: Any) -> bool:
    """true or false"""
    word = str(value).lower()
    if word not in ("true", "false", "1", "0"):
        raise ValueError
    return word in ("true", "1")


def text(value: Any) -> str:
    """text"""
    if value is not None and not isinstance(value, str | PathLike):
        raise TypeError
    return "" if value is None else str(fspath(value))


def several(parser: Parser, most: int | None = None) -> Parser:
    def parse(value: Any) -> tuple[Any, ...]:
        if isinstance(value, str):
            value = [part for part in value.strip("()[] ").split(",") if part.strip()]
        items = value if isinstance(value, Sequence) else [value]
        if most and len(items) > most:
            raise ValueError
        return tuple(map(parser, items))

    length = f" of up to {most} items" if most else ""
    return _described(f"a list{length} with commas, each item {parser.__doc__}", parse)


def one_of(kind: str, options: Collection[str]) -> Parser:
    def parse(value: Any) -> str:
        if str(value).lower() not in options:
            raise unknown(kind, str(value), options)
        return str(value).lower()

    return parse


def colour(value: Any) -> str:
    """auto, none or a colour, such as white or #808080"""
    word = text(value).lower()
    if word in ("", "auto", "none"):
        return word
    return "#{:02x}{:02x}{:02x}".format(*ImageColor.getrgb(word))
