"""Typed access to a config that anyone may have written."""

import json
import reprlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from treadle.errors import ModelError, TreadleError
from treadle.system.textfiles import read_json

MAX_INTEGER = 2**31 - 1


@dataclass(frozen=True, eq=False, repr=False)
class Settings:
    """The keys of a JSON config or a GGUF header.

    A null counts as absent, and a key that is read without a default must be present.
    """

    values: Mapping[str, Any]
    origin: str  # for messages
    prefix: str = ""  # comes before every key
    error: type[TreadleError] = ModelError

    @staticmethod
    def read(path: Path) -> "Settings":
        return Settings(read_json(path, error=ModelError), str(path))

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(self.prefix + key)
        return default if value is None else value

    def __contains__(self, key: str) -> bool:
        return self.get(key) is not None

    def updated(self, changes: Mapping[str, Any]) -> "Settings":
        """With these keys set, or removed where the value is None."""
        changed = {self.prefix + key: value for key, value in changes.items()}
        return replace(self, values={**self.values, **changed})

    def integer(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        value = self.get(key, default)
        if type(value) is float and value.is_integer():
            value = int(value)
        if type(value) is not int or not least <= value <= MAX_INTEGER:
            raise self.invalid(key, f"a whole number from {least} to {MAX_INTEGER:,}")
        return value

    def number(
        self, key: str, default: float | None = None, *, zero: bool = False, most: float = 1e30
    ) -> float:
        value = self.get(key, default)
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        if not is_number or not (1e-30 <= value <= most or (zero and value == 0)):
            bound = f" up to {most:g}" if most < 1e30 else ""
            raise self.invalid(key, f"{'zero or ' if zero else ''}a positive number{bound}")
        return float(value)

    def flag(self, key: str, default: bool | None = None) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            raise self.invalid(key, "true or false")
        return value

    def text(self, key: str, default: str | None = None) -> str:
        value = self.get(key, default)
        if not isinstance(value, str):
            raise self.invalid(key, "a string")
        return value

    def per_layer(self, key: str, layers: int, allowed: tuple[Any, ...]) -> list[Any]:
        """A list with one of the `allowed` values for each layer."""
        self.require(key, allowed)
        value = self.get(key)
        if not isinstance(value, list) or len(value) != layers:
            raise self.invalid(key, f"a list with an entry for each of the {layers} layers")
        return value

    def section(self, key: str) -> "Settings":
        """A nested object, which is empty if it is absent."""
        value = self.get(key, {})
        if not isinstance(value, Mapping):
            raise self.invalid(key, "an object")
        return Settings(value, f"{key} of {self.origin}", error=self.error)

    def json(self, key: str) -> dict[str, Any]:
        """An object that is stored as text, since GGUF has none. It is empty if it is absent."""
        with suppress(ValueError, RecursionError):
            if isinstance(value := json.loads(self.text(key, "{}")), dict):
                return value
        raise self.invalid(key, "a JSON object")

    def require(self, key: str, allowed: tuple[Any, ...]) -> None:
        """Refuses a setting, or a list with one for each layer, that we do not implement."""
        value = self.get(key, [])
        for item in value if isinstance(value, list) else [value]:
            if item not in allowed:
                only = f" (supported: {', '.join(map(repr, allowed))})" if allowed else ""
                raise self.error(
                    f"{self.prefix}{key} = {reprlib.repr(item)} in {self.origin} "
                    f"is not supported{only}"
                )

    def invalid(self, key: str, wanted: str) -> TreadleError:
        found = f"is {reprlib.repr(self.get(key))}" if key in self else "is missing"
        return self.error(f"{self.prefix}{key} in {self.origin} {found}, but must be {wanted}")
