"""Has PEFT write the adapters in fixtures/, with its logits, and llama.cpp convert two of them.

LLAMA_CPP_SOURCE=... python -m tests.adapters.make_fixtures
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

from tests.support.references import random_ids
from tests.support.tiny import tiny_llama

FIXTURES = Path(__file__).with_name("fixtures")
IDS = random_ids(12)
_LINEAR = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
CASES = {  # whether the base ties its head, and the adapter's settings
    "plain": (False, {"target_modules": _LINEAR}),
    "patterns": (
        False,
        {
            "target_modules": ["q_proj", "k_proj", "down_proj"],
            "rank_pattern": {"k_proj": 3, r"layers\.1\.mlp\.down_proj": 1},
            "alpha_pattern": {"q_proj": 7},
            "use_rslora": True,
            "layers_to_transform": [1],
        },
    ),
    "ends": (False, {"target_modules": ["embed_tokens", "lm_head", "k_proj"]}),
    "tied": (True, {"target_modules": ["embed_tokens", "v_proj"]}),
    "saved": (True, {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]}),
}
CONVERTED = "plain", "ends"


def base_model(folder, is_tied):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "head_dim": 8}
    return tiny_llama(folder, dtype=torch.float16, tie_word_embeddings=is_tied, **sizes)


def trained(model, **settings):
    """A PEFT model whose trainable weights are random."""
    import peft

    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 2, "lora_alpha": 3} | settings))
    generator = torch.Generator().manual_seed(1)
    for parameter in model.parameters():
        if parameter.requires_grad:
            noise = torch.randn(parameter.shape, generator=generator) / max(parameter.shape) ** 0.5
            parameter.data = (parameter.data + noise / 2).half().float()
    return model.eval().requires_grad_(False)


def main():
    logits = {}
    for name, (is_tied, settings) in CASES.items():
        with tempfile.TemporaryDirectory() as base:
            model = trained(base_model(base, is_tied), **settings)
            logits[name] = model(torch.tensor([IDS])).logits[0, -1].numpy()
            model.peft_config["default"].base_model_name_or_path = "base"
            shutil.rmtree(folder := FIXTURES / name, ignore_errors=True)
            model.half().save_pretrained(folder, save_embedding_layers=name == "tied")
            (folder / "README.md").unlink()
            if name in CONVERTED:
                script = Path(os.environ["LLAMA_CPP_SOURCE"], "convert_lora_to_gguf.py")
                flags = "--base", base, "--outtype", "f16", "--outfile", f"{folder}.gguf"
                subprocess.run([sys.executable, "-B", script, folder, *flags], check=True)
    np.savez(FIXTURES / "logits.npz", **logits)


if __name__ == "__main__":
    main()
