"""Declares a tensor once: our name for it, Hugging Face's and GGUF's, and how each stores it.

Where a format differs from what the forward function takes, the row has a `Transform`. It is
invertible, so reading and writing cannot disagree. No weight is read until a result is.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.checkpoints import transforms
from treadle.checkpoints.contents import Format
from treadle.checkpoints.quantized import gptq
from treadle.checkpoints.settings import Settings
from treadle.checkpoints.transforms import Stack
from treadle.errors import ModelError
from treadle.weights import Tensor, Weights

Tensors = dict[str, Tensor]
Names = str | tuple[str, ...]  # one spelling or several, the usual one first. () is none

_NUMBER = re.compile(r"(?<=\.)[0-9]+(?=\.)")


class Transform:
    """Maps a stored tensor to the parts that the forward function takes, and back.

    A module's bias goes the same way as its weight. `c` is the family's config.
    """

    def parts(self, name: str, c: Any) -> list[str]:
        """Our names for what the tensor of this row holds."""
        return [name]

    def read(self, stored: Tensor, c: Any) -> list[Tensor]:
        return [stored]

    def write(self, parts: Sequence[Tensor], c: Any) -> Tensor | Stack:
        return parts[0]


class Elementwise(Transform):
    """The file holds a function of each value."""

    def __init__(
        self,
        to_ours: Callable[[NDArray[np.float32]], NDArray[np.floating]],
        to_stored: Callable[[NDArray[np.float32]], NDArray[np.floating]],
    ) -> None:
        self._to_ours, self._to_stored = to_ours, to_stored

    def read(self, stored: Tensor, c: Any) -> list[Tensor]:
        return [transforms.computed(stored, self._to_ours)]

    def write(self, parts: Sequence[Tensor], c: Any) -> Tensor:
        return transforms.computed(parts[0], self._to_stored)


class Transposed(Transform):
    """The matrix is stored as [inputs, outputs]."""

    def read(self, stored: Tensor, c: Any) -> list[Tensor]:
        return [transforms.transposed(stored) if len(stored.shape) > 1 else stored]

    def write(self, parts: Sequence[Tensor], c: Any) -> Tensor:
        return self.read(parts[0], c)[0]


class Reshaped(Transform):
    """The same values in the same order have one shape in the file, and another for us."""

    def __init__(
        self, stored: Callable[[Any], tuple[int, ...]], ours: Callable[[Any], tuple[int, ...]]
    ) -> None:
        self._stored, self._ours = stored, ours

    def read(self, stored: Tensor, c: Any) -> list[Tensor]:
        if len(stored.shape) == 1:  # a bias
            return [stored]
        return [Weights({"": stored}).take("", *self._stored(c)).reshaped(*self._ours(c))]

    def write(self, parts: Sequence[Tensor], c: Any) -> Tensor:
        is_bias = parts[0].shape != self._ours(c)
        return parts[0] if is_bias else parts[0].reshaped(*self._stored(c))


class Reordered(Transform):
    """Stored row (or column) i is our `order(c)[i]`. Where `order` gives None, nothing moves."""

    def __init__(
        self, order: Callable[[Any], NDArray[np.intp] | None], *, columns: bool = False
    ) -> None:
        self._order, self._columns = order, columns

    def read(self, stored: Tensor, c: Any) -> list[Tensor]:
        order = self._order(c)
        return [stored if order is None else self._take(stored, np.argsort(order))]

    def write(self, parts: Sequence[Tensor], c: Any) -> Tensor:
        order = self._order(c)
        return parts[0] if order is None else self._take(parts[0], order)

    def _take(self, tensor: Tensor, order: NDArray[np.intp]) -> Tensor:
        if not self._columns:
            transforms.check_rows(tensor, len(order))
            return transforms.gather_rows(tensor, order)
        if len(tensor.shape) == 1:  # a bias has no columns
            return tensor
        return transforms.computed(tensor, lambda matrix: matrix.take(order, axis=1))


class RotaryPairs(Reordered):
    """The features that rotate together are stored as neighbours, and not half a head apart.

    Opening such a file sets `rope.interleaved`, which runs the rows as they are, without a copy.
    `shape` gives the heads and their size. The features that rotate begin a head, or are `last`.
    With `always`, whole heads are stored so even in a model without RoPE.
    """

    def __init__(
        self, shape: Callable[[Any], tuple[int, int]], *, last: bool = False, always: bool = False
    ) -> None:
        super().__init__(self._paired)
        self._shape, self.last, self._always = shape, last, always

    def _paired(self, c: Any) -> NDArray[np.intp] | None:
        heads, size = self._shape(c)
        dims = c.rope.dims or (size - size % 2 if self._always else 0)
        if c.rope.interleaved or not dims:
            return None
        order = np.arange(heads * size, dtype=np.intp).reshape(heads, size)
        rotating = order[:, -dims:] if self.last else order[:, :dims]
        rotating[:] = rotating.reshape(heads, 2, -1).mT.reshape(heads, dims)
        return order.ravel()


class Fused(Transform):
    """Several matrices are stored as one. `rows` gives the name and the rows of each.

    With several `groups`, the rows come as that many runs, each with its share of every part.
    """

    def __init__(
        self, rows: Callable[[Any], Mapping[str, int]], groups: Callable[[Any], int] = lambda _: 1
    ) -> None:
        self._rows, self._groups = rows, groups

    def parts(self, name: str, c: Any) -> list[str]:
        return [f"{name.rpartition('.')[0]}.{part}" for part in self._rows(c)]

    def read(self, stored: Tensor, c: Any) -> list[Tensor]:
        sizes = list(self._rows(c).values())
        if self._groups(c) > 1:
            transforms.check_rows(stored, sum(sizes))
            stored = transforms.gather_rows(stored, self._by_part(c))
        return transforms.split_rows(stored, sizes)

    def write(self, parts: Sequence[Tensor], c: Any) -> Tensor | Stack:
        whole = transforms.joined(parts)
        if self._groups(c) == 1:
            return whole
        return transforms.gather_rows(transforms.concatenated(whole), np.argsort(self._by_part(c)))

    def _by_part(self, c: Any) -> NDArray[np.intp]:
        """The stored rows of the first part, then those of the second, and so on."""
        sizes, groups = list(self._rows(c).values()), self._groups(c)
        runs = np.arange(sum(sizes), dtype=np.intp).reshape(groups, -1)
        shares = np.split(runs, np.cumsum(sizes[:-1]) // groups, axis=1)
        return np.concatenate([share.ravel() for share in shares])


class Stacked(Transform):
    """`scope.name` holds `scope.0.name`, `scope.1.name` and so on, along a new first axis."""

    def __init__(self, count: Callable[[Any], int]) -> None:
        self._count = count

    def parts(self, name: str, c: Any) -> list[str]:
        scope, _, last = name.rpartition(".")
        return [f"{scope}.{index}.{last}" for index in range(self._count(c))]

    def read(self, stored: Tensor, c: Any) -> list[Tensor]:
        return transforms.unstack(stored, self._count(c))

    def write(self, parts: Sequence[Tensor], c: Any) -> Stack:
        return transforms.stacked(parts)


class Chained(Transform):
    """Reading applies `outer`, and then `inner` to each part that it gives."""

    def __init__(self, outer: Transform, inner: Transform) -> None:
        self._outer, self._inner = outer, inner

    def parts(self, name: str, c: Any) -> list[str]:
        return [part for each in self._outer.parts(name, c) for part in self._inner.parts(each, c)]

    def read(self, stored: Tensor, c: Any) -> list[Tensor]:
        return [part for each in self._outer.read(stored, c) for part in self._inner.read(each, c)]

    def write(self, parts: Sequence[Tensor], c: Any) -> Tensor | Stack:
        size = len(self._inner.parts("", c))
        wholes = [self._inner.write(parts[at : at + size], c) for at in range(0, len(parts), size)]
        return self._outer.write([transforms.concatenated(whole) for whole in wholes], c)


LESS_ONE = Elementwise(lambda stored: stored + 1, lambda weight: weight - 1)
# A rate of decay as `A_log`. In float64, since NumPy's float32 `exp` differs between CPUs.
LOG_OF_NEGATIVE = Elementwise(lambda log: -np.exp(log.astype(np.float64)), lambda x: np.log(-x))


def depthwise(channels: Callable[[Any], int]) -> Reshaped:
    """PyTorch gives a convolution, [channels, taps], a middle axis of one input a channel."""
    return Reshaped(
        lambda c: (channels(c), 1, c.convolution_taps), lambda c: (channels(c), c.convolution_taps)
    )


class Parameter(str):
    """A stored name that is whole. Any other is a module's, before ".weight" or ".bias"."""

    __slots__ = ()


class Bias(NamedTuple):
    """Whether a module must have a bias. Where a format has None, it may or may not."""

    hf: bool | str | None = None  # a string is the flag in config.json that says so
    gguf: bool | None = None
    default: bool = False  # of that flag

    def rule(self, format: Format) -> bool | str | None:
        return self.hf if format == "hf" else self.gguf

    def is_wanted(self, settings: Settings, format: Format) -> bool | None:
        rule = self.rule(format)
        return settings.flag(rule, self.default) if isinstance(rule, str) else rule


ALWAYS = Bias(hf=True, gguf=True)


class TensorRow(NamedTuple):
    """One tensor of a family. Each {} in a name stands for a number, such as the layer's.

    A recipe chooses a type by the last part of `name`: "experts.down" is treated as "down" is.
    """

    name: str
    hf: Names = ()
    gguf: Names = ()
    hf_as: Transform | None = None
    gguf_as: Transform | None = None
    bias: Bias = Bias()
    quantized: bool = True  # whether a recipe may quantise it. Vectors never are
    written: bool = True  # False for a layout that only others' GGUF files have

    def spellings(self, format: Format) -> tuple[str, ...]:
        names = self.hf if format == "hf" else self.gguf
        return (names,) if isinstance(names, str) else names

    def transform(self, format: Format) -> Transform | None:
        return self.hf_as if format == "hf" else self.gguf_as


def in_layers(
    *rows: TensorRow, hf: str = "model.layers", gguf: str = "blk"
) -> tuple[TensorRow, ...]:
    """Rows for every layer, from those of one. `hf` and `gguf` come before the layer's number."""

    def under(prefix: str, names: Iterable[str]) -> tuple[str, ...]:
        return tuple(type(name)(f"{prefix}.{{}}.{name}") for name in names)

    return tuple(
        row._replace(
            name=f"layers.{{}}.{row.name}",
            hf=under(hf, row.spellings("hf")),
            gguf=under(gguf, row.spellings("gguf")),
        )
        for row in rows
    )


class TensorTable:
    """Reads and writes tensors by their rows.

    A row replaces an earlier one of its name, and takes a stored name from any earlier row.
    `hf_prefixes` maps other beginnings of Hugging Face's names to those in the rows.
    """

    def __init__(
        self, rows: Sequence[TensorRow], hf_prefixes: Mapping[str, str] | None = None
    ) -> None:
        self.rows = {row.name: row for row in rows}
        self._in_order = [row for row in rows if self.rows[row.name] is row]
        self._hf_prefixes = hf_prefixes or {}

    def row(self, name: str) -> TensorRow | None:
        """The row of a tensor, or of the module whose bias it is."""
        return self.rows.get(_NUMBER.sub("{}", name.removesuffix(".bias")))

    def rename(self, stored: Mapping[str, Tensor], format: Format) -> Tensors:
        """The tensors by their rows' names. One without a row keeps its own."""
        names, tensors = self._our_names[format], Tensors()
        for name, tensor in stored.items():
            usual = name
            for other, prefix in self._hf_prefixes.items() if format == "hf" else ():
                usual = prefix + name.removeprefix(other) if name.startswith(other) else usual
            ours = None if "{" in name else names.get(usual) or names.get(_NUMBER.sub("{}", usual))
            _add_once(tensors, ours.format(*_NUMBER.findall(name)) if ours else name, tensor)
        return tensors

    def stored_name(self, name: str, format: Format) -> str:
        row = self.row(name)
        if row is None or not row.spellings(format):
            raise ModelError(f"tensor {name} has no name in this format")
        stored = row.spellings(format)[0]
        ending = "" if isinstance(stored, Parameter) else ".weight"
        return stored.format(*_NUMBER.findall(name)) + (".bias" if _is_bias(name) else ending)

    def without_idle_biases(self, tensors: Tensors, settings: Settings) -> Tensors:
        """Early GPTQ packers gave every linear a bias, of zeros where the model has none."""
        idle = {
            f"{name}.bias"
            for name, matrix in tensors.items()
            if (matrix.label or "").startswith(gptq.LABEL)
            and (bias := tensors.get(f"{name}.bias"))
            and not ((row := self.row(name)) and row.bias.is_wanted(settings, "hf"))
            and not bias.floats().any()
        }
        return {name: tensor for name, tensor in tensors.items() if name not in idle}

    def check_biases(self, tensors: Tensors, settings: Settings, format: Format) -> None:
        """Refuses renamed tensors whose biases are not as their rows and the config say."""
        rank = {name: index for index, name in enumerate(self.rows)}
        modules = [
            (name, row) for name in tensors if not _is_bias(name) and (row := self.row(name))
        ]
        for name, row in sorted(modules, key=lambda module: rank[module[1].name]):
            rule, wanted = row.bias.rule(format), row.bias.is_wanted(settings, format)
            if wanted is not None and wanted != (f"{name}.bias" in tensors):
                stored = self.stored_name(f"{name}.bias", format)
                problem = f"the model has {'no' if wanted else 'the'} tensor {stored}"
                if isinstance(rule, str):
                    problem = f"{rule} is {str(wanted).lower()} in {settings.origin}, but {problem}"
                raise ModelError(problem)

    def read(self, renamed: Tensors, config: Any, format: Format) -> Tensors:
        """The tensors that the forward function takes."""
        tensors = Tensors()
        for name, stored in renamed.items():
            row = self.row(name)
            transform = row.transform(format) if row else None
            if transform is None:
                _add_once(tensors, name, stored)
                continue
            parts = transform.read(stored, config)
            for part, tensor in zip(_parts(transform, name, config), parts, strict=True):
                _add_once(tensors, part, tensor)
        return tensors

    def write(self, tensors: Tensors, config: Any, format: Format) -> dict[str, Tensor | Stack]:
        """The tensors to store, by their rows' names: the opposite of `read`."""
        layers = {found[0] for name in tensors if (found := _NUMBER.search(name))}
        left, written = dict(tensors), dict[str, Tensor | Stack]()
        for row in self.rows.values():
            transform = row.transform(format)
            if transform is None or not row.written:
                continue
            modules = {row.name.format(layer) for layer in layers}
            for name in (*modules, *(f"{module}.bias" for module in modules)):
                parts = _parts(transform, name, config)
                if parts and all(part in left for part in parts):
                    written[name] = transform.write([left.pop(part) for part in parts], config)
        return {**left, **written}

    @cached_property
    def _our_names(self) -> dict[Format, dict[str, str]]:
        names: dict[Format, dict[str, str]] = {"hf": {}, "gguf": {}}
        for format, ours in names.items():
            for row in self._in_order:
                for stored in row.spellings(format):
                    if isinstance(stored, Parameter):
                        ours[stored] = row.name
                    else:
                        ours |= {f"{stored}.weight": row.name, f"{stored}.bias": f"{row.name}.bias"}
        return names


def _is_bias(name: str) -> bool:
    return name.endswith(".bias")


def _parts(transform: Transform, name: str, config: Any) -> list[str]:
    ending = ".bias" if _is_bias(name) else ""
    return [part + ending for part in transform.parts(name.removesuffix(ending), config)]


def _add_once(tensors: Tensors, name: str, tensor: Tensor) -> None:
    if (other := tensors.setdefault(name, tensor)) is not tensor:
        raise ModelError(f"tensors {other.name} and {tensor.name} both hold {name}")
