import json
import os
import sys

import gguf
import pytest
import torch

from tests.checkpoints.helpers import assert_same_weights, edit_json, open_model
from treadle.checkpoints.torch_file import read_tensors
from treadle.config import Rope
from treadle.errors import ModelError

PARAMS = {"dim": 64, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "norm_eps": 1e-5}


@pytest.fixture
def bare(folder):
    (folder / "model.safetensors").unlink()
    return folder


@pytest.fixture
def meta_folder(tmp_path, model):
    """The gguf package knows both spellings, and so links Meta's names to Hugging Face's."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    by_gguf = {names.get_name(k.removesuffix(".weight")): w for k, w in model.state_dict().items()}
    parts = ["attention_norm", "ffn_norm", *(f"attention.w{x}" for x in "qkvo")]
    parts += [f"feed_forward.w{x}" for x in "123"]
    modules = ["tok_embeddings", "norm", "output"]
    modules += [f"layers.{n}.{part}" for n in range(2) for part in parts]
    state = {f"{module}.weight": by_gguf[names.get_name(module)] for module in modules}
    torch.save(state | {"rope.freqs": torch.ones(8)}, tmp_path / "consolidated.00.pth")
    (tmp_path / "params.json").write_text(json.dumps(PARAMS | {"vocab_size": -1}))
    return tmp_path


@pytest.mark.parametrize("name", ["pytorch_model.bin", "model.pth"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("is_zip", [True, False])
def test_one_file(bare, model, name, dtype, is_zip):
    state = {key: weight.to(dtype) for key, weight in model.state_dict().items()}
    state["lm_head.weight"] = state["lm_head.weight"].T.contiguous().T
    torch.save(state, bare / name, _use_new_zipfile_serialization=is_zip)
    tensors = open_model(bare).tensors
    for tensor in tensors.values():
        assert not tensor.read().flags.writeable
        tensor.release()
    assert_same_weights(tensors, state)


def test_shards(bare, model):
    state = model.state_dict()
    shards = {key: f"pytorch_model-0000{n % 2 + 1}-of-00002.bin" for n, key in enumerate(state)}
    for shard in set(shards.values()):
        torch.save({key: state[key] for key in state if shards[key] == shard}, bare / shard)
    (bare / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shards}))
    (bare / "training_args.bin").write_bytes(b"not weights")
    assert_same_weights(open_model(bare).tensors, state)


def test_metas_layout(meta_folder, model):
    checkpoint = open_model(meta_folder)
    assert_same_weights(checkpoint.tensors, model.state_dict())
    config = checkpoint.config
    assert (config.vocab_size, config.intermediate_size, config.context) == (288, 96, 4096)
    assert config.rope == Rope(10_000, 16, interleaved=True)


def test_metas_scaled_rope_is_llama_3_1s(meta_folder):
    edit_json(meta_folder / "params.json", rope_theta=5e5)
    scaling = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
    expected = open_model(meta_folder, rope_scaling=scaling).config
    assert expected.trained_context == 8192
    edit_json(meta_folder / "params.json", use_scaled_rope=True)
    config = open_model(meta_folder).config
    assert (config.rope, config.context) == (expected.rope, 131072)


def test_metas_model_parallel_files_are_refused(meta_folder):
    (meta_folder / "consolidated.01.pth").touch()
    with pytest.raises(ModelError, match="cut across 2 files"):
        open_model(meta_folder)


def test_a_pickle_cannot_run_code(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save({"t": MakesFolder()}, tmp_path / "m.pth")
    with pytest.raises(ModelError, match="objects other than tensors"):
        read_tensors(tmp_path / "m.pth")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ([torch.ones(2)], "holds a list"),
        ({"epoch": 3}, "'epoch' of .* is not a plain tensor"),
        ({"t": torch.ones(1).expand(2**20, 2**20)}, "but has 4"),
    ],
    ids=["list", "number", "expanded"],
)
def test_other_contents_are_refused(tmp_path, state, message):
    torch.save(state, tmp_path / "m.pth")
    with pytest.raises(ModelError, match=message):
        read_tensors(tmp_path / "m.pth")


def test_cut_off_file(tmp_path):
    torch.save({"t": torch.ones(8192)}, tmp_path / "m.pth")
    os.truncate(tmp_path / "m.pth", 20_000)
    with pytest.raises(ModelError, match="cut off or corrupt"):
        read_tensors(tmp_path / "m.pth")


def test_without_torch(meta_folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ModelError, match="pip install torch"):
        open_model(meta_folder)
