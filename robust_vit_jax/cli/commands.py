"""What `audit` and `harden` share: their work directory, and errors in the words of their flags."""

import argparse
import contextlib
import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from robust_vit_jax.cli.short_flags import NORMALIZATIONS, SHORT
from robust_vit_jax.config.code_files import as_reference
from robust_vit_jax.config.keys import KEYS
from robust_vit_jax.errors import InUse, Outage, UserError
from robust_vit_jax.models.family import Untold
from robust_vit_jax.weights.questions import HOW_TO_NORMALIZE, NORMALIZATION, Questions, config_key

_KEY = re.compile(r"(?<![\w./-])([a-z]+\.[a-z_]+|max_drop)(?![\w/]|\.\w)")
_SPELLINGS = {
    "model.pretrained": "MODEL",
    "data.dir": "IMAGES",
    "data.mean": "the mean of --normalize",
    "data.std": "the standard deviation of --normalize",
}


@contextlib.contextmanager
def errors_in_flags(command: str) -> Iterator[None]:
    """Makes errors name the command's flags in place of config keys."""
    try:
        yield
    except Questions as error:
        raise missing_flags(command, error.source, error.asked) from error
    except UserError as error:
        kind = type(error) if isinstance(error, InUse | Outage) else UserError  # For its status.
        raise kind(_KEY.sub(lambda key: _flag(command, key[0]), str(error))) from error


def missing_flags(command: str, source: str, asked: dict[str, Untold]) -> UserError:
    """Returns the error that asks for all that is missing, with a flag on each line."""
    work = "an audit" if command == "audit" else "hardening"
    lines = [f"{source} does not say all that {work} needs. Add:"]
    for name, untold in asked.items():
        flag, answers = _flag(command, config_key(name)), untold.answers
        if name == NORMALIZATION:
            plain = untold == HOW_TO_NORMALIZE
            flag, answers = "--normalize", NORMALIZATIONS if plain else answers
        lines.append(f"  {flag}, for {untold.question}. Give {answers}.")
    return UserError("\n".join(lines))


def _flag(command: str, key: str) -> str:
    spellings = {key: f"--{flag}" for flag, (key, _, _) in SHORT[command].items()} | _SPELLINGS
    return spellings.get(key, f"--config.{key}") if key in KEYS else key


def choose_workdir(flags: argparse.Namespace, settings: Mapping[str, str]) -> str:
    """Returns --workdir, or a folder in which those settings resume, unless the model is new."""
    images = Path(flags.images).expanduser().resolve()
    if flags.workdir:
        if Path(flags.workdir).expanduser().resolve() == images:  # Its figures would be a class.
            raise UserError(
                "--workdir is the folder of the images. Give the report one of its own."
            )
        return str(flags.workdir)
    name, files = images.name, []
    if flags.model:
        reference = as_reference(flags.model)
        path = reference.path if reference else Path(flags.model).expanduser()
        files = [file for file in (path, *sorted(path.glob("[!.]*"))) if os.path.isfile(file)]
        name = path.name
    identity = sorted(settings.items()), [file.stat().st_mtime_ns for file in files]
    digest = hashlib.sha256(json.dumps(identity).encode()).hexdigest()
    name = re.sub(r"[^\w.-]+", "_", name)[:60]
    return os.path.join("runs", f"{flags.command}_{name}_{digest[:6]}")
