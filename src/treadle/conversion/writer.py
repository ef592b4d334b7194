"""Writes keys and tensors as a GGUF file. Importing this imports the gguf package."""

import io
from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO

import gguf
import numpy as np
from gguf import GGUFValueType as ValueType

from treadle.conversion.encoding import Export, encoded_chunks
from treadle.system.atomic import Destination
from treadle.weights import Progress

_NUMPY_TYPES = {kind.name.lower(): kind for kind in ValueType}


class _StreamWriter(gguf.GGUFWriter):
    """Writes the header to a file that is already open."""

    def write_header(self, file: BinaryIO) -> None:
        self.fout, self.state = [file], gguf.WriterState.EMPTY  # type: ignore[list-item]
        self.write_header_to_file()
        self.write_kv_data_to_file()
        self.write_ti_data_to_file()
        self.write_padding(file, file.tell())

    def add_value(self, key: str, value: Any) -> None:
        """Adds a key. NumPy values keep their types, and an int is unsigned, as most keys need."""
        if isinstance(value, np.generic):
            self.add_key_value(key, value.item(), _NUMPY_TYPES[value.dtype.name])
        elif type(value) is int:
            self.add_value(key, _narrowest(value))
        elif isinstance(value, np.ndarray):
            if value.size:
                kind = _NUMPY_TYPES[value.dtype.name]
                self.add_key_value(key, value.tolist(), ValueType.ARRAY, kind)
        elif isinstance(value, list | tuple):
            self.add_array(key, value)
        else:
            self.add_key_value(key, value, ValueType.get_type(value))


def write_gguf(
    destination: Destination,
    metadata: Mapping[str, Any],
    exports: Sequence[Export],
    threads: int,
    progress: Progress | None,
) -> None:
    """Writes the header, and then each tensor as it is encoded."""
    writer = _writer(metadata, exports)
    done, total = 0, sum(part.nbytes for export in exports for part in export.parts)
    size = sum(export.nbytes for export in exports)
    with destination(size) as file, encoded_chunks(exports, threads) as chunks:
        if progress:
            progress("quantize", done, total)
        writer.write_header(file)
        for chunk in chunks:
            file.write(chunk.data.data)
            if chunk.is_last:
                writer.write_padding(file, file.tell())
            if chunk.finished:
                chunk.finished.release()
            done += chunk.source_bytes
            if progress:
                progress("quantize", done, total)


def header_bytes(metadata: Mapping[str, Any], exports: Sequence[Export]) -> int:
    """The size of all that comes before the tensors. Their types do not change it."""
    _writer(metadata, exports).write_header(file := io.BytesIO())
    return file.tell()


def _writer(metadata: Mapping[str, Any], exports: Sequence[Export]) -> _StreamWriter:
    writer = _StreamWriter(None, metadata["general.architecture"])
    for key in sorted(metadata.keys() - {"general.architecture"}):
        writer.add_value(key, metadata[key])
    for export in exports:
        kind = gguf.GGMLQuantizationType[export.type.name]
        writer.add_tensor_info(export.name, export.shape, np.dtype("f"), export.nbytes, kind)
    return writer


def _narrowest(value: int) -> np.integer:
    if value < 0:
        return np.int32(value) if value >= -(2**31) else np.int64(value)
    return np.uint32(value) if value < 2**32 else np.uint64(value)
