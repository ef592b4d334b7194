"""Writes and edits model files with other people's libraries."""

import json
import re
from pathlib import Path

import gguf
import numpy as np
from safetensors.torch import load_file, save_file

from treadle.architectures.families import llama
from treadle.architectures.loading import open_checkpoint
from treadle.checkpoints import locate

GGUF_SIZES = {
    "llama.block_count": 2,
    "llama.context_length": 512,
    "llama.embedding_length": 64,
    "llama.feed_forward_length": 96,
    "llama.attention.head_count": 4,
    "llama.attention.head_count_kv": 2,
    "llama.attention.layer_norm_rms_epsilon": 1e-5,
}


def open_model(source, **options):
    return open_checkpoint(locate(source), **options)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, changes):
    """Sets tensors in model.safetensors. None removes one."""
    path = folder / "model.safetensors"
    weights = load_file(path) | changes
    save_file({name: w.clone() for name, w in weights.items() if w is not None}, path)


def assert_same_weights(tensors, state):
    """`state` is by Hugging Face name."""
    by_stored_name = {llama.FAMILY.table.stored_name(name, "hf"): t for name, t in tensors.items()}
    assert by_stored_name.keys() == state.keys()
    for name, tensor in by_stored_name.items():
        np.testing.assert_array_equal(tensor.floats(), state[name].float().numpy(), err_msg=name)


def write_gguf(path, metadata=None, tensors=None, architecture="llama", **writer_options):
    """A tensor is an array, or a pair of raw rows and their type."""
    writer = gguf.GGUFWriter(path, architecture, **writer_options)
    for key, value in (metadata or {}).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in (tensors or {}).items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    finish(writer)
    return path


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def gguf_tensors(model, architecture=gguf.MODEL_ARCH.LLAMA):
    names = gguf.get_tensor_name_map(architecture, model.config.num_hidden_layers)
    return {
        names.get_name(name, try_suffixes=(".weight", ".bias")): weight.numpy()
        for name, weight in model.state_dict().items()
    }


def resident_bytes(path):
    """How much of a file this process has mapped in."""
    pattern = rf"{re.escape(str(path))}\n(?:.*\n)*?Rss: +(\d+) kB"
    return sum(map(int, re.findall(pattern, Path("/proc/self/smaps").read_text()))) * 1024
