"""A model's `suppress_tokens`, against Transformers' generation."""

import json

import torch

import treadle
from tests.support.families import IDS, tiny_model


def test_suppressed_tokens_are_never_generated(tmp_path):
    model = tiny_model(tmp_path / "model", "llama", eos_token_id=None)

    def reference(**options):
        out = model.reference.generate(torch.tensor([IDS]), max_new_tokens=6, **options)
        return out[0, len(IDS) :].tolist()

    free = reference()
    banned = [*free[:2], 5000]  # the last is outside the vocabulary
    expected = reference(suppress_tokens=banned)
    assert expected != free
    (model.folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": banned}))
    options = {"max_new_tokens": 6, "temperature": 0, "ignore_eos": True}
    for source in (model.folder, model.gguf()):
        with treadle.load(source, kv_type="f32", threads=1) as loaded:
            assert list(loaded.generate(IDS, **options).token_ids) == expected
            assert list(loaded.generate(IDS, logit_bias={}, **options).token_ids) == free
