import json
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.checkpoints.helpers import resident_bytes
from treadle.checkpoints.safetensors_file import MAX_HEADER_BYTES, read_tensors
from treadle.errors import ModelError

VALUES = np.arange(8, dtype=np.float32)


def raw_file(header):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + VALUES.tobytes()


def entry(shape=(8,), offsets=(0, 32), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def test_reading_gives_a_read_only_view(tmp_path):
    save_file({"t": VALUES}, tmp_path / "m.safetensors")
    (tensor,) = read_tensors(tmp_path / "m.safetensors")
    assert tensor.read().tobytes() == VALUES.tobytes()
    assert np.shares_memory(tensor.read(), tensor.read())
    assert not tensor.read().flags.writeable


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_release_gives_pages_back(tmp_path):
    path = tmp_path / "m.safetensors"
    save_file({"t": np.ones(4 << 20, np.float32)}, path)
    (tensor,) = read_tensors(path)
    assert tensor.floats().all()
    assert resident_bytes(path) >= tensor.nbytes
    tensor.release()
    assert resident_bytes(path) < tensor.nbytes / 4
    assert tensor.floats().all()


@pytest.mark.parametrize("padding", range(4))
def test_data_is_aligned_after_any_header(tmp_path, padding):
    (tmp_path / "m").write_bytes(raw_file(json.dumps({"t": entry()}).encode() + b" " * padding))
    (tensor,) = read_tensors(tmp_path / "m")
    assert tensor.read().ctypes.data % 4 == 0
    np.testing.assert_array_equal(tensor.floats(), VALUES)


CORRUPT = {
    "is cut off or is not": b"\xff" * 64,
    "header runs to byte 11": b"\3",
    "the limit is": raw_file(b" " * (MAX_HEADER_BYTES + 1)),
    "has 600,000 items": raw_file([[]] * 300_000),
    "not valid JSON: Expecting": raw_file(b"{"),
    "not valid JSON: 'utf-8'": raw_file(b"\xff"),
    "not valid JSON: maximum recursion": raw_file(b"[" * 100_000),
    "appears twice": raw_file(b'{"t": 1, "t": 2}'),
    "not a JSON object": raw_file([]),
    "tensor named": raw_file({"two\nlines": entry()}),
    "a lacks a valid": raw_file({"a": 3}),
    "b lacks a valid": raw_file({"b": entry(shape=(-2, -4))}),
    "c lacks a valid": raw_file({"c": entry(offsets=(-32, 0))}),
    "d lacks a valid": raw_file({"d": entry(shape=(8.0,))}),
    "type 'F8_E5M2'": raw_file({"t": entry(dtype="F8_E5M2")}),
    "needs 36 bytes, but has 32": raw_file({"t": entry(shape=(3, 3))}),
    "needs 73,786": raw_file({"t": entry(shape=(2**32, 2**32), offsets=(0, 0))}),
    "cut off or corrupt: tensor t": raw_file({"t": entry()})[:-1],
    "overlapping t": raw_file({"t": entry(), "u": entry((4,), (16, 32))}),
}


@pytest.mark.parametrize("message", CORRUPT)
def test_corrupt_files_are_refused(tmp_path, message):
    (tmp_path / "m").write_bytes(CORRUPT[message])
    with pytest.raises(ModelError, match=message):
        read_tensors(tmp_path / "m")
