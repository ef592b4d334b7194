"""GLM-4.5 to 4.7: grouped-query attention that rotates half a head, and DeepSeek-V3's experts."""

from dataclasses import dataclass

from treadle.architectures import decoder, mixture, prediction
from treadle.architectures.blocks import embed, head, rms_norm, self_attention
from treadle.architectures.decoder import GGUF_PREDICTORS, hf_rope
from treadle.architectures.family import Family
from treadle.architectures.hparams import Fixed, setting
from treadle.architectures.mixture import LeadingDenseConfig, mlp_or_experts
from treadle.architectures.tensor_rows import Bias, TensorRow, in_layers
from treadle.config import Rope
from treadle.graph import Graph, Value
from treadle.weights import Weights

PREDICTOR_KEYS = ("num_nextn_predict_layers", "num_mtp_layers")


@dataclass(frozen=True)
class Config(LeadingDenseConfig):
    num_kv_heads: int = setting(default=8)
    norm_eps: float = setting(default=1e-5)
    trained_context: int = setting(default=131_072)
    predictor_layers: int = setting(hf=PREDICTOR_KEYS, gguf=GGUF_PREDICTORS, default=1)
    rope: Rope = setting(hf=hf_rope(share=0.5))
    head_norms: bool = setting(
        hf="use_qk_norm", default=False, gguf_default=lambda r: "layers.0.query_norm" in r.tensors
    )
    leading_dense: int = setting(default=1, gguf_default=0)
    shared_count: int = setting(default=1, gguf_default=0)
    sigmoid_router: bool = setting(default=True)
    normalize_routes: bool = setting(gguf_default=False)

    llama_cpp_reads_norm = True
    fixed = Fixed(gguf={"rope.dimension_sections": (0,)})  # GLM-4.5V's M-RoPE


TENSORS = (
    *decoder.TENSORS,
    *mixture.TENSORS,
    *prediction.TENSORS,
    *in_layers(
        TensorRow("query_norm", "self_attn.q_norm", "attn_q_norm"),
        TensorRow("key_norm", "self_attn.k_norm", "attn_k_norm"),
        TensorRow("attention_output", "self_attn.o_proj", "attn_output", bias=Bias(hf=False)),
        TensorRow("mlp_norm", "post_attention_layernorm", "post_attention_norm"),
    ),
)


def _layer(g: Graph, x: Value, w: Weights, c: Config, index: int) -> Value:
    normed = rms_norm(g, x, w, "attention_norm", c)
    x = x + self_attention(g, normed, w, c, head_norm=rms_norm if c.head_norms else None)
    if index not in c.dense_layers:
        w.take("choice_bias", c.expert_count)  # the block would run without it
    return x + mlp_or_experts(g, rms_norm(g, x, w, "mlp_norm", c), w, c, index)


def logits(g: Graph, w: Weights, c: Config) -> Value:
    x = embed(g, w, c)
    for index, layer in enumerate(w.layers(c.num_layers)):
        x = _layer(g, x, layer, c, index)
    return head(g, rms_norm(g, x, w, "final_norm", c), w, c)


FAMILY = Family(
    "glm4_moe",
    gguf="glm4moe",
    config=Config,
    tensors=TENSORS,
    forward=logits,
    predictor=prediction.Predictor(_layer),
)
