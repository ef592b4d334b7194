"""Gemma 4 12B's tower: Gemma 4's without layers. A token's pixels are embedded directly."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from treadle.architectures.hparams import ConfigReader, Key, setting
from treadle.architectures.tensor_rows import (
    Parameter,
    Reordered,
    TensorRow,
    TensorTable,
    Transform,
)
from treadle.architectures.towers import gemma4
from treadle.checkpoints import transforms
from treadle.checkpoints.settings import Settings
from treadle.graph import Graph, Value
from treadle.weights import Tensor, Weights

_LAYER_NORM_EPS = 1e-5  # no file states it
_GGUF_MERGE = "vision.projector.scale_factor"


class _AxisSecond(Transform):
    """A folder's table of positions is [place, axis, features], and ours has the axis first."""

    def read(self, stored: Tensor, c: Any) -> list[Tensor]:
        shape = c.table_side, 2, c.hidden_size
        table = Weights({"": stored}).take("", *shape)
        return [transforms.computed(table, lambda t: t.swapaxes(0, 1), (2, shape[0], shape[2]))]

    def write(self, parts: Sequence[Tensor], c: Any) -> Tensor:
        shape = c.table_side, 2, c.hidden_size
        return transforms.computed(parts[0], lambda t: t.swapaxes(0, 1), shape)


def _token_side(r: ConfigReader[Any]) -> int:
    """Both formats state Gemma 4's small patches, and how many of them a token has on a side."""
    merge = "pooling_kernel_size" if r.format == "hf" else _GGUF_MERGE
    return int(r.stated("patch_size") * r.settings.integer(merge, 3))


def _absent() -> Any:
    return setting(hf=None, gguf=None, default=0, gguf_default=0, check=None)


_TENSORS = (
    TensorRow("pixel_norm", "patch_ln1", "v.patch_norm.1", Reordered(gemma4.channels_last)),
    TensorRow("patches", "patch_dense", "v.patch_embd", gemma4.PIXELS),
    TensorRow("patch_norm", "patch_ln2", "v.patch_norm.2"),
    TensorRow("positions", Parameter("pos_embedding"), "v.position_embd", _AxisSecond()),
    TensorRow("position_norm", "pos_norm", "v.patch_norm.3"),
    TensorRow("projection", "embedding_projection", "mm.input_projection"),
)


@dataclass(frozen=True, kw_only=True)
class Gemma4UnifiedTower(gemma4.Gemma4Tower):
    projector = "gemma4uv"
    plugs_into = ("gemma4",)
    prefix = r"(model\.)?(vision_embedder|embed_vision(\.multimodal_embedder)?)\."
    tensors = TensorTable(_TENSORS)
    llama_style = False
    fixed_keys = MappingProxyType(
        {
            **gemma4.Gemma4Tower.fixed_keys,
            _GGUF_MERGE: 1,
            "vision.block_count": 0,
            "vision.feed_forward_length": 0,
            "vision.attention.head_count": 0,
        }
    )

    patch_size: int = setting(
        hf=Key("patch_size", _token_side), gguf=Key("vision.patch_size", _token_side)
    )
    merge_size: int = setting(hf=None, gguf=None, default=1)
    hidden_size: int = setting(hf="mm_embed_dim", default=3840)
    table_side: int = setting(hf="mm_posemb_size", default=1120)
    intermediate_size: int = _absent()
    num_layers: int = _absent()
    num_heads: int = _absent()

    def features(self, g: Graph, w: Weights) -> Value:
        patches, positions = g.input(self.patch_width), g.input(self.hidden_size)
        x = self.linear(g, self.norm(g, patches, w, "pixel_norm"), w, "patches", self.hidden_size)
        x = self.norm(g, x, w, "patch_norm") + positions
        return self.projected(g, self.norm(g, x, w, "position_norm"), w)

    def norm(self, g: Graph, x: Value, w: Weights, name: str) -> Value:
        weight, bias = w.take(name, x.width), w.take(f"{name}.bias", x.width)
        return g.layer_norm(x, weight, bias, _LAYER_NORM_EPS)

    @classmethod
    def check_layers(cls, tower: Settings) -> None:
        """It has none."""
