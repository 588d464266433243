"""Makes a complete and checked config, from the defaults, a config file and overrides."""

import copy
import inspect
import os
import runpy
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

from flax import traverse_util
from ml_collections import ConfigDict, FieldReference

from robust_vit_jax.config.checks import check_config, check_training
from robust_vit_jax.config.code_files import explain_errors_in
from robust_vit_jax.config.following import Follower
from robust_vit_jax.config.keys import KEYS, parse_value
from robust_vit_jax.config.rules import Derived, no_radius
from robust_vit_jax.errors import UserError, unknown

Config: TypeAlias = ConfigDict | Mapping[str, Any]
_PACKAGE = Path(__file__).parents[1]
# A wheel has the configs inside the package; a checkout has them beside it.
_SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
# In these keys, 0 stands for a value that follows from the weights or the network.
_ZERO_IS_DERIVED = ("data.image_size", "data.bit_depth", "model.patch_size", "warmup.patch_size")


class _Config(ConfigDict):
    def __repr__(self) -> str:
        return str(self)  # The default shows the objects behind the values that follow others.


def default_config() -> ConfigDict:
    """Returns a new config with the default of every key, to be changed as needed.

    The defaults are the paper's recipe for CIFAR-10, applied to DeiT-Ti and the built-in digits.
    Some follow other keys until you assign them, as the step size follows ε.

    Returns:
        The config, as an `ml_collections.ConfigDict`. docs/keys.md lists its keys.

    Example:
        >>> import robust_vit_jax as rv
        >>> config = rv.default_config()
        >>> config.method, config.attack.steps
        ('at', 10)
    """
    return with_defaults({})


def flatten(config: Config) -> dict[str, Any]:
    """Returns a config's values by dotted key, such as `model.name`."""
    nested = config.to_dict() if isinstance(config, ConfigDict) else dict(config)
    return dict(traverse_util.flatten_dict(nested, sep="."))


def resolve(
    config: Config, overrides: Mapping[str, Any] | None = None, *, training: bool = False
) -> ConfigDict:
    """Returns a checked copy of a config, with the overrides, all defaults and parsed values.

    A program calls this once, and passes the result on. `training` adds the checks of the recipe.
    """
    fields = _fields(copy.deepcopy(config))
    _check_radius(fields, overrides or {})
    for name, value in (overrides or {}).items():
        if isinstance(fields.get(name), FieldReference) and not isinstance(value, Derived):
            fields[name].set(parse_value(name, value), type_safe=False)  # Others may refer to it.
        else:
            fields[name] = value
    following = with_defaults(fields)
    resolved = parse(flatten(following))
    resolved.derived = tuple(
        name
        for name, field in _fields(following).items()
        if (_follows(field) and name != "threat.eps")  # An evaluation may choose another threat.
        or (name in _ZERO_IS_DERIVED and not resolved[name])
    )
    check_config(resolved)
    if training:
        check_training(resolved)
    return resolved


def with_defaults(values: Mapping[str, Any]) -> ConfigDict:
    """Returns the config of those dotted keys and all others, in which derived values follow."""
    fields = {name: key.default for name, key in KEYS.items()} | dict(values)
    for name, field in fields.items():
        if isinstance(field, Derived):
            fields[name] = Follower(name, field.function, None)
    config = _nest(fields)
    for field in filter(_follows, fields.values()):
        field.config = config
    return config


def _follows(field: Any) -> bool:
    return isinstance(field, Follower) and field.function is not None


def _fields(config: Config, prefix: str = "") -> dict[str, Any]:
    """Returns a config's fields by dotted key, with references in place of their values."""
    lazy = isinstance(config, ConfigDict)
    fields: dict[str, Any] = {}
    for name, field in config.items(**{"preserve_field_references": True} if lazy else {}):
        is_section = isinstance(field, ConfigDict | Mapping)
        fields |= _fields(field, f"{prefix}{name}.") if is_section else {f"{prefix}{name}": field}
    return fields


def _check_radius(fields: dict[str, Any], overrides: Mapping[str, Any]) -> None:
    """Refuses overrides that change the norm, and would leave it the radius of another."""
    if "threat.norm" in overrides and "threat.eps" not in overrides:
        old, new = fields.get("threat.norm", "linf"), overrides["threat.norm"]
        if old != str(new).lower() and not _follows(fields.get("threat.eps")):
            raise no_radius(parse_value("threat.norm", new))


def parse(values: Mapping[str, Any]) -> ConfigDict:
    """Returns the config of those dotted keys, with each value in its key's type."""
    return _nest({name: parse_value(name, value) for name, value in values.items()})


def _nest(values: Mapping[str, Any]) -> ConfigDict:
    # Without type safety, "8/255" may stand for a float until `resolve` parses it.
    return _Config(traverse_util.unflatten_dict(dict(values), sep="."), type_safe=False)


def load_config(path: str | os.PathLike[str]) -> ConfigDict:
    """Runs a config file, and returns what its `get_config()` returns.

    Args:
        path: the file. `FILE.py:VARIANT` calls `get_config("VARIANT")`. A path such as
            `configs/quickstart.py` that does not exist names a config that ships with the package.

    Returns:
        The config, as an `ml_collections.ConfigDict`.

    Example:
        >>> import robust_vit_jax as rv
        >>> rv.load_config("configs/cifar_vitb.py:trades").method
        'trades'
    """
    name, variant = _split_variant(os.fspath(path))
    file = _locate(name)
    with explain_errors_in(file, name, "Correct the config file."):
        get_config = runpy.run_path(str(file)).get("get_config")
        if get_config is None:
            raise UserError(f"{name} has no get_config(). Define one that returns the config.")
        if variant and not inspect.signature(get_config).parameters:
            raise UserError(f"{name} has no variants. Leave out ':{variant}'.")
        config = get_config(variant) if variant else get_config()
    if not isinstance(config, ConfigDict | Mapping):
        raise UserError(f"get_config() in {name} returns {config!r}. End it with `return config`.")
    return config if isinstance(config, ConfigDict) else ConfigDict(config)


def shipped_config(name: str) -> ConfigDict:
    """Loads a config of the package, even if the current folder has a file of that name."""
    return load_config(_SHIPPED / name)


def default_workdir(path: str) -> Path:
    """Returns the work directory for a config file and its variants, such as `runs/quickstart`."""
    name, variant = _split_variant(path)
    return Path("runs") / "_".join([Path(name).stem, *filter(None, variant.split(","))])


def _split_variant(path: str) -> tuple[str, str]:
    name, found, variant = path.rpartition(".py:")
    return (f"{name}.py", variant) if found else (path, "")


def _locate(name: str) -> Path:
    """Returns the config file at that path or, failing that, the shipped config of that name."""
    path = Path(name).expanduser()
    if path.is_file():
        return path
    shipped = {f"configs/{file.name}": file for file in sorted(_SHIPPED.glob("[a-z]*.py"))}
    if path.parent in (Path(), Path("configs")) and f"configs/{path.stem}.py" in shipped:
        return shipped[f"configs/{path.stem}.py"]
    raise unknown("config file", name, shipped)
