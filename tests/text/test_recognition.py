"""GGUF files that leave a rule of their tokenizer unsaid."""

import json

import numpy as np
import pytest
import tokenizers

from tests.support.vocabularies import SHARED_VOCAB, corpus
from treadle.checkpoints.sources import locate
from treadle.errors import ModelError
from treadle.text import load_tokenizer
from treadle.text.tokenizer.gguf import tokenizer_from_gguf
from treadle.text.tokenizer.gguf_export import gguf_vocabulary
from treadle.text.tokenizer.pre_tokenizers import PRE_TOKENIZERS

PRE = "tokenizer.ggml.pre"
TEXTS = ["It's 2024, don't", *corpus(50, seed=3)]


def unsaid(keys, pre=None):
    """As an older converter wrote them."""
    left_out = (PRE, "tokenizer.treadle.", "tokenizer.ggml.normalizer.")
    kept = {key: value for key, value in keys.items() if not key.startswith(left_out)}
    return kept | ({PRE: pre} if pre else {})


def bare_keys(tokenizer_json):
    source = json.loads(tokenizer_json)
    added = {token["content"]: token["id"] for token in source["added_tokens"]}
    ids = source["model"]["vocab"] | added
    tokens = sorted(ids, key=ids.get)
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": np.array([4 if token in added else 1 for token in tokens]),
        "tokenizer.ggml.merges": [" ".join(merge) for merge in source["model"]["merges"]],
    }


def check_recognised(source, pre=None):
    keys = bare_keys(source.to_str())
    keys["tokenizer.ggml.tokens"][1] += "renamed" * (source.id_to_token(1).startswith("<|"))
    ours = tokenizer_from_gguf(unsaid(keys, pre))
    for text in TEXTS:
        assert ours.encode(text) == source.encode(text).ids


@pytest.mark.parametrize("pre", [None, "default"])
def test_smol_is_recognised(smol, pre):
    check_recognised(tokenizers.Tokenizer.from_file(str(smol / "tokenizer.json")), pre)


@pytest.mark.large_download
@pytest.mark.parametrize("repository", ["EleutherAI/pythia-70m", "openai-community/gpt2"])
def test_gpt_neox_and_gpt2_are_recognised(repository):
    folder = locate(repository, weights=False).folder
    check_recognised(tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")))


@pytest.mark.skipif(not SHARED_VOCAB.is_dir(), reason="needs llama.cpp's vocabularies")
@pytest.mark.parametrize("name", ["gpt-2", "deepseek-coder"])
def test_llama_cpps_vocabularies_are_recognised(name):
    keys = locate(SHARED_VOCAB / f"ggml-vocab-{name}.gguf", weights=False).metadata
    ours, told = tokenizer_from_gguf(unsaid(keys)), tokenizer_from_gguf(keys)
    assert list(map(ours.encode, TEXTS)) == list(map(told.encode, TEXTS))


@pytest.mark.parametrize("pre", [None, "", "default"])
def test_an_unknown_vocabulary_is_refused(unsplit_bpe, pre):
    keys = bare_keys(unsplit_bpe) | ({} if pre is None else {PRE: pre})
    with pytest.raises(ModelError, match=r"does not say how its tokenizer splits.*tokenizer="):
        tokenizer_from_gguf(keys)


@pytest.mark.parametrize("pre", [None, "default"])
def test_our_own_files_keep_the_default_rule(unsplit_bpe, pre):
    ours = tokenizer_from_gguf(unsaid(bare_keys(unsplit_bpe), pre) | {"treadle.family": "llama"})
    words = ["it", "'", "s", " ", "202", "4"]
    assert ours.encode("".join(words)) == [i for word in words for i in ours.encode(word)]


@pytest.fixture(scope="module")
def phi3_keys(spm_folder):
    keys = unsaid(gguf_vocabulary(locate(spm_folder, weights=False), 704))
    del keys["tokenizer.ggml.metaspace.prepend_scheme"]
    keys["tokenizer.ggml.tokens"][701:] = ["<|endoftext|>", "<|user|>", "<|placeholder1|>"]
    keys["tokenizer.ggml.token_type"][701:] = 3
    return keys


def strips(keys):
    tokenizer = tokenizer_from_gguf(keys)
    assert tokenizer.encode("<s>\nit") != tokenizer.encode("<s>it")
    return tokenizer.encode("<|user|>\nit<|end|>\n") == tokenizer.encode("<|user|>it<|end|>")


@pytest.mark.parametrize("name", ["Phi 3.5 Mini Instruct", "Phi_3", "My fine-tune", "Phi3"])
@pytest.mark.parametrize("architecture", ["phi3", "llama"])
def test_phi3_strips_whatever_it_is_called(phi3_keys, name, architecture):
    assert strips(phi3_keys | {"general.name": name, "general.architecture": architecture})


def test_phi3_strips_with_its_placeholders_renamed(phi3_keys):
    keys = phi3_keys | {"tokenizer.ggml.tokens": [*phi3_keys["tokenizer.ggml.tokens"][:-1], "<x>"]}
    assert strips(keys | {"general.architecture": "phi3"})
    assert not strips(keys | {"general.architecture": "llama"})


def test_another_vocabulary_does_not_strip_for_being_called_phi3(smol, smol_tokenizer):
    keys = bare_keys(load_tokenizer(smol).codec.backend.to_str())
    ours = tokenizer_from_gguf(keys | {"general.name": "Dolphi3", "general.architecture": "phi3"})
    assert ours.encode("<|im_end|>\n") == smol_tokenizer.encode("<|im_end|>\n")


def flagged(names, **flags):
    return [tokenizers.AddedToken(f"<|{name}|>", normalized=False, **flags) for name in names]


@pytest.mark.parametrize(
    ("pre", "added"),
    [
        ("dbrx", flagged(["dummy_0", "im_sep", "im_end"], lstrip=True, rstrip=True)),
        ("dbrx", flagged(["extra_id_0", "im_start", "im_end"])),
        ("gpt-4o", flagged(["endofprompt"]) + flagged(["end", "/tool", "tag"], rstrip=True)),
        ("gpt-4o", flagged(["endofprompt", "end", "channel"])),
    ],
    ids=["Phi-4", "OLMo 2", "Phi-4-mini", "gpt-oss"],
)
def test_phi4_strips_as_its_folder_does_and_its_kin_do_not(unsplit_bpe, pre, added):
    source = tokenizers.Tokenizer.from_str(unsplit_bpe)
    source.pre_tokenizer = PRE_TOKENIZERS[pre].pre_tokenizer()
    source.add_tokens(added)
    ours = tokenizer_from_gguf(unsaid(bare_keys(source.to_str()), pre))
    text = "".join(f"it \n{token.content}\n it" for token in added)
    assert ours.encode(text) == source.encode(text).ids
