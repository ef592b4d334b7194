from dataclasses import replace

import numpy as np
import pytest

from tests.checkpoints.helpers import (
    GGUF_SIZES,
    assert_same_weights,
    gguf_tensors,
    open_model,
    write_gguf,
)
from treadle.architectures.families import llama
from treadle.architectures.loading import open_checkpoint
from treadle.checkpoints import gguf_file, locate
from treadle.errors import ModelError

DIVISORS = np.linspace(1, 8, 8, dtype=np.float32)


@pytest.fixture
def write(tmp_path, model):
    def write(metadata=(), tensors=(), **options):
        stored = {k: v for k, v in (gguf_tensors(model) | dict(tensors)).items() if v is not None}
        return write_gguf(tmp_path / "m.gguf", GGUF_SIZES | dict(metadata), stored, **options)

    return write


def test_gguf_gives_what_the_folder_gives(write, folder, model):
    path = write({"tokenizer.ggml.eos_token_id": 2})
    checkpoint, expected = open_model(path), open_model(folder).config
    assert checkpoint.config == replace(expected, rope=replace(expected.rope, interleaved=True))
    assert checkpoint.generation == {}
    assert_same_weights(checkpoint.tensors, model.state_dict())
    assert all(
        llama.FAMILY.table.stored_name(name, "gguf") == tensor.name
        for name, tensor in checkpoint.tensors.items()
    )


def test_the_header_is_parsed_once(write, monkeypatch):
    files = locate(write())
    assert files.metadata["llama.block_count"] == 2
    monkeypatch.delattr(gguf_file, "_Parser")
    assert open_checkpoint(files).config.num_layers == 2


def test_tied_head_biases_and_unknown_tensors(write):
    extra = dict.fromkeys(["blk.1.attn_k.bias", "blk.0.odd.weight"], np.ones(32, np.float32))
    checkpoint = open_model(write(tensors={"output.weight": None} | extra))
    assert checkpoint.config.tied_head
    assert {"layers.1.key.bias", "blk.0.odd.weight"} <= checkpoint.tensors.keys()
    assert llama.FAMILY.table.stored_name("layers.1.key.bias", "gguf") == "blk.1.attn_k.bias"
    with pytest.raises(ModelError, match="has no name"):
        llama.FAMILY.table.stored_name("blk.0.odd.weight", "gguf")


def test_end_ids_and_sampling(write):
    ends = {"eos": 5, "eot": 6, "eom": 7, "bos": 8}
    sampling = {"temp": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.05, "penalty_repeat": 1.1}
    metadata = {f"tokenizer.ggml.{name}_token_id": token for name, token in ends.items()}
    metadata |= {f"general.sampling.{name}": value for name, value in sampling.items()}
    checkpoint = open_model(write(metadata))
    assert checkpoint.config.eos_token_ids == (5, 6, 7)
    options = ["temperature", "top_k", "top_p", "min_p", "repetition_penalty"]
    assert checkpoint.generation == dict(zip(options, sampling.values(), strict=True))


def test_stored_divisors_are_consumed_unless_overridden(write):
    path = write({"llama.rope.freq_base": 5e5}, {"rope_freqs.weight": DIVISORS})
    checkpoint = open_model(path)
    assert (checkpoint.config.rope.theta, checkpoint.config.rope.divisors) == (5e5, (*DIVISORS,))
    assert "rope_freqs.weight" not in checkpoint.tensors
    rope = open_model(path, rope_scaling={"type": "linear", "factor": 2}).config.rope
    assert (rope.theta, rope.divisors, rope.interleaved) == (5e5, (2,) * 8, True)


@pytest.mark.parametrize(
    ("keys", "scaling"),
    [
        ({"scaling.type": "none", "scaling.factor": 4.0}, {}),
        ({"scaling.type": "linear", "scaling.factor": 0.0}, {}),
        ({"scale_linear": 4.0}, {"type": "linear", "factor": 4}),
        ({"scaling.type": "linear", "scaling.factor": 4.0}, {"type": "linear", "factor": 4}),
        (
            {"scaling.type": "yarn", "scaling.factor": 4.0, "scaling.original_context_length": 128},
            {"type": "yarn", "factor": 4, "original_max_position_embeddings": 128},
        ),
        (
            {"scaling.type": "yarn", "scaling.factor": 2.0, "scaling.yarn_beta_fast": 4.0},
            {"type": "yarn", "factor": 2, "beta_fast": 4},
        ),
    ],
)
def test_scaling_equals_hugging_faces_spelling(write, folder, keys, scaling):
    path = write({f"llama.rope.{key}": value for key, value in keys.items()})
    expected = open_model(folder, rope_scaling=scaling).config.rope
    assert open_model(path).config.rope == replace(expected, interleaved=True)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"llama.attention.clamp_kqv": 8}, "llama.attention.clamp_kqv = 8"),
        ({"llama.attention.causal": False}, "causal = False"),
        ({"llama.attention.sliding_window": 64}, "sliding_window = 64"),
        ({"llama.attention.value_length": 8}, "value_length = 8"),
        ({"llama.rope.scaling.type": "longrope"}, "'longrope'"),
        ({"llama.rope.dimension_count": 18}, "rotates 18 features"),
        ({"llama.block_count": 2**31 - 1}, "the number of layers stored, 2"),
        ({"llama.attention.head_count": [4, 4]}, r"is \[4, 4\], but must be a whole number"),
        ({"llama.context_length": None}, "llama.context_length in .* is missing"),
        ({"llama.embedding_length": 128}, r"token_embd\.weight has shape \[288, 64\]"),
        ({"treadle.family": "a_later_llama"}, "'a_later_llama' is not supported"),
        ({"general.type": "adapter"}, "general.type = 'adapter'"),
    ],
)
def test_bad_metadata(write, metadata, message):
    with pytest.raises(ModelError, match=message):
        open_model(write(metadata))


@pytest.mark.parametrize(
    ("divisors", "message"), [(DIVISORS[:4], "shape"), (-DIVISORS, "positive")]
)
def test_bad_divisors(write, divisors, message):
    with pytest.raises(ModelError, match=f"rope_freqs.weight .*{message}"):
        open_model(write(tensors={"rope_freqs.weight": divisors}))


def test_wrong_architecture(write):
    with pytest.raises(ModelError, match=r"'rwkv6' is not supported \(supported: .*llama"):
        open_model(write(architecture="rwkv6"))
    with pytest.raises(ModelError, match="is 'llama', but 'phi2' was expected"):
        open_model(write(), architecture="phi2")


def test_a_huge_name_is_refused_in_a_short_line(write):
    with pytest.raises(ModelError, match=r"^architecture 'x{79} is not supported"):
        open_model(write(architecture="x" * 10**5))


def test_the_tensors_are_the_headers_own_though_the_file_is_replaced(write, model):
    files = locate(write())
    assert files.metadata
    files.gguf[0].unlink()
    files.gguf[0].write_bytes(b"another")
    assert len(open_checkpoint(files).tensors) == len(model.state_dict())
