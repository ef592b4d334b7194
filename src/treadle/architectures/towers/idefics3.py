"""The tower of SmolVLM and Idefics3: SigLIP on each tile of a picture, and then on all of it."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle.architectures.hparams import setting
from treadle.architectures.tensor_rows import TensorRow, TensorTable
from treadle.architectures.towers import siglip
from treadle.architectures.vision import ImagePatches, Pixels, text_size
from treadle.checkpoints.settings import Settings
from treadle.graph import Graph, Projection, Value
from treadle.weights import Weights

if TYPE_CHECKING:
    from PIL.Image import Image

_AROUND = "<fake_token_around_image>"
_MAX_EDGE = 4096  # Transformers scales no picture beyond this


@dataclass(frozen=True, kw_only=True)
class Idefics3Tower(siglip.SiglipTower):
    projector = "idefics3"
    plugs_into = ("llama",)
    image_token = "<image>"
    prefix = r"(model\.)?(vision_model|connector)\."
    tensors = TensorTable(
        (*siglip.TENSORS, TensorRow("projection", "modality_projection.proj", "mm.model.fc"))
    )

    patch_size: int = setting(default=32)
    hidden_size: int = setting(default=1152)
    num_heads: int = setting(default=16)
    merge_size: int = setting(gguf="vision.projector.scale_factor")
    # Every picture's longer side is scaled to this, up or down.
    longest_edge: int = setting(
        gguf="vision.preproc_image_size",
        default=lambda r: 4 * r.image_size,
        check=lambda _, edge: f"at most {_MAX_EDGE}" if edge > _MAX_EDGE else None,
    )
    splits: bool = setting(gguf="treadle.image_splitting", default=True)

    # The picture.

    @property
    def max_tiles(self) -> int:
        side = math.ceil(self.longest_edge / self.image_size) if self.splits else 1
        return side**2 + (side > 1)

    @property
    def default_limit(self) -> int:
        return self.max_tiles * self.tile_tokens

    def max_tokens(self, limit: int) -> int:
        return min(max(limit // self.tile_tokens, 1), self.max_tiles) * self.tile_tokens

    def resize(self, picture: "Image", limit: int) -> Pixels:
        """Scales to the longest edge, then stretches to whole tiles. A limit lowers the edge."""
        from PIL.Image import Resampling

        tile, edge = self.image_size, self.longest_edge
        while True:
            scaled, counts = self._sizes(*picture.size, edge)
            if counts == (1, 1) or (math.prod(counts) + 1) * self.tile_tokens <= limit:
                break
            edge = (edge - 1) // tile * tile
        picture = picture.resize(scaled, Resampling.LANCZOS)
        return np.asarray(picture.resize((counts[0] * tile, counts[1] * tile), Resampling.LANCZOS))

    def _sizes(self, width: int, height: int, edge: int) -> tuple[tuple[int, int], tuple[int, int]]:
        """The scaled width and height, and the tiles across and down, rounded as in training."""

        def with_longer(side: int, ratio: float) -> tuple[int, int]:
            return (side, int(side / ratio)) if ratio >= 1 else (int(side * ratio), side)

        x, y = with_longer(edge, width / height)
        x, y = (x, max(y + y % 2, 1)) if width >= height else (max(x + x % 2, 1), y)
        if not self.splits:
            return (x, y), (1, 1)
        tile = self.image_size
        whole = with_longer(math.ceil(max(x, y) / tile) * tile, x / y)
        across, down = (max(math.ceil(side / tile), 1) for side in whole)
        return (x, y), (across, down)

    def patches(self, pixels: Pixels) -> ImagePatches:
        """The tiles row by row and then, if there are several, the whole picture as one more."""
        from PIL.Image import Resampling, fromarray

        size, (height, width, _) = self.image_size, pixels.shape
        corners = ((y, x) for y in range(0, height, size) for x in range(0, width, size))
        tiles = [pixels[y : y + size, x : x + size] for y, x in corners]
        if len(tiles) > 1:
            tiles.append(np.asarray(fromarray(pixels).resize((size, size), Resampling.LANCZOS)))
        return self.cut(tiles)

    # The prompt.

    def tokens(self, height: int, width: int) -> list[int | str]:
        rows, columns = height // self.image_size, width // self.image_size
        pieces: list[int | str] = []
        for row, column in np.ndindex(rows, columns) if rows * columns > 1 else ():
            new_line = "\n" if row and not column else ""
            pieces += [f"{new_line}{_AROUND}<row_{row + 1}_col_{column + 1}>", self.tile_tokens]
        gap = "\n\n" if pieces else ""
        return [*pieces, f"{gap}{_AROUND}<global-img>", self.tile_tokens, _AROUND]

    # The trace.

    def features(self, g: Graph, w: Weights) -> Value:
        x = self.merged(g, self.encoded(g, w))
        return g.linear(x, Projection(w.take("projection", self.output_size, x.width)))

    # The files.

    @classmethod
    def read_folder(cls, config: Settings, processor: Settings) -> dict[str, Any]:
        tile = config.section("vision_config").integer("image_size", 224)
        processor.require("resample", (1,))  # Lanczos
        processor.section("max_image_size").require("longest_edge", (tile,))
        size = processor.section("size")
        if (edge := size.integer("longest_edge", 4 * tile)) > _MAX_EDGE:
            raise size.invalid("longest_edge", f"at most {_MAX_EDGE}")
        return super().read_folder(config, processor) | {
            "output_size": text_size(config, 4096),
            "merge_size": config.integer("scale_factor", 2),
            "longest_edge": edge,
            "splits": processor.flag("do_image_splitting", True),
        }
