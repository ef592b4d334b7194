"""A registered family whose layers share caches, through the whole engine."""

import numpy as np
import pytest
import torch

import treadle
from tests.support.references import random_ids, reference_logits, relative_error
from tests.support.tiny import tiny_llama
from treadle.architectures import families as registry
from treadle.architectures.blocks import embed, gated_mlp, head, rms_norm, self_attention
from treadle.graph import KvCache

IDS, WINDOW, CAP = random_ids(70), 12, 2.0
EXACT = {"kv_type": "f32", "threads": 1, "page_size": 4}


def logits(g, w, c):
    """A Llama in which layers 2 and 3 attend to the caches of 0, which has a window, and of 1."""
    caches = [KvCache(c.num_kv_heads, c.head_dim, window) for window in (WINDOW, None)]
    x = embed(g, w, c)
    for index in range(4):
        layer = w.scope(f"layers.{index}")
        for name in ("key", "value"):  # which the file has for the later layers too
            layer.take(name, c.num_kv_heads * c.head_dim, x.width)
        normed = rms_norm(g, x, layer, "attention_norm", c)
        x = x + self_attention(g, normed, layer, c, cache=caches[index % 2])
        x = x + gated_mlp(g, rms_norm(g, x, layer, "mlp_norm", c), layer, c)
    return g.activation(head(g, rms_norm(g, x, w, "final_norm", c), w, c) / CAP, "tanh") * CAP


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setattr(registry, "REGISTERED", {})
    treadle.register_architecture("sharing", logits)


@pytest.fixture(scope="module")
def sharing(tmp_path_factory):
    """The folder, and the logits of Transformers' Llama with hooks that make it this model."""
    folder = tmp_path_factory.mktemp("sharing")
    model, made = tiny_llama(folder, num_hidden_layers=4), {}
    config = folder / "config.json"
    config.write_text(config.read_text().replace('"llama"', '"sharing"'))
    behind = torch.arange(len(IDS))[:, None] - torch.arange(len(IDS))
    for index, layer in enumerate(model.model.layers):
        for name in ("k_proj", "v_proj"):
            layer.self_attn.get_submodule(name).register_forward_hook(
                lambda module, inputs, output, key=(name, index % 2): made.setdefault(key, output)
            )
        seen = (behind >= 0) & (behind < (len(IDS) if index % 2 else WINDOW))
        mask = {"attention_mask": torch.where(seen, 0.0, -torch.inf)[None, None]}
        layer.self_attn.register_forward_pre_hook(
            lambda module, args, kwargs, mask=mask: (args, kwargs | mask), with_kwargs=True
        )
    return folder, CAP * np.tanh(reference_logits(model, IDS) / CAP)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"backend": "torch"},
        {"backend": "torch", "gpu_layers": 1},
        pytest.param({"backend": "torch", "tensor_parallel": 2}, marks=pytest.mark.extended),
    ],
    ids=["native", "torch", "split", "ranks"],
)
def test_it_has_the_logits_of_transformers_and_one_reply_under_pressure(sharing, options):
    folder, expected = sharing
    prompts = [IDS[:14], IDS[:10] + IDS[60:], IDS[58:]]
    greedy = {"temperature": 0, "max_new_tokens": 44, "ignore_eos": True}
    with treadle.load(folder, max_active=1, prefix_cache=False, **EXACT) as lone:
        alone, replies = lone.logits(IDS), lone.generate_batch(prompts, **greedy)
    tight = {"max_batch_tokens": 7, "kv_cache_pages": 16, "swap_mib": 1, "admission_margin": 0}
    with treadle.load(folder, **EXACT | tight | options) as model:
        result = model.logits(IDS)
        outs = model.generate_batch(prompts, **greedy)
        assert model.stats().swaps
    assert relative_error(result, expected) < 1e-4
    assert [out.token_ids for out in outs] == [reply.token_ids for reply in replies]
    if not options:
        np.testing.assert_array_equal(result, alone)
