"""The 4-bit safetensors formats against our Q4_K_M, on the 1B's shape with the same F16 head.

python -m benchmarks.packed [--rounds N] [format ...]
"""

import argparse
import json
import shutil

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from benchmarks.breadth import THREADS, compare
from benchmarks.contenders import Treadle
from benchmarks.models import HUGGING_FACE_NAMES, LAYER_SHAPES, LAYERS, model_file
from benchmarks.rounds import hardware, heading
from treadle.weights import NF4_VALUES


def noise(rows, columns, dtype=torch.int32):
    return torch.randint(256, (rows, columns * dtype.itemsize), dtype=torch.uint8).view(dtype)


def halves(*shape, value=0.003):
    return torch.full(shape, value, dtype=torch.float16)


def gptq(outputs, inputs):
    order = torch.randperm(inputs, generator=torch.Generator().manual_seed(0))
    return {
        "qweight": noise(inputs // 8, outputs),
        "qzeros": torch.full((inputs // 128, outputs // 8), 0x77777777, dtype=torch.int32),
        "scales": halves(inputs // 128, outputs),
        "g_idx": (order // 128).int(),
    }


def int4(outputs, inputs):
    return {
        "weight_packed": noise(outputs, inputs // 8),
        "weight_scale": halves(outputs, inputs // 128),
        "weight_shape": torch.tensor([outputs, inputs]),
    }


def mxfp4(outputs, inputs):
    scales = torch.full((outputs, inputs // 32), 120, dtype=torch.uint8)
    return {"weight_packed": noise(outputs, inputs // 2, torch.uint8), "weight_scale": scales}


def nvfp4(outputs, inputs):
    return mxfp4(outputs, inputs) | {
        "weight_scale": halves(outputs, inputs // 16, value=1).to(torch.float8_e4m3fn),
        "weight_global_scale": torch.tensor([150.0]),
    }


def mlx(outputs, inputs):
    return {
        "weight": noise(outputs, inputs // 8, torch.uint32),
        "scales": halves(outputs, inputs // 64),
        "biases": halves(outputs, inputs // 64, value=-0.0225),
    }


def nf4(outputs, inputs):
    state = json.dumps({"shape": [outputs, inputs], "blocksize": 64}).encode()
    return {
        "weight": noise(outputs * inputs // 2, 1, torch.uint8),
        "weight.absmax": torch.full((outputs * inputs // 64,), 0.04),
        "weight.quant_map": torch.tensor(NF4_VALUES),
        "weight.quant_state.bitsandbytes__nf4": torch.tensor(list(state), dtype=torch.uint8),
    }


def compressed(**weights):
    groups = {"group_0": {"weights": {"num_bits": 4, **weights}}}
    return {"quantization_config": {"quant_method": "compressed-tensors", "config_groups": groups}}


# Each format's tensors for a matrix of random codes, and its config.
FORMATS = {
    "int4": (int4, compressed(group_size=128)),
    "gptq-desc_act": (gptq, {"quantization_config": {"quant_method": "gptq", "bits": 4}}),
    "mlx": (mlx, {"quantization": {"bits": 4, "group_size": 64}}),
    "mxfp4": (mxfp4, compressed(type="float", group_size=32)),
    "nvfp4": (nvfp4, compressed(type="float", group_size=16)),
    "nf4": (
        nf4,
        {"quantization_config": {"quant_method": "bitsandbytes", "bnb_4bit_quant_type": "nf4"}},
    ),
}


def model_folder(name):
    """The 1B in AWQ, with other matrices. It is made once."""
    source, (matrix, config) = model_file("1b-awq"), FORMATS[name]
    folder = source.with_name(f"1b-packed-{name}")
    if not folder.exists():
        unfinished = folder.with_name(f"{folder.name}.partial")
        weights = shutil.ignore_patterns("*.safetensors")
        shutil.copytree(source, unfinished, ignore=weights, dirs_exist_ok=True)
        with safe_open(source / "model.safetensors", "pt") as file:
            tensors = {k: file.get_tensor(k) for k in file.offset_keys() if "_proj" not in k}
        for module, shape in zip(HUGGING_FACE_NAMES, LAYER_SHAPES.values(), strict=True):
            for part, tensor in matrix(*shape).items():
                for layer in range(LAYERS):
                    tensors[f"model.layers.{layer}.{module}_proj.{part}"] = tensor.clone()
        save_file(tensors, unfinished / "model.safetensors")
        settings = json.loads((source / "config.json").read_text()) | config
        (unfinished / "config.json").write_text(json.dumps(settings))
        unfinished.rename(folder)
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", metavar="format", help=", ".join(FORMATS))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    folders = {name: model_folder(name) for name in options.formats or FORMATS}
    baseline = Treadle(model_file("1b-q4_k_m_f16"), THREADS)
    print(hardware(THREADS), end="\n\n")
    print(heading("Format / our Q4_K_M", "Prefill", "Ratio", "Decode", "Ratio"))
    for name, folder in folders.items():
        compare(name, Treadle(folder, THREADS), baseline, options.rounds)


if __name__ == "__main__":
    main()
