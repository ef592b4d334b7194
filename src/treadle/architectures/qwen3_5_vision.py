"""Qwen3.5's vision tower: a transformer over a picture of any shape, 2 x 2 patches to a token."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from treadle.architectures.hparams import REQUIRED, ConfigReader, Fixed, Key, setting
from treadle.architectures.tensor_rows import TensorRow, Tensors, TensorTable, in_layers
from treadle.architectures.vision import CHANNELS, ImagePatches, Pixels, VisionTower
from treadle.checkpoints.contents import Format
from treadle.checkpoints.settings import Settings
from treadle.config import Rope
from treadle.errors import ModelError
from treadle.graph import Graph, Projection, Value
from treadle.weights import Tensor, Weights

if TYPE_CHECKING:
    from PIL.Image import Image

_ROPE_THETA = 10_000.0
_ROW, _COLUMN = 1, 2  # the axes of a position
# An mmproj file cuts the patch convolution in two, one tensor for each frame.
_FRAMES = ("v.patch_embd.weight", "v.patch_embd.weight.1")
_MIN_PIXELS, _MAX_PIXELS = 256**2, 4096**2  # as Qwen3.5 is published
# What Transformers assumes where a processor's config leaves a key out.
_ASSUMED = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
    "size": {"shortest_edge": 56**2, "longest_edge": 28**2 * 1280},
}


def _size(hf: str, gguf: str, default: int, **more: Any) -> Any:
    """A setting that Transformers has a default for, and that an mmproj file must state."""
    return setting(hf=hf, gguf=f"vision.{gguf}", default=default, gguf_default=REQUIRED, **more)


def _check_heads(c: ConfigReader[Any], heads: int) -> str | None:
    fits = c.hidden_size % (4 * heads) == 0
    return None if fits else f"such that {c.hidden_size} features give each head a multiple of 4"


@dataclass(frozen=True, kw_only=True)
class QwenTower(VisionTower):
    """The tower of Qwen3.5's dense and mixture families: Qwen3-VL's, without DeepStack."""

    projector = "qwen3vl_merger"
    image_token = "<|image_pad|>"
    video_token = "<|video_pad|>"
    prefix = r"(model\.)?visual\."
    tensors = TensorTable(
        (
            TensorRow("patches", "patch_embed.proj", "v.patch_embd"),
            TensorRow("positions", "pos_embed", "v.position_embd"),
            *in_layers(
                TensorRow("attention_norm", "norm1", "ln1"),
                TensorRow("qkv", "attn.qkv", "attn_qkv"),
                TensorRow("attention_output", "attn.proj", "attn_out"),
                TensorRow("mlp_norm", "norm2", "ln2"),
                TensorRow("up", "mlp.linear_fc1", "ffn_up"),
                TensorRow("down", "mlp.linear_fc2", "ffn_down"),
                hf="blocks",
                gguf="v.blk",
            ),
            TensorRow("merger_norm", "merger.norm", "v.post_ln"),
            TensorRow("merger_up", "merger.linear_fc1", "mm.0"),
            TensorRow("merger_down", "merger.linear_fc2", "mm.2"),
        )
    )
    default_processor = MappingProxyType(
        {"image_mean": 0.5, "image_std": 0.5, "min_pixels": _MIN_PIXELS, "max_pixels": _MAX_PIXELS}
    )
    fixed = Fixed(
        hf={
            "hidden_act": ("gelu_pytorch_tanh", "gelu_new"),
            "in_channels": (CHANNELS,),
            "deepstack_visual_indexes": (),
        },
        gguf={"use_gelu": (True,), "use_silu": (False,), "vision.is_deepstack_layers": (False,)},
    )

    patch_size: int = _size("patch_size", "patch_size", 16)
    hidden_size: int = _size("hidden_size", "embedding_length", 1152)
    intermediate_size: int = _size("intermediate_size", "feed_forward_length", 4304)
    num_layers: int = _size("depth", "block_count", 27)
    num_heads: int = _size("num_heads", "attention.head_count", 16, check=_check_heads)
    output_size: int = _size("out_hidden_size", "projection_dim", 3584)
    merge_size: int = setting(hf="spatial_merge_size", gguf="vision.spatial_merge_size", default=2)
    frames: int = setting(hf="temporal_patch_size", default=2)  # in a patch
    norm_eps: float = setting(gguf="vision.attention.layer_norm_epsilon", default=1e-6)
    # Pictures are scaled to an area between these.
    min_pixels: int = setting(gguf="vision.image_min_pixels", default=_MIN_PIXELS)
    max_pixels: int = setting(gguf="vision.image_max_pixels", default=_MAX_PIXELS)
    # The learned position embeddings are a square of this side.
    table_side: int = setting(
        hf=Key("num_position_embeddings", read=lambda c: math.isqrt(c.stated("table_side"))),
        gguf=Key(
            "vision.image_size",
            read=lambda c: c.stated("table_side") // c.patch_size,
            write=lambda c: c.table_side * c.patch_size,
        ),
        default=48**2,
        gguf_default=REQUIRED,
    )

    # The picture.

    @property
    def patch_width(self) -> int:
        return self.frames * super().patch_width

    @property
    def token_side(self) -> int:
        """The side of the square that becomes one token, in pixels."""
        return self.patch_size * self.merge_size

    def max_tokens(self, limit: int) -> int:
        return max(min(self.max_pixels // self.token_side**2, limit), 1)

    def resize(self, picture: "Image", limit: int) -> Pixels:
        """Scales to whole tokens, between the least and the greatest area, keeping the shape."""
        from PIL.Image import Resampling

        unit, sides, area = self.token_side, picture.size, math.prod(picture.size)
        most = min(self.max_pixels, limit * unit**2)
        least = min(self.min_pixels, most)
        counts = [round(side / unit) for side in sides]
        if math.prod(counts) * unit**2 > most:
            shrink = math.sqrt(area / most)
            counts = [max(math.floor(side / shrink / unit), 1) for side in sides]
        elif math.prod(counts) * unit**2 < least:
            grow = math.sqrt(least / area)
            counts = [math.ceil(side * grow / unit) for side in sides]
        while math.prod(counts) > self.max_tokens(limit):  # a side that was rounded up overshoots
            counts[counts.index(max(counts))] -= 1
        return np.asarray(picture.resize((counts[0] * unit, counts[1] * unit), Resampling.BICUBIC))

    def patches(self, pixels: Pixels) -> ImagePatches:
        """Each patch is [channel, frame, y, x], with the picture repeated in every frame."""
        size = self.patch_size
        rows, columns = (side // size for side in pixels.shape[:2])
        down, across = self._patch_places(rows, columns)
        ordered = pixels.reshape(rows, size, columns, size, CHANNELS)[down, :, across]
        patches = np.empty((rows * columns, CHANNELS, self.frames, size**2), np.float32)
        for channel, values in enumerate(self.normalised_levels()):
            patches[:, channel] = values[ordered[..., channel]].reshape(len(patches), 1, -1)
        return ImagePatches(patches.reshape(len(patches), -1), (1, rows, columns))

    def _patch_places(self, rows: int, columns: int) -> NDArray[np.intp]:
        """Each patch's row and column, [2, patches]. The patches of one token are consecutive."""
        merge = self.merge_size
        blocks = rows // merge, merge, columns // merge, merge
        return np.indices((rows, columns)).reshape(2, *blocks).swapaxes(2, 3).reshape(2, -1)

    # The prompt.

    def tokens(self, height: int, width: int) -> list[int]:
        return [height * width // self.token_side**2]

    def positions(self, height: int, width: int) -> NDArray[np.intp]:
        """A token's time, which is 0, its row and its column."""
        return np.indices((1, height // self.token_side, width // self.token_side)).reshape(3, -1)

    # The trace.

    def tables(self, w: Weights) -> Tensors:
        return {"positions": w.take("positions", self.table_side**2, self.hidden_size)}

    def inputs(
        self,
        patches: NDArray[np.floating],
        rows: int,
        columns: int,
        tables: Mapping[str, NDArray[np.float32]],
    ) -> tuple[Sequence[NDArray[np.floating]], NDArray[np.intp]]:
        """The square table of position embeddings is stretched to the picture's grid."""
        down, across = self._patch_places(rows, columns)
        table = tables["positions"].reshape(self.table_side, self.table_side, -1)
        narrowed = _resample(table.swapaxes(0, 1), columns).swapaxes(0, 1)
        embeddings = _resample(narrowed, rows)[down, across]
        return [patches, embeddings], np.stack([np.zeros_like(down), down, across])

    def features(self, g: Graph, w: Weights) -> Value:
        patches, positions = g.input(self.patch_width), g.input(self.hidden_size)
        x = _linear(g, patches, w, "patches", self.hidden_size) + positions
        for layer in w.layers(self.num_layers):
            x = x + self._attention(g, self._norm(g, x, layer, "attention_norm"), layer)
            up = _linear(
                g, self._norm(g, x, layer, "mlp_norm"), layer, "up", self.intermediate_size
            )
            x = x + _linear(g, g.activation(up, "gelu_tanh"), layer, "down", x.width)
        x = g.merge_rows(self._norm(g, x, w, "merger_norm"), self.merge_size**2)
        x = g.activation(_linear(g, x, w, "merger_up", x.width), "gelu")
        return _linear(g, x, w, "merger_down", self.output_size)

    def _attention(self, g: Graph, x: Value, w: Weights) -> Value:
        n, head_dim = x.width, x.width // self.num_heads
        matrix, bias = w.take("qkv", 3 * n, n), w.take("qkv.bias", 3 * n)
        query, key, value = (
            g.linear(x, Projection(matrix.rows(at, at + n), bias.rows(at, at + n)))
            for at in (0, n, 2 * n)
        )
        axes = (_ROW,) * (head_dim // 4) + (_COLUMN,) * (head_dim // 4)
        rope = Rope(_ROPE_THETA, head_dim, axes=axes, repeats=2)
        query, key = g.rope(query, rope, head_dim), g.rope(key, rope, head_dim)
        mixed = g.attention(query, key, value, head_dim, causal=False)
        return _linear(g, mixed, w, "attention_output", n)

    def _norm(self, g: Graph, x: Value, w: Weights, name: str) -> Value:
        weight, bias = w.take(name, x.width), w.take(f"{name}.bias", x.width)
        return g.layer_norm(x, weight, bias, self.norm_eps)

    # The files.

    @classmethod
    def read_folder(cls, tower: Settings, processor: Settings) -> dict[str, Any]:
        for rope in (tower, tower.section("rope_parameters")):
            rope.require("rope_type", ("axial", "default"))
            rope.require("rope_theta", (10_000,))
        given = {key: value for key, value in processor.values.items() if value is not None}
        processor = replace(processor, values=_ASSUMED | given)
        processor.require("do_resize", (True,))
        processor.require("resample", (3,))  # bicubic
        processor.require("patch_size", (tower.integer("patch_size", 16),))
        processor.require("merge_size", (tower.integer("spatial_merge_size", 2),))
        processor.require("temporal_patch_size", (tower.integer("temporal_patch_size", 2),))

        def area(name: str, edge: str) -> int:
            """Transformers calls the bounds of the area edges, and takes three spellings."""
            size = processor.section("size")
            if name in processor:
                return processor.integer(name)
            return size.integer(edge if edge in size else name)

        return super().read_folder(tower, processor) | {
            "min_pixels": area("min_pixels", "shortest_edge"),
            "max_pixels": area("max_pixels", "longest_edge"),
        }

    def from_stored(self, renamed: Tensors, format: Format) -> Tensors:
        """Makes a matrix of the patch convolution."""
        tensors, whole = dict(renamed), self._convolution_shape
        if format == "gguf":
            frames = tensors.pop("patches", None), tensors.pop(_FRAMES[1], None)
            shape, values = whole[:2] + whole[3:], []
            for name, frame in zip(_FRAMES, frames, strict=True):
                if frame is None or frame.shape != shape:
                    raise ModelError(f"the mmproj file needs a tensor {name} of shape {[*shape]}")
                values.append(frame.floats())
            tensors["patches"] = Tensor.of(np.stack(values, axis=2), _FRAMES[0])
        if "patches" in tensors and tensors["patches"].shape == whole:
            tensors["patches"] = tensors["patches"].reshaped(self.hidden_size, self.patch_width)
        return tensors

    def to_gguf(self, tensors: Tensors) -> Tensors:
        if self.frames != len(_FRAMES):
            raise ModelError(f"an mmproj file needs a temporal_patch_size of 2, not {self.frames}")
        rest = dict(tensors)
        whole = rest.pop("patches").floats().reshape(self._convolution_shape)
        frames = {name: Tensor.of(whole[:, :, i], name) for i, name in enumerate(_FRAMES)}
        return frames | super().to_gguf(rest)

    def mmproj_keys(self) -> dict[str, Any]:
        """llama.cpp wants to be told of the settings that we hold fixed."""
        fixed = {"use_gelu": True, "vision.is_deepstack_layers": [False] * self.num_layers}
        return super().mmproj_keys() | fixed

    @property
    def _convolution_shape(self) -> tuple[int, ...]:
        return self.hidden_size, CHANNELS, self.frames, self.patch_size, self.patch_size


def _linear(g: Graph, x: Value, w: Weights, name: str, width: int) -> Value:
    """Unlike the language models' blocks, this one requires its bias."""
    return g.linear(x, Projection(w.take(name, width, x.width), w.take(f"{name}.bias", width)))


def _resample(table: NDArray[np.float32], count: int) -> NDArray[np.float32]:
    """Linear interpolation along the first of three axes, from its first entry to its last."""
    places = np.linspace(0, len(table) - 1, count)
    before = places.astype(np.intp)
    after = np.minimum(before + 1, len(table) - 1)
    share = (places - before).astype(np.float32)[:, None, None]
    result: NDArray[np.float32] = table[before] * (1 - share) + table[after] * share
    return result
