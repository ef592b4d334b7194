"""With logprobs, each token says what it wrote of the text, and where."""

import pytest

from tests.engine.test_tools import ASK, CALL, TOOLS, model_of, script
from treadle import TokenLogprob
from treadle.engine.alignment import Aligner

__all__ = ["model_of"]


def placed(model, prompt, **options):
    """The result of a stream, once its tokens are seen to add up to it."""
    deltas = list(model.stream(prompt, logprobs=1, **options))
    out = deltas[-1].result
    assert [token for delta in deltas for token in delta.text_tokens] == out.text_tokens
    assert [token.logprob for token in out.text_tokens] == out.logprobs
    written = b""
    for token in out.text_tokens:
        if token.data:
            assert token.offset == len(written.decode(errors="ignore"))
        assert token.offset <= len(out.text)
        written += token.data
    assert written == out.text.encode()
    return out


def parts(out):
    """By the token's number in the reply."""
    return {i: token.data for i, token in enumerate(out.text_tokens) if token.data}


def test_a_skipped_control_token_and_the_end_take_no_room(model_of):
    model = model_of()
    out = placed(model, "a", **script(model, "x<|im_start|>é the"))
    assert [token[1:] for token in out.text_tokens] == [
        (0, b"x"),
        (1, b""),
        (1, b"\xc3"),
        (1, b"\xa9"),
        (2, b" the"),
        (6, b""),
    ]


def test_a_stop_string_is_cut_from_the_tokens_that_wrote_it(model_of):
    model = model_of()
    out = placed(model, "a", stop="hex!", **script(model, "he thex!y"))
    assert [token[1:] for token in out.text_tokens] == [(0, b"he"), (2, b" t"), (4, b""), (4, b"")]


@pytest.mark.parametrize("special", [True, False])
def test_reasoning_and_calls_are_no_part_of_the_text_even_where_they_spell_it(special, model_of):
    model = model_of("hermes", special)
    thought, call = "<think>\nkO\n</think>\n\n", CALL
    first, length = (len(model.tokenizer.encode(each, False)) for each in (thought, call))
    out = placed(model, ASK, tools=TOOLS, **script(model, f"{thought}k<<O\n{call}O"))
    assert (out.reasoning, len(out.tool_calls)) == ("kO", 1)
    assert parts(out) == {
        **{first + i: character.encode() for i, character in enumerate("k<<O\n")},
        first + 5 + length: b"O",
    }


@pytest.mark.parametrize("prompt", ["a", ASK])
def test_any_tokens_add_up_to_the_text(prompt, model_of):
    """A random model writes broken characters, control tokens and markers."""
    model = model_of("hermes")
    for seed in range(40):
        options = {"seed": seed, "temperature": 3, "stop": ["a", "\ufffdb"], "max_new_tokens": 40}
        options |= {"tools": None if prompt == "a" else TOOLS, "skip_special_tokens": seed % 2 == 0}
        out = placed(model, prompt, **options)
        assert out.text_tokens == model.generate(prompt, logprobs=1, **options).text_tokens
        for token in out.text_tokens:
            whole = model.tokenizer.token_bytes(token.logprob.token_id)
            assert token.data in whole or not whole.isascii()


def test_a_manager_that_does_not_stream_gives_them_in_its_one_delta(model_of):
    model = model_of()
    with model.manager() as manager:
        [delta] = manager.request_id_iter(
            manager.add_request("a", logprobs=0, **script(model, "x"))
        )
    assert [token.data for token in delta.text_tokens] == [b"x", b""]


def test_text_that_a_decoder_has_changed_goes_to_the_token_that_gave_it(model_of):
    tokenizer = model_of().tokenizer
    aligner = Aligner(tokenizer, frozenset())
    for token, text in zip(tokenizer.encode(" theabc", False), ["the", "a", "é", "c"], strict=True):
        aligner.add(TokenLogprob(token, 0, []), text, is_end=False)
    aligner.finish()
    expected = [(0, b"the"), (3, b"a"), (4, "é".encode()), (5, b"c")]
    assert [token[1:] for token in aligner.placed] == expected
