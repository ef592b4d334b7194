"""llama.cpp, through llama-cpp-python, as an independent reference."""

import ctypes
import logging
from pathlib import Path

import gguf
import numpy as np

from treadle.weights import WEIGHT_TYPES

KV_TYPES = {"f16": gguf.GGMLQuantizationType.F16, "f32": gguf.GGMLQuantizationType.F32}


def open_peer(path, context=64, **options):
    import llama_cpp

    # Its threads spin on each other, which is very slow beside other tests.
    return llama_cpp.Llama(
        str(path), n_ctx=context, n_threads=1, n_threads_batch=1, verbose=False, **options
    )


def peer_logits(path, token_ids, kv_type="f16"):
    """llama.cpp's logits for a GGUF file: float32 [positions, vocabulary]."""
    kind = KV_TYPES[kv_type]
    model = open_peer(path, len(token_ids), logits_all=True, type_k=kind, type_v=kind)
    try:
        model.eval([int(token) for token in token_ids])
        return model.scores[: len(token_ids)].copy()
    finally:
        model.close()


class _Override(ctypes.Structure):
    _fields_ = (("pattern", ctypes.c_char_p), ("type", ctypes.c_int))


def peer_quantize(source, output, recipe, importance=None, threads=2, **tensor_types):
    """Quantises a float GGUF with llama.cpp. `ffn_down="Q2_K"` forces a type on such tensors.

    `importance` has the float32 mean squares of the inputs of each tensor that it names.
    """
    import llama_cpp

    logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)  # or it logs every tensor
    params = llama_cpp.llama_model_quantize_default_params()
    params.nthread = threads
    params.ftype = gguf.LlamaFileType[f"{'ALL' if recipe == 'f32' else 'MOSTLY'}_{recipe.upper()}"]
    overrides = (_Override * (len(tensor_types) + 1))()  # a null pattern ends the list
    for override, (pattern, kind) in zip(overrides, tensor_types.items(), strict=False):
        override.pattern, override.type = pattern.encode(), gguf.GGMLQuantizationType[kind.upper()]
    params.tt_overrides = ctypes.cast(overrides, type(params.tt_overrides))
    if importance:
        entries = (llama_cpp.llama_model_imatrix_data * (len(importance) + 1))()
        for entry, (name, squares) in zip(entries, importance.items(), strict=False):
            entry.name, entry.size = name.encode(), squares.size
            entry.data = np.ctypeslib.as_ctypes(squares)
        params.imatrix = ctypes.cast(entries, type(params.imatrix))
    if llama_cpp.llama_model_quantize(bytes(Path(source)), bytes(Path(output)), params) != 0:
        raise RuntimeError(f"llama.cpp could not quantise {source} to {recipe}")
    return Path(output)


def peer_retype(source, output, type_name):
    """Copies an F32 GGUF, with ggml encoding every matrix whose rows fit the type's blocks."""
    block_size = WEIGHT_TYPES[type_name].block_size

    def encode(name, data):
        if data.ndim == 1 or data.shape[-1] % block_size:
            return {name: data}
        rows = peer_quantize_matrix(data.reshape(-1, data.shape[-1]), type_name)
        return {name: (rows, data.shape, WEIGHT_TYPES[type_name].gguf_id)}

    return rewrite_tensors(source, output, encode)


def rewrite_tensors(source, output, change):
    """Copies a GGUF. `change(name, array)` gives {name: an array, or (bytes, shape, type's id)}."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(output, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            writer.add_key_value(key, field.contents(), field.types[0], field.types[-1])
    for tensor in reader.tensors:
        for name, new in change(tensor.name, tensor.data).items():
            if isinstance(new, tuple):
                add_raw_tensor(writer, name, *new)
            else:
                writer.add_tensor(name, new)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(output)


def add_raw_tensor(writer, name, data, shape, type_id):
    """Of any type, known to the gguf package or not. It would look up the size of uint8 data."""
    writer.add_tensor(name, data.view(np.int8), raw_shape=shape, raw_dtype=type_id)


def peer_quantize_matrix(weights, type_name, importance=None):
    """ggml's own quantiser on one matrix: uint8 [rows, bytes]."""
    import llama_cpp

    library = next((Path(llama_cpp.__file__).parent / "lib").glob("libggml-base.*"))
    ggml = ctypes.CDLL(str(library))
    function = ggml.ggml_quantize_chunk
    pointer, count = ctypes.c_void_p, ctypes.c_int64
    function.argtypes = (ctypes.c_int, pointer, pointer, count, count, count, pointer)
    kind = WEIGHT_TYPES[type_name]
    weights = np.ascontiguousarray(weights, np.float32)
    if importance is None and ggml.ggml_quantize_requires_imatrix(kind.gguf_id) & 1:
        importance = np.ones(weights.shape[-1], np.float32)
    out = np.empty((len(weights), kind.nbytes(weights.shape[1:])), np.uint8)
    squares = None if importance is None else importance.ctypes.data
    function(kind.gguf_id, weights.ctypes.data, out.ctypes.data, 0, *weights.shape, squares)
    return out


def mean_kl(reference, logits):
    """The mean over positions of KL(reference || logits), in nats."""

    def log_softmax(values):
        values = np.asarray(values, np.float64)
        values = values - values.max(-1, keepdims=True)
        return values - np.log(np.exp(values).sum(-1, keepdims=True))

    def divergence(expected, row):
        p, q = log_softmax(expected), log_softmax(row)
        return (np.exp(p) * (p - q)).sum()

    # A row at a time stays in the processor's cache.
    return float(np.mean([divergence(*rows) for rows in zip(reference, logits, strict=True)]))
