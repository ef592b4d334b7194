"""The tower of Qwen3-VL and Qwen3.5: a picture of any shape, 2 x 2 patches to a token."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from treadle.architectures.hparams import REQUIRED, ConfigReader, Fixed, Key, setting
from treadle.architectures.tensor_rows import Fused, TensorRow, Tensors, TensorTable, in_layers
from treadle.architectures.towers import transformer
from treadle.architectures.towers.transformer import VisionTransformer
from treadle.architectures.vision import CHANNELS, CLIP_STATISTICS, ImagePatches, Pixels
from treadle.checkpoints.contents import Format
from treadle.checkpoints.settings import Settings
from treadle.config import Rope
from treadle.errors import ModelError
from treadle.graph import Graph, Value
from treadle.weights import Tensor, Weights

if TYPE_CHECKING:
    from PIL.Image import Image

_ROPE_THETA = 10_000
# An mmproj file cuts the patch convolution in two, one tensor for each frame.
_FRAMES = ("v.patch_embd.weight", "v.patch_embd.weight.1")
_MIN_PIXELS, _MAX_PIXELS = 256**2, 4096**2  # as the models are published
_TAPS_KEY, _GGUF_TAPS_KEY = "deepstack_visual_indexes", "vision.is_deepstack_layers"

_QKV = Fused(lambda c: dict.fromkeys(("query", "key", "value"), c.hidden_size))
_TENSORS = (
    TensorRow("patches", "patch_embed.proj", "v.patch_embd"),
    TensorRow("positions", "pos_embed", "v.position_embd"),
    *in_layers(
        TensorRow("attention_norm", "norm1", "ln1"),
        TensorRow("qkv", "attn.qkv", "attn_qkv", _QKV, _QKV),
        TensorRow("query", gguf="attn_q"),  # Ollama stores the three apart
        TensorRow("key", gguf="attn_k"),
        TensorRow("value", gguf="attn_v"),
        TensorRow("attention_output", "attn.proj", "attn_out"),
        TensorRow("mlp_norm", "norm2", "ln2"),
        TensorRow("up", "mlp.linear_fc1", "ffn_up"),
        TensorRow("down", "mlp.linear_fc2", "ffn_down"),
        hf="blocks",
        gguf="v.blk",
    ),
    TensorRow("merger.norm", "merger.norm", "v.post_ln"),
    TensorRow("merger.up", "merger.linear_fc1", "mm.0"),
    TensorRow("merger.down", "merger.linear_fc2", "mm.2"),
    TensorRow("taps.{}.norm", "deepstack_merger_list.{}.norm", "v.deepstack.{}.norm"),
    TensorRow("taps.{}.up", "deepstack_merger_list.{}.linear_fc1", "v.deepstack.{}.fc1"),
    TensorRow("taps.{}.down", "deepstack_merger_list.{}.linear_fc2", "v.deepstack.{}.fc2"),
)


def deepstack_input(layer: int) -> str:
    """The input that the language model adds to the output of this layer of its own."""
    return f"deepstack.{layer}"


def hf_taps(tower: Settings) -> tuple[int, ...]:
    """The layers whose outputs DeepStack hands to the language model, from `vision_config`."""
    is_qwen3_vl = tower.text("model_type", "qwen3_vl").startswith("qwen3_vl")
    if not is_qwen3_vl:
        tower.require(_TAPS_KEY, ())
    taps, layers = tower.get(_TAPS_KEY, [8, 16, 24] * is_qwen3_vl), tower.integer("depth", 27)
    are_layers = isinstance(taps, list) and all(type(n) is int and 0 <= n < layers for n in taps)
    if not are_layers or taps != sorted(set(taps)):
        raise tower.invalid(_TAPS_KEY, f"a rising list of layer numbers below {layers}")
    return tuple(taps)


def _gguf_taps(r: ConfigReader[Any]) -> tuple[int, ...]:
    if _GGUF_TAPS_KEY not in r.settings:
        return ()
    flags = r.settings.per_layer(_GGUF_TAPS_KEY, r.num_layers, (True, False))
    return tuple(layer for layer, is_tapped in enumerate(flags) if is_tapped)


@dataclass(frozen=True, kw_only=True)
class QwenTower(VisionTransformer):
    projector = "qwen3vl_merger"
    ollama = ("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe")
    ollama_names = MappingProxyType(
        {
            ".patch_embed.": ".patch_embd.",
            ".pos_embed.": ".position_embd.",
            ".norm1.": ".ln1.",
            ".norm2.": ".ln2.",
            ".mlp.linear_fc1.": ".ffn_up.",
            ".mlp.linear_fc2.": ".ffn_down.",
            "v.merger.norm.": "v.post_ln.",
            "v.merger.linear_fc1.": "mm.0.",
            "v.merger.linear_fc2.": "mm.2.",
            ".linear_fc": ".fc",
        }
    )
    image_token = "<|image_pad|>"
    video_token = "<|video_pad|>"
    prefix = r"(model\.)?visual\."
    tensors = TensorTable(_TENSORS)
    fixed_keys = MappingProxyType({"use_gelu": True})
    assumed_processor = MappingProxyType(
        {**CLIP_STATISTICS, "size": {"shortest_edge": 56**2, "longest_edge": 28**2 * 1280}}
    )
    default_processor = MappingProxyType(
        {"image_mean": 0.5, "image_std": 0.5, "min_pixels": _MIN_PIXELS, "max_pixels": _MAX_PIXELS}
    )
    fixed = Fixed(
        hf={"hidden_act": ("gelu_pytorch_tanh", "gelu_new"), "in_channels": (CHANNELS,)},
        gguf={"use_gelu": (True,), "use_silu": (False,)},
    )

    hidden_size: int = setting(default=1152)
    intermediate_size: int = setting(default=4304)
    num_layers: int = setting(hf="depth", default=27)
    num_heads: int = setting(hf="num_heads", default=16, check=transformer.check_rotary_heads)
    output_size: int = setting(hf="out_hidden_size", default=3584)
    merge_size: int = setting(hf="spatial_merge_size", gguf="vision.spatial_merge_size", default=2)
    frames: int = setting(hf="temporal_patch_size", default=2)  # in a patch
    taps: tuple[int, ...] = setting(
        hf=Key(_TAPS_KEY, lambda r: hf_taps(r.settings)),
        gguf=Key(_GGUF_TAPS_KEY, _gguf_taps, lambda c: [n in c.taps for n in range(c.num_layers)]),
    )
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
        still, grid = self.cut([pixels])
        frames = still.reshape(len(still), CHANNELS, 1, -1).repeat(self.frames, axis=2)
        return ImagePatches(frames.reshape(len(still), -1), grid)

    # The prompt.

    def tokens(self, height: int, width: int) -> list[int]:
        return [height * width // self.token_side**2]

    def positions(self, height: int, width: int) -> NDArray[np.intp]:
        """A token's time, which is 0, its row and its column."""
        return np.indices((1, height // self.token_side, width // self.token_side)).reshape(3, -1)

    @property
    def feeds(self) -> tuple[str, ...]:
        return *super().feeds, *map(deepstack_input, range(len(self.taps)))

    # The trace.

    @property
    def rope(self) -> Rope:
        return transformer.axial_rope(_ROPE_THETA, self.head_dim)

    def tables(self, w: Weights) -> Tensors:
        return {"positions": w.take("positions", self.table_side**2, self.hidden_size)}

    def position_embeddings(
        self, table: NDArray[np.float32], down: NDArray[np.intp], across: NDArray[np.intp]
    ) -> NDArray[np.float32]:
        """The square table is stretched to the picture's grid."""
        square = table.reshape(self.table_side, self.table_side, -1)
        narrowed = _resample(square.swapaxes(0, 1), across.max() + 1).swapaxes(0, 1)
        return _resample(narrowed, down.max() + 1)[down, across]

    def features(self, g: Graph, w: Weights) -> Value:
        patches, positions = g.input(self.patch_width), g.input(self.hidden_size)
        x, tapped = self.linear(g, patches, w, "patches", self.hidden_size) + positions, []
        for index, layer in enumerate(w.layers(self.num_layers)):
            x = self.layer(g, x, layer)
            if index in self.taps:
                tapped.append((x, w.scope(f"taps.{index}")))
        last = w.scope("merger")
        parts = [self._projected(g, self.merged(g, self.norm(g, x, last, "norm")), last)]
        for y, tap in tapped:  # these normalise a token's patches together
            parts.append(self._projected(g, self.norm(g, self.merged(g, y), tap, "norm"), tap))
        return g.join(parts) if tapped else parts[0]

    def _projected(self, g: Graph, x: Value, w: Weights) -> Value:
        hidden = g.activation(self.linear(g, x, w, "up", x.width), "gelu")
        return self.linear(g, hidden, w, "down", self.output_size)

    # The files.

    @classmethod
    def read_folder(cls, config: Settings, processor: Settings) -> dict[str, Any]:
        tower = config.section("vision_config")
        transformer.require_rope(tower, _ROPE_THETA)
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

        return super().read_folder(config, processor) | {
            "min_pixels": area("min_pixels", "shortest_edge"),
            "max_pixels": area("max_pixels", "longest_edge"),
        }

    @classmethod
    def from_ollama(cls, keys: Settings, tensors: Tensors) -> tuple[Settings, Tensors]:
        """It counts taps from 0, keeps the convolution whole, and has no keys for two sizes."""
        keys.require("vision.rope.freq_base", (_ROPE_THETA,))
        keys.require("vision.temporal_patch_size", (len(_FRAMES),))
        layers, side = keys.integer("vision.block_count"), keys.integer("vision.patch_size")
        taps = hf_taps(
            Settings({_TAPS_KEY: keys.get(f"vision.{_TAPS_KEY}", []), "depth": layers}, keys.origin)
        )
        for index, layer in enumerate(taps):
            theirs, usual = f"v.deepstack_merger.{index}.", f"v.deepstack.{layer}."
            tensors = {name.replace(theirs, usual): tensor for name, tensor in tensors.items()}
        width, frames = keys.integer("vision.embedding_length"), len(_FRAMES)
        whole = Weights(tensors).take(_FRAMES[0], width * CHANNELS, frames, side, side).floats()
        kernel = whole.reshape(width, CHANNELS, frames, side, side)
        tensors = tensors | {
            name: Tensor.of(kernel[:, :, i], name) for i, name in enumerate(_FRAMES)
        }
        rows = {name: tensor.shape[0] for name, tensor in tensors.items()}
        sizes = {
            "vision.feed_forward_length": rows.get("v.blk.0.ffn_up.weight"),
            "vision.image_size": math.isqrt(rows.get("v.position_embd.weight", 0)) * side,
            "vision.image_min_pixels": keys.get("vision.shortest_edge") or None,
            "vision.image_max_pixels": keys.get("vision.longest_edge") or None,
            _GGUF_TAPS_KEY: [layer in taps for layer in range(min(layers, len(tensors)))],
        }
        return super().from_ollama(keys.updated(sizes), tensors)

    def from_stored(self, renamed: Tensors, format: Format) -> Tensors:
        """Makes a matrix of the patch convolution, and numbers the taps by their layers."""
        tensors, whole = super().from_stored(renamed, format), self._convolution_shape
        if format == "hf":
            tensors = _renumbered(tensors, dict(enumerate(self.taps)))
        else:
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

    @property
    def _convolution_shape(self) -> tuple[int, ...]:
        return self.hidden_size, CHANNELS, self.frames, self.patch_size, self.patch_size


def _renumbered(tensors: Tensors, layers: Mapping[int, int]) -> Tensors:
    """A folder counts its taps from 0. One that the config lacks keeps a name that none takes."""

    def by_layer(found: re.Match[str]) -> str:
        return f"taps.{layers.get(int(found[1]), f'unused{found[1]}')}"

    return {re.sub(r"^taps\.([0-9]{1,9})", by_layer, name): t for name, t in tensors.items()}


def _resample(table: NDArray[np.float32], count: int) -> NDArray[np.float32]:
    """Linear interpolation along the first of three axes, from its first entry to its last."""
    places = np.linspace(0, len(table) - 1, count)
    before = places.astype(np.intp)
    after = np.minimum(before + 1, len(table) - 1)
    share = (places - before).astype(np.float32)[:, None, None]
    result: NDArray[np.float32] = table[before] * (1 - share) + table[after] * share
    return result
