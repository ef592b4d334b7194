"""Packs float models in AWQ's GEMM layout, sharing no code with the reader."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

COLUMN_OF_NIBBLE = [0, 2, 4, 6, 1, 3, 5, 7]


def pack_awq(source_folder, out_folder, group_size, skip=(), also=()):
    """Quantises every projection whose name holds nothing in `skip`, rounding to the nearest.

    Returns what the new folder stands for: all its weights as float32 torch tensors, by Hugging
    Face name. Other tensors keep their type. `also` names projections that do not end in "_proj".
    """
    source, out = Path(source_folder), Path(out_folder)
    out.mkdir(parents=True, exist_ok=True)
    stored, values = {}, {}
    endings = tuple(f"{module}.weight" for module in ("_proj", *also))
    for path in sorted(source.glob("*.safetensors")):
        for name, weight in load_file(path).items():
            if name.endswith(endings) and not any(part in name for part in skip):
                parts, values[name] = quantise(weight.float(), group_size)
                stored |= {name.removesuffix("weight") + key: parts[key] for key in parts}
            else:
                stored[name], values[name] = weight, weight.float()
    save_file(stored, out / "model.safetensors", metadata={"format": "pt"})

    for path in source.iterdir():
        if path.suffix in (".json", ".jinja", ".model", ".txt") and ".index." not in path.name:
            shutil.copyfile(path, out / path.name)
    config = json.loads((source / "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "awq",
        "version": "gemm",
        "bits": 4,
        "zero_point": True,
        "group_size": group_size,
        "modules_to_not_convert": list(skip) or None,
    }
    (out / "config.json").write_text(json.dumps(config, indent=2))
    return values


def quantise(weight, group_size):
    """The three tensors for an [outputs, inputs] matrix, and the matrix that they stand for."""
    outputs, inputs = weight.shape
    groups = weight.reshape(outputs, -1, inputs if group_size == -1 else group_size)
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    scales = ((high - low) / 15).clamp(min=1e-5).half().float()
    zeros = (-low / scales).round().clamp(0, 15)
    levels = ((groups / scales).round() + zeros).clamp(0, 15)
    parts = {
        "qweight": pack_columns(levels.reshape(outputs, inputs).T),
        "qzeros": pack_columns(zeros[..., 0].T),
        "scales": scales[..., 0].T.half().contiguous(),
    }
    return parts, ((levels - zeros) * scales).reshape(outputs, inputs)


def pack_columns(levels):
    levels = levels.to(torch.int32)
    words = torch.zeros(len(levels), levels.shape[1] // 8, dtype=torch.int32)
    for nibble, column in enumerate(COLUMN_OF_NIBBLE):
        words |= levels[:, column::8] << 4 * nibble
    return words
