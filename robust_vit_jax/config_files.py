"""Finds and runs a config file."""

import inspect
import os
import runpy
import traceback
from collections.abc import Mapping
from pathlib import Path

from ml_collections import ConfigDict

from robust_vit_jax.errors import UserError, first_line, unknown

_PACKAGE = Path(__file__).parent
# A wheel has the configs inside the package; a checkout has them beside it.
_SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def load_config(path: str | os.PathLike[str]) -> ConfigDict:
    """What `get_config()` in that file returns; `FILE.py:VARIANT` calls `get_config(VARIANT)`.

    A path such as `configs/quickstart.py` that does not exist names a shipped config.
    """
    name, variant = _split(os.fspath(path))
    file = _locate(name)
    try:
        get_config = runpy.run_path(str(file)).get("get_config")
        if get_config is None:
            raise UserError(f"{name} has no get_config(). Define one that returns the config.")
        if variant and not inspect.signature(get_config).parameters:
            raise UserError(f"{name} has no variants. Leave out ':{variant}'.")
        config = get_config(variant) if variant else get_config()
    except UserError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(file)]
        raise UserError(
            f"{name}{lines[-1] if lines else ''}: {type(error).__name__}: {first_line(error)}. "
            "Correct the config file."
        ) from error
    if not isinstance(config, ConfigDict | Mapping):
        raise UserError(f"get_config() in {name} returns {config!r}. End it with `return config`.")
    return config if isinstance(config, ConfigDict) else ConfigDict(config)


def default_workdir(path: str) -> Path:
    name, variant = _split(path)
    return Path("runs") / "_".join([Path(name).stem, *filter(None, variant.split(","))])


def _split(path: str) -> tuple[str, str]:
    name, found, variant = path.rpartition(".py:")
    return (f"{name}.py", variant) if found else (path, "")


def _locate(name: str) -> Path:
    path = Path(name).expanduser()
    if path.is_file():
        return path
    shipped = {f"configs/{file.name}": file for file in sorted(_SHIPPED.glob("[a-z]*.py"))}
    if path.parent in (Path(), Path("configs")) and f"configs/{path.stem}.py" in shipped:
        return shipped[f"configs/{path.stem}.py"]
    raise unknown("config file", name, shipped)
