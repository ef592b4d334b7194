"""Gemma 4's tower: a picture of any shape, scaled to a budget of tokens of 3 x 3 patches each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from treadle.architectures.hparams import ConfigReader, Fixed, setting
from treadle.architectures.tensor_rows import (
    Parameter,
    Reordered,
    TensorRow,
    Tensors,
    TensorTable,
    Transform,
    in_layers,
)
from treadle.architectures.towers import transformer
from treadle.architectures.towers.transformer import COLUMN, ROW, PatchKernel, VisionTransformer
from treadle.architectures.vision import CHANNELS, Pixels, text_size
from treadle.checkpoints.settings import Settings
from treadle.config import Rope
from treadle.graph import Graph, Projection, Value
from treadle.weights import Tensor, Weights

if TYPE_CHECKING:
    from PIL.Image import Image

_ROPE_THETA = 100
_MAX_TOKENS = 1120  # the largest budget that the models were trained with
_BOUNDS = ("input_min", "input_max", "output_min", "output_max")


def _halves_apart(c: "Gemma4Tower", heads: int) -> NDArray[np.intp]:
    """Both formats rotate each half of a head by itself. We rotate one half against the other."""
    return np.arange(heads * c.head_dim).reshape(heads, 2, 2, -1).swapaxes(1, 2).ravel()


def channels_last(c: "Gemma4Tower") -> NDArray[np.intp]:
    """A folder's patch is [y, x, channel], and ours is [channel, y, x]."""
    return np.arange(c.patch_width).reshape(CHANNELS, -1).T.ravel()


def _stored_table_side(r: ConfigReader[Any]) -> int:
    """A table that is missing or misshapen is refused when it is taken."""
    shape = r.tensors["positions"].shape if "positions" in r.tensors else ()
    return shape[1] if len(shape) == 3 else 1


class _Scalar(Transform):
    """A number is stored without any axis, or with one."""

    def read(self, stored: Tensor, c: Any) -> list[Tensor]:
        return [stored.reshaped(1)]


def _clamped(name: str, hf: str, gguf: str, order: Transform | None = None) -> list[TensorRow]:
    """The rows of a matrix, and of the bounds on its input and its output."""
    return [TensorRow(name, f"{hf}.linear", gguf, order, order)] + [
        TensorRow(f"{name}.{b}", Parameter(f"{hf}.{b}"), Parameter(f"{gguf}.{b}"), _Scalar())
        for b in _BOUNDS
    ]


_HEAD = Reordered(lambda c: _halves_apart(c, 1))
_HEADS = Reordered(lambda c: _halves_apart(c, c.num_heads))
PIXELS = Reordered(channels_last, columns=True)
_TENSORS = (
    TensorRow("patches", "patch_embedder.input_proj", "v.patch_embd", PIXELS, PatchKernel()),
    TensorRow("positions", Parameter("patch_embedder.position_embedding_table"), "v.position_embd"),
    *in_layers(
        TensorRow("attention_norm", "input_layernorm", "ln1"),
        *_clamped("query", "self_attn.q_proj", "attn_q", _HEADS),
        *_clamped("key", "self_attn.k_proj", "attn_k", _HEADS),
        *_clamped("value", "self_attn.v_proj", "attn_v"),
        TensorRow("query_norm", "self_attn.q_norm", "attn_q_norm", _HEAD, _HEAD),
        TensorRow("key_norm", "self_attn.k_norm", "attn_k_norm", _HEAD, _HEAD),
        *_clamped("attention_output", "self_attn.o_proj", "attn_out"),
        TensorRow("post_attention_norm", "post_attention_layernorm", "attn_post_norm"),
        TensorRow("mlp_norm", "pre_feedforward_layernorm", "ln2"),
        *_clamped("gate", "mlp.gate_proj", "ffn_gate"),
        *_clamped("up", "mlp.up_proj", "ffn_up"),
        *_clamped("down", "mlp.down_proj", "ffn_down"),
        TensorRow("post_mlp_norm", "post_feedforward_layernorm", "ffn_post_norm"),
        hf="encoder.layers",
        gguf="v.blk",
    ),
    TensorRow("pooled_mean", Parameter("std_bias"), Parameter("v.std_bias")),
    TensorRow("pooled_scale", Parameter("std_scale"), Parameter("v.std_scale")),
    TensorRow("projection", "embedding_projection", "mm.input_projection"),
)


@dataclass(frozen=True, kw_only=True)
class Gemma4Tower(VisionTransformer):
    projector = "gemma4v"
    ollama = ("gemma4",)
    image_token = "<|image|>"
    video_token = "<|video|>"
    audio_token = "<|audio|>"
    prefix = r"(model\.)?(vision_tower|embed_vision)\."
    ignored = r"(mm\.)?a\."  # an mmproj file's audio tower
    tensors = TensorTable(_TENSORS)
    llama_style = True
    attention_scale = 1.0
    assumed_processor = MappingProxyType({"image_mean": 0, "image_std": 1, "do_normalize": False})
    fixed_keys = MappingProxyType({"use_gelu": True, "vision.image_size": 224})  # an unused size
    fixed = Fixed(
        hf={"hidden_activation": ("gelu_pytorch_tanh",), "attention_bias": (False,)},
        gguf={"use_silu": (False,)},
    )

    hidden_size: int = setting(default=768)
    intermediate_size: int = setting(default=3072)
    num_layers: int = setting(default=16)
    num_heads: int = setting(default=12, check=transformer.check_rotary_heads)
    norm_eps: float = setting(hf="rms_norm_eps")
    merge_size: int = setting(
        hf="pooling_kernel_size", gguf="vision.projector.scale_factor", default=3
    )
    table_side: int = setting(
        hf="position_embedding_size", default=10_240, gguf_default=_stored_table_side
    )
    budget: int = setting(gguf="treadle.image_tokens", default=280)  # without `max_image_tokens`

    @property
    def rope(self) -> Rope:
        return transformer.axial_rope(_ROPE_THETA, self.head_dim, (COLUMN, ROW))

    @property
    def embedding_scale(self) -> float:
        return math.sqrt(self.output_size)

    # The picture and the prompt.

    @property
    def default_limit(self) -> int:
        return self.budget

    def max_tokens(self, limit: int) -> int:
        return max(min(limit, _MAX_TOKENS, self.table_side // self.merge_size), 1)

    def resize(self, picture: "Image", limit: int) -> Pixels:
        """Scales up or down to the most whole tokens that the budget holds, keeping the shape."""
        from PIL.Image import Resampling

        unit, most, sides = self.token_side, self.max_tokens(limit), picture.size
        factor = math.sqrt(most * unit**2 / math.prod(sides))
        counts = [math.floor(factor * side / unit) for side in sides]
        if 0 in counts:  # a strip, one token thick
            length = min(max(sides) // min(sides), most)
            counts = [length, 1] if sides[0] > sides[1] else [1, length]
        return np.asarray(picture.resize((counts[0] * unit, counts[1] * unit), Resampling.BICUBIC))

    def tokens(self, height: int, width: int) -> Sequence[int | str]:
        return ["<|image>", height * width // self.token_side**2, "<image|>"]

    # The trace.

    def tables(self, w: Weights) -> Tensors:
        return {"positions": w.take("positions", 2, self.table_side, self.hidden_size)}

    def position_embeddings(
        self, table: NDArray[np.float32], down: NDArray[np.intp], across: NDArray[np.intp]
    ) -> NDArray[np.float32]:
        summed: NDArray[np.float32] = table[0, across] + table[1, down]
        return summed

    def features(self, g: Graph, w: Weights) -> Value:
        patches, positions = g.input(self.patch_width), g.input(self.hidden_size)
        x = self.linear(g, (patches - 0.5) * 2, w, "patches", self.hidden_size) + positions
        for layer in w.layers(self.num_layers):
            x = self.layer(g, x, layer)
        x = self.pooled(g, x) * math.sqrt(x.width)
        if "pooled_mean" in w:
            x = (x - w.take("pooled_mean", x.width)) * w.take("pooled_scale", x.width)
        return self.projected(g, x, w)

    def projected(self, g: Graph, x: Value, w: Weights) -> Value:
        """A token's features at the language model's width."""
        x = g.rms_norm(x, Tensor.of(np.ones(x.width)), self.norm_eps)
        return g.linear(x, Projection(w.take("projection", self.output_size, x.width)))

    def layer(self, g: Graph, x: Value, w: Weights) -> Value:
        attended = self.attention(g, self.norm(g, x, w, "attention_norm"), w)
        x = x + self.norm(g, attended, w, "post_attention_norm")
        return x + self.norm(g, self.mlp(g, self.norm(g, x, w, "mlp_norm"), w), w, "post_mlp_norm")

    def heads(self, g: Graph, x: Value, w: Weights) -> list[Value]:
        size = self.head_dim
        weights = w.take("query_norm", size), w.take("key_norm", size), Tensor.of(np.ones(size))
        pairs = zip(super().heads(g, x, w), weights, strict=True)
        return [g.rms_norm(heads, weight, self.norm_eps) for heads, weight in pairs]

    def linear(self, g: Graph, x: Value, w: Weights, name: str, width: int) -> Value:
        """The smaller models were trained with each product's input and output clamped."""
        if f"{name}.input_min" not in w:
            return super().linear(g, x, w, name, width)
        bounds = [w.take(f"{name}.{bound}", 1).floats().item() for bound in _BOUNDS]
        return g.clamp(super().linear(g, g.clamp(x, *bounds[:2]), w, name, width), *bounds[2:])

    # The files.

    @classmethod
    def check_layers(cls, tower: Settings) -> None:
        """Refuses a `vision_config` whose attention we do not run."""
        heads = tower.integer("num_attention_heads", 12)
        shape = {"num_key_value_heads": 12, "head_dim": 64}
        stated = tower.updated({key: tower.get(key, default) for key, default in shape.items()})
        stated.require("num_key_value_heads", (heads,))
        stated.require("head_dim", (tower.integer("hidden_size", 768) // heads,))
        transformer.require_rope(tower, _ROPE_THETA)

    @classmethod
    def from_ollama(cls, keys: Settings, tensors: Tensors) -> tuple[Settings, Tensors]:
        """The bounds may be there a second time, packed into one tensor."""
        if "v.blk.0.attn_q.input_min" in tensors:
            tensors = {name: tensor for name, tensor in tensors.items() if name != "v.clamp_data"}
        return super().from_ollama(keys, tensors)

    @classmethod
    def read_folder(cls, config: Settings, processor: Settings) -> dict[str, Any]:
        cls.check_layers(tower := config.section("vision_config"))
        processor.require("resample", (3,))  # bicubic
        for key, default in ("patch_size", 16), ("pooling_kernel_size", 3):
            processor.require(key, (tower.integer(key, default),))
        if not processor.flag("do_normalize"):
            processor = processor.updated({"do_normalize": True, "image_mean": 0, "image_std": 1})
        return super().read_folder(config, processor) | {
            "output_size": text_size(config, 2304),
            "budget": processor.integer("max_soft_tokens", 280),
        }
