"""Grammars on every kind of tokenizer."""

import random

import numpy as np
import pytest
import tokenizers

from treadle.text import as_tokenizer, load_tokenizer
from treadle.text.grammar.compiler import GrammarCompiler
from treadle.text.grammar.response_format import ResponseFormat
from treadle.text.output_spec import OutputSpec

CHOICES = [" the naïve мир", "the 🙂 World", "12\n"]


@pytest.fixture(params=["folder", "gguf", "spm", "unigram", "ranks", "metaspace", "foreign"])
def tokenizer(request, tiny, spm_file, spm_folder, train_sentencepiece, tmp_path):
    import base64

    import sentencepiece

    import treadle

    match request.param:
        case "folder":
            return load_tokenizer(tiny.folder)
        case "gguf":
            return load_tokenizer(treadle.convert(tiny.folder, tmp_path / "a.gguf", "f16"))
        case "spm":
            return load_tokenizer(spm_file)
        case "unigram":
            return load_tokenizer(train_sentencepiece(model_type="unigram"))
        case "ranks":
            tokens = [bytes([byte]) for byte in range(256)] + [b"th", b"the", "🙂".encode()[:2]]
            lines = (f"{base64.b64encode(t).decode()} {i}\n" for i, t in enumerate(tokens))
            (tmp_path / "tokenizer.model").write_text("".join(lines))
            return load_tokenizer(tmp_path / "tokenizer.model")
        case "metaspace":
            backend = tokenizers.Tokenizer.from_file(str(spm_folder / "tokenizer.json"))
            steps = [tokenizers.decoders.ByteFallback(), tokenizers.decoders.Metaspace()]
            backend.decoder = tokenizers.decoders.Sequence(steps)
            return as_tokenizer(backend, None)
    return as_tokenizer(sentencepiece.SentencePieceProcessor(str(spm_file)), None)


def test_any_walk_through_the_masks_spells_a_choice(tokenizer):
    size, rng, seen = tokenizer.vocab_size + 40, random.Random(0), set()
    vocabulary = GrammarCompiler(tokenizer, size)
    spec = OutputSpec(response_format=ResponseFormat("choice", CHOICES))
    anchor = tokenizer.encode("a", add_special_tokens=False)
    for matcher in vocabulary.matchers(spec, [], 40):
        ids = []
        while not matcher.is_complete:
            bits = np.unpackbits(matcher.allowed.view(np.uint8), bitorder="little")
            ids.append(rng.choice(np.flatnonzero(bits).tolist()))
            matcher.advance(ids[-1])
        text = tokenizer.decode(anchor + ids)[1:]
        assert "".join(map(vocabulary.decoder().push, ids)) == text
        assert b"".join(map(tokenizer.token_bytes, ids)) == text.encode()
        seen.add(text)
    assert seen == set(CHOICES)
    assert tokenizer.token_bytes(size - 1) == b""
