"""SigLIP's encoder: square tiles of one size, with a learned embedding for each patch's place."""

from dataclasses import dataclass
from types import MappingProxyType

from treadle.architectures.hparams import REQUIRED, Fixed, setting
from treadle.architectures.tensor_rows import TensorRow, Tensors, in_layers
from treadle.architectures.towers.transformer import PatchKernel, VisionTransformer
from treadle.checkpoints.contents import Format
from treadle.errors import ModelError
from treadle.graph import Graph, Value
from treadle.weights import Weights

_KERNEL = PatchKernel()
TENSORS = (
    TensorRow("patches", "embeddings.patch_embedding", "v.patch_embd", _KERNEL, _KERNEL),
    TensorRow("positions", "embeddings.position_embedding", "v.position_embd"),
    *in_layers(
        TensorRow("attention_norm", "layer_norm1", "ln1"),
        TensorRow("query", "self_attn.q_proj", "attn_q"),
        TensorRow("key", "self_attn.k_proj", "attn_k"),
        TensorRow("value", "self_attn.v_proj", "attn_v"),
        TensorRow("attention_output", "self_attn.out_proj", "attn_out"),
        TensorRow("mlp_norm", "layer_norm2", "ln2"),
        TensorRow("up", "mlp.fc1", "ffn_up"),
        TensorRow("down", "mlp.fc2", "ffn_down"),
        hf="encoder.layers",
        gguf="v.blk",
    ),
    TensorRow("final_norm", "post_layernorm", "v.post_ln"),
)


@dataclass(frozen=True, kw_only=True)
class SiglipTower(VisionTransformer):
    """A subclass says how a picture becomes tiles, and how encoded patches become tokens."""

    ignored = r"(v\.)?head\."  # pools a whole tile into one vector, for SigLIP's own training
    assumed_processor = MappingProxyType({"image_mean": 0.5, "image_std": 0.5})
    fixed_keys = MappingProxyType({"use_gelu": True})
    fixed = Fixed(
        hf={"hidden_act": ("gelu_pytorch_tanh", "gelu_new")},
        gguf={"use_gelu": (True,), "use_silu": (False,)},
    )

    intermediate_size: int = setting(default=3072)
    num_layers: int = setting(default=12)
    norm_eps: float = setting(hf="layer_norm_eps")
    image_size: int = setting(  # a tile's side, in pixels
        hf="image_size", gguf="vision.image_size", default=224, gguf_default=REQUIRED
    )

    def __post_init__(self) -> None:
        if not 0 < self.merge_size <= self.tile_side or self.tile_side % self.merge_size:
            raise ModelError(
                f"the vision tower's {self.tile_side} patches on a side cannot be merged "
                f"{self.merge_size} at a time"
            )

    @property
    def tile_side(self) -> int:
        return self.image_size // self.patch_size

    @property
    def tile_tokens(self) -> int:
        return (self.tile_side // self.merge_size) ** 2

    def tables(self, w: Weights) -> Tensors:
        return {"positions": w.take("positions", self.tile_side**2, self.hidden_size)}

    def encoded(self, g: Graph, w: Weights) -> Value:
        """A row for each patch of a tile."""
        patches, positions = g.input(self.patch_width), g.input(self.hidden_size)
        x = self.linear(g, patches, w, "patches", self.hidden_size) + positions
        for layer in w.layers(self.num_layers):
            x = self.layer(g, x, layer)
        return self.norm(g, x, w, "final_norm")

    def from_stored(self, renamed: Tensors, format: Format) -> Tensors:
        """llama.cpp's converter once gave the MLP's two matrices each other's names."""
        down, sizes = renamed.get("layers.0.down"), (self.intermediate_size, self.hidden_size)
        if format == "gguf" and down and down.shape == sizes != sizes[::-1]:
            other = {"up": "down", "down": "up"}
            renamed = {
                ".".join(other.get(part, part) for part in name.split(".")): tensor
                for name, tensor in renamed.items()
            }
        return super().from_stored(renamed, format)
