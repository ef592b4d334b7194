"""The sizes of a vision tower, and how pictures are cut up for it."""

from dataclasses import dataclass

CHANNELS = 3


@dataclass(frozen=True, kw_only=True)
class Patching:
    """How a picture is scaled, normalised and cut into patches."""

    patch_size: int  # pixels on a side
    merge_size: int  # patches on a side of the square that becomes one token
    frames: int  # in a patch. A still image is repeated
    mean: tuple[float, ...]  # of each channel, on a scale of 0 to 1
    std: tuple[float, ...]
    min_pixels: int  # pictures are scaled to an area between these
    max_pixels: int

    @property
    def patch_width(self) -> int:
        return CHANNELS * self.frames * self.patch_size**2


@dataclass(frozen=True, kw_only=True)
class VisionConfig:
    """The sizes of the transformer that turns patches into tokens."""

    patching: Patching
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    output_size: int  # the language model's hidden size
    table_side: int  # the learned position embeddings are a square of this side
    norm_eps: float

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_heads
