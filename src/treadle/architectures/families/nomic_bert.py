"""Nomic BERT: BERT with RoPE and a gated MLP. Its configs have GPT-2's words, or Llama's."""

from dataclasses import dataclass

from treadle.architectures import decoder, encoder, pooling
from treadle.architectures.blocks import gated_mlp, layer_norm
from treadle.architectures.decoder import Reader
from treadle.architectures.encoder import EncoderConfig
from treadle.architectures.families import bert
from treadle.architectures.family import Family
from treadle.architectures.hparams import Fixed, Key, setting
from treadle.architectures.tensor_rows import Fused, TensorRow, in_layers
from treadle.checkpoints import rope
from treadle.config import Rope
from treadle.graph import Graph, Value
from treadle.weights import Weights


def _rope(r: Reader) -> Rope:
    theta = r.settings.number("rotary_emb_base", 1000)
    return rope.read_hf(r.settings, r.head_dim, r.trained_context, theta)


@dataclass(frozen=True)
class Config(EncoderConfig):
    hidden_size: int = setting(hf=("hidden_size", "n_embd"))
    num_layers: int = setting(hf=("num_hidden_layers", "n_layer"))
    num_heads: int = setting(hf=("num_attention_heads", "n_head"))
    norm_eps: float = setting(hf=("layer_norm_eps", "layer_norm_epsilon"))
    # `n_positions` is further, and is reached only by a RoPE that changes with each text's length.
    trained_context: int = setting(
        hf=("max_trained_positions", "max_position_embeddings"), default=2048
    )
    activation: str = setting(default="silu")
    rope: Rope = setting(hf=Key("rope_parameters", _rope))

    fixed = Fixed(
        hf={
            "activation_function": ("swiglu",),
            "causal": (False,),
            "prenorm": (False,),
            "parallel_block": (False,),
            "use_rms_norm": (False,),
            "moe_every_n_layers": (0,),
            "rotary_emb_fraction": (1,),
            "rotary_emb_interleaved": (False,),
            "rotary_emb_scale_base": (),
        }
    )

    def llama_cpp_ignores(self) -> dict[str, bool]:
        return super().llama_cpp_ignores() | {"activation": self.activation != "silu"}


_QKV = Fused(decoder.qkv_rows)

TENSORS = (
    TensorRow("embedding", "embeddings.word_embeddings", "token_embd"),
    TensorRow("token_types", "embeddings.token_type_embeddings", "token_types", quantized=False),
    TensorRow("embedding_norm", "emb_ln", "token_embd_norm"),
    TensorRow("pooler", "pooler.dense", "cls", quantized=False),
    TensorRow("classifier", "classifier", "cls.output", quantized=False),
    *pooling.DENSE_ROWS,
    *in_layers(
        TensorRow("qkv", "attn.Wqkv", "attn_qkv", _QKV, _QKV),
        TensorRow("attention_output", "attn.out_proj", "attn_output"),
        TensorRow("attention_norm", "norm1", "attn_output_norm"),
        TensorRow("up", "mlp.fc11", "ffn_up"),
        TensorRow("gate", "mlp.fc12", "ffn_gate"),
        TensorRow("down", "mlp.fc2", "ffn_down"),
        TensorRow("mlp_norm", "norm2", "layer_output_norm"),
        hf="encoder.layers",
    ),
)


def states(g: Graph, w: Weights, c: Config) -> dict[str, Value]:
    encoder.require_pooler(w, c)
    x = encoder.embeddings(g, w, c)
    for layer in w.layers(c.num_layers):
        x = layer_norm(g, x + encoder.attention(g, x, layer, c), layer, "attention_norm", c)
        x = layer_norm(g, x + gated_mlp(g, x, layer, c), layer, "mlp_norm", c)
    return pooling.outputs(x, w, c)


FAMILY = Family(
    "nomic_bert",
    gguf="nomic-bert",
    config=Config,
    tensors=TENSORS,
    forward=states,
    hf_prefixes={"bert.": "", "nomic_bert.": ""},
    ignored=rf"{bert.IGNORED}|rotary_emb\.inv_freq$",
    for_llama_cpp=pooling.without_spare,
)
