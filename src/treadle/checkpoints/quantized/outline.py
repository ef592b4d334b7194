"""The few bytes of data that opening a safetensors file needs, beyond its header.

compressed-tensors and bitsandbytes keep each matrix's shape in a tensor of its own. Layers and
experts are alike, so one such tensor is fetched for all those whose matrices' tensors are alike.
"""

import json
import re
from collections.abc import Callable
from contextlib import suppress

from treadle.checkpoints.quantized.bitsandbytes import MAX_STATE_BYTES, STATE

# The ending of a tensor that holds a shape, and those of the tensors whose sizes tell two apart.
_SHAPES = {"_shape": ("_packed", "_scale"), STATE: ("", ".absmax")}
_MOST_REQUESTS = 256


def shape_pieces(head: bytes, read: Callable[[int, int], bytes]) -> dict[int, bytes]:
    """Stand-ins for those tensors, by offset. `head` is the file up to the end of its header."""
    pieces: dict[int, bytes] = {}
    fetched: dict[str, bytes] = {}
    if not any(f'weight{ending}"'.encode() in head for ending in _SHAPES):
        return pieces
    # A header that is not valid is refused, with its fault named, when the stand-in is opened.
    with suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):
        header = json.loads(head[8:])
        for name, entry in header.items():
            if not (ending := next(filter(name.endswith, _SHAPES), None)):
                continue
            start, end = (len(head) + offset for offset in entry["data_offsets"])
            others = (header.get(name.removesuffix(ending) + e, {}) for e in _SHAPES[ending])
            kind = re.sub(r"[0-9]+(?=\.)", "", name) + str([each.get("shape") for each in others])
            if type(start) is not int or not len(head) <= start < end <= start + MAX_STATE_BYTES:
                continue
            if kind not in fetched and len(fetched) < _MOST_REQUESTS:
                fetched[kind] = read(start, end)
            data = _shortened(fetched[kind]) if ending == STATE else fetched[kind]
            pieces[start] = data.ljust(end - start)[: end - start]
    return pieces


def _shortened(state: bytes) -> bytes:
    """Without the one number whose digits differ between matrices. Only reading them needs it."""
    return json.dumps({k: v for k, v in json.loads(state).items() if k != "nested_offset"}).encode()
