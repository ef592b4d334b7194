"""Undoes what MLX's converters change besides quantising: names, axes and some norms.

Each family spells its experts in its own way, so those get our names, which need no row.
"""

import re
from collections.abc import Mapping

import numpy as np

from treadle.checkpoints.transforms import MAX_STACKED, computed, unstack
from treadle.errors import ModelError
from treadle.weights import Tensor

_RENAMED = {
    r"^language_model\.(?=lm_head\.|model\.)": "",
    r"^language_model\.": "model.",
    r"^vision_tower\.(?=blocks|patch_embed\.|pos_embed|merger|deepstack)": "model.visual.",
    r"^vision_tower\.vision_model\.(?=transformer|patch_conv|ln_pre)": "vision_tower.",
    r"(?<=\.feed_forward\.)gate_proj": "w1",
    r"(?<=\.feed_forward\.)down_proj": "w2",
    r"(?<=\.feed_forward\.)up_proj": "w3",
}
_LAYER = r".*\.(?P<layer>layers\.[0-9]+)\..*"
_EXPERTS = rf"{_LAYER}(switch_mlp|switch_glu|experts)\.(?P<role>\w+)\.(weight|(?P<bias>bias))"
_HEADS = rf"{_LAYER}self_attn\.(?P<role>\w+)\.(weight|(?P<bias>bias))"
_STACKS = {
    re.compile(_EXPERTS): (
        "experts",
        {"gate_proj": "gate", "up_proj": "up", "down_proj": "down", "fc1": "up", "fc2": "down"},
    ),
    re.compile(_HEADS): ("heads", {"embed_q": "key_up", "unembed_out": "value_up"}),
}
_DEPTHWISE = ("conv1d.weight", ".conv.conv.weight")
_PATCHES = ("patch_embed.proj.weight", "patch_embedding.weight", "patch_conv.weight")
_NORMS = re.compile(r"(\.(input_layer|post_attention_layer|q_|k_)|^model\.)norm\.weight$")


def from_mlx(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors as Hugging Face has them."""
    # Beside a gated delta rule, norms are published less one. MLX adds it as it turns the taps.
    has_whole_norms = any(
        name.endswith("linear_attn.conv1d.weight") and _has_taps_first(tensor)
        for name, tensor in stored.items()
    )
    tensors: dict[str, Tensor] = {}
    for own_name, tensor in stored.items():
        name = own_name
        for pattern, replacement in _RENAMED.items():
            name = re.sub(pattern, replacement, name)
        if name.endswith(_DEPTHWISE) and _has_taps_first(tensor):
            parts = {name: tensor.reshaped(tensor.shape[0], 1, tensor.shape[1])}
        elif name.endswith(_PATCHES) and len(tensor.shape) > 3 and tensor.shape[-1] == 3:
            shape = tensor.shape[0], 3, *tensor.shape[1:-1]
            parts = {name: computed(tensor, lambda values: np.moveaxis(values, -1, 1), shape)}
        elif has_whole_norms and _NORMS.search(name):
            parts = {name: computed(tensor, lambda values: values - 1)}
        else:
            parts = _unstacked(name, tensor)
        if repeated := parts.keys() & tensors.keys():
            raise ModelError(f"tensor {min(repeated)} is stored twice, once as {own_name}")
        tensors |= parts
    return tensors


def _has_taps_first(tensor: Tensor) -> bool:
    return len(tensor.shape) == 3 and tensor.shape[2] == 1 < tensor.shape[1]


def _unstacked(name: str, tensor: Tensor) -> dict[str, Tensor]:
    """A tensor for each expert or head of a stack. Any other keeps its name."""
    for pattern, (scope, roles) in _STACKS.items():
        found = pattern.fullmatch(name)
        if not found or found["role"] not in roles:
            continue
        if len(tensor.shape) == (2 if found["bias"] else 3) and 0 < tensor.shape[0] <= MAX_STACKED:
            ending = roles[found["role"]] + (".bias" if found["bias"] else "")
            parts = enumerate(unstack(tensor, tensor.shape[0]))
            return {f"{found['layer']}.{scope}.{i}.{ending}": part for i, part in parts}
    return {name: tensor}
