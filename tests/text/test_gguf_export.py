import json
import shutil

import numpy as np
import pytest
import tokenizers
from hypothesis import given, settings
from tokenizers import Regex, normalizers, processors
from tokenizers import pre_tokenizers as pre

from tests.support.vocabularies import (
    SHARED_VOCAB,
    any_text,
    corpus,
    peer_encoder,
    write_json,
    write_vocabulary,
)
from treadle.checkpoints.sources import locate
from treadle.errors import ModelError
from treadle.text import Detokenizer, load_tokenizer
from treadle.text.tokenizer.gguf_export import gguf_vocabulary

# As the models' own tokenizer.json files spell them.
LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN2 = LLAMA3.replace("{1,3}", "")
QWEN35 = QWEN2.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}")


def split_by(pattern):
    to_bytes = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre.Sequence([pre.Split(Regex(pattern), "isolated"), to_bytes])


def export(folder, padding=0):
    return gguf_vocabulary(
        locate(folder, weights=False), load_tokenizer(folder).vocab_size + padding
    )


def save(backend, folder):
    backend.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def smol_gguf(smol, tmp_path_factory):
    return write_vocabulary(tmp_path_factory.mktemp("smol") / "smol.gguf", export(smol, padding=8))


def test_smol_equals_its_tokenizer_json_on_any_unicode(smol, smol_gguf):
    source = tokenizers.Tokenizer.from_file(str(smol / "tokenizer.json"))
    ours = load_tokenizer(smol_gguf)

    @settings(max_examples=500)
    @given(any_text, any_text)
    def check(first, second):
        text = f"{first}<|im_end|>{second}"
        ids = source.encode(text).ids
        assert ours.encode(text) == ids
        assert ours.decode(ids) == source.decode(ids, skip_special_tokens=False)

    check()


def test_smol_keeps_its_ids_template_and_padding(smol_gguf, smol_tokenizer):
    ours = load_tokenizer(smol_gguf)
    assert (ours.vocab_size, ours.bos_token_id, ours.eos_token_ids) == (49160, 1, (2, 0))
    assert ours.chat_template == smol_tokenizer.chat_template
    assert ours.id_to_token(49159) == "[PAD49159]"
    assert ours.decode([49159]) == Detokenizer(ours).push(49159) == ""
    assert ours.encode("[PAD49159]") == smol_tokenizer.encode("[PAD49159]")


def test_llama_cpp_reads_smol(llama_cpp, smol, smol_gguf):
    source = tokenizers.Tokenizer.from_file(str(smol / "tokenizer.json"))
    with peer_encoder(smol_gguf) as encode:
        for text in [*corpus(200, seed=1), "<|im_start|>user\n\n1. Hi<|im_end|>"]:
            assert encode(text) == source.encode(text).ids


@pytest.mark.parametrize(
    ("name", "pre_tokenizer", "nfc", "whole_words"),
    [
        ("gpt-2", pre.ByteLevel(add_prefix_space=False), False, False),
        ("olmo", pre.ByteLevel(add_prefix_space=False), True, False),
        ("smollm", pre.Sequence([pre.Digits(True), pre.ByteLevel(False)]), False, False),
        ("llama-bpe", split_by(LLAMA3), False, True),
        ("dbrx", split_by(LLAMA3), False, False),
        ("qwen2", split_by(QWEN2), True, False),
        ("qwen35", split_by(QWEN35), True, False),
        ("qwen35", split_by(QWEN35), False, False),
    ],
)
def test_the_splitting_rule_is_detected(
    name, pre_tokenizer, nfc, whole_words, unsplit_bpe, tmp_path
):
    source = tokenizers.Tokenizer.from_str(unsplit_bpe)
    source.pre_tokenizer, source.model.ignore_merges = pre_tokenizer, whole_words
    if nfc:
        source.normalizer = normalizers.NFC()
    source.add_special_tokens(["<|go|>"])
    source.post_processor = processors.TemplateProcessing(
        single="<|go|> $A", special_tokens=[("<|go|>", source.token_to_id("<|go|>"))]
    )
    keys = export(save(source, tmp_path))
    assert (keys["tokenizer.ggml.model"], keys["tokenizer.ggml.pre"]) == ("gpt2", name)
    ours = load_tokenizer(write_vocabulary(tmp_path / "v.gguf", keys))
    for text in [*corpus(100, seed=1), "cafe\u0301"]:
        assert ours.encode(text) == source.encode(text).ids


@pytest.mark.skipif(not SHARED_VOCAB.is_dir(), reason="needs llama.cpp's vocabularies")
def test_falcons_own_rule_is_detected_though_it_cuts_more_than_ggufs(tmp_path):
    source = load_tokenizer(SHARED_VOCAB / "ggml-vocab-falcon.gguf").codec.backend
    triples = pre.Split(Regex("[0-9][0-9][0-9]"), "isolated")
    steps = [pre.Punctuation("contiguous"), pre.ByteLevel(False), pre.Digits(False), triples]
    source.pre_tokenizer = pre.Sequence(steps)
    assert export(save(source, tmp_path))["tokenizer.ggml.pre"] == "falcon"


@pytest.mark.parametrize(
    ("part", "value", "message"),
    [
        ("pre_tokenizer", split_by(LLAMA3.replace("{1,3}", "{1,2}")), "no known `pre`"),
        ("pre_tokenizer", pre.ByteLevel(add_prefix_space=True), "no known `pre`"),
        ("pre_tokenizer", pre.Whitespace(), "not byte-level, and has a Whitespace"),
        ("pre_tokenizer", pre.Metaspace(), "256 byte tokens"),
        ("normalizer", normalizers.Lowercase(), "normalises text with Lowercase"),
        ("model", tokenizers.models.WordLevel({"a": 0}, "a"), "WordLevel, not BPE"),
    ],
)
def test_unknown_rules_are_refused(part, value, message, unsplit_bpe, tmp_path):
    source = tokenizers.Tokenizer.from_str(unsplit_bpe)
    setattr(source, part, value)
    with pytest.raises(ModelError, match=message):
        export(save(source, tmp_path))


def test_an_embedding_smaller_than_the_vocabulary_is_refused(spm_folder):
    with pytest.raises(ModelError, match="702 tokens, but the model's embedding only 701"):
        export(spm_folder, padding=-1)


def test_sentencepiece_from_tokenizer_json_keeps_every_rule(spm_folder, tmp_path):
    source = tokenizers.Tokenizer.from_file(str(spm_folder / "tokenizer.json"))
    keys = export(spm_folder, padding=2)
    assert keys["tokenizer.ggml.model"] == "llama"
    assert keys["tokenizer.ggml.scores"].dtype == np.float32
    assert keys["tokenizer.ggml.token_type"].dtype == np.int32
    assert keys["tokenizer.ggml.token_type"][[0, 1, 3, 300, 700, 701, 703]].tolist() == [
        *(2, 3, 6, 1, 3, 4, 5)
    ]
    ours = load_tokenizer(write_vocabulary(tmp_path / "v.gguf", keys))

    @given(any_text, any_text)
    def check(first, second):
        text = f"{first}</s>{second}<|end|> {first}<think>{second}"
        assert ours.encode(text) == source.encode(text).ids

    check()


def test_llama_cpp_reads_sentencepiece(llama_cpp, spm_file, spm_folder, tmp_path):
    from sentencepiece import SentencePieceProcessor

    source = SentencePieceProcessor(str(spm_file))
    for number, folder in enumerate([spm_file.parent, spm_folder]):
        with peer_encoder(write_vocabulary(tmp_path / f"{number}.gguf", export(folder))) as encode:
            for text in corpus(300, seed=1):
                assert encode(text) == source.encode(text, add_bos=True)


def test_end_ids_and_named_templates_survive(spm_folder, tmp_path):
    shutil.copytree(spm_folder, tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "tokenizer_config.json").read_text())
    templates = [{"name": name, "template": f"{{{{ '{name}' }}}}"} for name in ("default", "rag")]
    write_json(tmp_path / "tokenizer_config.json", config | {"chat_template": templates})
    write_json(tmp_path / "generation_config.json", {"eos_token_id": [2, 701]})
    keys = export(tmp_path)
    assert keys["tokenizer.chat_templates"] == ["rag"]
    ours = load_tokenizer(write_vocabulary(tmp_path / "v.gguf", keys))
    assert ours.eos_token_ids == (2, 701, 700)
    assert ours.chat_templates == {"default": "{{ 'default' }}", "rag": "{{ 'rag' }}"}
