"""The settings and tensors that most decoders have, in the spelling that began with Llama."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from treadle.architectures.hparams import REQUIRED, ConfigReader, Fixed, Key, setting
from treadle.architectures.tensor_rows import Bias, TensorRow, Tensors, in_layers
from treadle.checkpoints import rope as rotary
from treadle.config import ModelConfig, Rope
from treadle.errors import ModelError

MAX_HEAD_DIM = 4096
ACTIVATIONS = {  # a setting's `choices`
    **{name: name for name in ("silu", "gelu", "gelu_tanh", "relu")},
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh"),
    "gelu_python": "gelu",
    "swish": "silu",
}
ATTENTION_BIAS, MLP_BIAS = Bias(hf="attention_bias"), Bias(hf="mlp_bias")
_WINDOW_KEYS = {"hf": "sliding_window", "gguf": "attention.sliding_window"}
_LAYER_TYPES_KEYS = {"hf": "layer_types", "gguf": "treadle.layer_types"}
_PATTERN_KEY = "attention.sliding_window_pattern"
_LAYER_TYPES = ("full_attention", "sliding_attention")

Reader = ConfigReader[Any]

TENSORS = (
    TensorRow("embedding", "model.embed_tokens", "token_embd"),
    TensorRow("final_norm", "model.norm", "output_norm"),
    TensorRow("head", "lm_head", "output"),
    *in_layers(
        TensorRow("attention_norm", "input_layernorm", "attn_norm"),
        TensorRow("query", "self_attn.q_proj", "attn_q", bias=ATTENTION_BIAS),
        TensorRow("key", "self_attn.k_proj", "attn_k", bias=ATTENTION_BIAS),
        TensorRow("value", "self_attn.v_proj", "attn_v", bias=ATTENTION_BIAS),
        TensorRow("attention_output", "self_attn.o_proj", "attn_output", bias=ATTENTION_BIAS),
        TensorRow("mlp_norm", "post_attention_layernorm", "ffn_norm"),
        TensorRow("gate", "mlp.gate_proj", "ffn_gate", bias=MLP_BIAS),
        TensorRow("up", "mlp.up_proj", "ffn_up", bias=MLP_BIAS),
        TensorRow("down", "mlp.down_proj", "ffn_down", bias=MLP_BIAS),
    ),
)


def qkv_rows(c: ModelConfig) -> dict[str, int]:
    """The parts of a `Fused` attention matrix."""
    heads = {"query": c.num_heads, "key": c.num_kv_heads, "value": c.num_kv_heads}
    return {name: count * c.head_dim for name, count in heads.items()}


def with_own_head(c: ModelConfig, tensors: Tensors) -> tuple[ModelConfig, Tensors]:
    """A family's `for_llama_cpp`, where llama.cpp wants a head even if it is the embedding."""
    return c, {"head": tensors["embedding"], **tensors}


def hf_rope(theta: float = rotary.DEFAULT_THETA, share: float = 1) -> Key:
    """The usual RoPE keys, with defaults for the base and for the share of a head that rotates."""
    return Key(
        "rope_parameters",
        read=lambda r: rotary.read_hf(r.settings, r.head_dim, r.trained_context, theta, share),
    )


def sliding_windows(
    default: int = 0,
    *,
    switch: bool | None = None,
    layer_types: bool = False,
    slides: Callable[[Reader], Sequence[bool]] | None = None,
) -> Any:
    """The `windows` setting of a family that has them. The arguments describe its config.json.

    `default` is the size if none is stated, and `switch` is the default of `use_sliding_window` if
    the family obeys that. The layers that slide are those that its `layer_types` say, or else those
    that `slides` picks, or else all.
    """

    def read_hf(r: Reader) -> tuple[int | None, ...]:
        return _windows(r, _window_size(r, default, switch), layer_types, slides)

    return setting(
        hf=Key(_WINDOW_KEYS["hf"], read_hf, also=("layer_types",) if layer_types else ()),
        gguf=Key(_WINDOW_KEYS["gguf"], lambda r: _windows(r, _window_size(r)), _window_keys),
    )


def patterned_windows(default: int, period: int, *, gguf_default: int = 0) -> Any:
    """The `windows` setting of a family whose config has `llama_cpp_slides`.

    The defaults are the size if none is stated. Unless the file has a period of its own or lists
    the layers, the last of every `period` is full, and the others slide.
    """

    def slides(r: Reader) -> list[bool]:
        key = "sliding_window_pattern" if r.format == "hf" else _PATTERN_KEY
        if isinstance(r.settings.get(key), list):
            return r.settings.per_layer(key, r.num_layers, (True, False))
        stated = r.settings.integer(key, period)
        return [(layer + 1) % stated != 0 for layer in range(r.num_layers)]

    def read(r: Reader) -> tuple[int | None, ...]:
        size = _window_size(r, default if r.format == "hf" else gguf_default)
        return _windows(r, size, slides=slides)

    def write(c: ModelConfig) -> dict[str, Any]:
        return {
            _WINDOW_KEYS["gguf"]: next(filter(None, c.windows), 0),
            _PATTERN_KEY: [c.window(layer) is not None for layer in range(c.num_layers)],
        }

    return setting(
        hf=Key(_WINDOW_KEYS["hf"], read, also=("layer_types",)),
        gguf=Key(_WINDOW_KEYS["gguf"], read, write),
    )


def _window_size(r: Reader, default: int = 0, switch: bool | None = None) -> int:
    """Zero or less means none. So does a null, where an absent key means the default."""
    key, settings = _WINDOW_KEYS[r.format], r.settings
    size = settings.integer(
        key, 0 if settings.prefix + key in settings.values else default, least=-1
    )
    return size if switch is None or settings.flag("use_sliding_window", switch) else 0


def _windows(
    r: Reader,
    size: int,
    layer_types: bool = True,
    slides: Callable[[Reader], Sequence[bool]] | None = None,
) -> tuple[int | None, ...]:
    """Each layer's window, or nothing if no layer has one."""
    if layer_types and (key := _LAYER_TYPES_KEYS[r.format]) in r.settings:
        kinds = r.settings.per_layer(key, r.num_layers, _LAYER_TYPES[: 2 if size > 0 else 1])
        sliding: Sequence[bool] = [kind == "sliding_attention" for kind in kinds]
    else:
        sliding = slides(r) if slides else [True] * r.num_layers
    return tuple(size if on else None for on in sliding) if size > 0 and any(sliding) else ()


def _window_keys(c: ModelConfig) -> dict[str, Any]:
    kinds = [_LAYER_TYPES[window is not None] for window in c.windows]
    return {
        _WINDOW_KEYS["gguf"]: next(filter(None, c.windows), None),
        _LAYER_TYPES_KEYS["gguf"]: kinds if None in c.windows else None,
    }


def _refuse_windows(r: Reader) -> tuple[()]:
    """Accepts only a window that covers the whole context, or that a registration implements."""
    if _WINDOW_KEYS["hf"] in r.extra:
        return ()
    if 0 < _window_size(r, switch=True) < max(r.context, r.trained_context):
        r.settings.require(_WINDOW_KEYS[r.format], ())
    return ()


def _stored_rows(name: str) -> Callable[[Reader], int | None]:
    return lambda r: next(iter(r.tensors[name].shape), None) if name in r.tensors else REQUIRED


def _gguf_layers(r: Reader) -> int:
    """`block_count` includes the predictors."""
    layers: int = r.stated("num_layers") - r.predictor_layers
    if layers < 1:
        raise r.invalid("predictor_layers", "less than the count of blocks")
    return layers


def _check_layers(r: Reader, layers: int) -> str | None:
    stored = len({name.split(".")[1] for name in r.tensors if name.startswith("layers.")})
    return f"the number of layers stored, {stored}" if layers > stored else None


def check_kv_heads(r: Reader, kv_heads: int) -> str | None:
    return f"a divisor of the {r.num_heads} heads" if r.num_heads % kv_heads else None


def _width_per_head(r: Reader) -> int:
    if r.hidden_size % r.num_heads:
        raise r.invalid("num_heads", f"a divisor of the width, {r.hidden_size}")
    return int(r.hidden_size // r.num_heads)


def check_head_dim(r: Reader, head_dim: int) -> None:
    if head_dim > MAX_HEAD_DIM:
        raise ModelError(f"the model's head size is {head_dim:,}; the limit is {MAX_HEAD_DIM:,}")


# For a family that stores layers after its own, to predict further tokens.
GGUF_PREDICTORS = Key("nextn_predict_layers", write=lambda c: c.predictor_layers or None)


@dataclass(frozen=True)
class DecoderConfig(ModelConfig):
    """Where the fields of a `ModelConfig` come from. A family's `Config` amends this."""

    vocab_size: int = setting(hf="vocab_size", gguf="vocab_size", default=_stored_rows("embedding"))
    hidden_size: int = setting(hf="hidden_size", gguf="embedding_length")
    intermediate_size: int = setting(
        hf="intermediate_size",
        gguf="feed_forward_length",
        default=_stored_rows("layers.0.up"),
        gguf_default=_stored_rows("layers.0.up"),
    )
    num_layers: int = setting(
        hf="num_hidden_layers",
        gguf=Key("block_count", _gguf_layers, lambda c: c.num_layers + c.predictor_layers),
        check=_check_layers,
    )
    predictor_layers: int = setting(default=0, gguf_default=0, least=0)
    num_heads: int = setting(hf="num_attention_heads", gguf="attention.head_count")
    num_kv_heads: int = setting(
        hf="num_key_value_heads",
        gguf="attention.head_count_kv",
        default=lambda r: r.num_heads,
        gguf_default=lambda r: r.num_heads,
        check=check_kv_heads,
    )
    head_dim: int = setting(
        hf="head_dim",
        gguf="attention.key_length",
        default=_width_per_head,
        gguf_default=_width_per_head,
        check=check_head_dim,
    )
    value_dim: int = setting(
        gguf="attention.value_length",
        default=lambda r: r.head_dim,
        check=lambda r, _: r.settings.require("attention.value_length", (r.head_dim,)),
    )
    norm_eps: float = setting(
        hf="rms_norm_eps",
        gguf="attention.layer_norm_rms_epsilon",
        default=1e-6,
        gguf_default=REQUIRED,
    )
    trained_context: int = setting(
        hf="max_position_embeddings", gguf="context_length", default=2048, gguf_default=REQUIRED
    )
    context: int = setting(default=lambda r: r.trained_context)
    tied_head: bool = setting(hf="tie_word_embeddings", default=False)
    rotates: bool = setting(default=lambda r: "position_embedding" not in r.tensors)
    rope: Rope = setting(
        hf=hf_rope(),
        gguf=Key(
            "rope.freq_base",
            read=lambda r: rotary.read_gguf(r.settings, r.tensors, r.head_dim, r.trained_context),
            write=lambda c: rotary.gguf_keys(c.rope, c.rope_tensors),
        ),
    )
    windows: tuple[int | None, ...] = setting(
        hf=Key(_WINDOW_KEYS["hf"], _refuse_windows),
        gguf=Key(_WINDOW_KEYS["gguf"], _refuse_windows, _window_keys),
    )
    extra: Mapping[str, Any] = setting(default=lambda _: {})

    # The tensors of RoPE scaling that llama.cpp loads for this family.
    rope_tensors: ClassVar[tuple[str, ...]] = ()
    # Whether llama.cpp obeys this family's windows. Otherwise every layer sees the whole context.
    llama_cpp_slides: ClassVar[bool] = False
    fixed = Fixed(
        hf={
            "hidden_act": ("silu", "swish"),
            "rope_interleaved": (False,),
            "rope_traditional": (False,),
            "is_causal": (True,),
            "layer_types": ("full_attention",),
            "num_local_experts": (0,),
            "num_experts": (0,),
            "n_routed_experts": (0,),
            "attn_logit_softcapping": (),
            "final_logit_softcapping": (),
            "clip_qkv": (),
            "quantization": (),  # MLX's
        },
        gguf={
            "expert_count": (0,),
            "attention.causal": (True,),
            "attention.scale": (0,),
            "attention.clamp_kqv": (0,),
            "attention.max_alibi_bias": (0,),
            "attn_logit_softcapping": (0,),
            "final_logit_softcapping": (0,),
            "embedding_scale": (0, 1),
            "residual_scale": (0, 1),
            "logit_scale": (0, 1),
            "rope.scaling.alpha": (0,),
            "rope.scaling.yarn_log_multiplier": (0,),
            "rope.scaling.yarn_ext_factor": (-1, 1),
        },
    )

    def llama_cpp_ignores(self) -> dict[str, bool]:
        """Settings in the user's words, and whether llama.cpp would silently miss this model's."""
        return {"RoPE scaling": rotary.llama_cpp_misses_scaling(self.rope, self.rope_tensors)}
