"""The types whose codes index a table, and stand for one weight or a run of several."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from treadle.backends.torch.kernels.planes import (
    FP4_LEVELS,
    LEVELS,
    Fields,
    Format,
    floats_at,
    spread,
)
from treadle.weights import NF4_VALUES

_MIDDLE = 3**8 // 2  # eight trits that all stand for zero, as a number in base 3


@cache
def codebook(name: str, form: Format, device: torch.device) -> Tensor | None:
    """What each code of a type stands for, unless it is a number itself. Matrices share it."""
    if form.codes in ("integer", "e4m3"):
        return None
    if form.run == 1:
        table = np.array({"levels": LEVELS, "fp4": FP4_LEVELS}.get(form.codes, NF4_VALUES))
    elif name == "TQ1_0":
        table = (_MIDDLE + np.arange(_MIDDLE + 1))[:, None] // 3 ** np.arange(8) % 3 - 1
    else:
        from gguf import quants

        (kind := getattr(quants, name)).init_grid()
        table = kind.grid
        if name.startswith("IQ1"):  # a twelfth bit tells which way the whole run is shifted
            table = np.stack([table + kind.delta, table - kind.delta])
    return torch.tensor(table.reshape(-1, form.run), dtype=torch.float32, device=device)


def _unsigned(b: Tensor, size: int) -> Tensor:
    """Little-endian numbers of so many bytes."""
    shifts = torch.arange(0, 8 * size, 8, device=b.device)
    return (torch.unflatten(b, -1, (-1, size)).long() << shifts).sum(-1)


def _split(words: Tensor, bits: int, count: int) -> Tensor:
    """The lowest fields of each word, side by side."""
    shifts = torch.arange(0, bits * count, bits, device=words.device)
    return (words[..., None] >> shifts & (1 << bits) - 1).flatten(1)


def _even_signs(sevens: Tensor) -> Tensor:
    """Eight signs from seven: the last makes the number of negative ones even."""
    signs = torch.unflatten(spread(sevens.to(torch.uint8), 1), -1, (-1, 8))
    signs[..., 7] = signs.sum(-1, dtype=torch.uint8) & 1
    return signs.flatten(1)


def _with_words(b: Tensor, codes: Tensor, words: Tensor) -> Fields:
    """A group's word has the signs of its four eights, and above them its factor."""
    return Fields(codes, floats_at(b, 0), None, words >> 28, None, _even_signs(_split(words, 7, 4)))


def iq2_xxs(b: Tensor) -> Fields:
    codes, words = torch.unflatten(b[:, 2:], -1, (8, 2, 4)).unbind(2)
    return _with_words(b, codes.flatten(1), _unsigned(words.flatten(1), 4))


def iq2_xs(b: Tensor) -> Fields:
    pairs = _unsigned(b[:, 2:66], 2)
    signs = _even_signs(pairs >> 9)
    return Fields(pairs & 511, floats_at(b, 0), None, spread(b[:, 66:], 4), None, signs)


def iq2_s(b: Tensor) -> Fields:
    codes = b[:, 2:34] | spread(b[:, 66:74], 2).int() << 8
    return Fields(codes, floats_at(b, 0), None, spread(b[:, 74:], 4), None, spread(b[:, 34:66], 1))


def iq3_xxs(b: Tensor) -> Fields:
    return _with_words(b, b[:, 2:66], _unsigned(b[:, 66:], 4))


def iq3_s(b: Tensor) -> Fields:
    codes, signs = b[:, 2:66] | spread(b[:, 66:74], 1).int() << 8, spread(b[:, 74:106], 1)
    return Fields(codes, floats_at(b, 0), None, spread(b[:, 106:], 4), None, signs)


def iq1_s(b: Tensor) -> Fields:
    words = _unsigned(b[:, 34:], 2)
    high = _split(words, 3, 4) | (words >> 15).repeat_interleave(4, 1) << 3
    return Fields(b[:, 2:34] | high << 8, floats_at(b, 0), None, words >> 12 & 7)


def iq1_m(b: Tensor) -> Fields:
    tops = b[:, 49::2] >> 4  # of the words of factors, which between them hold the scale
    scale = floats_at(tops[:, ::2] | tops[:, 1::2] << 4, 0)
    codes = b[:, :32] | spread(b[:, 32:48], 4).int() << 8
    return Fields(codes, scale, None, _split(_unsigned(b[:, 48:], 2), 3, 4))


def tq1_0(b: Tensor) -> Fields:
    """A byte is a fraction whose first digits in base 3 are trits. Eight trits make our code."""
    powers = 3 ** torch.arange(8, dtype=torch.int16, device=b.device)

    def trits(data: Tensor, count: int) -> Tensor:
        return ((data[:, None] * powers[:count, None] & 255) * 3 >> 8).flatten(1)

    every = torch.cat([trits(b[:, :32], 5), trits(b[:, 32:48], 5), trits(b[:, 48:52], 4)], 1)
    numbers = (torch.unflatten(every, -1, (-1, 8)) * powers).sum(-1) - _MIDDLE
    return Fields(numbers.abs(), floats_at(b, 52), signs=(numbers < 0).to(torch.uint8))
