"""Lists and parses the flags --config.KEY. The table of keys imports JAX, so this is slow."""

import itertools
import textwrap
from collections.abc import Iterable

from robust_vit_jax.config.keys import KEYS, format_value
from robust_vit_jax.config.parsers import boolean
from robust_vit_jax.config.resolve import default_config
from robust_vit_jax.errors import UserError, unknown


def describe_keys() -> str:
    """Returns the text of --keys: each config key with its default and its meaning."""
    lines, defaults = [], default_config()
    for section, names in itertools.groupby(KEYS, lambda name: name.rpartition(".")[0]):
        lines.append(f"\n{section or 'general'} keys, with their defaults:")
        for name in names:
            lines.append(f"  --config.{name}={format_value(name, defaults[name])}")
            lines.append(textwrap.indent(textwrap.fill(KEYS[name].meaning, 72), " " * 8))
    return "\n".join(lines).lstrip()


def parse_overrides(arguments: list[str], flags: Iterable[str]) -> dict[str, str]:
    """Parses the arguments that argparse left over, which must all set config keys."""
    overrides = {}
    while arguments:
        flag, equals, value = arguments.pop(0).partition("=")
        if not flag.startswith("--config."):
            known = [*(f"--{name}" for name in flags), *(f"--config.{name}" for name in KEYS)]
            if f"--config.{flag.lstrip('-')}" in known:
                raise UserError(f"Unknown flag {flag!r}. Write --config.{flag.lstrip('-')}=VALUE.")
            raise UserError(f"{unknown('flag', flag, known)} See --help.")
        name = flag.removeprefix("--config.")
        if not equals:
            if arguments and not arguments[0].startswith("--"):
                value = arguments.pop(0)
            elif name in KEYS and KEYS[name].parse is not boolean:
                raise UserError(f"{flag} has no value. Write {flag}=VALUE.")
            else:
                value = "true"
        overrides[name] = value
    return overrides
