"""Random LoRA adapters in PEFT's layout, and the models that they stand for."""

import copy
import json

import torch
from safetensors.torch import save_file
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
