import json

import numpy as np
import pytest

from tests.support.vocabularies import SHARED_VOCAB, corpus, peer_encoder, write_vocabulary
from treadle.checkpoints.sources import locate
from treadle.errors import ModelError
from treadle.text import load_tokenizer
from treadle.text.tokenizer.gguf import tokenizer_from_gguf
from treadle.text.tokenizer.gguf_export import gguf_vocabulary

needs_shared = pytest.mark.skipif(not SHARED_VOCAB.is_dir(), reason="needs llama.cpp's test sets")


def prefixed(keys):
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items() if value is not None}


@pytest.fixture(scope="module")
def bpe_keys(unsplit_bpe):
    model = json.loads(unsplit_bpe)["model"]
    tokens = [*sorted(model["vocab"], key=model["vocab"].get), "<|go|>", "<think>", "<|im_end|>"]
    return {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": tokens,
        "merges": [" ".join(merge) for merge in model["merges"]],
        "token_type": np.array([1] * 2500 + [3, 4, 1], np.int32),
        "bos_token_id": 2500,
        "eos_token_id": 2500,
    }


@needs_shared
@pytest.mark.parametrize("name", ["gpt-2", "falcon", "deepseek-coder", "llama-spm"])
def test_llama_cpps_test_sets(name):
    path = SHARED_VOCAB / f"ggml-vocab-{name}.gguf"
    texts = (
        path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    )
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    tokenizer = load_tokenizer(path)
    assert len(texts) > 40
    for text, line in zip(texts, lines, strict=True):
        ids = [int(i) for i in line.split()]
        assert tokenizer.encode(text, add_special_tokens=False, parse_special=False) == ids
        assert tokenizer.decode(ids) == text


@needs_shared
def test_llamas_tied_scores_merge_as_in_llama_cpp(llama_cpp):
    path = SHARED_VOCAB / "ggml-vocab-llama-spm.gguf"
    ours = load_tokenizer(path)
    runs = [f"a{character * length}b" for character in " .=" for length in range(70)]
    with peer_encoder(path) as encode:
        for text in [*runs, *corpus(200), "a</s>b</s> c", ""]:
            assert ours.encode(text) == encode(text)


def test_added_tokens_are_matched_as_in_llama_cpp(llama_cpp, bpe_keys, tmp_path):
    path = write_vocabulary(tmp_path / "v.gguf", prefixed(bpe_keys))
    ours = load_tokenizer(path)
    with peer_encoder(path) as encode:
        for parse_special in (True, False):
            text = "a <|go|> b<think>c<|im_end|>"
            assert ours.encode(text, True, parse_special) == encode(text, True, parse_special)


def test_phi3_swallows_whitespace_after_its_turn_tokens(llama_cpp, spm_folder, tmp_path):
    keys = gguf_vocabulary(locate(spm_folder, weights=False), 702) | {"general.name": "Phi3"}
    del keys["tokenizer.treadle.rstrip_token_ids"], keys["tokenizer.ggml.metaspace.prepend_scheme"]
    keys["tokenizer.ggml.tokens"][701] = "<|endoftext|>"  # llama.cpp expects it of this name
    path = write_vocabulary(tmp_path / "v.gguf", keys)
    ours = load_tokenizer(path)
    assert ours.encode("it<|end|>\n the") == ours.encode("it<|end|>the")
    with peer_encoder(path) as encode:
        for text in ("it<|end|>\n the", "it<s>\n the", "it</s>  the"):
            assert ours.encode(text) == encode(text)


def test_end_ids_come_from_keys_and_from_names(bpe_keys):
    keys = bpe_keys | {"eot_token_id": 7, "eom_token_id": 8, "add_eos_token": True}
    tokenizer = tokenizer_from_gguf(prefixed(keys))
    assert tokenizer.eos_token_ids == (2500, 7, 8, 2502)
    assert tokenizer.encode("") == tokenizer.encode("<|go|>") == [2500]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": None}, "holds no tokenizer"),
        ({"model": "rwkv"}, "of the kind 'rwkv'"),
        ({"pre": "novel"}, "splitting rule 'novel'"),
        ({"pre": 3}, "pre must be of type str"),
        ({"tokens": None}, "tokens is missing"),
        ({"tokens": np.arange(3)}, "not a list of strings"),
        ({"tokens": ["a"] * 2503, "merges": []}, "'a' twice, as ids 0 and 2502"),
        ({"merges": None}, "merges is missing"),
        ({"merges": ["a"]}, "merges do not fit"),
        ({"merges": ["a nowhere"]}, "merges do not fit"),
        ({"merges": ["~ ~"]}, "merges do not fit"),
        ({"token_type": np.ones(5, np.int32)}, "each of the 2503 tokens, but has 5"),
        ({"model": "llama", "scores": ["x"] * 2503}, "scores must have a number"),
        ({"eos_token_id": 2503}, "is 2503, but there are 2503 tokens"),
    ],
)
def test_corrupt_metadata_is_refused(change, message, bpe_keys):
    with pytest.raises(ModelError, match=message):
        tokenizer_from_gguf(prefixed(bpe_keys | change))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model": "x" * 10**6}, "of the kind 'xxx"),
        ({"model": "gpt2", "pre": "x" * 10**6}, "splitting rule 'xxx"),
        ({"metaspace.prepend_scheme": "x" * 10**6}, "no variant 'xxx"),
        ({"tokens": ["x" * 2000] * 2}, "'xxx.* twice"),
        ({"tokens": ["a", "x" * 10**6]}, "a token has 1,000,000 characters"),
    ],
)
def test_a_huge_string_is_refused_in_a_short_line(keys, message):
    with pytest.raises(ModelError, match=message) as caught:
        tokenizer_from_gguf(prefixed({"model": "llama", "tokens": ["a"]} | keys))
    assert len(str(caught.value)) < 300


def test_a_files_control_characters_stay_out_of_messages():
    for tokens in (["a"], ["a", "b" * 99]):  # refused by our own check, and by the library
        keys = {"model": "gpt2", "pre": "gpt-2", "tokens": tokens, "merges": ["a \x1b[2J"]}
        with pytest.raises(ModelError, match=r"merges do not fit.*\\x1b\[2J"):
            tokenizer_from_gguf(prefixed(keys))


@pytest.mark.parametrize(("tokens", "merge"), [(["aa"], "aa aa"), (["🙂", "abcdefg"], "🙂 🙂")])
def test_a_merge_longer_than_any_token_is_refused_before_the_library_panics(tokens, merge, capfd):
    with pytest.raises(ModelError, match="merges do not fit"):
        tokenizer_from_gguf(
            prefixed({"model": "gpt2", "pre": "gpt-2", "tokens": tokens, "merges": [merge]})
        )
    assert capfd.readouterr().err == ""


def test_pieces_with_gigabytes_of_merges_are_refused():
    tokens = ["a" * length for length in range(1, 1000)]
    with pytest.raises(ModelError, match="too many long tokens"):
        tokenizer_from_gguf(prefixed({"model": "llama", "tokens": tokens}))
