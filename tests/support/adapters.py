"""Random LoRA adapters in PEFT's layout, and the models that they stand for."""

import copy
import json

import gguf
import torch
from safetensors.torch import load_file, save_file
from transformers.pytorch_utils import Conv1D


def write_adapter(folder, model, *, seed=0, rank=3, skip=("lm_head", "embed_out"), **settings):
    """Targets every projection of a Transformers model. Returns a copy with the updates merged."""
    merged, tensors, generator = copy.deepcopy(model), {}, torch.Generator().manual_seed(seed)
    for name, module in merged.named_modules():
        if not isinstance(module, torch.nn.Linear | Conv1D) or any(each in name for each in skip):
            continue
        weight = module.weight.data.T if isinstance(module, Conv1D) else module.weight.data
        down = torch.randn(rank, weight.shape[1], generator=generator) / weight.shape[1] ** 0.5
        up = torch.randn(weight.shape[0], rank, generator=generator) * 0.1
        weight += 2 * up @ down
        tensors[f"base_model.model.{name}.lora_A.weight"] = down
        tensors[f"base_model.model.{name}.lora_B.weight"] = up
    targets = sorted({name.split(".")[-3] for name in tensors})
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": targets}
    folder.mkdir(exist_ok=True, parents=True)
    (folder / "adapter_config.json").write_text(json.dumps(config | settings))
    save_file(tensors, folder / "adapter_model.safetensors")
    return merged


def as_gguf_adapter(folder, architecture, kind="F32"):
    """What llama.cpp's converter makes of an adapter, for a family whose rows it leaves alone."""
    path, kind = folder.with_suffix(".gguf"), gguf.GGMLQuantizationType[kind]
    [known] = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, writer = gguf.get_tensor_name_map(known, 8), gguf.GGUFWriter(path, architecture)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    alpha = json.loads((folder / "adapter_config.json").read_text())["lora_alpha"]
    writer.add_float32("adapter.lora.alpha", alpha)
    for name, tensor in load_file(folder / "adapter_model.safetensors").items():
        module, half, _ = name.removeprefix("base_model.model.").rsplit(".", 2)
        stored = f"{names.get_name(module)}.weight.{half.lower()}"
        writer.add_tensor(stored, gguf.quantize(tensor.numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
