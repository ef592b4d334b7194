"""Every architecture's shards, run on threads in one process."""

import numpy as np
import pytest

import treadle
from tests.graph.thread_ranks import ThreadRanks
from tests.support.awq import pack_awq
from tests.support.families import IDS, tiny_model
from tests.support.features import LATENT
from tests.support.qwen3_5 import tiny_qwen3_5
from tests.support.references import reference_logits, relative_error
from tests.support.tiny import tiny_llama
from treadle.architectures.loading import open_checkpoint
from treadle.backends.torch.settings import TorchSettings
from treadle.checkpoints import locate
from treadle.graph import fuse, ops
from treadle.graph.sharding import shard
from treadle.options.loading import KvTypes
from treadle.scheduling import Batch, Limits, Row

GROUPED = {"num_key_value_heads": 2, "intermediate_size": 80}
EXPERTS = GROUPED | {"num_experts_per_tok": 2}
FAMILIES = {
    "llama": ("llama", GROUPED | {"attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", {"num_key_value_heads": 1, "sliding_window": 20}),
    "qwen2": ("qwen2", {"num_key_value_heads": 3, "tie_word_embeddings": True}),
    "qwen3": ("qwen3", GROUPED | {"head_dim": 24}),
    "phi3": ("phi3", GROUPED),
    "phi": ("phi", {"qk_layernorm": True}),
    "gpt2": ("gpt2", {"intermediate_size": ...}),
    "gpt_neox": ("gpt_neox", {"rotary_pct": 0.5}),
    "falcon": ("falcon", {}),
    "alibi": ("falcon", {"alibi": True, "multi_query": False, "parallel_attn": False}),
    "mixtral": ("mixtral", EXPERTS | {"num_local_experts": 4}),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"num_experts": 4, "moe_intermediate_size": 48}),
    "deepseek_v2": ("deepseek_v2", LATENT | {"moe_intermediate_size": 48}),
    "deepseek_v3": ("deepseek_v3", LATENT | {"moe_intermediate_size": 48, "q_lora_rank": 20}),
}
SETTINGS = TorchSettings(kv_types=KvTypes("f32", "f32"))
LIMITS = Limits(pages=5, max_active=1, max_batch_tokens=len(IDS), state_slots=1)


def shards_of(source, ranks):
    checkpoint = open_checkpoint(locate(source))
    whole = fuse(checkpoint.trace())
    return whole, [shard(whole, rank, ranks) for rank in range(ranks)]


def logits_of(shards):
    """A prompt, and then one token, which reads the caches."""
    backend, logits = ThreadRanks(shards, LIMITS, SETTINGS), []
    for start, ids in ((0, IDS[:-1]), (len(IDS) - 1, IDS[-1:])):
        row = Row(0, ids, start, ((0, 1, 2, 3, 4),), len(ids))
        backend.forward(Batch((row,)), {}, lambda: False)
        logits.append(backend.output("logits", range(len(ids))))
    return np.concatenate(logits)


def weight_bytes(trace):
    """Of the layers, without the embedding and the head."""
    layers = [op for op in trace.ops[:-1] if not isinstance(op, ops.Embed)]
    return sum(matrix.nbytes for op in layers for matrix in op.matrices())


def check(source, expected, ranks=(2, 3), most=0.72):
    for count in ranks:
        whole, shards = shards_of(source, count)
        assert relative_error(logits_of(shards), expected) < 1e-4
        assert max(map(weight_bytes, shards)) < most * weight_bytes(whole)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_divides_and_gives_the_logits_of_transformers(tmp_path, name):
    model_type, settings = FAMILIES[name]
    model = tiny_model(tmp_path, model_type, **settings)
    check(model.folder, model.logits)


@pytest.mark.parametrize("moe", [False, True])
def test_delta_heads_divide_in_the_order_of_either_format(tmp_path, moe):
    expected = reference_logits(tiny_qwen3_5(tmp_path / "model", moe=moe), IDS)
    check(tmp_path / "model", expected, most=0.8)
    check(treadle.convert(tmp_path / "model", tmp_path / "f32.gguf", "f32"), expected, most=0.9)


@pytest.mark.parametrize("kind", ["q4_k_m", "q8_0", "awq128", "awq16"])
def test_quantised_weights_divide_between_their_blocks(tmp_path, kind):
    """The MLP has three K blocks, so the ranks' shares differ."""
    tiny_llama(tmp_path / "model", hidden_size=256, intermediate_size=768, num_hidden_layers=1)
    source = tmp_path / kind
    if kind.startswith("awq"):
        pack_awq(tmp_path / "model", source, int(kind.removeprefix("awq")))
    else:
        source = treadle.convert(tmp_path / "model", tmp_path / f"{kind}.gguf", kind)
    whole, shards = shards_of(source, 2)
    check(source, logits_of([whole]), ranks=[2], most=0.8)
    assert {m.type for m in shards[0].matrices()} == {m.type for m in whole.matrices()}


@pytest.mark.parametrize(("ranks", "kv_heads"), [(2, [1, 1]), (4, [1, 1, 1, 1]), (6, [2] * 6)])
def test_kv_heads_are_shared_out_or_else_repeated(tiny, ranks, kv_heads):
    """Of four query heads and two KV heads."""
    shards = shards_of(tiny.folder, ranks)[1]
    first = [next(op for op in each.ops if isinstance(op, ops.Attention)) for each in shards]
    assert [op.cache.kv_heads for op in first] == kv_heads
    assert relative_error(logits_of(shards), reference_logits(tiny.reference, IDS)) < 1e-4


def test_a_llama_gains_only_its_sums(tiny):
    whole, shards = shards_of(tiny.folder, 2)
    for each in shards:
        others = [type(op) for op in each.ops if not isinstance(op, ops.AllReduce)]
        assert len(each.ops) - len(others) == 1 + 2 * 2
        assert ops.Columns not in others
        assert weight_bytes(each) == weight_bytes(whole) / 2
