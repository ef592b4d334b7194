"""Matrices that each format's own library packed, against that library's reading of them."""

import json

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from tests.checkpoints.quantized.make_fixtures import CASES, FOLDER, probes
from tests.support.kernels import random_weights
from treadle.backends.cpu import CpuFunction
from treadle.backends.torch.kernels.matrices import upload
from treadle.checkpoints.contents import read_weight_files
from treadle.checkpoints.quantized import read_merger
from treadle.checkpoints.quantized.decoding import decode
from treadle.checkpoints.settings import Settings
from treadle.errors import ModelError
from treadle.graph import Graph, Projection
from treadle.weights import WEIGHT_TYPES, Tensor, Weights

pytestmark = pytest.mark.filterwarnings("ignore:1 matrices, such as m.weight")


def config_of(case):
    with safe_open(FOLDER / f"{case}.safetensors", "pt") as file:
        return json.loads(file.metadata()["config"])


def merged(case, path=None, config=None):
    merge = read_merger(FOLDER, (), Settings(config or config_of(case), "config.json"))
    return merge(read_weight_files([path or FOLDER / f"{case}.safetensors"]))


def on_the_cpu(matrix):
    """Each input row is a single 1, which eight bits hold exactly."""
    graph, columns = Graph(), matrix.shape[1]
    trace = graph.finish(graph.linear(graph.input(columns), Projection(matrix)))
    return CpuFunction(trace, columns, cpu=1)(np.eye(columns, dtype=np.float32)).T


@pytest.mark.parametrize("case", CASES)
def test_a_matrix_has_the_values_that_its_library_reads(case):
    _, shape, kind, label = CASES[case]
    tensors = merged(case)
    assert set(tensors) == {"m.weight", "products"}
    matrix, expected = tensors["m.weight"], tensors["products"].read().view(float)
    assert (matrix.shape, matrix.type.name, matrix.label) == (shape, kind, label)
    assert (matrix.input_order is not None) == ("order" in case or "override" in case)

    matrix = matrix.reshaped(len(expected) // 2, shape[-1])
    values = decode(matrix)
    np.testing.assert_allclose((values @ probes(shape[-1])).ravel(), expected, 1e-6, 1e-6)
    order = slice(None) if matrix.input_order is None else matrix.input_order
    dense = upload([matrix], torch.device("cpu"), torch.float32).dense()
    np.testing.assert_allclose(dense, values[:, order], 1e-6, 1e-8)
    # The CPU's products round NF4's sixteen values to 127ths.
    bound = np.abs(values).max() * (0.5 / 127 if kind == "NF4" else 1e-6)
    np.testing.assert_allclose(on_the_cpu(matrix), values, 0, bound)


@pytest.mark.parametrize(
    ("case", "file_bits"), [("int4-channel", 4), ("int4-16", 5), ("int4-16-zeros", 5.25)]
)
def test_the_narrowest_blocks_stay_near_their_size_in_the_file(case, file_bits):
    matrix = merged(case)["m.weight"]
    uploaded = upload([matrix], torch.device("cpu"), torch.float32)
    assert max(matrix.nbytes, uploaded.nbytes) <= 1.15 * np.prod(matrix.shape) * file_bits / 8


@pytest.mark.parametrize("name", WEIGHT_TYPES)
def test_every_type_can_be_decoded(name):
    data, values = random_weights(name, 3, 512)
    tensor = Tensor(name, WEIGHT_TYPES[name], (3, 512), lambda: data)
    np.testing.assert_allclose(decode(tensor), values, 1e-6)


def damaged(case, tmp_path, name, change):
    tensors = load_file(FOLDER / f"{case}.safetensors")
    if (changed := change(tensors.pop(name))) is not None:
        tensors[name] = changed.contiguous()
    save_file(tensors, path := tmp_path / "m.safetensors")
    return path


def read_whole(case, path):
    """As loading does, which refuses a tensor that is left over or has another shape."""
    tensors = merged(case, path)
    if set(tensors) != {"m.weight", "products"}:
        raise ModelError(f"left over: {list(tensors)}")
    return Weights(tensors).take("m.weight", *CASES[case][1]).read()


@pytest.mark.parametrize("case", CASES)
def test_a_missing_or_truncated_tensor_is_named(case, tmp_path):
    for name, tensor in load_file(FOLDER / f"{case}.safetensors").items():
        if name == "products" or "input_" in name:
            continue
        changes = [] if name.endswith("g_idx") else [lambda _: None]
        changes += [lambda t: t[:-1]] * (tensor.numel() > 1)
        for change in changes:
            with pytest.raises(ModelError, match=r"\bm\b|left over"):
                read_whole(case, damaged(case, tmp_path, name, change))


def filled(value):
    return lambda tensor: torch.full(tensor.shape, value).to(tensor.dtype)


@pytest.mark.parametrize(
    ("case", "name", "change", "message"),
    [
        ("gptq-4", "m.scales", lambda _: None, "the GPTQ model has no tensor m.scales"),
        ("gptq-4", "m.scales", filled(np.inf), "a scale that is not finite"),
        ("gptq-4-order", "m.g_idx", filled(7), "must give each group 32 inputs"),
        ("gptq-8", "m.qzeros", filled(0), "sym is true .* not symmetric"),
        ("int4", "m.weight_scale", filled(1e6), "not finite in float16"),
        ("int4-zeros", "m.weight_zero_point", lambda _: None, "no tensor m.weight_zero_point"),
        ("int4", "m.weight_shape", lambda t: t + 1, r"calls for \[4, 257\] codes"),
        ("fp8-qwen", "m.weight", filled(np.nan), "m.weight holds a NaN"),
        ("nvfp4", "m.weight_global_scale", filled(0), "not finite"),
        ("nvfp4", "m.weight_scale", filled(-1), "a negative scale"),
        ("mxfp4", "m.weight_scale", filled(255), "holds a NaN"),
        ("mlx-4", "m.biases", lambda _: None, "the MLX model has no tensor m.biases"),
        ("nf4", "m.weight.quant_map", filled(1), "does not hold NF4's values"),
        ("nf4", "m.weight.absmax", lambda _: None, "no tensor m.weight.absmax"),
    ],
)
def test_a_fault_is_explained(case, name, change, message, tmp_path):
    with pytest.raises(ModelError, match=message):
        read_whole(case, damaged(case, tmp_path, name, change))


def with_setting(case, path, value):
    config = inner = config_of(case)
    *sections, key = f"{'quantization' if 'mlx' in case else 'quantization_config'}/{path}".split(
        "/"
    )
    for section in sections:
        inner = inner.setdefault(section, {})
    inner[key] = value
    return config


WEIGHTS = "config_groups/group_0/weights"


@pytest.mark.parametrize(
    ("case", "path", "value", "message"),
    [
        ("gptq-4", "group_size", 48, "128 inputs, no multiple of GPTQ's group size, 48"),
        ("gptq-4", "group_size", 32, "2 scales for its 128 inputs, .* calls for 4"),
        ("int4", f"{WEIGHTS}/group_size", 96, "256 inputs, no multiple of .* group size, 96"),
        ("mlx-6", "m", {"group_size": 128, "bits": 5, "mode": "mxfp4"}, "calls for U8"),
        ("mlx-4-32", "group_size", 16, "3 groups of 16 affine codes"),
    ],
)
def test_the_config_must_fit_the_tensors(case, path, value, message):
    with pytest.raises(ModelError, match=message):
        merged(case, config=with_setting(case, path, value))


def test_a_modules_own_mlx_settings_outrank_the_models():
    config = {"quantization": {"group_size": 32, "bits": 4, "m": {"group_size": 64, "bits": 6}}}
    np.testing.assert_array_equal(
        decode(merged("mlx-6", config=config)["m.weight"]), decode(merged("mlx-6")["m.weight"])
    )


ONLINE = {"config_groups": {"u": {"apply": [{"location": "weight_input"}, {"location": "input"}]}}}


@pytest.mark.parametrize(
    ("case", "path", "value", "message"),
    [
        *(
            ("gptq-4", "quant_method", method, f"method '{method}' is not supported")
            for method in ("hqq", "aqlm", "exl2", "modelopt", "auto-round", "torchao", "quark")
        ),
        ("gptq-4", "bits", 3, "bits = 3"),
        ("gptq-4", "dynamic", {"+:.*": {"bits": 2}}, "bits = 2"),
        ("gptq-4", "checkpoint_format", "marlin", "'marlin'"),
        ("gptq-4", "pack_dtype", "int16", "'int16'"),
        ("int4", "format", "marlin-24", "'marlin-24'"),
        ("int4", "format", "dense", "'dense'"),
        ("int4", f"{WEIGHTS}/num_bits", 3, "num_bits = 3"),
        ("int4", "sparsity_config", {"format": "sparse-24-bitmask"}, "'sparse-24-bitmask'"),
        ("int4", "transform_config", ONLINE, "location = 'input'"),
        ("fp8-qwen", "fmt", "e5m2", "'e5m2'"),
        ("mlx-4", "mode", "ternary", "'ternary'"),
        ("mlx-4", "m", {"bits": 7}, "bits = 7"),
        ("nf4", "bnb_4bit_quant_type", "fp4", "'fp4'"),
        ("nf4", "load_in_8bit", True, "LLM.int8"),
    ],
)
def test_other_variants_are_refused_from_the_config_alone(case, path, value, message):
    with pytest.raises(ModelError, match=message):
        read_merger(FOLDER, (), Settings(with_setting(case, path, value), "config.json"))
