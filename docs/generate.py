"""Writes the API reference and the table of config keys from the code: `make docs`."""

import inspect
import itertools
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import robust_vit_jax as rv
from robust_vit_jax.config.keys import KEYS, format_value

NOTICE = "<!-- `make docs` generates this page from the code. Do not edit it. -->"


def public_objects() -> Iterator[tuple[str, Any]]:
    """Yields each public function, class, method and property, with its name after `rv.`."""
    for name in sorted(set(rv.__all__) - {"attacks"}, key=lambda name: (name.istitle(), name)):
        yield name, getattr(rv, name)
        if name == "Classifier":
            for member, value in vars(rv.Classifier).items():
                is_public = member == "__call__" or not member.startswith(("_", "replace"))
                if is_public and (inspect.isfunction(value) or isinstance(value, property)):
                    yield f"{name}.{member}", value
    for name in rv.attacks.__all__:
        yield f"attacks.{name}", getattr(rv.attacks, name)


def signature(name: str, function: Any) -> str:
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    call = f"rv.{name}{inspect.Signature(parameters)}"
    return f"```python\n{textwrap.fill(call, 96, subsequent_indent='    ')}\n```"


def docstring_as_markdown(docstring: str) -> str:
    text, *sections = re.split(r"(?m)^(Args|Attributes|Returns|Example):\n", docstring)
    parts = [_literal(text.strip())]
    for heading, indented in zip(sections[::2], sections[1::2], strict=True):
        body = textwrap.dedent(indented).strip()
        if heading == "Example":
            parts.append(f"```pycon\n{body}\n```")
        elif heading == "Returns":
            parts.append(f"**Returns:** {_literal(body)}")
        else:
            entries = re.sub(r"\n +", " ", _literal(body))
            parts.append(re.sub(r"(?m)^(\w+):", r"- `\1`:", entries))
    return "\n\n".join(parts)


def _literal(text: str) -> str:
    """Puts array types, such as float[batch, *shape], in code spans."""
    return re.sub(r"\b(bool|int|float|float32)\[.*?\]", r"`\g<0>`", text)


def api_page() -> str:
    parts = [
        "# API reference",
        NOTICE,
        "These names are the public interface, after `import robust_vit_jax as rv`. So is "
        "`rv.__version__`.\nThe tests run every example. [Using the library](python.md) shows the "
        "common tasks.",
    ]
    for name, value in public_objects():
        parts.append(f"{'###' if name.startswith('Classifier.') else '##'} `{name}`")
        if inspect.isfunction(value):
            parts.append(signature(name, value))
        parts.append(docstring_as_markdown(inspect.getdoc(value) or ""))
    return "\n\n".join(parts) + "\n"


def keys_page() -> str:
    parts = [
        "# Config keys",
        NOTICE,
        "Set a key in a [config file](configuration.md#config-files), or with `--config.KEY=VALUE`."
        "\nThe last column says whether the key may change in an existing "
        "[work directory](workdir.md).",
    ]
    defaults = rv.default_config()
    for section, names in itertools.groupby(KEYS, lambda name: name.rpartition(".")[0]):
        rows = ["| Key | Default | Meaning | May change |", "|---|---|---|---|"]
        for name in names:
            key = KEYS[name]
            default = f"`{text}`" if (text := format_value(name, defaults[name])) else "empty"
            rows.append(f"| `{name}` | {default} | {key.meaning} | {key.change.description} |")
        parts += [f"## `{section}.*`" if section else "## General", "\n".join(rows)]
    return "\n\n".join(parts) + "\n"


PAGES = {"api.md": api_page, "keys.md": keys_page}

if __name__ == "__main__":
    for file_name, page in PAGES.items():
        Path(__file__).with_name(file_name).write_text(page(), encoding="utf-8")
