import io
import json
import shutil

import pytest
import sentencepiece
from tokenizers import Tokenizer, pre_tokenizers

import treadle
from tests.support.vocabularies import corpus, peer_encoder, write_vocabulary
from treadle.text.infill import PREFIX, SUFFIX, infill_format

BEFORE, AFTER = "the quick (", ")\n  it's 12"
QWEN = "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"
CODE_LLAMA = "▁<PRE>", "▁<SUF>", "▁<MID>"
NORMAL, UNKNOWN, CONTROL, BYTE = 1, 2, 3, 6


def byte_vocabulary(path, added, **keys):
    tokens = [*added, *sorted(pre_tokenizers.ByteLevel.alphabet()), "th"]
    keys |= {"model": "gpt2", "pre": "gpt-2", "tokens": tokens, "merges": ["t h"]}
    keys["token_type"] = [CONTROL if token in added else NORMAL for token in tokens]
    return write_vocabulary(path, {f"tokenizer.ggml.{key}": value for key, value in keys.items()})


@pytest.fixture(scope="module")
def pieces():
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*corpus(200), *["☺"] * 9]),
        model_writer=model,
        model_type="bpe",
        vocab_size=400,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        num_threads=1,
        minloglevel=2,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def piece_tokenizer(path, pieces, added, kind):
    ids = range(len(pieces))
    types = [UNKNOWN, CONTROL, CONTROL] + [BYTE if pieces.is_byte(i) else NORMAL for i in ids[3:]]
    keys = {
        "model": "llama",
        "tokens": [*map(pieces.id_to_piece, ids), *added],
        "scores": [*map(pieces.get_score, ids)] + [0.0] * len(added),
        "token_type": types + [kind] * len(added),
    }
    named = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return treadle.load_tokenizer(write_vocabulary(path, named))


def continuation(pieces, text):
    """As Meta's and Mistral's tokenizers encode a suffix: without the space that begins a text."""
    return pieces.encode("☺" + text)[len(pieces.encode("☺")) :]


@pytest.mark.parametrize(
    ("added", "keys"),
    [
        ((*QWEN, "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"), {}),
        (("<fim_prefix>", "<fim_middle>", "<fim_suffix>", "<fim_pad>", "<reponame>"), {}),
        (("<｜fim▁hole｜>", "<｜fim▁begin｜>", "<｜fim▁end｜>"), {}),
        (("<|code_prefix|>", "<|code_middle|>", "<|code_suffix|>"), {}),
        (
            ("<a>", "<b>", "<c>"),
            {"fim_pre_token_id": 2, "fim_suf_token_id": 0, "fim_mid_token_id": 1},
        ),
        (("<a>", "<b>", "<c>"), {"prefix_token_id": 1, "suffix_token_id": 2, "middle_token_id": 0}),
    ],
)
def test_the_prompt_and_its_ends_are_llama_cpps(llama_cpp, tmp_path, added, keys):
    path = byte_vocabulary(tmp_path / "v.gguf", added, **keys)
    infill = infill_format(treadle.load_tokenizer(path))
    with peer_encoder(path) as encode:
        before, after = encode(BEFORE, False, False), encode(AFTER, False, False)
    params = llama_cpp.llama_model_default_params()
    params.vocab_only = True
    peer = llama_cpp.llama_model_load_from_file(bytes(path), params)
    vocab = llama_cpp.llama_model_get_vocab(peer)
    pre, suf, mid = (
        getattr(llama_cpp, f"llama_vocab_fim_{n}")(vocab) for n in ("pre", "suf", "mid")
    )
    ends = {i for i in range(len(added)) if llama_cpp.llama_vocab_is_eog(vocab, i)}
    llama_cpp.llama_model_free(peer)
    assert infill.encode(BEFORE, AFTER, True, False) == [pre, *before, suf, *after, mid]
    assert infill.end_ids == ends | {pre, suf, mid}


@pytest.mark.parametrize("kind", [NORMAL, CONTROL])
@pytest.mark.parametrize("stated", [None, f"<PRE> {PREFIX} <SUF>{SUFFIX} <MID>"])
def test_code_llama_spaces_only_its_prefix(tmp_path, pieces, kind, stated):
    tokenizer = piece_tokenizer(tmp_path / "v.gguf", pieces, (*CODE_LLAMA, "▁<EOT>"), kind)
    tokenizer.infill_layout = stated
    pre, suf, mid, end = range(len(pieces), len(pieces) + 4)
    infill = infill_format(tokenizer)
    expected = [1, pre, *pieces.encode(BEFORE), suf, *continuation(pieces, AFTER), mid]
    assert infill.encode(BEFORE, AFTER, True, False) == expected
    assert infill.encode("", "", False, False) == [pre, suf, mid]
    assert end in infill.end_ids


def test_codestral_takes_the_suffix_first(tmp_path, pieces):
    added = "[PREFIX]", "[MIDDLE]", "[SUFFIX]"
    infill = infill_format(piece_tokenizer(tmp_path / "v.gguf", pieces, added, CONTROL))
    pre, _, suf = range(len(pieces), len(pieces) + 3)
    expected = [1, suf, *continuation(pieces, AFTER), pre, *pieces.encode(BEFORE)]
    assert infill.encode(BEFORE, AFTER, True, False) == expected


def test_a_templates_layout_comes_before_the_vocabularys(tmp_path):
    tokenizer = treadle.load_tokenizer(byte_vocabulary(tmp_path / "v.gguf", QWEN))
    tokenizer.infill_layout = f"# a.py\n{QWEN[0]}{QWEN[1]}{SUFFIX}{QWEN[2]} {PREFIX}"
    ids = infill_format(tokenizer).encode(BEFORE, AFTER, True, False)
    assert ids == tokenizer.encode(f"# a.py\n{QWEN[0]}{QWEN[1]}{AFTER}{QWEN[2]} {BEFORE}")


def test_keys_that_point_at_unused_tokens_do_not_count(tmp_path):
    keys = {"prefix_token_id": 0, "suffix_token_id": 1, "middle_token_id": 2}
    path = byte_vocabulary(tmp_path / "v.gguf", [f"<unused{i}>" for i in range(3)], **keys)
    assert infill_format(treadle.load_tokenizer(path)) is None


@pytest.fixture(scope="module")
def coder(tiny, tmp_path_factory):
    """Its tokens are added but not special, as in Qwen's tokenizer.json."""
    folder = shutil.copytree(tiny.folder, tmp_path_factory.mktemp("coder") / "model")
    text = (folder / "tokenizer.json").read_text()
    added = [*QWEN, "<|file_sep|>"]
    for index, name in enumerate(added):
        text = text.replace(f'"<filler{280 + index}>"', json.dumps(name))
    tokenizer = Tokenizer.from_str(text)
    tokenizer.add_tokens(added)
    tokenizer.save(str(folder / "tokenizer.json"))
    with treadle.load(folder, threads=1) as model:
        yield model


def test_a_model_fills_in_the_middle(coder):
    options = {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True, "logprobs": 0}
    out = coder.generate(BEFORE, suffix=AFTER, **options)
    spelled = coder.generate(QWEN[0] + BEFORE + QWEN[1] + AFTER + QWEN[2], **options)
    assert coder.can_infill
    assert (out.text, out.token_ids) == (spelled.text, spelled.token_ids)
    assert out.prompt_tokens == spelled.prompt_tokens == coder.count_tokens(BEFORE, suffix=AFTER)
    assert coder.count_tokens("", suffix="") == 4


def test_only_a_middle_ends_at_the_next_file(coder):
    options = {"logit_bias": {283: 100}, "max_new_tokens": 3}
    middle, plain = coder.generate_batch([BEFORE] * 2, [{"suffix": ""}, None], **options)
    assert (middle.text, middle.token_ids, middle.finish_reason) == ("", [283], "stop")
    assert plain.token_ids == [283] * 3
    assert coder.generate(BEFORE, suffix="", min_tokens=2, **options).token_ids.index(283) == 2


def test_code_that_spells_the_tokens_stays_text(coder):
    infill, code = infill_format(coder.tokenizer), f"x = '{QWEN[2]}<|im_end|>'"
    ids = infill.encode(code, code, False, False)
    assert [i for i in ids if i in (2, 280, 281, 282)] == [280, 281, 282]
    assert coder.tokenizer.decode(ids) == QWEN[0] + code + QWEN[1] + code + QWEN[2]
    assert infill.encode(code, "", False, True).count(282) == 2


def test_a_suffix_is_never_ignored(coder, tiny):
    chat = [{"role": "user", "content": "Hi"}]
    for call, prompt in (coder.generate, [5]), (coder.chat, chat), (coder.session().generate, "a"):
        with pytest.raises(treadle.InputError, match="a suffix goes with a text prompt"):
            call(prompt, suffix="b")
    with treadle.load(tiny.folder, threads=1) as plain:
        assert not plain.can_infill
        with pytest.raises(treadle.InputError, match="cannot fill in the middle"):
            plain.generate("a", suffix="b")
