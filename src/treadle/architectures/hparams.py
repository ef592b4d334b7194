"""Declares a setting once, with its keys. Reading either format and writing GGUF follow from that.

The fields of a family's config, a frozen dataclass, look like these:

    logit_divisor: float = setting(hf="logits_scaling", gguf="logit_scale", default=1.0)
    norm_eps: float = setting(default=1e-5)  # keeps the keys that its base class declares
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import Field, field
from functools import cache
from typing import Any, Generic, NamedTuple, TypeVar

from treadle.checkpoints.contents import Format
from treadle.checkpoints.settings import Settings
from treadle.errors import TreadleError
from treadle.weights import Tensor

_C = TypeVar("_C")
_INHERITED: Any = object()
REQUIRED = None  # as a default: the key must be there


class Key(NamedTuple):
    """A key whose value is not simply the setting's."""

    name: str
    read: "Callable[[ConfigReader[Any]], Any] | None" = None  # runs even if the key is absent
    # From the config: this key's value, None to leave it out, or a dict of several keys.
    write: Callable[[Any], Any] | None = None
    also: tuple[str, ...] = ()  # other keys that `read` implements, which `Fixed` must not refuse


class Fixed(NamedTuple):
    """A config class's `fixed`: keys that change the mathematics, with the values that we run.

    It adds to those of the base classes. A subclass frees a key by declaring a setting for it.
    """

    hf: Mapping[str, tuple[Any, ...]] = {}
    gguf: Mapping[str, tuple[Any, ...]] = {}


def setting(
    *,
    hf: str | tuple[str, ...] | Key | None = _INHERITED,
    gguf: str | Key | None = _INHERITED,
    default: Any = _INHERITED,
    gguf_default: Any = _INHERITED,
    least: int = _INHERITED,
    choices: Mapping[str, str] = _INHERITED,
    check: "Callable[[ConfigReader[Any], Any], str | None] | None" = _INHERITED,
) -> Any:
    """A field of a config class. What is left out is as a base class declares it.

    - `hf` is the key in config.json, or several spellings of it. `gguf` is the key after the
      architecture's name, and starts with "treadle." if llama.cpp has none.
    - `default` applies where the key is absent, or the format has none. It may be a function of the
      `ConfigReader`. `gguf_default` takes its place for GGUF.
    - The field's annotation says what a value must be: a positive `int` (from `least` on) or
      `float`, a `bool`, a `tuple[bool, ...]` by layer, or a string that `choices` translates.
    - `check(reader, value)` says what a value must be, if it is not that.
    """
    given = {name: value for name, value in locals().items() if value is not _INHERITED}
    return field(metadata={"setting": given})


class _Setting(NamedTuple):
    """One field's declarations, merged over its classes."""

    type: Any = None
    hf: str | tuple[str, ...] | Key | None = None
    gguf: str | Key | None = None
    default: Any = REQUIRED
    gguf_default: Any = _INHERITED
    least: int = 1
    choices: Mapping[str, str] | None = None
    check: "Callable[[ConfigReader[Any], Any], str | None] | None" = None

    def keys(self, format: Format) -> tuple[Key, ...]:
        """The spellings of its key, the usual one first."""
        key = self.hf if format == "hf" else self.gguf
        if isinstance(key, Key):
            return (key,)
        return tuple(map(Key, (key,) if isinstance(key, str) else key or ()))


class ConfigReader(Generic[_C]):
    """Reads a config class from a file. Each setting is an attribute, read when it is first used.

    Defaults, checks and `Key.read` get this object, so one setting may depend on any other.
    """

    def __init__(
        self,
        config_class: type[_C],
        settings: Settings,
        format: Format,
        tensors: Mapping[str, Tensor] | None = None,
    ) -> None:
        self.settings, self.format = settings, format
        self.tensors = {} if tensors is None else tensors  # by their rows' names, as stored
        self._class = config_class
        self._declared, self._fixed = _declarations(config_class, format)  # type: ignore[arg-type]
        self._values: dict[str, Any] = {}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._declared:
            raise AttributeError(name)
        if name not in self._values:
            key, check = self._key(name), self._declared[name].check
            value = key.read(self) if key and key.read else self.stated(name)
            if check and (wanted := check(self, value)):
                raise self.invalid(name, wanted)
            self._values[name] = value
        return self._values[name]

    def config(self, **given: Any) -> _C:
        """Every setting, with `given` for fields that have no declaration or in place of one."""
        self._values |= given
        return self._class(**{name: self.__getattr__(name) for name in self._declared} | given)

    def refuse_unsupported(self, implemented: Collection[str] = ()) -> None:
        """Refuses a value that `fixed` does not list, unless its key is `implemented`."""
        for key, allowed in self._fixed.items():
            if key not in implemented:
                self.settings.require(key, allowed)

    def stated(self, name: str) -> Any:
        """The value of a setting's key, or its default, without any `Key.read`."""
        declared, key, settings = self._declared[name], self._key(name), self.settings
        if key is None or key.name not in settings:
            default = self.default(name)
            if key is None or (default is not REQUIRED and declared.type is not int):
                return default
            settings = settings.updated({key.name: default})  # a computed size may be out of range
        if declared.type is int:
            return settings.integer(key.name, least=declared.least)
        if declared.type is float:
            return settings.number(key.name, zero=declared.least == 0)
        if declared.type is bool:
            return settings.flag(key.name)
        if declared.type == tuple[bool, ...]:
            return tuple(map(bool, settings.per_layer(key.name, self.num_layers, (True, False))))
        text = settings.text(key.name)
        if declared.choices:
            settings.require(key.name, tuple(declared.choices))
        return declared.choices[text] if declared.choices else text

    def default(self, name: str) -> Any:
        """What a setting is in this format if its key is absent."""
        declared = self._declared[name]
        has_own = self.format == "gguf" and declared.gguf_default is not _INHERITED
        default = declared.gguf_default if has_own else declared.default
        return default(self) if callable(default) else default

    def invalid(self, name: str, wanted: str) -> TreadleError:
        """An error that names a setting by its key in this file."""
        key = self._key(name)
        return self.settings.invalid(key.name if key else name, wanted)

    def _key(self, name: str) -> Key | None:
        keys = self._declared[name].keys(self.format)
        return next((key for key in keys if key.name in self.settings), keys[0] if keys else None)


def gguf_keys(config: Any) -> dict[str, Any]:
    """The keys from which a `ConfigReader` reads `config` back, less the architecture's name."""
    keys: dict[str, Any] = {}
    for name, declared in _declarations(config.__class__, "gguf")[0].items():
        for key in declared.keys("gguf"):
            value = key.write(config) if key.write else vars(config)[name]
            keys |= value if isinstance(value, dict) else {key.name: value}
    return {key: value for key, value in keys.items() if value is not None}


@cache
def _declarations(
    config_class: type, format: Format
) -> tuple[dict[str, _Setting], dict[str, tuple[Any, ...]]]:
    """A class's settings, and its fixed keys in this format. Each class amends its bases'."""
    settings: dict[str, _Setting] = {}
    fixed: dict[str, tuple[Any, ...]] = {}
    seen: set[Field[Any]] = set()  # a dataclass also lists the fields that it inherits
    for base in reversed(config_class.__mro__):
        for name, own in vars(base).get("__dataclass_fields__", {}).items():
            if own not in seen and "setting" in own.metadata:
                seen.add(own)
                inherited = settings.get(name, _Setting())
                settings[name] = inherited._replace(type=own.type, **own.metadata["setting"])
                for key in settings[name].keys(format):
                    for freed in (key.name, *key.also):
                        fixed.pop(freed, None)
        fixed |= vars(base).get("fixed", Fixed())._asdict()[format]
    return settings, fixed
