"""llama.cpp's importance matrix, from llama.cpp's own activations.

llama-cpp-python has no `llama-imatrix`, so this listens to the callback that the tool listens to.
"""

import ctypes
from collections import defaultdict

import numpy as np

_CHUNK = 512  # the tool's default
_MUL_MAT = b"MUL_MAT"


class _Tensor(ctypes.Structure):
    """ggml_tensor."""


_Tensor._fields_ = (
    ("type", ctypes.c_int),
    ("buffer", ctypes.c_void_p),
    ("ne", ctypes.c_int64 * 4),
    ("nb", ctypes.c_size_t * 4),
    ("op", ctypes.c_int),
    ("op_params", ctypes.c_int32 * 16),
    ("flags", ctypes.c_int32),
    ("src", ctypes.POINTER(_Tensor) * 10),
    ("view_src", ctypes.c_void_p),
    ("view_offs", ctypes.c_size_t),
    ("data", ctypes.POINTER(ctypes.c_float)),
    ("name", ctypes.c_char * 64),
)


def peer_importance(path, text, threads=1):
    """The mean square of each input of each layer's matrices, for a dense model without a BOS."""
    import llama_cpp

    op_name = llama_cpp.llama_cpp._lib.ggml_op_name
    op_name.restype = ctypes.c_char_p
    sums, counts = defaultdict(float), defaultdict(int)

    @llama_cpp.ggml_backend_sched_eval_callback
    def listen(address, is_asking, _):
        node = _Tensor.from_address(address)
        if is_asking:
            return op_name(node.op) == _MUL_MAT and node.src[0][0].name.startswith(b"blk.")
        name, x = node.src[0][0].name.decode(), node.src[1][0]
        rows = np.ctypeslib.as_array(x.data, (x.ne[1], x.nb[1] // 4))[:, : x.ne[0]]
        sums[name] += np.square(rows).sum(0, dtype=float)
        counts[name] += len(rows)
        return True

    llama_cpp.llama_backend_init()
    model = llama_cpp.llama_model_load_from_file(
        bytes(path), llama_cpp.llama_model_default_params()
    )
    params = llama_cpp.llama_context_default_params()
    params.n_ctx = params.n_batch = params.n_ubatch = _CHUNK
    params.n_threads = params.n_threads_batch = threads
    params.cb_eval = listen
    context = llama_cpp.llama_init_from_model(model, params)
    data, vocabulary = text.encode(), llama_cpp.llama_model_get_vocab(model)
    ids = (llama_cpp.llama_token * len(data))()
    count = llama_cpp.llama_tokenize(vocabulary, data, len(data), ids, len(ids), True, False)
    for start in range(0, count - _CHUNK + 1, _CHUNK):
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), True)
        chunk = (llama_cpp.llama_token * _CHUNK)(*ids[start : start + _CHUNK])
        batch = llama_cpp.llama_batch_get_one(chunk, _CHUNK)
        batch.logits = (ctypes.c_int8 * _CHUNK)(*[1] * _CHUNK)  # or the last layer skips rows
        if llama_cpp.llama_decode(context, batch):
            raise RuntimeError(f"llama.cpp could not run {path}")
    llama_cpp.llama_free(context)
    llama_cpp.llama_model_free(model)
    return {name: (total / counts[name]).astype(np.float32) for name, total in sums.items()}
