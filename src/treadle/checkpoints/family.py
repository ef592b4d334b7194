"""What a family tells the readers and the converter, which themselves hold no names.

Reading takes these steps, with the `Dialect` of the file's format:

1. `prepare` may rewrite the settings, and `fixed` refuses those that we do not implement.
2. The tensors are renamed by the tables. AWQ's three tensors are one `.weight` by then.
3. The sizes that all families have are read by `keys`, and `complete` adds the family's own.
4. `adapt` turns what the format stores into what the architecture takes.

Converting runs the other way: `Family.export` undoes the GGUF dialect's `adapt`, and that dialect's
tables name the result. Hooks read no weights; they wrap them, with `transforms`.
"""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

from treadle.checkpoints.settings import Settings
from treadle.checkpoints.transforms import Stack
from treadle.config import ModelConfig
from treadle.errors import ModelError
from treadle.weights import Tensor

Tensors = dict[str, Tensor]
Exports = Mapping[str, Tensor | Stack]
# Our name to the stored one, or to several, the usual one first. Each {} stands for a number.
Names = Mapping[str, str | tuple[str, ...]]

_T = TypeVar("_T")
_NUMBER = re.compile(r"(?<=\.)[0-9]+(?=\.)")


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """How one format spells one family."""

    tensors: Names  # modules: stored with ".weight", which we leave out, or ".bias", which we keep
    parameters: Names = field(default_factory=dict)  # whole names, such as "...A_log"
    prefixes: tuple[str, ...] = ("",)  # any one of these comes before a stored name
    # Regular expressions, searched for in stored names: buffers, and parts that run elsewhere.
    dropped: tuple[str, ...] = ()
    # Our name for a setting to its key, and what a setting is when its key is absent. The fields
    # of `config.block` are among them. A GGUF key of our own starts with "treadle.".
    keys: Mapping[str, str]
    defaults: Mapping[str, Any] = field(default_factory=dict)
    # Keys that change the mathematics, with the only values that we implement.
    fixed: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    # Flags that say whether these tensors of every layer have biases.
    bias_flags: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    biased: tuple[str, ...] = ()  # last parts of the names of modules that always have biases
    interleaved_rope: bool = False  # the converter reorders queries and keys to suit this
    windowed: bool = False  # sliding windows are read into the config, and not refused

    prepare: Callable[[Settings], Settings] = lambda settings: settings
    complete: Callable[[ModelConfig, Settings, Tensors], ModelConfig] = lambda config, *_: config
    adapt: Callable[[Tensors, ModelConfig], Tensors] = lambda tensors, _: tensors

    def canonical_name(self, stored: str) -> str:
        """A name that is not in the tables stays as it is."""
        canonical = None if "{" in stored else self._canonical.get(_NUMBER.sub("{}", stored))
        return canonical.format(*_NUMBER.findall(stored)) if canonical else stored

    def stored_name(self, canonical: str) -> str:
        stored = self._stored.get(_NUMBER.sub("{}", canonical))
        if stored is None:
            raise ModelError(f"tensor {canonical} has no name in this format")
        return stored.format(*_NUMBER.findall(canonical))

    @cached_property
    def _spellings(self) -> list[tuple[str, str]]:
        tables = (self.parameters, "", ""), (self.tensors, "", ".weight")
        return [
            (name + our_ending, prefix + spelling + ending)
            for table, our_ending, ending in (*tables, (self.tensors, ".bias", ".bias"))
            for name, spellings in table.items()
            for spelling in ((spellings,) if isinstance(spellings, str) else spellings)
            for prefix in self.prefixes
        ]

    @cached_property
    def _canonical(self) -> dict[str, str]:
        return {stored: name for name, stored in reversed(self._spellings)}

    @cached_property
    def _stored(self) -> dict[str, str]:
        return dict(reversed(self._spellings))


@dataclass(frozen=True, kw_only=True)
class Family:
    """A module in `families` lists one or more of these as `FAMILIES`."""

    name: str  # `config.architecture`, and Hugging Face's `model_type`
    aliases: tuple[str, ...] = ()  # other values of `model_type`
    folder: Dialect
    gguf: Dialect  # its keys follow the architecture's name and a dot
    gguf_architecture: str
    # Where families share a GGUF architecture: whether a file with these settings is this one's.
    claims: Callable[[Settings], bool] = lambda _: True
    # Keys to write beside those in `gguf.keys`, or in their place. None leaves a key out.
    gguf_keys: Callable[[ModelConfig], Mapping[str, Any]] = lambda _: {}
    # The tensors to write, by our names in `gguf`'s tables. A recipe chooses a type by the last
    # part of the name, so that "layers.0.experts.down" is treated as "layers.0.down" is.
    export: Callable[[Tensors, ModelConfig], Exports] = lambda tensors, _: tensors
    # Last parts of the names of matrices that stay F32, as all vectors do.
    unquantized: tuple[str, ...] = ("router", "convolution", "position_embedding")
    revision: str = ""  # tells one registration of a name from another, for cached conversions


def without(table: Mapping[str, _T], *names: str) -> dict[str, _T]:
    return {name: value for name, value in table.items() if name not in names}


def bytes_by_type(tensors: Tensors) -> dict[str, int]:
    """The commonest first."""
    sizes: Counter[str] = Counter()
    for tensor in tensors.values():
        sizes[tensor.type.name] += tensor.nbytes
    return dict(sizes.most_common())


def add_once(tensors: Tensors, name: str, tensor: Tensor) -> None:
    if (other := tensors.setdefault(name, tensor)) is not tensor:
        raise ModelError(f"tensors {other.name} and {tensor.name} both hold {name}")


def in_layers(names: Names, stored: str) -> dict[str, tuple[str, ...]]:
    """A table for every layer, from one for a layer whose stored names start with `stored`."""
    return {
        f"layers.{{}}.{name}": tuple(
            f"{stored}.{{}}.{one}" for one in ((spelled,) if isinstance(spelled, str) else spelled)
        )
        for name, spelled in names.items()
    }
