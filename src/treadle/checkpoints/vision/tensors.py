"""A vision tower's weights, from a multimodal checkpoint or an mmproj GGUF file."""

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from treadle.checkpoints import gguf_file, layout
from treadle.checkpoints.from_folder import read_weight_files
from treadle.config.vision import CHANNELS, VisionConfig
from treadle.errors import ModelError
from treadle.weights import Tensor

_FOLDER, _MMPROJ = 0, 1
# Each module's name in a folder, and in an mmproj file. "#" is a layer's number.
_NAMES = {
    "patches": ("patch_embed.proj", "v.patch_embd"),
    "positions": ("pos_embed", "v.position_embd"),
    "layers.#.attention_norm": ("blocks.#.norm1", "v.blk.#.ln1"),
    "layers.#.qkv": ("blocks.#.attn.qkv", "v.blk.#.attn_qkv"),
    "layers.#.attention_output": ("blocks.#.attn.proj", "v.blk.#.attn_out"),
    "layers.#.mlp_norm": ("blocks.#.norm2", "v.blk.#.ln2"),
    "layers.#.up": ("blocks.#.mlp.linear_fc1", "v.blk.#.ffn_up"),
    "layers.#.down": ("blocks.#.mlp.linear_fc2", "v.blk.#.ffn_down"),
    "merger_norm": ("merger.norm", "v.post_ln"),
    "merger_up": ("merger.linear_fc1", "mm.0"),
    "merger_down": ("merger.linear_fc2", "mm.2"),
}
# The patch convolution has a tensor for each of two frames there.
MMPROJ_FRAMES = ("v.patch_embd.weight", "v.patch_embd.weight.1")
_FOLDER_PREFIX = re.compile(r"(model\.)?visual\.")


def tower_paths(tower: Path) -> list[Path]:
    """The files that hold a tower's weights."""
    if not tower.is_dir():
        return [tower]
    return [tower / name for name in layout.weight_files(tower, layout.list_folder(tower))]


def read_vision_tensors(tower: Path, config: VisionConfig) -> dict[str, Tensor]:
    """By canonical name, with the patch convolution as a matrix. A folder may have none."""
    p = config.patching
    shape = (config.hidden_size, CHANNELS, p.frames, p.patch_size, p.patch_size)
    if tower.is_dir():
        found = read_weight_files(tower_paths(tower)).items()
        stored = {name[m.end() :]: t for name, t in found if (m := _FOLDER_PREFIX.match(name))}
        tensors = _canonical(stored, _FOLDER)
    else:
        stored = gguf_file.read_tensors([tower], gguf_file.read_header(tower))
        stored[MMPROJ_FRAMES[0]] = _joined_frames(stored, shape, tower)
        tensors = _canonical(stored, _MMPROJ)
    if "patches" in tensors and tensors["patches"].shape == shape:
        tensors["patches"] = tensors["patches"].reshaped(config.hidden_size, p.patch_width)
    return tensors


def mmproj_name(name: str) -> str:
    """How an mmproj file spells a canonical name."""
    module = name.removesuffix(".bias")
    stored = _translate(module, {ours: theirs[_MMPROJ] for ours, theirs in _NAMES.items()})
    return f"{stored}.weight" if module == name else f"{stored}.bias"


def _canonical(stored: Mapping[str, Tensor], spelling: int) -> dict[str, Tensor]:
    """A name that we do not know is kept apart, to be refused as unused."""
    modules = {theirs[spelling]: ours for ours, theirs in _NAMES.items()}
    tensors = {}
    for name, tensor in stored.items():
        module, _, kind = name.rpartition(".")
        ours = _translate(module, modules) or f"?{module}"
        tensors[ours if kind == "weight" else f"{ours}.{kind}"] = tensor
    return tensors


def _translate(module: str, table: Mapping[str, str]) -> str | None:
    layer = re.fullmatch(r"(.+\.)(\d+)(\..+)", module)
    if layer is None:
        return table.get(module)
    return table.get(f"{layer[1]}#{layer[3]}", "").replace("#", layer[2]) or None


def _joined_frames(stored: dict[str, Tensor], shape: tuple[int, ...], path: Path) -> Tensor:
    """Takes the frames' tensors out of `stored`, and gives the convolution that they were."""
    frames, wanted = [], (*shape[:2], *shape[3:])
    for name in MMPROJ_FRAMES:
        if name not in stored or stored[name].shape != wanted:
            raise ModelError(f"{path} needs a tensor {name} of shape {list(wanted)}")
        frames.append(stored.pop(name).floats())
    return Tensor.of(np.stack(frames, axis=2), MMPROJ_FRAMES[0])
