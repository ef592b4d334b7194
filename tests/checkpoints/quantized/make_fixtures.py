"""Has each format's own library pack one small matrix, `m`, into `fixtures/`.

    python -m tests.checkpoints.quantized.make_fixtures [case ...]

A file's metadata holds the config. Its tensor `products` is the library's own reading of the matrix
times `probes`, which is far smaller than the matrix and changes with any weight.
"""

import json
import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from tests.checkpoints.quantized import packers as p

FOLDER = Path(__file__).with_name("fixtures")


def compressed(preset, **changes):
    return lambda matrices: p.compressed(matrices, (["Linear"], preset, changes))


def gptq(bits, group_size, sym, **more):
    return partial(p.gptq, bits=bits, group_size=group_size, sym=sym, **{"desc_act": False} | more)


def mlx(bits, group_size, mode="affine"):
    return partial(p.mlx, bits=bits, group_size=group_size, mode=mode)


# Each case's packer, the matrix's shape, and the type and label that it must get.
CASES = {
    "gptq-4": (gptq(4, 64, True), (32, 128), "AWQ64", "GPTQ-4bit"),
    "gptq-4-order": (gptq(4, 32, False, desc_act=True), (32, 96), "AWQ32", "GPTQ-4bit"),
    "gptq-4-v2": (gptq(4, -1, False, format="gptq_v2"), (32, 128), "AWQ128", "GPTQ-4bit"),
    "gptq-8": (gptq(8, 32, True), (32, 64), "Q8_0", "GPTQ-8bit"),
    "gptq-8-override": (
        gptq(4, 64, False, desc_act=True, dynamic={"+:m": {"bits": 8, "group_size": 32}}),
        *((32, 64), "INT8", "GPTQ-8bit"),
    ),
    "int4": (compressed("W4A16"), (3, 256), "AWQ128", "INT4"),
    "int4-zeros": (compressed("W4A16_ASYM", group_size=32), (11, 64), "AWQ32", "INT4"),
    "int4-order": (p.compressed_in_activation_order, (8, 96), "AWQ32", "INT4"),
    "int4-channel": (
        compressed("W4A16", strategy="channel", group_size=None),
        (3, 96),
        "Q4_0",
        "INT4",
    ),
    "int4-16": (compressed("W4A16", group_size=16), (3, 96), "AWQ16", "INT4"),
    "int4-16-zeros": (compressed("W4A16_ASYM", group_size=16), (11, 64), "AWQ16", "INT4"),
    "int8": (compressed("W8A16", strategy="channel", group_size=None), (3, 96), "Q8_0", "INT8"),
    "int8-zeros": (compressed("W8A16", group_size=64, symmetric=False), (5, 128), "INT8", "INT8"),
    "w8a8": (compressed("W8A8"), (3, 64), "Q8_0", "INT8"),
    "fp8-tensor": (compressed("FP8"), (3, 64), "FP8", "FP8"),
    "fp8-channel": (compressed("FP8_DYNAMIC"), (3, 64), "FP8", "FP8"),
    "fp8-block": (compressed("FP8_BLOCK", block_structure=[2, 64]), (5, 128), "FP8", "FP8"),
    "fp8-qwen": (partial(p.fine_grained_fp8, block=(2, 32)), (4, 96), "FP8", "FP8"),
    "nvfp4": (compressed("NVFP4"), (3, 128), "NVFP4_SCALED", "NVFP4"),
    "mxfp4": (compressed("MXFP4A16"), (3, 64), "MXFP4", "MXFP4"),
    "mxfp8": (compressed("MXFP8A16"), (3, 64), "FP8", "FP8"),
    "mlx-2": (mlx(2, 64), (3, 128), "AFFINE2", "MLX-2bit"),
    "mlx-2-32": (mlx(2, 32), (3, 96), "AFFINE2_32", "MLX-2bit"),
    "mlx-3": (mlx(3, 128), (3, 256), "AFFINE3", "MLX-3bit"),
    "mlx-3-32": (mlx(3, 32), (3, 96), "AFFINE3_32", "MLX-3bit"),
    "mlx-4": (mlx(4, 64), (2, 3, 128), "AFFINE4", "MLX-4bit"),
    "mlx-4-32": (mlx(4, 32), (3, 96), "Q4_1", "MLX-4bit"),
    "mlx-5": (mlx(5, 64), (3, 128), "Q5_1", "MLX-5bit"),
    "mlx-6": (mlx(6, 64), (3, 128), "AFFINE6", "MLX-6bit"),
    "mlx-8": (mlx(8, 64), (3, 128), "AFFINE8", "MLX-8bit"),
    "mlx-mxfp4": (mlx(4, 32, "mxfp4"), (3, 64), "MXFP4", "MXFP4"),
    "mlx-nvfp4": (mlx(4, 16, "nvfp4"), (3, 128), "NVFP4_SCALED", "NVFP4"),
    "mlx-mxfp8": (mlx(8, 32, "mxfp8"), (3, 64), "FP8", "MXFP8"),
    "nf4": (partial(p.nf4, nested=False, blocksize=128), (3, 192), "NF4", "NF4"),
    "nf4-nested": (partial(p.nf4, nested=True), (5, 128), "NF4", "NF4"),
    "nf4-ragged": (partial(p.nf4, nested=False), (4, 80), "F32", "NF4 as F32"),
}


def probes(columns):
    """Two columns of numbers between 1 and 2, no two of which are alike."""
    return 1 + np.arange(1, 2 * columns + 1).reshape(columns, 2) ** 2 * np.pi % 1


def main(cases):
    for case in cases:
        pack, shape, *_ = CASES[case]
        weight = torch.randn(shape, generator=torch.Generator().manual_seed(0)) / 50
        weight[0] = weight[0].abs()  # for a zero point of 0, which GPTQ's first format wraps
        stored, config, values = pack({"m": weight.bfloat16()})
        stored["products"] = values["m"].double() @ torch.from_numpy(probes(shape[-1]))
        stored = {name: tensor.detach().contiguous() for name, tensor in stored.items()}
        save_file(stored, FOLDER / f"{case}.safetensors", {"config": json.dumps(config)})


if __name__ == "__main__":
    main(sys.argv[1:] or [case for case in CASES if case != "int4-order"])
