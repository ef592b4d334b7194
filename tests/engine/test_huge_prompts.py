"""A prompt that is far over the context is refused before most of it is tokenised."""

import pytest

import treadle


@pytest.fixture(scope="module")
def model(tiny):
    with treadle.load(tiny.folder, threads=1, kv_cache_mib=8) as model:
        yield model


@pytest.mark.parametrize(
    "text", ["x y " * 30_000, "織" * 100_000], ids=["ASCII", "three bytes each"]
)
def test_little_more_than_the_context_is_tokenised(model, monkeypatch, text):
    lengths, encode = [], model.tokenizer.encode

    def counted(text, *flags):
        lengths.append(len(text))
        return encode(text, *flags)

    monkeypatch.setattr(model.tokenizer, "encode", counted)
    with pytest.raises(treadle.InputError, match="the context is"):
        model.generate(text)
    assert 0 < sum(lengths) <= 2**14
