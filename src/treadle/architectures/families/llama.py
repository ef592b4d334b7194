"""Llama 1 to 3, SmolLM2 and Falcon 3, as Hugging Face, llama.cpp or Meta stores them."""

from dataclasses import dataclass, replace

from treadle.architectures import decoder
from treadle.architectures.blocks import embed, gated_mlp, head, rms_norm, self_attention
from treadle.architectures.decoder import ATTENTION_BIAS, DecoderConfig, Reader
from treadle.architectures.family import Family
from treadle.architectures.hparams import Fixed, Key, setting
from treadle.architectures.tensor_rows import RotaryPairs, TensorRow, in_layers
from treadle.checkpoints import rope
from treadle.checkpoints.gguf_file import ROPE_TENSORS
from treadle.checkpoints.settings import Settings
from treadle.config import ModelConfig, Rope
from treadle.graph import Graph, Value
from treadle.weights import Weights


class Config(DecoderConfig):
    rope_tensors = ROPE_TENSORS


_QUERY_PAIRS = RotaryPairs(lambda c: (c.num_heads, c.head_dim))
_KEY_PAIRS = RotaryPairs(lambda c: (c.num_kv_heads, c.head_dim))
# llama.cpp's converter pairs the rows of hybrids that have no RoPE, too. Only adapters can tell.
HYBRID_QUERY_PAIRS = RotaryPairs(lambda c: (c.num_heads, c.head_dim), always=True)
HYBRID_KEY_PAIRS = RotaryPairs(lambda c: (c.num_kv_heads, c.head_dim), always=True)

TENSORS = decoder.TENSORS + in_layers(
    TensorRow("query", "self_attn.q_proj", "attn_q", gguf_as=_QUERY_PAIRS, bias=ATTENTION_BIAS),
    TensorRow("key", "self_attn.k_proj", "attn_k", gguf_as=_KEY_PAIRS, bias=ATTENTION_BIAS),
)


def logits(g: Graph, w: Weights, c: ModelConfig) -> Value:
    x = embed(g, w, c)
    for index, layer in enumerate(w.layers(c.num_layers)):
        normed = rms_norm(g, x, layer, "attention_norm", c)
        x = x + self_attention(g, normed, layer, c, window=c.window(index))
        x = x + gated_mlp(g, rms_norm(g, x, layer, "mlp_norm", c), layer, c)
    return head(g, rms_norm(g, x, w, "final_norm", c), w, c)


# Meta's own releases. What their params.json leaves unsaid is inferred from what it says.


def _meta_context(r: Reader) -> int:
    if r.settings.flag("use_scaled_rope", False):
        return 131_072
    by_theta = {500_000.0: 8192, 1_000_000.0: 16_384}  # Llama 3, Code Llama
    is_llama_1 = r.settings.get("norm_eps") == 1e-6
    return by_theta.get(r.settings.number("rope_theta", 10_000), 2048 if is_llama_1 else 4096)


def _meta_rope(r: Reader) -> Rope:
    params = r.settings
    if params.flag("use_scaled_rope", False):
        is_small_llama_3_2 = r.hidden_size in (2048, 3072)
        scaling = {
            "rope_type": "llama3",
            "factor": params.number("rope_scaling_factor", 32 if is_small_llama_3_2 else 8),
            "low_freq_factor": 1,
            "high_freq_factor": params.number("rope_high_freq_factor", 4),
            rope.ORIGINAL_CONTEXT: 8192,
        }
        params = params.updated({"rope_scaling": scaling})
    return rope.read_hf(params, r.head_dim, r.trained_context)


def _meta_vocab_size(r: Reader) -> int:
    is_left_to_tokenizer = r.settings.get("vocab_size") == -1
    return int(r.default("vocab_size") if is_left_to_tokenizer else r.stated("vocab_size"))


@dataclass(frozen=True, init=False, repr=False, eq=False)  # it adds no field, and these are slow
class MetaConfig(Config):
    """The keys of a params.json."""

    vocab_size: int = setting(hf=Key("vocab_size", _meta_vocab_size))
    hidden_size: int = setting(hf="dim")
    intermediate_size: int = setting(hf="hidden_dim")
    num_layers: int = setting(hf="n_layers")
    num_heads: int = setting(hf="n_heads")
    num_kv_heads: int = setting(hf="n_kv_heads")
    norm_eps: float = setting(hf="norm_eps", default=1e-5)
    trained_context: int = setting(hf="max_seq_len", default=_meta_context)
    rope: Rope = setting(hf=Key("rope_theta", _meta_rope))

    fixed = Fixed(hf={"moe": (), "moe_args": (), "quantization_args": (), "use_qk_norm": (False,)})


_META_TENSORS = (
    TensorRow("embedding", "tok_embeddings", "token_embd"),
    TensorRow("final_norm", "norm", "output_norm"),
    TensorRow("head", "output", "output"),
    *in_layers(
        TensorRow("attention_norm", "attention_norm", "attn_norm"),
        TensorRow("query", "attention.wq", "attn_q", _QUERY_PAIRS, _QUERY_PAIRS),
        TensorRow("key", "attention.wk", "attn_k", _KEY_PAIRS, _KEY_PAIRS),
        TensorRow("value", "attention.wv", "attn_v"),
        TensorRow("attention_output", "attention.wo", "attn_output"),
        TensorRow("mlp_norm", "ffn_norm", "ffn_norm"),
        TensorRow("gate", "feed_forward.w1", "ffn_gate"),
        TensorRow("up", "feed_forward.w3", "ffn_up"),
        TensorRow("down", "feed_forward.w2", "ffn_down"),
        hf="layers",
    ),
)


def _from_ollama(keys: Settings) -> dict[str, object]:
    """Its converter takes RoPE's width from the hidden size, even beside a stated head size."""
    size = keys.get("attention.head_dim")
    return {"rope.dimension_count": size} if size else {}


_HF = Family(
    "llama",
    gguf="llama",
    config=Config,
    tensors=TENSORS,
    forward=logits,
    claims=lambda keys: not keys.get("expert_count"),
    from_ollama=_from_ollama,
)
FAMILY = replace(
    _HF, meta=replace(_HF, config=MetaConfig, tensors=_META_TENSORS, ignored=r"rope\.freqs$")
)
