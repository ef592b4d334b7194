import base64
import json
import random

import pytest
import tiktoken
from hypothesis import given
from sentencepiece import SentencePieceProcessor
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from tests.support.vocabularies import any_text, corpus, ordinary_text, write_json
from treadle.errors import ModelError
from treadle.text import load_tokenizer

LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@pytest.mark.parametrize(
    ("settings", "texts"),
    [
        ({}, any_text),
        ({"add_dummy_prefix": False}, any_text),
        ({"model_type": "unigram"}, ordinary_text),
        ({"normalization_rule_name": "nmt_nfkc", "remove_extra_whitespaces": True}, ordinary_text),
        ({"byte_fallback": False, "bos_id": -1}, any_text),
    ],
)
def test_sentencepiece_equals_its_own_library(settings, texts, train_sentencepiece):
    path = train_sentencepiece(**settings)
    reference, ours = SentencePieceProcessor(str(path)), load_tokenizer(path)
    assert ours.vocab_size == reference.vocab_size()
    assert ours.eos_token_ids == (reference.eos_id(),)

    @given(texts)
    def check(text):
        ids = reference.encode(text, add_bos=reference.bos_id() >= 0)
        assert ours.encode(text, parse_special=False) == ids
        if reference.unk_id() not in ids:
            assert ours.decode(ids, skip_special_tokens=True) == reference.decode(ids)

    check()


@pytest.mark.parametrize("legacy", [True, False])
def test_a_llama_folder_without_tokenizer_json_equals_transformers(legacy, spm_file, tmp_path):
    from transformers import AutoTokenizer

    (tmp_path / "tokenizer.model").write_bytes(spm_file.read_bytes())
    added = {"700": {"content": "<|im_end|>", "special": True, "normalized": False}}
    config = {"tokenizer_class": "LlamaTokenizer", "legacy": legacy, "add_bos_token": True}
    write_json(tmp_path / "tokenizer_config.json", config | {"added_tokens_decoder": added})
    reference, ours = AutoTokenizer.from_pretrained(tmp_path), load_tokenizer(tmp_path)
    assert ours.eos_token_ids == (2, 700)
    for text in corpus(100, seed=3):
        text = f"{text}<|im_end|>{text}"
        assert ours.encode(text) == reference.encode(text)


def test_metas_ranks_equal_tiktoken(unsplit_bpe, tmp_path):
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    vocab = json.loads(unsplit_bpe)["model"]["vocab"]
    ranks = {bytes(map(byte_of.get, token)): rank for token, rank in vocab.items()}
    path = tmp_path / "tokenizer.model"
    path.write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(t), r) for t, r in ranks.items()))
    reference = tiktoken.Encoding(
        "ranks", pat_str=LLAMA3_PATTERN, mergeable_ranks=ranks, special_tokens={}
    )
    ours = load_tokenizer(path)
    assert (ours.vocab_size, ours.eos_token_ids) == (2756, (2501, 2509, 2508))
    assert ours.encode("<|start_header_id|><|end_header_id|>") == [2500, 2506, 2507]

    @given(any_text)
    def check(text):
        assert ours.encode(text) == [2500, *reference.encode(text)]
        assert ours.decode(ours.encode(text), skip_special_tokens=True) == text

    check()


def test_cut_off_and_foreign_files_are_refused(spm_file, tmp_path):
    whole, path = spm_file.read_bytes(), tmp_path / "tokenizer.model"
    cuts = [whole[:length] for length in (0, 1, 16, 5000, len(whole) - 1)]
    for data in [*cuts, b"version https://git-lfs\n", b"IQ== 0\nIg== 5\n", b"\xff" * 99]:
        path.write_bytes(data)
        with pytest.raises(ModelError, match=r"cannot read .*tokenizer\.model"):
            load_tokenizer(path)


def test_a_damaged_file_works_or_is_refused(spm_file, tmp_path):
    rng, path, refused = random.Random(0), tmp_path / "tokenizer.model", 0
    for _ in range(100):
        data = bytearray(spm_file.read_bytes())
        data[rng.randrange(len(data))] = rng.randrange(256)
        path.write_bytes(data)
        try:
            assert load_tokenizer(path).encode("the world")
        except ModelError:
            refused += 1
    assert 0 < refused < 100


def with_character_map(spm_file, path, units, texts=b"\xc3\xa9\0", size=1024):
    """`units` are the trie's that are not empty, by place."""
    trie = b"".join(units.get(place, 1 << 31).to_bytes(4, "little") for place in range(256))
    model = ModelProto.FromString(spm_file.read_bytes())
    model.normalizer_spec.precompiled_charsmap = size.to_bytes(4, "little") + trie + texts
    path.write_bytes(model.SerializeToString())
    return path


def x_becomes(start, base=1):
    """A trie whose one key is "x", with a value that says where its text starts."""
    place = ord("x")
    return {0: 0, place: (place ^ base) << 10 | 1 << 8 | place, 1: 1 << 31 | start}


def test_a_character_map_is_applied(spm_file, tmp_path):
    ours = load_tokenizer(with_character_map(spm_file, tmp_path / "a.model", x_becomes(0)))
    assert ours.decode(ours.encode("axb"), skip_special_tokens=True) == "aéb"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"size": 0}, "claims a trie of 0"),
        ({"size": 2**32 - 1024}, "claims a trie of 4,294,966,272"),
        ({"size": 400}, "claims a trie of 400"),
        ({"units": {0: 1 << 31}}, "outside its trie"),
        ({"units": x_becomes(0, base=256)}, "outside its trie"),
        ({"units": x_becomes(4)}, "outside its texts"),
        ({"units": x_becomes(1)}, "into a character"),
        ({"texts": b"\xff\0"}, "is corrupt"),
    ],
)
def test_a_damaged_character_map_is_refused_at_once(damage, message, spm_file, tmp_path, capfd):
    path = with_character_map(spm_file, tmp_path / "a.model", **{"units": x_becomes(0)} | damage)
    with pytest.raises(ModelError, match=f"character map.*{message}"):
        load_tokenizer(path)
    assert capfd.readouterr().err == ""  # where a panic would be printed


@pytest.mark.parametrize("algorithm", ["UNIGRAM", "BPE"])
@pytest.mark.parametrize(
    ("piece", "message"),
    [("x" * 5000, "a token has 5,000 characters"), ("<s>", "'<s>' twice")],
    ids=["long", "repeated"],
)
def test_both_algorithms_refuse_bad_pieces(algorithm, piece, message, spm_file, tmp_path):
    model = ModelProto.FromString(spm_file.read_bytes())
    model.trainer_spec.model_type = algorithm
    model.pieces.add(piece=piece)
    (tmp_path / "tokenizer.model").write_bytes(model.SerializeToString())
    with pytest.raises(ModelError, match=message):
        load_tokenizer(tmp_path)


def test_other_sentencepiece_algorithms_are_refused(train_sentencepiece):
    with pytest.raises(ModelError, match="only BPE and unigram"):
        load_tokenizer(train_sentencepiece(model_type="char"))
