from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from tests.support.vocabularies import any_text
from treadle.errors import InputError
from treadle.text import as_tokenizer, load_tokenizer


@pytest.mark.parametrize("fixture", ["smol", "spm_folder"])
def test_encoding_and_decoding_equal_the_librarys(fixture, request):
    folder = request.getfixturevalue(fixture)
    ours = load_tokenizer(folder)
    parsing, literal = (tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json") for _ in "ab")
    literal.encode_special_tokens = True

    @given(
        any_text, st.sampled_from(["</s>", "<|im_end|>", "<|end|>", "<think>", "<unk>"]), any_text
    )
    def check(first, spelling, second):
        text = first + spelling + second
        expected = parsing.encode(text)
        assert ours.encode(text) == expected.ids
        assert ours.tokenize(text) == [parsing.id_to_token(i) for i in expected.ids]
        assert ours.encode(text, False, False) == literal.encode(text, add_special_tokens=False).ids
        for skip in (True, False):
            assert ours.decode(expected.ids, skip) == parsing.decode(expected.ids, skip)

    check()


def test_one_bos_never_two(spm_tokenizer):
    assert spm_tokenizer.bos_token_id == 1
    assert spm_tokenizer.encode("") == [1]
    assert 1 not in spm_tokenizer.encode("Hello", add_special_tokens=False)
    for text in ("Hello", "<s>Hello", "<s> Hello"):
        for parse_special in (True, False):
            ids = spm_tokenizer.encode(text, parse_special=parse_special)
            assert (ids[0], ids.count(1)) == (1, 1)


def test_a_control_token_that_the_model_would_find_stays_text():
    pieces = [("<unk>", 0.0), ("</s>", 0.0), *((letter, -5.0) for letter in "</s>a")]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, 0))
    backend.add_special_tokens(["<unk>", "</s>"])
    tokenizer = as_tokenizer(backend)
    assert tokenizer.tokenize("a</s>?") == ["a", "</s>", "<unk>"]
    assert tokenizer.tokenize("a</s>?", parse_special=False) == [*"a</s>", "<unk>"]


def test_lookups(smol_tokenizer):
    assert smol_tokenizer.vocab_size == 49152
    assert smol_tokenizer.eos_token_ids == (2, 0)
    assert smol_tokenizer.id_to_token(np.int64(2)) == "<|im_end|>"
    assert smol_tokenizer.token_to_id("<|im_end|>") == 2
    assert smol_tokenizer.token_to_id("no such token") is None
    assert smol_tokenizer.decode(np.array(smol_tokenizer.encode("Hi there"))) == "Hi there"


@pytest.mark.parametrize(
    ("method", "argument", "message"),
    [
        ("encode", b"bytes", "must be a string, not bytes"),
        ("tokenize", None, "must be a string, not NoneType"),
        ("encode", "ab\ud83d", r"lone surrogate U\+D83D at character 2"),
        ("token_to_id", 5, "must be a string"),
        ("decode", [1, 49152], r"49152 is outside the vocabulary \(0 to 49151\)"),
        ("decode", [-1], "-1 is outside"),
        ("decode", [1.0], "must be an integer, not float"),
        ("decode", [True], "must be an integer, not bool"),
        ("decode", 7, "must be a list of integers"),
        ("decode", "text", "must be a list of integers"),
        ("id_to_token", 2**70, "is outside"),
    ],
)
def test_bad_arguments(method, argument, message, smol_tokenizer):
    with pytest.raises(InputError, match=message):
        getattr(smol_tokenizer, method)(argument)


def test_threads_may_mix_both_ways_of_parsing(spm_folder, spm_tokenizer):
    shared, text = load_tokenizer(spm_folder), "the</s> quick" * 20
    modes = [True, False] * 200
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda mode: shared.encode(text, parse_special=mode), modes))
    assert results == [spm_tokenizer.encode(text, parse_special=mode) for mode in modes]


def test_a_long_text_gets_the_librarys_ids(smol, smol_tokenizer):
    source = tokenizers.Tokenizer.from_file(str(smol / "tokenizer.json"))
    text = "It's 2024<|im_end|> мир\n" * 2000
    assert smol_tokenizer.encode(text) == source.encode(text).ids
    source.encode_special_tokens = True
    assert smol_tokenizer.encode(text, parse_special=False) == source.encode(text).ids
