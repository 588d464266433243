"""Values in a config that follow its other keys, until they are assigned."""

import pickle
from collections.abc import Callable
from typing import Any

import cloudpickle
from ml_collections import ConfigDict, FieldReference

from robust_vit_jax.config.keys import KEYS, parse_value
from robust_vit_jax.config.rules import Derived
from robust_vit_jax.errors import UserError, first_line

_TOP_LEVEL = len({key.partition(".")[0] for key in KEYS})


class Follower(FieldReference):
    """The value of `key`, which `function` computes from `config` whenever it is read."""

    def __init__(self, key: str, function: Callable[[Any], Any], config: ConfigDict | None) -> None:
        super().__init__(None, object)
        self.key, self.config = key, config
        self.function: Callable[[Any], Any] | None = function

    def set(self, value: Any, type_safe: bool = True) -> None:
        self.function = None
        super().set(value, type_safe=False)

    def get(self) -> Any:
        if self.function is None:
            return super().get()
        if not (self.config is not None and vars(self.config) and len(self.config) >= _TOP_LEVEL):
            return None  # ml_collections reads references while it is still copying the config.
        parsed, default = _Parsed(self.config), KEYS[self.key].default
        try:
            value = self.function(parsed)
        except (AttributeError, RecursionError) as error:
            raise UserError(
                f"Cannot derive {self.key} ({first_line(error)}). Its function must read other "
                "keys, and none that follows from this one."
            ) from error
        if value is None:
            value = default.function(parsed) if isinstance(default, Derived) else default
        return parse_value(self.key, value)

    # pickle alone cannot store a config file's lambda.
    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "function": cloudpickle.dumps(self.function)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, function=pickle.loads(state["function"]))


class _Parsed:
    """A view of a config in which text, such as 8/255, has its key's type."""

    def __init__(self, section: Any, prefix: str = "") -> None:
        self._section, self._prefix = section, prefix

    def __getattr__(self, name: str) -> Any:
        value, key = getattr(self._section, name), self._prefix + name
        if isinstance(value, ConfigDict):
            return _Parsed(value, f"{key}.")
        return parse_value(key, value)


def derive(config: ConfigDict, key: str, function: Callable[[Any], Any]) -> None:
    """Makes a key follow other keys, also when flags change those. Assigning a value ends that.

    Args:
        config: the config to change.
        key: the key's dotted name.
        function: computes the value from the config. None stands for the key's default.

    Returns:
        Nothing. It changes `config`.

    Example:
        >>> import robust_vit_jax as rv
        >>> config = rv.default_config()
        >>> rv.derive(config, "optimizer.warmup_epochs", lambda c: c.epochs / 10)
        >>> config.epochs = 20
        >>> config.optimizer.warmup_epochs
        2.0
    """
    if key not in KEYS:
        parse_value(key, None)  # This raises, and suggests a key.
    scope, _, leaf = key.rpartition(".")
    section = config[scope] if scope else config
    del section[leaf]
    section[leaf] = Follower(key, function, config)
