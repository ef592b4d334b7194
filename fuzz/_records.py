"""What the harnesses for sessions and cache entries share: records with right checksums.

An input is a JSON header, a zero byte, and a pattern that fills the parts.
"""

import json
import random
import struct
import zlib
from contextlib import contextmanager
from pathlib import Path

import atheris
import numpy as np

KEPT = Path(__file__).parents[1] / "tests" / "engine" / "kept"

_NUMBERS = [-1, 0, 1, 2, 5, 31, 32, 299, 300, 4096, 2**31, -(2**31), 2**63, 10**30, 0.5]
_ODD = [*_NUMBERS, None, True, "", "\ud800", float("inf"), float("nan"), [], {}, [[]], [0, 0]]
_MOST_BYTES = 2**20


def load(source, **options):
    with atheris.instrument_imports(include=["treadle.engine"]):
        from treadle.engine import session  # noqa: F401 (or it would be imported unwatched)
        from treadle.engine.loading.load import load

        return load(source, **options)


@contextmanager
def never_failing():
    """The engine wraps what goes wrong in a step as a bare TreadleError. That is a finding."""
    from treadle import TreadleError

    try:
        yield
    except TreadleError as error:
        if type(error) is not TreadleError:
            raise
        if "not finite" not in str(error):  # stored keys may be any bits, NaN among them
            raise AssertionError(error) from error


def as_input(record):
    (size,) = struct.unpack_from("<I", record, 12)
    return record[20 : 20 + size] + b"\0" + record[20 + size :][:16]


def as_record(magic, data):
    """With parts of the sizes that the header lists, where it lists any."""
    if data.startswith(magic):  # a whole file, as it is
        return data
    text, _, pattern = data.partition(b"\0")
    try:
        header = json.loads(text)
        sizes = [min(size, _MOST_BYTES) for size, _ in header["parts"]]
        parts = [np.resize(np.frombuffer(pattern, np.uint8), size).tobytes() for size in sizes]
        for listed, part in zip(header["parts"], parts, strict=True):
            listed[1] = zlib.crc32(part)
        text = json.dumps(header).encode()
    except (ValueError, TypeError, KeyError, RecursionError):
        parts = []
    return magic + struct.pack("<III", 1, len(text), zlib.crc32(text)) + text + b"".join(parts)


def mutate(data, max_size, seed):
    """Mostly changes one value of the header, since changed bytes are seldom still JSON."""
    chance = random.Random(seed)
    text, _, pattern = data.partition(b"\0")
    try:
        if chance.random() < 0.7:
            changed = json.dumps(_changed(json.loads(text), chance)).encode()
            return (changed + b"\0" + pattern)[:max_size]
    except (ValueError, RecursionError):
        pass
    return atheris.Mutate(data, max_size)


def _changed(value, chance):
    if isinstance(value, dict | list) and value and chance.random() < 0.9:
        key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if chance.random() < 0.1:
            del value[key]
        else:
            value[key] = _changed(value[key], chance)
        return value
    if isinstance(value, list) and chance.random() < 0.5:
        return value * 2
    if isinstance(value, int) and chance.random() < 0.5:
        return value + chance.randint(-8, 8)
    if isinstance(value, str) and value and chance.random() < 0.5:
        return atheris.Mutate(value.encode(errors="replace"), 2 * len(value)).decode("latin-1")
    return chance.choice(_ODD)
