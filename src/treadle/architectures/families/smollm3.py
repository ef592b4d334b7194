"""SmolLM3: Llama in which every fourth layer has no rotary positions."""

from dataclasses import dataclass

from treadle.architectures.blocks import embed, gated_mlp, head, rms_norm, self_attention
from treadle.architectures.decoder import DecoderConfig, Reader, hf_rope, sliding_windows
from treadle.architectures.families import llama
from treadle.architectures.family import Family
from treadle.architectures.hparams import setting
from treadle.config import Rope
from treadle.graph import Graph, Value
from treadle.weights import Weights


def _all_but_every(interval: int, layers: int) -> tuple[bool, ...]:
    return tuple((layer + 1) % interval != 0 for layer in range(layers))


def _usual_layers(r: Reader) -> tuple[bool, ...]:
    return _all_but_every(r.settings.integer("no_rope_layer_interval", 4), r.num_layers)


@dataclass(frozen=True)
class Config(DecoderConfig):
    num_kv_heads: int = setting(default=4)
    trained_context: int = setting(default=32_768)
    tied_head: bool = setting(default=True)
    rope: Rope = setting(hf=hf_rope(theta=2e6))
    # Despite its name, `no_rope_layers` has a 1 for each layer that does rotate.
    rotary_layers: tuple[bool, ...] = setting(
        hf="no_rope_layers", gguf="treadle.rotary_layers", default=_usual_layers
    )
    windows: tuple[int | None, ...] = sliding_windows(
        switch=False, layer_types=True, slides=lambda r: [not on for on in r.rotary_layers]
    )

    def llama_cpp_ignores(self) -> dict[str, bool]:
        is_usual = self.rotary_layers == _all_but_every(4, self.num_layers)
        return super().llama_cpp_ignores() | {"choice of layers without RoPE": not is_usual}


def logits(g: Graph, w: Weights, c: Config) -> Value:
    x = embed(g, w, c)
    for index, layer in enumerate(w.layers(c.num_layers)):
        normed, rotary = rms_norm(g, x, layer, "attention_norm", c), c.rotary_layers[index]
        x = x + self_attention(g, normed, layer, c, rotary=rotary, window=c.window(index))
        x = x + gated_mlp(g, rms_norm(g, x, layer, "mlp_norm", c), layer, c)
    return head(g, rms_norm(g, x, w, "final_norm", c), w, c)


FAMILY = Family("smollm3", gguf="smollm3", config=Config, tensors=llama.TENSORS, forward=logits)
