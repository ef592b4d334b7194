"""What the tests of the families with experts share."""

import gguf
import numpy as np
import torch

from tests.support.awq import pack_awq
from tests.support.families import IDS, edit_tensors, logits_of
from tests.support.peer import peer_logits
from tests.support.references import reference_logits


def store_fused(model):
    """Stores the tensors as Transformers holds them: experts stacked, with gate and up fused."""
    state = {name: value.clone() for name, value in model.reference.state_dict().items()}
    assert any(name.endswith("experts.gate_up_proj") for name in state)
    edit_tensors(model.folder, lambda _: state)


def edit_gguf(source, output, change=lambda tensors: tensors, keys=None):
    """Copies an F32 GGUF with the gguf package. `change` maps its arrays to those to store.

    `keys` lack the architecture's name, and None removes one. Our own keys are left out.
    """
    reader = gguf.GGUFReader(source)
    name = reader.fields["general.architecture"].contents()
    keys = {f"{name}.{key}": value for key, value in (keys or {}).items()}
    writer = gguf.GGUFWriter(output, name)
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "treadle.", "general.architecture")) and key not in keys:
            writer.add_key_value(key, field.contents(), field.types[0], field.types[-1])
    for key, value in keys.items():
        if type(value) is int:
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for key, data in change({tensor.name: tensor.data for tensor in reader.tensors}).items():
        writer.add_tensor(key, np.ascontiguousarray(data))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return output


def typical_error(logits, expected):
    """The median over positions, since rounding sends an occasional token to another expert."""
    return np.median(np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1))


def check_as_near_as_peer(path, expected):
    """A quantised file runs in both engines, and strays about as far in each."""
    theirs = typical_error(peer_logits(path, IDS), expected)
    assert typical_error(logits_of(path), expected) < 1.5 * theirs < 0.2


def check_awq(model, folder, group_size=32):
    """Near Transformers with the same weights, as int8 activations allow; the same when mapped."""
    values = pack_awq(model.folder, folder, group_size)
    edit_tensors(model.folder, lambda _: {name: v.contiguous() for name, v in values.items()})
    reference = type(model.reference).from_pretrained(model.folder, dtype=torch.float32)
    logits, expected = logits_of(folder), reference_logits(reference, IDS)
    assert typical_error(logits, expected) < 0.05
    np.testing.assert_array_equal(logits_of(folder, mmap=True), logits)
    # Torch keeps its activations in float. What is left is the rounding of rearranged matrices.
    assert typical_error(logits_of(folder, backend="torch"), expected) < 1e-3
