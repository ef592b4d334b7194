"""Compiles the kernels for a GPU that is absent, and prints a line of JSON for each.

    TRITON_INTERPRET=0 python -m tests.backends.torch.kernels.ahead_of_time 90 [workload ...]

The real launchers run at the sizes of real models, on tensors that have no memory, and Triton's own
dispatch picks the specialisation. Only the launch itself is left out.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from treadle.backends.torch.kernels import (
    ExpertWeights,
    KvPages,
    LinearWeights,
    NormWeights,
    Rotation,
    ScanWeights,
    StepLayout,
    load_kernels,
    matrices,
)
from treadle.config import DeltaHeads, Routing
from treadle.graph import ops
from treadle.options.loading import KvTypes
from treadle.weights import WEIGHT_TYPES, Tensor

META, BF16, F16, F32 = torch.device("meta"), torch.bfloat16, torch.float16, torch.float32
k = load_kernels("fused")


def empty(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device=META)


def floats(*shape):
    return empty(*shape, dtype=F32)


def ints(*shape):
    return empty(*shape, dtype=torch.int32)


def matrix(name, rows, columns, dtype=BF16):
    return matrices.empty([Tensor(name, WEIGHT_TYPES[name], (rows, columns), None)], META, dtype)


def step(rows, sequences):
    each, table = ints(sequences), ints(sequences, 8192)
    return StepLayout(
        ints(rows), ints(sequences + 1), each, table, each, each, rows == sequences, 131072
    )


def attention(rows, sequences, heads, kv_heads, dim, value_dim=None, kv="bf16", dtype=BF16, **more):
    shape = ops.KvCache(kv_heads, dim, more.pop("window", None), value_dim)
    op = ops.Attention((), (), shape, 0.1, **more)
    cache, s = KvPages.new(shape, KvTypes(kv, kv), 500_000, 16, META), step(rows, sequences)
    qkv = empty(rows, (heads + 2 * kv_heads) * dim, dtype=dtype)
    query, key, value = qkv.split([heads * dim, kv_heads * dim, kv_heads * dim], 1)
    if value_dim:
        query = k.append(query, key, None, cache, s)
    else:
        offset = floats(kv_heads * dim) if kv == "q8_0" else None
        query = k.append(query, key, value, cache, s, Rotation(floats(rows, 64), False), offset)
    k.attend(query, cache, s, op, floats(heads) if op.alibi else None)


def mlp(rows, name, dtype=BF16):
    x, gate = empty(rows, 2048, dtype=dtype), LinearWeights(matrix(name, 8192, 2048, dtype))
    hidden = k.linear(x, gate, norm=NormWeights(floats(2048), 1e-5), up=gate)
    k.linear(hidden, LinearWeights(matrix(name, 2048, 8192, dtype)), residual=x)


def mixture(rows, name):
    gate, down = matrix(name, 128 * 768, 2048), matrix(name, 128 * 2048, 768)
    routes = k.route(floats(rows, 128), Routing(top_k=8), None)
    experts = ExpertWeights(*map(LinearWeights, (gate, gate, down)), 128)
    k.mixture(empty(rows, 2048), routes, experts, step(rows, rows))


def llama():
    table = matrix("BF16", 128256, 2048)
    x = k.embed(table, ints(1))
    k.angles(ints(1, 1), floats(32), ints(32), 1.0)
    k.linear(x, LinearWeights(table), norm=NormWeights(floats(2048), 1e-5), dtype=F32)
    k.add_norm(empty(256, 2048), empty(256, 2048), NormWeights(floats(2048), 1e-5))
    for rows, sequences in ((1, 1), (256, 256), (2048, 256)):
        attention(rows, sequences, 32, 8, 64)
        mlp(rows, "BF16")


def hybrid():
    h = DeltaHeads(key_heads=16, value_heads=32, key_dim=128, value_dim=128)
    for rows, sequences in ((1, 1), (512, 4)):
        s, gates, rates = step(rows, sequences), empty(rows, 32), floats(32)
        qkv = k.convolve(empty(rows, 8192), floats(8192, 4), floats(257, 3, 8192), s)
        x = k.delta_rule(qkv, gates, gates, h, rates, rates, floats(257, 32, 128, 128), s)
    k.normalize(x, NormWeights(floats(128), 1e-6, floats(128), centered=True))
    for function in ("gelu", "gelu_tanh", "relu", "sigmoid", "tanh"):
        k.activate(x, function)
    attention(512, 4, 16, 4, 256)
    mixture(1, "BF16")
    mixture(512, "BF16")


def latent():
    k.rotate(empty(8, 16 * 64), Rotation(floats(8, 64), True), 64)
    k.head_linear(empty(8, 16 * 128), matrix("BF16", 16 * 512, 128))
    routing = Routing(top_k=8, sigmoid=True, groups=8, top_groups=4, ranked_by=2)
    k.route(floats(8, 256), routing, floats(256))
    attention(1, 1, 16, 1, 576, 512)
    attention(512, 4, 128, 1, 576, 512)


def quantised():
    for name in ("AWQ128", "Q4_0", "FP8", "Q4_K", "IQ2_S", "Q6_K"):
        projection = LinearWeights(matrix(name, 4096, 4096))
        k.linear(empty(1, 4096), projection)
        k.linear(empty(8 if name in ("Q4_0", "FP8") else 512, 4096), projection)
    k.embed(matrix("Q6_K", 128256, 2048), ints(1))
    attention(1, 1, 32, 8, 128, kv="q8_0", dtype=F16, window=4096)


def float32():
    attention(512, 4, 16, 16, 128, kv="f32", dtype=F32, alibi=ops.Alibi((0.5,) * 16))
    k.linear(empty(512, 576, dtype=F32), LinearWeights(matrix("Q8_0", 576, 576, F32), floats(576)))


def variants():
    """Soft caps, sinks, lookahead, scans and other experts."""
    h = ops.ScanHeads(heads=64, head_dim=64, groups=8, state_dim=128)
    every = LinearWeights(matrix("MXFP4", 32 * 2880, 2880), floats(32 * 2880))
    for rows, sequences in ((1, 1), (512, 4)):
        s, x = step(rows, sequences), empty(rows, 2880)
        xbc, taps = empty(rows, h.xbc_width), floats(h.xbc_width, 4)
        xbc = k.convolve(xbc, taps, floats(257, 3, h.xbc_width), s, floats(h.xbc_width), False)
        scan = ScanWeights(h, *[floats(64)] * 3, (0.0, float("inf")))
        k.scan(xbc, empty(rows, 64), scan, floats(257, 64, 128, 64), s)
        routes = k.route(floats(rows, 32), Routing(top_k=4), None, floats(32), 1e-6)
        for gate, activation in ((every, ops.ClampedSwiglu(7.0, 1.702)), (None, "relu2")):
            k.mixture(x, routes, ExpertWeights(gate, every, every, 32, activation), s)
        for shape in (ops.KvCache(4, 256, 1024), ops.KvCache(1, 512)):
            op = ops.Attention((), (), shape, 0.1, soft_cap=50.0, lookahead=True)
            cache = KvPages.new(shape, KvTypes("bf16", "bf16"), 1000, 16, META)
            layout = s if s.decode else s._replace(lookahead=ints(rows))
            k.attend(empty(rows, 8 * shape.head_dim), cache, layout, op, None, floats(8))


def every_weight_type():
    """Takes minutes, so it runs only by name."""
    for name in WEIGHT_TYPES:
        k.embed(matrix(name, 128256, 2048), ints(1))
        for rows in (1, 8, 512):
            mlp(rows, name)


def every_cache_type():
    """Likewise."""
    for rows, sequences in ((512, 4), (1, 1)):
        for kv, dtype in (("f32", F32), ("f32", BF16), ("q8_0", BF16), ("f16", BF16)):
            attention(rows, sequences, 32, 8, 128, kv=kv, dtype=dtype)
            attention(rows, sequences, 16, 4, 256, kv=kv, dtype=dtype)
            attention(rows, sequences, 128, 1, 576, 512, kv=kv, dtype=dtype)


def describe(kernel):
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.check_output(command, text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "registers": registers,
        "stack": stack,
        "tensor_cores": "mma" in kernel.asm["ptx"],
    }


def main(capability, *workloads):
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", int(capability), 32),
    )
    triton.runtime.driver.set_active(driver)
    run, seen = triton.JITFunction.run, set()

    def compile_only(self, *args, grid, warmup, **options):
        kernel = run(self, *args, grid=grid, warmup=True, **options)
        assert not any(p.annotation_type or p.is_const for p in self.params), "a type is forced"
        assert min(grid) > 0
        assert max(grid[1:], default=0) < 1 << 16, "beyond CUDA's limit"
        if kernel.hash not in seen:
            seen.add(kernel.hash)
            print(json.dumps(describe(kernel)), flush=True)

    triton.JITFunction.run = compile_only
    for name in workloads or ("llama", "hybrid", "latent", "quantised", "float32", "variants"):
        globals()[name]()


if __name__ == "__main__":
    main(*sys.argv[1:])
