"""Qwen2 and Qwen2.5: Llama with biased queries, keys and values, and windows in later layers."""

from dataclasses import dataclass

from treadle.architectures import decoder
from treadle.architectures.decoder import DecoderConfig, Reader, sliding_windows
from treadle.architectures.families import llama
from treadle.architectures.family import Family
from treadle.architectures.hparams import Key, setting
from treadle.architectures.tensor_rows import Bias, TensorRow, in_layers
from treadle.checkpoints.rope import ORIGINAL_CONTEXT, hf_scaling
from treadle.checkpoints.settings import MAX_INTEGER


def _reach(r: Reader) -> int:
    """The length that the model reaches here, which may not be the one that its config states."""
    length: int = r.stated("trained_context")

    # Qwen has its users add YaRN to config.json, and leave the length there as it was.
    scaling = hf_scaling(r.settings)
    is_yarn = scaling.get("rope_type", scaling.get("type")) == "yarn"
    if is_yarn and "factor" in scaling and ORIGINAL_CONTEXT in scaling:
        scaled = round(scaling.number("factor") * scaling.integer(ORIGINAL_CONTEXT))
        length = max(length, min(scaled, MAX_INTEGER))

    # Dual chunk attention, which we lack, is plain attention until it shortens a distance: past
    # `chunk_size`, or from its third chunk on. It also scales scores past the original length.
    chunks = r.settings.section("dual_chunk_attention_config")
    if not chunks.values:
        return length
    size = chunks.integer("chunk_size")
    stride = size - chunks.integer("local_size", least=0)
    if stride <= 0:
        raise chunks.invalid("local_size", f"below chunk_size, {size}")
    return min(length, size, 2 * stride, chunks.integer(ORIGINAL_CONTEXT, 0, least=0) or size)


CONTEXT = Key("max_position_embeddings", _reach)  # as in every later Qwen


def _later_layers(r: Reader) -> list[bool]:
    first = r.settings.integer("max_window_layers", 28, least=0)
    return [layer >= first for layer in range(r.num_layers)]


@dataclass(frozen=True)
class Config(DecoderConfig):
    trained_context: int = setting(hf=CONTEXT, default=32_768)
    windows: tuple[int | None, ...] = sliding_windows(
        4096, switch=False, layer_types=True, slides=_later_layers
    )


TENSORS = decoder.TENSORS + in_layers(
    TensorRow("query", "self_attn.q_proj", "attn_q", bias=Bias(hf=True)),
    TensorRow("key", "self_attn.k_proj", "attn_k", bias=Bias(hf=True)),
    TensorRow("value", "self_attn.v_proj", "attn_v", bias=Bias(hf=True)),
    TensorRow("attention_output", "self_attn.o_proj", "attn_output"),
)

FAMILY = Family("qwen2", gguf="qwen2", config=Config, tensors=TENSORS, forward=llama.logits)
