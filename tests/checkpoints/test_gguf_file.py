import struct
import tracemalloc
from contextlib import suppress

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.checkpoints.helpers import finish, write_gguf
from treadle.checkpoints import locate
from treadle.checkpoints.gguf_file import read_metadata, read_tensors
from treadle.errors import ModelError
from treadle.weights import WEIGHT_TYPES

Type = gguf.GGMLQuantizationType
ROW = np.arange(32, dtype=np.float32)


def tensors_of(path):
    files = locate(path)
    return read_tensors(files.gguf, files.header)


def string(text):
    return struct.pack("<Q", len(text)) + text


def key(name, type_id, payload):
    return string(name) + struct.pack("<I", type_id) + payload


def tensor(name=b"t", sizes=(32,), type_id=0, offset=0):
    return string(name) + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, type_id, offset)


def raw_file(keys=(), tensors=(), version=3, counts=None):
    counts = counts or (len(tensors), len(keys))
    header = b"GGUF" + struct.pack("<IQQ", version, *counts) + b"".join([*keys, *tensors])
    return header + bytes(-len(header) % 32) + ROW.tobytes() * 2


def test_every_kind_of_value(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "unheard-of")
    numbers = {"uint8": 200, "int8": -100, "uint16": 60_000, "int16": -30_000, "uint32": 2**32 - 1}
    numbers |= {"int32": -5, "uint64": 2**63, "int64": -(2**62), "float32": 0.25, "float64": 0.1}
    values = numbers | {"bool": True, "string": "naïve 🧵"}
    for name, value in values.items():
        kind = gguf.GGUFValueType[name.upper()]
        writer.add_key_value(name, value, kind)
        writer.add_key_value(f"{name}s", [value] * 3, gguf.GGUFValueType.ARRAY, kind)
    writer.add_tensor("unsupported", np.zeros(4, np.int8))
    finish(writer)

    metadata = read_metadata(tmp_path / "m.gguf")
    for name, value in values.items():
        assert (metadata[name], type(metadata[name])) == (value, type(value))
        assert list(metadata[f"{name}s"]) == [value] * 3
    assert all(metadata[f"{name}s"].dtype == name for name in numbers)
    assert type(metadata["strings"]) is list


@settings(max_examples=25)
@given(
    odd=st.lists(st.binary(max_size=12) | st.sampled_from([bytes(8), string(b"x"), b"y" * 70_000])),
    stride=st.integers(1, 9000),
)
def test_odd_strings_among_many_plain_ones(tmp_path_factory, odd, stride):
    items = [f"Ġ{n}".encode() for n in range(12_000)] + [b"z" * 256, b"z" * 300]
    for n, item in enumerate(odd):
        items.insert(n * stride, item)
    array = struct.pack("<IQ", 8, len(items)) + b"".join(map(string, items))
    path = tmp_path_factory.getbasetemp() / "strings.gguf"
    path.write_bytes(raw_file([key(b"tokens", 9, array), key(b"next", 8, string(b"value"))]))
    expected = [item.decode("utf-8", "replace") for item in items]
    assert read_metadata(path) == {"tokens": expected, "next": "value"}


@pytest.mark.parametrize("name", [name for name in WEIGHT_TYPES if name in Type.__members__])
def test_every_type_gives_its_bytes(tmp_path, name):
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[Type[name]]
    rows = np.random.default_rng(0).integers(0, 256, (3, 512 // block_size * block_bytes), np.uint8)
    path = write_gguf(tmp_path / "m.gguf", tensors={"w": (rows, Type[name]), "after": ROW})
    tensors = tensors_of(path)
    assert (tensors["w"].type.name, tensors["w"].shape) == (name, (3, 512))
    np.testing.assert_array_equal(tensors["w"].read(), rows.ravel())
    np.testing.assert_array_equal(tensors["after"].floats(), ROW)


@pytest.mark.parametrize("kind", [kind for kind in Type if kind.name not in WEIGHT_TYPES])
def test_other_types_are_refused_by_name(tmp_path, kind):
    (tmp_path / "m.gguf").write_bytes(raw_file(tensors=[tensor(type_id=kind)]))
    with pytest.raises(ModelError, match=f"has type {kind.name}, which is not supported"):
        tensors_of(tmp_path / "m.gguf")


def test_version_2(tmp_path):
    (tmp_path / "m.gguf").write_bytes(raw_file(tensors=[tensor()], version=2))
    np.testing.assert_array_equal(tensors_of(tmp_path / "m.gguf")["t"].floats(), ROW)


def test_custom_alignment(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    writer.add_custom_alignment(1024)
    writer.add_tensor("a", ROW)
    writer.add_tensor("b", -ROW)
    finish(writer)
    np.testing.assert_array_equal(tensors_of(tmp_path / "m.gguf")["b"].floats(), -ROW)


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_split_files_open_from_any_part(tmp_path, small_first_shard):
    stored = {f"t{n}": ROW + n for n in range(5)}
    options = {"split_max_tensors": 2, "small_first_shard": small_first_shard}
    write_gguf(tmp_path / "m.gguf", tensors=stored, **options)
    parts = list(tmp_path.iterdir())
    assert len(parts) == 3 + small_first_shard
    for source in [tmp_path, *parts]:
        np.testing.assert_equal({k: t.floats() for k, t in tensors_of(source).items()}, stored)


def test_parts_must_belong_together(tmp_path):
    write_gguf(tmp_path / "m.gguf", tensors=dict.fromkeys("abcd", ROW), split_max_tensors=2)
    write_gguf(tmp_path / "n.gguf", tensors=dict.fromkeys("abc", ROW), split_max_tensors=2)
    first, second, other_first, other_second = sorted(tmp_path.iterdir())
    other_second.replace(second)
    with pytest.raises(ModelError, match="has 4 tensors, but its parts hold 3"):
        tensors_of(first)
    second.write_bytes(first.read_bytes())
    with pytest.raises(ModelError, match="part 1 of 2, but its name makes it part 2 of 2"):
        tensors_of(first)
    with pytest.raises(ModelError, match="part 1 of 2, but its name makes it part 1 of 1"):
        tensors_of(other_first.rename(tmp_path / "renamed.gguf"))


CORRUPT = {
    "is empty": b"",
    "not a GGUF file": b"<html>Not found</html>",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
    "version 1": raw_file(version=1),
    "big-endian": raw_file(version=3 << 24),
    "1,099,511,627,776 tensors": raw_file(counts=(2**40, 0)),
    "1,099,511,627,776 keys": raw_file(counts=(0, 2**40)),
    "1,073,741,824 strings": raw_file([key(b"k", 9, struct.pack("<IQ", 8, 2**30))]),
    "header runs to byte 18,446": raw_file([key(b"k", 8, struct.pack("<Q", 2**64 - 1))]),
    "header runs to byte 4,398": raw_file([key(b"k", 9, struct.pack("<IQ", 6, 2**40))]),
    "unsupported type 99": raw_file([key(b"k", 99, b"")]),
    "unsupported type 9": raw_file([key(b"k", 9, struct.pack("<IQ", 9, 1))]),
    "key k appears twice": raw_file([key(b"k", 0, b"1")] * 2),
    "no readable name": raw_file([key(b"two\nlines", 0, b"1")]),
    "alignment, 0, is not": raw_file([key(b"general.alignment", 4, bytes(4))]),
    "alignment is not a whole": raw_file([key(b"general.alignment", 8, string(b"32"))]),
    "5 dimensions": raw_file(tensors=[tensor(sizes=(1,) * 5)]),
    "empty shape": raw_file(tensors=[tensor(sizes=(0, 2**60))]),
    "rows of 48, but Q8_0": raw_file(tensors=[tensor(sizes=(48, 2), type_id=8)]),
    "type number 77": raw_file(tensors=[tensor(type_id=77)]),
    "offset 4, no multiple": raw_file(tensors=[tensor(offset=4)]),
    "t ends at byte 73,786": raw_file(tensors=[tensor(sizes=(2**32, 2**32))]),
    "t ends at byte 18,446": raw_file(tensors=[tensor(offset=2**64 - 32)]),
    "overlapping t": raw_file(tensors=[tensor(), tensor(b"u", offset=96)]),
    "stored twice": raw_file(tensors=[tensor(), tensor(offset=128)]),
}


@pytest.mark.parametrize("message", CORRUPT)
def test_corrupt_files_are_refused(tmp_path, message):
    (tmp_path / "m.gguf").write_bytes(CORRUPT[message])
    with pytest.raises(ModelError, match=message):
        tensors_of(tmp_path / "m.gguf")


@pytest.mark.parametrize(
    "entry",
    [
        key(b"k", 8, struct.pack("<Q", 2**28)),
        key(b"k", 9, struct.pack("<IQ", 6, 2**26)),
        key(b"k", 9, struct.pack("<IQ", 8, 2**25)),
        struct.pack("<Q", 2**26),
    ],
    ids=["string", "numbers", "strings", "name"],
)
def test_huge_counts_that_fit_the_file_take_little_memory(tmp_path, entry):
    with (tmp_path / "m.gguf").open("wb") as file:
        file.write(raw_file([entry]))
        file.truncate(2**29)
    tracemalloc.start()
    try:
        with pytest.raises(ModelError, match="corrupt"):
            read_metadata(tmp_path / "m.gguf")
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_any_cut_or_changed_byte_is_handled(tmp_path):
    metadata = {"tokens": ["a", "bc"], "scores": [0.5, 1.5]}
    path = write_gguf(tmp_path / "m.gguf", metadata, {"a": ROW[:8], "b": ROW[:8]})
    whole = path.read_bytes()
    for at in range(len(whole)):
        path.write_bytes(whole[:at])
        with pytest.raises(ModelError, match=r"empty|not a GGUF|cut off"):
            tensors_of(path)
        path.write_bytes(whole[:at] + b"\xff" + whole[at + 1 :])
        with suppress(ModelError):
            assert all(len(t.read()) == t.nbytes for t in tensors_of(path).values())
