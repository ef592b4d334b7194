"""A converted tokenizer is its source's in Treadle, and in llama.cpp too unless that refuses it."""

import json
import warnings

import gguf
import numpy as np
import pytest
import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, trainers

import treadle
from tests.support.peer import open_peer
from tests.support.tiny import tiny_llama
from tests.support.vocabularies import corpus, peer_encoder, write_json
from treadle.checkpoints import locate
from treadle.text.tokenizer.pre_tokenizers import PRE_TOKENIZERS

SIZE = 900
TEXTS = [
    *corpus(60, seed=4),
    *("cafe\u0301", "ÉCOLE", " it", "it ,", "a<x>b", "a <x> b", "<x>\nb</s> c</s>d<s>\n", "<x><x>"),
]


def trained(pre_tokenizer, lines, **options):
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizer
    specials = ["<unk>", "<s>", "</s>", *options.pop("special_tokens", ())]
    trainer = trainers.BpeTrainer(
        vocab_size=800, special_tokens=specials, show_progress=False, **options
    )
    backend.train_from_iterator(lines, trainer)
    return backend


def byte_level(*added, rule=None, **parts):
    splitter = PRE_TOKENIZERS[rule].pre_tokenizer() if rule else pre_tokenizers.ByteLevel(False)
    lines = [*corpus(200), *["ÉCOLE"] * 50]
    backend = trained(splitter, lines, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    backend.decoder = decoders.ByteLevel()
    return finished(backend, added, parts)


def sentencepiece(*added, scheme=None, edit=None):
    """With a scheme, spaced as Transformers now does it; without, as SentencePiece does."""
    lines = [line for text in corpus(200) for line in text.replace("🙂", "").split("\n")]
    fallback = [f"<0x{byte:02X}>" for byte in range(256)]
    source = json.loads(
        trained(pre_tokenizers.Metaspace(), lines, special_tokens=fallback).to_str()
    )
    model = source["model"]
    model |= {"byte_fallback": True, "unk_token": "<unk>"}
    # As Transformers derives them from a SentencePiece model: every way to make each piece.
    model["merges"] = [
        [piece[:cut], piece[cut:]]
        for piece in dict.fromkeys(map("".join, model["merges"]))
        for cut in reversed(range(1, len(piece)))
        if piece[:cut] in model["vocab"] and piece[cut:] in model["vocab"]
    ]
    if edit:
        edit(model)
    source |= {"added_tokens": source["added_tokens"][:3], "pre_tokenizer": None}
    backend = tokenizers.Tokenizer.from_str(json.dumps(source))
    restore = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*restore, decoders.Strip(" ", left=1)])
    if scheme:
        backend.pre_tokenizer = pre_tokenizers.Metaspace("▁", scheme, split=False)
    else:
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        backend.normalizer = normalizers.Sequence(steps)
    return finished(backend, added, {})


def finished(backend, added, parts):
    backend.add_tokens(list(added))
    for name, part in parts.items():
        setattr(backend, name, part)
    return backend


def token(text="<x>", normalized=False, **flags):
    return AddedToken(text, normalized=normalized, **flags)


def phi3():
    stripping = [token(text, rstrip=True, special=True) for text in ("</s>", "<|end|>", "<x>")]
    return sentencepiece(token("<|endoftext|>", special=True), *stripping)


PORTABLE = {
    "byte-level": lambda: byte_level(token()),
    "normalised token, no normaliser": lambda: byte_level(token(normalized=True)),
    "SentencePiece": lambda: sentencepiece(token()),
    "space before the text alone": lambda: sentencepiece(token(), scheme="first"),
    "Phi 3.5": phi3,
    "phi3 in name only": lambda: sentencepiece(token(), token("<|endoftext|>"), token("<|end|>")),
}
FOR_TREADLE_ONLY = {  # by what the warning names
    "NFC normaliser": lambda: byte_level(normalizer=normalizers.NFC()),
    "match only whole words": lambda: byte_level(token(single_word=True)),
    "swallow whitespace": lambda: byte_level(token(lstrip=True)),
    "tokens that swallow": lambda: byte_level(token(rstrip=True)),
    "matched after normalising": lambda: sentencepiece(token(normalized=True)),
    "leading spaces": lambda: sentencepiece(token(), scheme="always"),
    "splitting words": lambda: byte_level(rule="gpt-4o"),
    "own rules": lambda: sentencepiece(
        edit=lambda model: model.update(merges=model["merges"][:99])
    ),
}


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")
    tiny_llama(folder, vocab_size=SIZE)
    return folder


@pytest.fixture
def model_with(weights, tmp_path):
    def build(backend, name="model", **config):
        folder = tmp_path / name
        folder.mkdir()
        for file in ("config.json", "model.safetensors"):
            (folder / file).symlink_to(weights / file)
        backend.save(str(folder / "tokenizer.json"))
        write_json(folder / "tokenizer_config.json", {"eos_token": "</s>"} | config)
        return folder

    return build


def convert_quietly(source, output, **options):
    with warnings.catch_warnings(action="error"):
        return treadle.convert(source, output, "f32", **options)


def check_same(path, source):
    ours = treadle.load_tokenizer(path)
    for text in TEXTS:
        ids = source.encode(text).ids
        assert ours.encode(text) == ids, text
        assert ours.decode(ids) == source.decode(ids, skip_special_tokens=False)


def wrong_in_llama_cpp(path, source):
    with peer_encoder(path) as encode:
        return [text for text in TEXTS if encode(text) != source.encode(text).ids]


@pytest.mark.parametrize("name", PORTABLE)
def test_both_engines_give_the_sources_tokens(llama_cpp, model_with, output, name):
    source = PORTABLE[name]()
    convert_quietly(model_with(source, name), output)
    check_same(output, source)
    assert wrong_in_llama_cpp(output, source) == []
    again = convert_quietly(output, output.with_name("again.gguf"))
    assert again.read_bytes() == output.read_bytes()


def test_llama_cpp_decodes_sentencepiece_that_is_written_as_merges(llama_cpp, model_with, output):
    source = sentencepiece(scheme="first")
    peer = open_peer(convert_quietly(model_with(source), output))
    ids = source.encode("<s>it , the\n🙂 мир").ids[1:]
    assert peer.detokenize(ids).decode() == "it , the\n🙂 мир"


@pytest.mark.parametrize("reason", FOR_TREADLE_ONLY)
def test_llama_cpp_refuses_what_it_would_get_wrong(llama_cpp, model_with, output, reason):
    source = FOR_TREADLE_ONLY[reason]()
    folder, again = model_with(source), output.with_name("again.gguf")
    for origin, path in ((folder, output), (output, again)):
        with pytest.warns(UserWarning, match=f"{reason}.*Treadle only.*allow_differences"):
            treadle.convert(origin, path, "f32")
        check_same(path, source)
        with pytest.raises(ValueError, match="Failed to load"):
            open_peer(path)
    for origin in (folder, output):
        check_same(convert_quietly(origin, again, allow_differences=True), source)
        assert wrong_in_llama_cpp(again, source)


def test_a_marked_file_and_a_cached_conversion_run_as_their_source(model_with, output):
    folder = model_with(byte_level(token(single_word=True), normalizer=normalizers.NFC()))
    with pytest.warns(UserWarning, match="Treadle only"):
        treadle.convert(folder, output, "f32")
    results = []
    for source, options in ((folder, {}), (output, {}), (folder, {"quantize": "f32"})):
        with warnings.catch_warnings(action="error"), treadle.load(source, **options) as model:
            results.append(model.logits(model.tokenizer.encode("cafe\u0301<x>s <x>")))
    np.testing.assert_allclose(results[1], results[0], atol=1e-2)
    np.testing.assert_array_equal(results[2], results[1])


def test_a_template_keeps_the_tokens_that_it_knows_by_role(model_with, output):
    folder = model_with(byte_level(token()), cls_token="<x>", chat_template="{{ cls_token }}")
    with pytest.warns(UserWarning, match="template's named tokens"):
        treadle.convert(folder, output, "f32")
    assert treadle.load_tokenizer(output).special_tokens["cls_token"] == "<x>"


def as_anothers(path, **changes):
    """A copy without our keys. A change is to a string, and None removes it."""
    reader = gguf.GGUFReader(path)
    writer = gguf.GGUFWriter(path.with_name("theirs.gguf"), "llama")
    for key, field in reader.fields.items():
        value = changes.get(key.rpartition(".")[2], field.contents())
        if not key.startswith(("GGUF.", "general.arch")) and "treadle" not in key and value != None:  # noqa: E711
            writer.add_key_value(key, value, field.types[0], field.types[-1])
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path.with_name("theirs.gguf")


def test_a_copy_of_anothers_phi3_strips_in_both_engines(llama_cpp, model_with, output):
    source = phi3()
    source.add_tokens([token("<|placeholder1|>", rstrip=True)])
    theirs = as_anothers(convert_quietly(model_with(source), output), name="Phi 3.5 Mini Instruct")
    assert wrong_in_llama_cpp(theirs, source)
    check_same(convert_quietly(theirs, output), source)
    assert wrong_in_llama_cpp(output, source) == []


def test_anothers_tokenizer_is_copied_unless_its_rule_is_unknown(model_with, output):
    convert_quietly(model_with(byte_level()), output)
    convert_quietly(as_anothers(output, pre="qwen2"), output)
    assert locate(output).metadata["tokenizer.ggml.model"] == "gpt2"
    unknown = as_anothers(output, pre=None)
    with pytest.raises(treadle.ModelError, match="does not say how its tokenizer splits"):
        treadle.convert(unknown, output, "f32")
    with treadle.load(unknown, quantize="q8_0", tokenizer=output) as model:
        assert model.config.vocab_size == SIZE


def test_the_option_must_be_a_flag(output):
    with pytest.raises(treadle.InputError, match="allow_differences must be True or False"):
        treadle.convert("never/looked-for", output, "f16", allow_differences="no")
