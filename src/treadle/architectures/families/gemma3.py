"""Gemma 3: norms on both sides of attention and the MLP. Windowed layers have their own RoPE."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from treadle.architectures import blocks, decoder
from treadle.architectures.blocks import embed, gated_mlp, rms_norm, self_attention
from treadle.architectures.decoder import DecoderConfig, Reader, patterned_windows
from treadle.architectures.family import Family
from treadle.architectures.hparams import REQUIRED, Fixed, Key, setting
from treadle.architectures.tensor_rows import LESS_ONE, TensorRow, Tensors, in_layers
from treadle.architectures.towers.gemma3 import Gemma3Tower
from treadle.checkpoints import rope, transforms
from treadle.checkpoints.settings import Settings
from treadle.config import Block, ModelConfig, Rope
from treadle.graph import Graph, Value
from treadle.weights import Weights

_SMALL_DEPTHS, _SCALED_DEPTHS = (18, 26), (34, 48, 62)  # 270M and 1B; 4B, 12B and 27B
_MEAN_POOLING = 1  # as GGUF numbers it


def full_rope(config: Settings, head_dim: int, trained_context: int) -> Rope:
    """The RoPE of the layers without a window, from config.json."""
    config = rope.of_layer_type(config, "full_attention")
    if (scaling := rope.hf_scaling(config)).get("rope_type") != "proportional":
        scaling.require("partial_rotary_factor", (1,))
    return rope.read_hf(config, head_dim, trained_context, theta=1e6)


def _window_theta(r: Reader) -> float:
    own = r.settings.section("rope_parameters").section("sliding_attention")
    for key in sorted(own.values.keys() - {"rope_theta"}):
        own.require(key, ("default",) if key.endswith("type") else (1,))
    return own.number("rope_theta", r.stated("window_theta"))


def implied_scalar(c: Reader | ModelConfig, layers_of_27b: int = 62) -> int:
    """GGUF has no key for `query_scalar`, and llama.cpp knows the one exception by its depth."""
    return c.hidden_size // c.num_heads if c.num_layers == layers_of_27b else c.head_dim


@dataclass(frozen=True)
class Config(DecoderConfig):
    """The published configs leave out most of the settings that have these defaults."""

    num_heads: int = setting(default=8, gguf_default=REQUIRED)
    num_kv_heads: int = setting(default=4)
    head_dim: int = setting(default=256)
    trained_context: int = setting(default=131_072)
    tied_head: bool = setting(default=True)
    block: Block = setting(default=Block(activation="gelu_tanh"))
    windows: tuple[int | None, ...] = patterned_windows(4096, period=6)
    rope: Rope = setting(
        hf=Key("rope_parameters", lambda r: full_rope(r.settings, r.head_dim, r.trained_context))
    )
    window_theta: float = setting(
        hf=Key("rope_local_base_freq", _window_theta), gguf="rope.freq_base_swa", default=1e4
    )
    # Scores are divided by its root.
    query_scalar: float = setting(
        hf="query_pre_attn_scalar",
        gguf="treadle.query_scalar",
        default=256,
        gguf_default=implied_scalar,
    )
    logit_cap: float = setting(
        hf="final_logit_softcapping", gguf="final_logit_softcapping", default=0.0, least=0
    )

    llama_cpp_slides = True
    fixed = Fixed(
        hf={
            "hidden_act": ("gelu_pytorch_tanh", "gelu"),  # Transformers reads only the next key
            "hidden_activation": ("gelu_pytorch_tanh", "gelu_new"),
            "use_bidirectional_attention": (False,),
            "partial_rotary_factor": (1,),
        }
    )

    def layer_rope(self, layer: int) -> Rope:
        return Rope(self.window_theta, self.head_dim) if self.window(layer) else self.rope


NORMS = (
    TensorRow("final_norm", "model.norm", "output_norm"),
    *in_layers(
        TensorRow("attention_norm", "input_layernorm", "attn_norm"),
        TensorRow("query_norm", "self_attn.q_norm", "attn_q_norm"),
        TensorRow("key_norm", "self_attn.k_norm", "attn_k_norm"),
        TensorRow("post_attention_norm", "post_attention_layernorm", "post_attention_norm"),
        TensorRow("mlp_norm", "pre_feedforward_layernorm", "ffn_norm"),
        TensorRow("post_mlp_norm", "post_feedforward_layernorm", "post_ffw_norm"),
    ),
)
TENSORS = (*decoder.TENSORS, *(row._replace(hf_as=LESS_ONE) for row in NORMS))


def attention(g: Graph, x: Value, w: Weights, c: Config, index: int) -> Value:
    return self_attention(
        g,
        x,
        w,
        c,
        head_norm=rms_norm,
        scale=c.query_scalar**-0.5,
        window=c.window(index),
        rope=c.layer_rope(index),
        lookahead=True,  # an image's tokens see each other
    )


def layers(g: Graph, w: Weights, c: Config, attention: Callable[..., Value]) -> Value:
    x: Value = embed(g, w, c) * c.hidden_size**0.5
    for index, layer in enumerate(w.layers(c.num_layers)):
        mixed = attention(g, rms_norm(g, x, layer, "attention_norm", c), layer, c, index)
        x = x + rms_norm(g, mixed, layer, "post_attention_norm", c)
        hidden = gated_mlp(g, rms_norm(g, x, layer, "mlp_norm", c), layer, c)
        x = x + rms_norm(g, hidden, layer, "post_mlp_norm", c)
    return x


def logits(g: Graph, w: Weights, c: Config, attention: Callable[..., Value] = attention) -> Value:
    return head(g, layers(g, w, c, attention), w, c)


def head(g: Graph, x: Value, w: Weights, c: Config) -> Value:
    plain = blocks.head(g, rms_norm(g, x, w, "final_norm", c), w, c)
    return blocks.soft_capped(g, plain, c.logit_cap)


def with_scalar(c: Config, tensors: Tensors, scalar: int, name: str) -> tuple[Config, Tensors]:
    """An equal model with this `query_scalar`. Each layer's tensor of this name makes up for it."""
    factor = (scalar / c.query_scalar) ** 0.5
    scaled = {
        key: transforms.computed(tensor, lambda values: values * factor)
        for key, tensor in tensors.items()
        if factor != 1 and name in key.split(".")
    }
    return replace(c, query_scalar=scalar), tensors | scaled


def from_ollama(keys: Settings) -> dict[str, object]:
    """Its converter leaves defaults unsaid, and its engine mends the published sizes by depth."""
    if "vision.block_count" not in keys and "rope.local.freq_base" not in keys:
        return {}
    assumed: dict[str, object] = {"attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6}
    layers = keys.integer("block_count")
    is_windowed = keys.integer("attention.sliding_window", least=0) < keys.integer("context_length")
    if is_windowed and layers in _SCALED_DEPTHS:
        assumed |= {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
    changes = {key: keys.get(key, value) for key, value in assumed.items()}
    is_published = is_windowed and layers in (*_SMALL_DEPTHS, *_SCALED_DEPTHS)
    return changes | ({"final_logit_softcapping": None} if is_published else {})  # none has a cap


def _variant(keys: Settings) -> str | None:
    """Ollama files EmbeddingGemma under this architecture, with mean pooling.

    A model that pools its last token is causal, and so stays here.
    """
    is_mean = keys.prefix and keys.get("pooling_type") == _MEAN_POOLING
    embeds = keys.get("use_bidirectional_attention") or is_mean
    return "gemma3_embedding" if embeds else None


FAMILY = Family(
    "gemma3",
    aliases=("gemma3_text",),
    gguf="gemma3",
    config=Config,
    tensors=TENSORS,
    forward=logits,
    vision=Gemma3Tower,
    variant=_variant,
    from_ollama=from_ollama,
    hf_prefixes={"model.language_model.": "model.", "language_model.": ""},
    for_llama_cpp=lambda c, tensors: with_scalar(c, tensors, implied_scalar(c), "query_norm"),
)
