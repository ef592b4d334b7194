"""The safetensors header, and on with the folder's config.json to the trace.

An input is a JSON list of the header and the config. Any other input is tried as a whole file,
and as a header with the right length before it.
"""

import json
import tempfile
from pathlib import Path

from fuzz._models import models, use_weights
from fuzz._records import mutate
from fuzz._running import may_refuse, run
from treadle.checkpoints import ModelFiles
from treadle.checkpoints.safetensors_file import read_tensors

_SCRATCH = tempfile.TemporaryDirectory()
_FOLDER = Path(_SCRATCH.name)
_PATH = _FOLDER / "model.safetensors"


def check(data):
    text = data.partition(b"\0")[0]
    try:
        header, config = (json.dumps(part).encode() for part in json.loads(text))
    except (ValueError, TypeError, RecursionError):
        _read(data)
        _read(_with_length(text[1:].rpartition(b', {"')[0]))
        return
    _read(_with_length(header))
    (_FOLDER / "config.json").write_bytes(config)
    use_weights(ModelFiles("model", _FOLDER))


def _with_length(header):
    return len(header).to_bytes(8, "little") + header


def _read(start):
    _PATH.unlink(missing_ok=True)  # it may still be mapped
    with _PATH.open("wb") as file:
        file.write(start)
        file.truncate(len(start) + 2**22)
    with may_refuse():
        for tensor in read_tensors(_PATH):
            assert len(tensor.read()) == tensor.nbytes
            tensor.release()


def _seeds():
    for folder in models():
        data = (folder / _PATH.name).read_bytes()
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        yield json.dumps([header, json.loads((folder / "config.json").read_text())]).encode()
    yield _with_length(b'{"a":{"dtype":"F16","shape":[2,3],"data_offsets":[0,12]}}')


if __name__ == "__main__":
    run("safetensors", check, list(_seeds()), mutate)
