"""Mistral: Llama with a sliding window. GGUF calls it `llama`."""

from dataclasses import replace

from treadle.checkpoints.families import llama
from treadle.checkpoints.family import Family, without

FOLDER = replace(
    llama.FOLDER,
    keys={**without(llama.FOLDER.keys, "use_window"), "layer_types": "layer_types"},
    defaults={**llama.FOLDER.defaults, "trained_context": 131_072, "window": 4096},
    fixed=without(llama.FOLDER.fixed, "layer_types"),
    windowed=True,
)
GGUF = replace(
    llama.GGUF, keys={**llama.GGUF.keys, "layer_types": "treadle.layer_types"}, windowed=True
)

FAMILIES = (
    Family(
        name="mistral",
        folder=FOLDER,
        gguf=GGUF,
        gguf_architecture="llama",
        claims=llama.has_no_experts,
    ),
)
