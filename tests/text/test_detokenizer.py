import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from sentencepiece import SentencePieceProcessor

from tests.support.vocabularies import any_text, ordinary_text
from treadle.errors import InputError
from treadle.text import Detokenizer, as_tokenizer


def pieces(tokenizer, ids, prompt_ids=(), stop=(), skip_special_tokens=False):
    stream = Detokenizer(tokenizer, prompt_ids, stop, skip_special_tokens)
    return [*map(stream.push, ids), stream.finish()]


class Bytes:
    """One token a byte, and a record of the longest list that was decoded."""

    vocab_size, longest = 256, 0

    def encode(self, text):
        return text.encode()

    def decode(self, ids):
        self.longest = max(self.longest, len(ids))
        return bytes(ids).decode(errors="replace")


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece", "foreign", "bytes"])
def tokenizer(request, smol_tokenizer, spm_tokenizer, spm_file):
    return {
        "byte-level": smol_tokenizer,
        "sentencepiece": spm_tokenizer,
        "foreign": as_tokenizer(SentencePieceProcessor(str(spm_file))),
        "bytes": as_tokenizer(Bytes()),
    }[request.param]


@given(data=st.data(), skip=st.booleans())
def test_pieces_add_up_to_the_whole_for_any_ids(tokenizer, data, skip):
    any_ids = st.lists(st.integers(0, tokenizer.vocab_size - 1) | st.integers(0, 255), max_size=5)
    runs = data.draw(st.lists(any_ids | any_text.map(tokenizer.encode), max_size=5))
    ids = [i for run in runs for i in run]
    assert "".join(pieces(tokenizer, ids, skip_special_tokens=skip)) == tokenizer.decode(ids, skip)


@given(prompt=ordinary_text.filter(str.strip), reply=ordinary_text)
def test_a_reply_continues_its_prompts_text(tokenizer, prompt, reply):
    prompt_ids, ids = tokenizer.encode(prompt), tokenizer.encode(reply, add_special_tokens=False)
    streamed = pieces(tokenizer, ids, prompt_ids)
    assert tokenizer.decode(prompt_ids) + "".join(streamed) == tokenizer.decode(prompt_ids + ids)
    assert streamed[-1] == ""


@given(st.lists(st.integers(0, 49151) | st.integers(17, 250), max_size=30))
def test_broken_bytes_decode_as_in_the_library(smol_tokenizer, ids):
    expected = smol_tokenizer.codec.backend.decode(ids, skip_special_tokens=False)
    assert "".join(pieces(smol_tokenizer, ids)) == expected


def test_other_decoders_of_the_library():
    vocab = {"[UNK]": 0, "play": 1, "##ing": 2, "on": 3}
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocab, unk_token="[UNK]"))
    backend.decoder = tokenizers.decoders.WordPiece()
    assert pieces(as_tokenizer(backend), [1, 2, 3], [3]) == [" play", "ing", " on", ""]


@given(
    text=st.text("ab é🙂", max_size=30),
    stop=st.lists(st.text("ab é🙂", min_size=1, max_size=4), max_size=3),
)
def test_stop_strings_hold_back_no_more_and_no_less_than_they_must(tokenizer, text, stop):
    ids = tokenizer.encode(text, add_special_tokens=False)
    stream, sent = Detokenizer(tokenizer, stop=stop), ""
    for count, token_id in enumerate(ids, start=1):
        sent += stream.push(token_id)
        known = tokenizer.decode(ids[:count]).rstrip("\ufffd")
        if found := [known.index(s) for s in stop if s in known]:
            assert (sent, stream.stopped) == (known[: min(found)], True)
            assert stream.push(token_id) == stream.finish() == ""
            return
        doubtful = [i for i in range(len(known)) if any(s.startswith(known[i:]) for s in stop)]
        assert sent == known[: min(doubtful, default=None)]
    assert (sent + stream.finish(), stream.stopped) == (tokenizer.decode(ids), False)


def test_the_leading_space_depends_on_what_came_before(spm_tokenizer):
    ids = spm_tokenizer.encode("the World", add_special_tokens=False)
    for prompt, expected in [
        ("Hello", " the World"),
        ("Hello</s>", "the World"),
        ("", "the World"),
    ]:
        assert "".join(pieces(spm_tokenizer, ids, spm_tokenizer.encode(prompt))) == expected


def test_a_character_waits_for_its_last_byte(spm_tokenizer):
    ids = [3 + byte for byte in "🙂".encode()]
    assert pieces(spm_tokenizer, ids) == ["", "", "", "🙂", ""]
    assert pieces(spm_tokenizer, ids[:3]) == ["", "", "", "\ufffd"]
    assert pieces(spm_tokenizer, [*ids[:2], 3 + ord("a")]) == ["", "", "\ufffda", ""]
    assert pieces(spm_tokenizer, [ids[0], 702, 10**6, *ids[1:]], [702])[-2] == "🙂"


def test_work_grows_with_neither_prompt_nor_reply():
    counter, text = Bytes(), "a 🙂 b€" * 500
    assert "".join(pieces(as_tokenizer(counter), text.encode(), list(text.encode()))) == text
    assert counter.longest <= 8


@pytest.mark.parametrize("stop", [[""], [3], ["\ud800"]])
def test_bad_stop_strings(stop, smol_tokenizer):
    with pytest.raises(InputError, match="a stop string"):
        Detokenizer(smol_tokenizer, stop=stop)
