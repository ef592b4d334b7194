"""The GGUF container, and on through its keys to the config, the trace and the tokenizer.

An input is a header. It is tried as a whole file, and then with room for tensors after it.
"""

import random
import struct
import tempfile
from pathlib import Path

import atheris
import numpy as np

from fuzz._models import models, use_tokenizer, use_weights
from fuzz._running import may_refuse, run
from treadle.checkpoints import ModelFiles
from treadle.checkpoints.gguf_file import read_header
from treadle.errors import ModelError

_SCRATCH = tempfile.TemporaryDirectory()
_PATH = Path(_SCRATCH.name) / "model.gguf"
_WEIGHTS = b"\x3c" * 2**21  # small positive numbers in every float type
_TYPE_IDS = {"u1": 0, "i1": 1, "u2": 2, "i2": 3, "u4": 4, "i4": 5, "f4": 6, "b1": 7}
_TYPE_IDS |= {"u8": 10, "i8": 11, "f8": 12}
_ODD = [-1, 0, 1, 2, 3, 32, 4096, 2**31 - 1, 2**32, 2**64 - 1, 0.5, 1e-30, 1e30, True, False]
_ODD += [float("nan"), float("inf"), "", "\n", "x" * 2000, "{}", [], [""], ["a", "b"]]
_ODD += [np.array(items, kind) for items in ([], [0], [1, 2]) for kind in ("i4", "f4", "?")]
_KEYS = {}  # the first that are seen, without the architecture's name, and their values


def check(data):
    with may_refuse():
        _header(data)
    with _PATH.open("ab") as file:
        file.write(_WEIGHTS)
    files = ModelFiles("model", _PATH.parent, (_PATH,))
    use_weights(files)
    use_tokenizer(files)


def mutate(data, max_size, seed):
    """Mostly changes a key or a tensor and writes the header anew, so that the rest stays valid."""
    chance = random.Random(seed)
    try:
        header = _header(data)
    except ModelError:
        header = None
    if not (header and header.metadata and header.descriptors) or chance.random() < 0.25:
        return atheris.Mutate(data, max_size)
    keys, tensors = dict(header.metadata), header.descriptors
    family = f"{keys.get('general.architecture')}."[:30]
    for key, value in keys.items() if len(_KEYS) < 200 else ():
        _KEYS.setdefault(key.replace(family, "*."), value)
    key, index, draw = chance.choice(list(keys)), chance.randrange(len(tensors)), chance.random()
    if draw < 0.55:
        keys[key] = _changed(keys[key], chance)
    elif draw < 0.65:
        del keys[key]
    elif draw < 0.85:
        key = chance.choice(list(_KEYS))
        keys[key.replace("*.", family)] = _KEYS[key]
    elif draw < 0.9:
        del tensors[index]
    else:
        sizes = [*tensors[index].shape, 1, 32]
        shape = tuple(chance.choices(sizes, k=chance.randint(1, 4)))
        change = chance.choice([{"shape": shape}, {"type_id": chance.randrange(32)}])
        tensors[index] = tensors[index]._replace(**change)
    return _encoded(keys, tensors)[:max_size]


def _changed(value, chance):
    if chance.random() < 0.35:
        return chance.choice(_ODD)
    if isinstance(value, str):
        return atheris.Mutate(value.encode(), len(value) + 20).decode(errors="ignore")
    if isinstance(value, int | float):
        return chance.choice([value // 2, value * 2, value - 1, value + 1, not value])
    if not len(value):
        return value
    value, index = value.copy(), chance.randrange(len(value))
    if isinstance(value, list):
        value[index] = str(_changed(chance.choice([value[index], *value[-2:]]), chance))
    else:
        value[index] = np.array(chance.randint(-1, 7)).astype(value.dtype)
    return value[: chance.choice([None] * 9 + [index])]


def _header(data):
    _PATH.unlink(missing_ok=True)  # it may still be mapped
    _PATH.write_bytes(data)
    return read_header(_PATH)


def _encoded(keys, tensors):
    parts = [b"GGUF", struct.pack("<IQQ", 3, len(tensors), len(keys))]
    parts += [_string(key) + _value(value) for key, value in keys.items()]
    for name, shape, type_id, offset in tensors:
        numbers = struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], type_id, offset)
        parts.append(_string(name) + numbers)
    return b"".join(parts)


def _value(value):
    if isinstance(value, str):
        return struct.pack("<I", 8) + _string(value)
    if isinstance(value, list):
        return struct.pack("<IIQ", 9, 8, len(value)) + b"".join(map(_string, value))
    array = np.asarray(value)
    array = array.astype("f8") if array.dtype == object else array
    kind = _TYPE_IDS[array.dtype.str[1:]]
    lead = struct.pack("<IIQ", 9, kind, array.size) if array.ndim else struct.pack("<I", kind)
    return lead + array.tobytes()


def _string(text):
    return struct.pack("<Q", len(text.encode())) + text.encode()


def _seeds():
    for folder in models():
        path = folder.with_suffix(".gguf")
        header = read_header(path)
        yield path.read_bytes()[: header.size]
    tokens = ["<unk>", "<s>", "</s>", "▁", "t", "h", "e", "th", "the", "▁the", "<0x0A>", "[PAD11]"]
    sentencepiece = {
        "general.name": "phi3",
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.scores": -np.arange(12, dtype="f4"),
        "tokenizer.ggml.token_type": np.array([2, 3, 3, *[1] * 7, 6, 5], "i4"),
        "tokenizer.ggml.add_space_prefix": True,
        "tokenizer.ggml.metaspace.prepend_scheme": "first",
        "tokenizer.treadle.lstrip_token_ids": np.array([2], "i4"),
        "general.alignment": 32,
        "general.sampling.top_k": 5,
        "split.count": 1,
    }
    yield _encoded(sentencepiece, header.descriptors[:1])
    byte_level = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": ["a", "b", "ab", "abb"],
        "merges": ["a b", "ab b"],
    }
    yield _encoded(
        {f"tokenizer.ggml.{k}": v for k, v in byte_level.items()}, header.descriptors[:1]
    )


if __name__ == "__main__":
    run("gguf", check, list(_seeds()), mutate)
