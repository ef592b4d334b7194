"""Pixtral's tower, as Mistral 3 has it: a picture at its own size, 2 x 2 patches to a token."""

import math
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle.architectures.hparams import ConfigReader, Key, setting
from treadle.architectures.tensor_rows import (
    RotaryPairs,
    TensorRow,
    Tensors,
    TensorTable,
    in_layers,
)
from treadle.architectures.towers import transformer
from treadle.architectures.towers.transformer import PatchKernel, VisionTransformer
from treadle.architectures.vision import CLIP_STATISTICS, Pixels, text_size
from treadle.checkpoints.settings import Settings
from treadle.checkpoints.transforms import check_rows, gather_rows
from treadle.config import Rope
from treadle.graph import Graph, Projection, Value
from treadle.graph.ops import ActivationName
from treadle.weights import Weights

if TYPE_CHECKING:
    from PIL.Image import Image

_ROPE_THETA = 10_000
_BREAK = "[IMG_BREAK]"
_PAIRS = RotaryPairs(lambda c: (c.num_heads, c.head_dim))
_TENSORS = (
    TensorRow("patches", "patch_conv", "v.patch_embd", PatchKernel(), PatchKernel()),
    TensorRow("patch_norm", "ln_pre", "v.pre_ln"),
    *in_layers(
        TensorRow("attention_norm", "attention_norm", "ln1"),
        TensorRow("query", "attention.q_proj", "attn_q", gguf_as=_PAIRS),
        TensorRow("key", "attention.k_proj", "attn_k", gguf_as=_PAIRS),
        TensorRow("value", "attention.v_proj", "attn_v"),
        TensorRow("attention_output", "attention.o_proj", "attn_out"),
        TensorRow("mlp_norm", "ffn_norm", "ln2"),
        TensorRow("gate", "feed_forward.gate_proj", "ffn_gate"),
        TensorRow("up", "feed_forward.up_proj", "ffn_up"),
        TensorRow("down", "feed_forward.down_proj", "ffn_down"),
        hf="transformer.layers",
        gguf="v.blk",
    ),
    TensorRow("merger_norm", "norm", "mm.input_norm"),
    TensorRow("merger", "patch_merger.merging_layer", "mm.patch_merger"),
    TensorRow("projection_up", "linear_1", "mm.1"),
    TensorRow("projection_down", "linear_2", "mm.2"),
)


def _gguf_activation(r: ConfigReader[Any]) -> str:
    used = [name for name in ("silu", "gelu") if r.settings.flag(f"use_{name}", False)]
    if len(used) != 1:
        raise r.settings.invalid("use_silu", "true if clip.use_gelu is not, and only then")
    return used[0]


@dataclass(frozen=True, kw_only=True)
class PixtralTower(VisionTransformer):
    projector = "pixtral"
    plugs_into = ("llama", "mistral3")
    ollama = ("mistral3",)
    ollama_names = MappingProxyType(
        {
            ".patch_conv.": ".patch_embd.",
            ".encoder_norm.": ".pre_ln.",
            ".attn_norm.": ".ln1.",
            ".ffn_norm.": ".ln2.",
            ".attn_output.": ".attn_out.",
            "mm.norm.": "mm.input_norm.",
            ".merging_layer.": ".",
            "mm.linear_": "mm.",
        }
    )
    image_token = "[IMG]"
    prefix = r"(model\.)?(vision_tower|multi_modal_projector)\."
    tensors = TensorTable(_TENSORS)
    token_rows = MappingProxyType({"v.token_embd.img_break": _BREAK})
    llama_style = True
    assumed_processor = CLIP_STATISTICS

    hidden_size: int = setting(default=1024)
    intermediate_size: int = setting(default=4096)
    num_layers: int = setting(default=24)
    num_heads: int = setting(default=16, check=transformer.check_rotary_heads)
    norm_eps: float = setting(default=1e-5)
    merger_eps: float = setting(gguf="treadle.merger_epsilon", default=lambda r: r.norm_eps)
    merge_size: int = setting(gguf="vision.spatial_merge_size")
    longest_edge: int = setting(gguf="vision.image_size")  # a larger picture is scaled down
    hidden_act: ActivationName = setting(
        hf="hidden_act",
        gguf=Key("use_silu", _gguf_activation, lambda c: {f"use_{c.hidden_act}": True}),
        default="gelu",
        choices={"silu": "silu", "gelu": "gelu"},
    )

    @property
    def activation(self) -> ActivationName:
        return self.hidden_act

    @property
    def rope(self) -> Rope:
        """Rows and columns take a plain RoPE's frequencies in turn."""
        size = self.head_dim
        divisors = (1.0,) * (size // 4) + (_ROPE_THETA ** (2 / size),) * (size // 4)
        return replace(transformer.axial_rope(_ROPE_THETA, size), divisors=divisors)

    # The picture and the prompt.

    def max_tokens(self, limit: int) -> int:
        return min(math.ceil(self.longest_edge / self.token_side) ** 2, limit)

    def resize(self, picture: "Image", limit: int) -> Pixels:
        """Scales down to the longest edge, and up to whole tokens. A limit lowers the edge."""
        from PIL.Image import Resampling

        unit, edge = self.token_side, min(self.longest_edge, max(picture.size))
        while True:
            shrink = max(picture.size) / edge
            x, y = (max(math.ceil(math.floor(side / shrink) / unit), 1) for side in picture.size)
            if x * y <= limit:
                return np.asarray(picture.resize((x * unit, y * unit), Resampling.BICUBIC))
            edge = (edge - 1) // unit * unit

    def tokens(self, height: int, width: int) -> list[int | str]:
        row: list[int | str] = [width // self.token_side, _BREAK]
        return [*(row * (height // self.token_side))[:-1], "[IMG_END]"]

    # The trace.

    def features(self, g: Graph, w: Weights) -> Value:
        size = self.hidden_size
        x = self.linear(g, g.input(self.patch_width), w, "patches", size)
        x = self.norm(g, x, w, "patch_norm")
        for layer in w.layers(self.num_layers):
            x = self.layer(g, x, layer)
        x = self.merged(g, g.rms_norm(x, w.take("merger_norm", size), self.merger_eps))
        by_feature = g.join(g.split(x, [size] * self.merge_size**2), heads=size)
        x = self.linear(g, by_feature, w, "merger", size)
        x = g.activation(self._projected(g, x, w, "projection_up"), "gelu")
        return self._projected(g, x, w, "projection_down")

    def _projected(self, g: Graph, x: Value, w: Weights, name: str) -> Value:
        bias = w.take(f"{name}.bias", self.output_size) if f"{name}.bias" in w else None
        return g.linear(x, Projection(w.take(name, self.output_size, x.width), bias))

    # The files.

    @classmethod
    def from_ollama(cls, keys: Settings, tensors: Tensors) -> tuple[Settings, Tensors]:
        """Its queries and keys have a folder's order of rows, and not GGUF's pairs."""
        keys.require("vision.rope.freq_base", (0, _ROPE_THETA))
        keys.require("mm.projector_hidden_act", ("gelu",))
        width = keys.integer("vision.embedding_length")
        heads = keys.integer("vision.attention.head_count")
        tensors = dict(tensors)
        for name in tensors if width % (2 * heads) == 0 else ():
            if name.endswith((".attn_q.weight", ".attn_k.weight")):
                check_rows(tensors[name], width)
                pairs = np.arange(width, dtype=np.intp).reshape(heads, 2, -1).mT.ravel()
                tensors[name] = gather_rows(tensors[name], pairs)
        usual = {
            "use_silu": True,
            "vision.spatial_merge_size": keys.get("spatial_merge_size"),
            "treadle.merger_epsilon": keys.get("attention.layer_norm_rms_epsilon"),
        }
        return super().from_ollama(keys.updated(usual), tensors)

    @classmethod
    def read_folder(cls, config: Settings, processor: Settings) -> dict[str, Any]:
        tower = config.section("vision_config")
        transformer.require_rope(tower, _ROPE_THETA)
        config.require("vision_feature_layer", (-1,))
        config.require("projector_hidden_act", ("gelu",))
        processor.require("resample", (3,))  # bicubic
        size = processor.section("size")
        for key in ("height", "width"):
            size.require(key, ())
        return super().read_folder(config, processor) | {
            "output_size": text_size(config, 5120),
            "merge_size": config.integer("spatial_merge_size", 2),
            "merger_eps": config.section("text_config").number("rms_norm_eps", 1e-5),
            "longest_edge": size.integer("longest_edge", tower.integer("image_size", 1024)),
        }
