"""Gemma 3's tower: SigLIP on the picture squeezed into one square, averaged down to 256 tokens."""

import math
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle.architectures.hparams import setting
from treadle.architectures.tensor_rows import (
    LESS_ONE,
    Parameter,
    TensorRow,
    Tensors,
    TensorTable,
    Transposed,
)
from treadle.architectures.towers import siglip
from treadle.architectures.vision import Pixels, text_size
from treadle.checkpoints.settings import Settings
from treadle.graph import Graph, Projection, Value
from treadle.weights import Weights

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass(frozen=True, kw_only=True)
class Gemma3Tower(siglip.SiglipTower):
    projector = "gemma3"
    ollama = ("gemma3",)
    ollama_names = MappingProxyType(
        {
            "_embedding.": "_embd.",
            ".post_layernorm.": ".post_ln.",
            ".layer_norm": ".ln",
            ".attn_output.": ".attn_out.",
            ".mlp.fc1.": ".ffn_up.",
            ".mlp.fc2.": ".ffn_down.",
            "mm.mm_": "mm.",
        }
    )
    image_token = "<image_soft_token>"
    placeholder = "<start_of_image>"
    margin = "\n\n"
    prefix = r"(model\.)?(vision_tower\.(vision_model\.)?|multi_modal_projector\.)"
    tensors = TensorTable(
        (
            *siglip.TENSORS,
            TensorRow("pooled_norm", "mm_soft_emb_norm", "mm.soft_emb_norm", hf_as=LESS_ONE),
            TensorRow(
                "projection",
                Parameter("mm_input_projection_weight"),
                "mm.input_projection",
                hf_as=Transposed(),
                gguf_as=Transposed(),
            ),
        )
    )

    hidden_size: int = setting(default=768)
    num_heads: int = setting(default=12)
    merge_size: int = setting(gguf="vision.projector.scale_factor", default=4)

    @property
    def embedding_scale(self) -> float:
        return math.sqrt(self.output_size)

    def max_tokens(self, limit: int) -> int:
        return self.tile_tokens

    def resize(self, picture: "Image", limit: int) -> Pixels:
        from PIL.Image import Resampling

        return np.asarray(picture.resize((self.image_size, self.image_size), Resampling.BILINEAR))

    def tokens(self, height: int, width: int) -> list[int | str]:
        return ["<start_of_image>", self.tile_tokens, "<end_of_image>"]

    def features(self, g: Graph, w: Weights) -> Value:
        x = self.pooled(g, self.encoded(g, w))
        x = g.rms_norm(x, w.take("pooled_norm", x.width), self.norm_eps)
        return g.linear(x, Projection(w.take("projection", self.output_size, x.width)))

    @classmethod
    def from_ollama(cls, keys: Settings, tensors: Tensors) -> tuple[Settings, Tensors]:
        side = keys.integer("vision.image_size") // keys.integer("vision.patch_size")
        merge = side // math.isqrt(keys.integer("mm.tokens_per_image", 256))
        return super().from_ollama(keys.updated({"vision.projector.scale_factor": merge}), tensors)

    @classmethod
    def read_folder(cls, config: Settings, processor: Settings) -> dict[str, Any]:
        tower = config.section("vision_config")
        size = tower.integer("image_size", 224)
        processor.require("resample", (2,))  # bilinear
        processor.require("do_pan_and_scan", (False,))
        for key in ("height", "width"):
            processor.section("size").require(key, (size,))
        side, tokens = size // tower.integer("patch_size", 16), "mm_tokens_per_image"
        merge = side // math.isqrt(config.integer(tokens, 256))
        if merge**2 * config.integer(tokens, 256) != side**2:
            raise config.invalid(tokens, f"the square of a divisor of {side}")
        given = {"output_size": text_size(config, 2304), "merge_size": merge}
        return super().read_folder(config, processor) | given
