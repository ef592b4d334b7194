"""Published checkpoints against Transformers. The large ones need `pytest -m large_download`."""

from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import treadle
from tests.support.awq import COLUMN_OF_NIBBLE
from tests.support.peer import mean_kl, peer_logits
from tests.support.references import prose, reference_greedy, reference_logits, relative_error

TEXT = (
    "A treadle is a lever that is worked by the foot. In 1851, Isaac Singer's sewing machine used "
    "one to turn a wheel, which left both hands free to guide the cloth. Lathes and looms"
)
PATTERNS = ["*.json", "*.jinja", "*.safetensors", "merges.txt"]


def download(repo):
    return Path(snapshot_download(repo, allow_patterns=PATTERNS, ignore_patterns=["*/*"]))


def download_or_skip(repo):
    try:
        folder = download(repo)
    except Exception as error:  # gated, absent or offline: each has errors of its own
        pytest.skip(f"{repo} cannot be downloaded: {type(error).__name__}")
    if not any(folder.glob("*.safetensors")):
        pytest.skip(f"{repo}'s weights cannot be downloaded")
    return folder


def check_against_transformers(folder):
    """The tokens, the logits and a greedy reply. Returns the first two."""
    ids = AutoTokenizer.from_pretrained(folder)(TEXT).input_ids
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = reference_logits(reference, ids)
    reply = reference_greedy(reference, ids, 8, repetition_penalty=1.0)
    del reference
    with treadle.load(folder, kv_type="f32", context=256) as model:
        assert model.tokenizer.encode(TEXT) == ids
        assert relative_error(model.logits(ids), expected) < 1e-4
        options = {"temperature": 0, "repetition_penalty": 1.0, "ignore_eos": True}
        assert model.generate(ids, max_new_tokens=8, **options).token_ids == reply
    return ids, expected


def test_distilgpt2():
    check_against_transformers(download("distilbert/distilgpt2"))


def test_gpt2_from_safetensors_and_from_gguf(llama_cpp, tmp_path):
    folder = download("openai-community/gpt2")
    ids, expected = check_against_transformers(folder)
    path = treadle.convert(folder, tmp_path / "gpt2.gguf", "f32")
    with treadle.load(path, kv_type="f32") as model:
        assert model.tokenizer.encode(TEXT) == ids
        assert relative_error(model.logits(ids), expected) < 1e-4
    assert mean_kl(expected, peer_logits(path, ids, "f32")) < 1e-4
    path.unlink()


@pytest.mark.parametrize(
    "repo",
    [
        pytest.param("EleutherAI/pythia-70m", marks=pytest.mark.extended),  # its keys round badly
        pytest.param("HuggingFaceTB/SmolLM2-360M-Instruct", marks=pytest.mark.large_download),
        pytest.param("HuggingFaceTB/SmolLM2-1.7B-Instruct", marks=pytest.mark.large_download),
    ],
)
def test_each_cache_type_stays_close_to_transformers(repo):
    folder = download(repo)
    [ids] = prose(AutoTokenizer.from_pretrained(folder))
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = reference_logits(reference, ids)
    del reference
    for kv_type, bound in {"f32": 1e-6, "f16": 1e-5, "q8_0": 5e-3}.items():
        with treadle.load(folder, kv_type=kv_type, context=len(ids)) as model:
            assert model.tokenizer.encode(model.tokenizer.decode(ids)) == ids
            divergence = mean_kl(expected, model.logits(ids))
        print(f"{repo} {kv_type}: KL {divergence:.2g}")
        assert divergence < bound


@pytest.mark.large_download
@pytest.mark.parametrize(
    "repo",
    [
        "Qwen/Qwen2.5-0.5B-Instruct",
        "Qwen/Qwen3.5-0.8B",
        "meta-llama/Llama-3.2-1B-Instruct",
        "allenai/OLMo-2-0425-1B-Instruct",
        "HuggingFaceTB/SmolLM3-3B",
    ],
)
def test_a_larger_checkpoint(repo):
    check_against_transformers(download_or_skip(repo))


@pytest.mark.large_download
def test_qwen2_5_awq():
    check_awq(download_or_skip("Qwen/Qwen2.5-0.5B-Instruct-AWQ"))


def check_awq(folder):
    """Transformers needs a GPU for AWQ, so it is given the weights that the file stands for."""
    config = AutoConfig.from_pretrained(folder)
    del config.quantization_config
    reference = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    stored = {k: w for path in folder.glob("*.safetensors") for k, w in load_file(path).items()}
    for name, parameter in reference.named_parameters():
        module = name.removesuffix("weight")
        if f"{module}qweight" in stored:
            levels, zeros = (unpack(stored[module + part]) for part in ("qweight", "qzeros"))
            groups = levels.reshape(len(zeros), -1, levels.shape[1]) - zeros[:, None]
            stored[name] = (groups * stored[f"{module}scales"].float()[:, None]).flatten(0, 1).T
        parameter.data = stored.pop(name).float()
    with treadle.load(folder, kv_type="f32", context=256) as model:
        ids = model.tokenizer.encode(TEXT)
        assert mean_kl(reference_logits(reference, ids), model.logits(ids)) < 0.01  # int8 inputs


def unpack(words):
    return torch.stack(
        [words >> 4 * int(i) & 15 for i in np.argsort(COLUMN_OF_NIBBLE)], -1
    ).flatten(1)
