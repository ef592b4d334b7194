"""The vision transformer that the towers share: its settings, its patches and its layers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from treadle.architectures.hparams import REQUIRED, ConfigReader, Fixed, setting
from treadle.architectures.tensor_rows import Transform
from treadle.architectures.vision import CHANNELS, ImagePatches, Pixels, VisionTower
from treadle.checkpoints.settings import Settings
from treadle.config import Rope
from treadle.graph import Graph, Projection, Value
from treadle.graph.ops import ActivationName
from treadle.weights import Tensor, Weights

ROW, COLUMN = 1, 2  # the axes of a position


def _size(hf: str | None, gguf: str, **more: Any) -> Any:
    """A setting that an mmproj file must state, whatever Transformers' default is."""
    return setting(hf=hf, gguf=f"vision.{gguf}", gguf_default=REQUIRED, **more)


def _check_heads(r: ConfigReader[Any], heads: int) -> str | None:
    return f"a divisor of the width, {r.hidden_size}" if r.hidden_size % heads else None


def check_rotary_heads(r: ConfigReader[Any], heads: int) -> str | None:
    """A head's pairs of features are shared out between rows and columns."""
    fits = r.hidden_size % (4 * heads) == 0
    return None if fits else f"such that {r.hidden_size} features give each head a multiple of 4"


def axial_rope(theta: float, dims: int, axes: tuple[int, int] = (ROW, COLUMN)) -> Rope:
    """Half of the frequencies turn with one axis of a patch's position, and half with the other."""
    first, second = ((axis,) * (dims // 4) for axis in axes)
    return Rope(theta, dims, axes=first + second, repeats=2)


def require_rope(tower: Settings, theta: float) -> None:
    """An mmproj file has no keys for a tower's RoPE, so only the published one is run."""
    for section in (tower, tower.section("rope_parameters")):
        section.require("rope_type", ("axial", "default"))
        section.require("rope_theta", (theta,))


class PatchKernel(Transform):
    """The matrix that embeds patches is stored as a convolution, [outputs, channel, y, x]."""

    def read(self, stored: Tensor, c: Any) -> list[Tensor]:
        is_kernel = stored.shape[1:] == (CHANNELS, c.patch_size, c.patch_size)
        return [stored.reshaped(stored.shape[0], c.patch_width) if is_kernel else stored]

    def write(self, parts: Sequence[Tensor], c: Any) -> Tensor:
        [ours] = parts
        kernel = c.hidden_size, CHANNELS, c.patch_size, c.patch_size
        return ours.reshaped(*kernel) if len(ours.shape) == 2 else ours


@dataclass(frozen=True, kw_only=True)
class VisionTransformer(VisionTower):
    """Layers in which every patch of a tile attends to all. A tower adds what is around them."""

    # The older arrangement has layer norms, biases and a plain MLP.
    # The newer one, Llama's, has RMS norms, no biases and a gated MLP.
    llama_style: ClassVar[bool] = False
    attention_scale: ClassVar[float | None] = None  # by default head_dim ** -0.5
    fixed = Fixed(hf={"num_channels": (CHANNELS,)})

    patch_size: int = _size("patch_size", "patch_size", default=16)
    hidden_size: int = _size("hidden_size", "embedding_length")
    intermediate_size: int = _size("intermediate_size", "feed_forward_length")
    num_layers: int = _size("num_hidden_layers", "block_count")
    num_heads: int = _size("num_attention_heads", "attention.head_count", check=_check_heads)
    output_size: int = _size(None, "projection_dim")
    norm_eps: float = setting(gguf="vision.attention.layer_norm_epsilon", default=1e-6)

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_heads

    @property
    def rope(self) -> Rope | None:
        return None

    @property
    def activation(self) -> ActivationName:
        return "gelu_tanh"

    # The picture.

    @property
    def token_side(self) -> int:
        """The side of the square that becomes one token, in pixels."""
        return self.patch_size * self.merge_size

    def patches(self, pixels: Pixels) -> ImagePatches:
        return self.cut([pixels])

    def cut(self, tiles: Sequence[Pixels]) -> ImagePatches:
        """Each patch is [channel, y, x]. Pixels beyond a tile's last whole patch are dropped."""
        size, levels = self.patch_size, self.normalised_levels()
        rows, columns = (side // size for side in tiles[0].shape[:2])
        down, across = self.patch_places(rows, columns)
        patches = np.empty((len(tiles), rows * columns, CHANNELS, size, size), np.float32)
        for tile, own in zip(tiles, patches, strict=True):
            whole = tile[: rows * size, : columns * size]
            ordered = whole.reshape(rows, size, columns, size, CHANNELS)[down, :, across]
            for channel, values in enumerate(levels):
                own[:, channel] = values[ordered[..., channel]]
        return ImagePatches(patches.reshape(-1, CHANNELS * size**2), (len(tiles), rows, columns))

    def patch_places(self, rows: int, columns: int) -> NDArray[np.intp]:
        """Each patch's row and column, [2, patches]. The patches of one token are consecutive."""
        merge = self.merge_size
        blocks = rows // merge, merge, columns // merge, merge
        return np.indices((rows, columns)).reshape(2, *blocks).swapaxes(2, 3).reshape(2, -1)

    # The trace.

    def inputs(
        self,
        patches: NDArray[np.floating],
        rows: int,
        columns: int,
        tables: Mapping[str, NDArray[np.float32]],
    ) -> tuple[Sequence[NDArray[np.floating]], NDArray[np.intp]]:
        """The patches and, if the tower has a table of "positions", their embeddings."""
        down, across = self.patch_places(rows, columns)
        learned = [self.position_embeddings(tables["positions"], down, across)] if tables else []
        return [patches, *learned], np.stack([np.zeros_like(down), down, across])

    def position_embeddings(
        self, table: NDArray[np.float32], down: NDArray[np.intp], across: NDArray[np.intp]
    ) -> NDArray[np.float32]:
        """The embeddings of these places. By default the table has a row for each."""
        return table.take(down * (int(across.max()) + 1) + across, axis=0)

    def layer(self, g: Graph, x: Value, w: Weights) -> Value:
        x = x + self.attention(g, self.norm(g, x, w, "attention_norm"), w)
        return x + self.mlp(g, self.norm(g, x, w, "mlp_norm"), w)

    def attention(self, g: Graph, x: Value, w: Weights) -> Value:
        query, key, value = self.heads(g, x, w)
        if rope := self.rope:
            query, key = g.rope(query, rope, self.head_dim), g.rope(key, rope, self.head_dim)
        scale = self.attention_scale
        mixed = g.attention(query, key, value, self.head_dim, scale=scale, causal=False)
        return self.linear(g, mixed, w, "attention_output", x.width)

    def heads(self, g: Graph, x: Value, w: Weights) -> list[Value]:
        """The queries, keys and values, before any rotation."""
        return [self.linear(g, x, w, name, x.width) for name in ("query", "key", "value")]

    def mlp(self, g: Graph, x: Value, w: Weights) -> Value:
        size = self.intermediate_size
        if self.llama_style:
            gate, up = self.linear(g, x, w, "gate", size), self.linear(g, x, w, "up", size)
            hidden = g.gate(gate, up, self.activation)
        else:
            hidden = g.activation(self.linear(g, x, w, "up", size), self.activation)
        return self.linear(g, hidden, w, "down", x.width)

    def linear(self, g: Graph, x: Value, w: Weights, name: str, width: int) -> Value:
        matrix = w.take(name, width, x.width)
        bias = None if self.llama_style else w.take(f"{name}.bias", width)
        return g.linear(x, Projection(matrix, bias))

    def norm(self, g: Graph, x: Value, w: Weights, name: str) -> Value:
        weight = w.take(name, x.width)
        if self.llama_style:
            return g.rms_norm(x, weight, self.norm_eps)
        return g.layer_norm(x, weight, w.take(f"{name}.bias", x.width), self.norm_eps)

    def merged(self, g: Graph, x: Value) -> Value:
        """A row for each token, with its patches side by side."""
        return g.merge_rows(x, self.merge_size**2)

    def pooled(self, g: Graph, x: Value) -> Value:
        """A row for each token, with the mean of its patches."""
        first, *others = g.split(self.merged(g, x), [x.width] * self.merge_size**2)
        return sum(others, first) / self.merge_size**2
