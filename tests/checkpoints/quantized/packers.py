"""Packs matrices with each format's own library, which also says what they then stand for.

A packer takes float matrices by module name. It returns the tensors to store, the config's new keys
and the library's own float32 reading of each matrix.

The libraries are no extra of this project, since GPTQModel wants a later torch than the tests pin.
These are the versions that made the fixtures. Install them in a copy of the tests' environment:

    pip install compressed-tensors==0.21.0 bitsandbytes==0.51.0 'mlx[cpu]==0.32.5' mlx-lm==0.32.2
    pip install accelerate defuser device-smi dill logbar pypcre tokenicer
    pip install --no-deps gptqmodel==7.7.0
"""

import json

import numpy as np
import torch


def gptq(matrices, **settings):
    """By GPTQModel, with plain rounding in place of its search."""
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization import QuantizeConfig, Quantizer
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    config, stored, values = QuantizeConfig(offload_to_disk=False, **settings), {}, {}
    for name, weight in matrices.items():
        if config.dynamic_get(name) is False:
            continue
        own = {k: config.dynamic_get(name, k, getattr(config, k)) for k in ("bits", "group_size")}
        own_config = QuantizeConfig(offload_to_disk=False, sym=config.sym, **own)
        outputs, inputs = weight.shape
        size = inputs if own["group_size"] == -1 else own["group_size"]
        g_idx = _groups(inputs, size, config.desc_act)
        (quantizer := Quantizer(own_config)).configure(perchannel=True)
        groups = weight.float()[:, g_idx.argsort()].reshape(-1, size)
        quantizer.find_params(groups, weight=True)
        linear = torch.nn.Linear(inputs, outputs, bias=False)
        rounded = quantizer.quantize(groups).reshape(outputs, inputs)
        linear.weight.data = rounded[:, g_idx.argsort().argsort()]
        sizes = {"in_features": inputs, "out_features": outputs}
        packed = TorchLinear(sym=config.sym, desc_act=config.desc_act, **own, **sizes)
        scales, zeros = (each.reshape(outputs, -1) for each in (quantizer.scale, quantizer.zero))
        packed.pack_original(linear, scales, zeros, g_idx)
        half, packed.scales = packed.scales, packed.scales.float()
        values[name], packed.scales = packed.dequantize_weight().T.float(), half
        if config.format == "gptq":
            convert_gptq_v2_to_v1_format_module(packed, own_config)
        parts = ("qweight", "qzeros", "scales", "g_idx")
        stored |= {f"{name}.{part}": getattr(packed, part) for part in parts}
    written = json.loads(json.dumps(config.to_dict() | {"meta": None}))
    return stored, {"quantization_config": written}, values


def _groups(inputs, size, shuffled):
    """Matrices of one width get one order, as those that share an input would."""
    groups = torch.arange(inputs, dtype=torch.int32) // size
    order = torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))
    return groups[order] if shuffled else groups


def compressed(matrices, *groups, ignore=()):
    """A group is its targets, one of the library's presets, and changes to that for weights."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as q

    schemes = {}
    for targets, preset, changes in groups:
        scheme = schemes[f"group_{len(schemes)}"] = q.preset_name_to_scheme(preset, targets)
        scheme.weights = q.QuantizationArgs(**scheme.weights.model_dump() | changes)
    model = _linears(matrices)
    q.apply_quantization_config(model, q.QuantizationConfig(config_groups=schemes, ignore=ignore))
    modules = {n: m for n, m in model.named_modules() if hasattr(m, "quantization_scheme")}
    for module in modules.values():
        _calibrate(module, module.quantization_scheme.weights)
    (compressor := ModelCompressor.from_pretrained_model(model)).compress_model(model)
    config = compressor.quantization_config.model_dump(mode="json")
    stored = {f"{n}.{k}": v.clone() for n, m in modules.items() for k, v in m.state_dict().items()}
    values = {name: _decompressed(module) for name, module in modules.items()}
    return stored, {"quantization_config": config}, values


def _linears(matrices):
    model = torch.nn.Module()
    for name, weight in matrices.items():
        *scopes, last = name.split(".")
        parent = model
        for scope in scopes:
            if not hasattr(parent, scope):
                parent.add_module(scope, torch.nn.Module())
            parent = getattr(parent, scope)
        parent.add_module(last, linear := torch.nn.Linear(*weight.shape[::-1], False, "meta"))
        linear.weight = torch.nn.Parameter(weight.clone(), requires_grad=False)
    return model


def _calibrate(module, args):
    """What LLM Compressor's simplest observer does."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    weight, factor = module.weight, None
    rows, columns = weight.shape
    height, width = args.block_structure or (1, args.group_size or columns)
    height = rows if args.strategy == "tensor" else height
    padded = torch.nn.functional.pad(weight, (0, -columns % width, 0, -rows % height))
    cells = padded.reshape(-1, height, padded.shape[1] // width, width)
    if args.strategy == "tensor_group":
        factor = module.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
    scale, zero = calculate_qparams(cells.amin((1, 3)), cells.amax((1, 3)), args, factor)
    for name, value in {"weight_scale": scale, "weight_zero_point": zero}.items():
        if (parameter := getattr(module, name, None)) is not None:
            parameter.data = value.reshape(parameter.shape).to(parameter.dtype)
    for name, parameter in module.named_parameters():
        if name.startswith("input_"):
            parameter.data = torch.ones(parameter.shape).to(parameter.dtype)


def _decompressed(module):
    """The library rounds to its scales' type, so it is given float32 ones."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.mx_utils import decompress_mx_scale
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization.lifecycle.forward import dequantize

    state, scheme = module.state_dict(), module.quantization_scheme
    scale = state["weight_scale"]
    scale = (decompress_mx_scale(scale) if scale.dtype == torch.uint8 else scale).float()
    if scheme.weights.type == "float" and "weight_packed" in state:
        rows, pairs = state["weight_packed"].shape
        numbers = unpack_fp4_from_uint8(state["weight_packed"], rows, 2 * pairs, torch.float32)
        factor = state.get("weight_global_scale")
        return dequantize(numbers, scale, args=scheme.weights, global_scale=factor)
    if scheme.format == "mxfp8-quantized":
        return dequantize(state["weight"], scale, args=scheme.weights)
    compressor = BaseCompressor.get_value_from_registry(scheme.format.value)
    return compressor.decompress(state | {"weight_scale": scale}, scheme)["weight"]


def compressed_in_activation_order(matrices):
    """Needs compressed-tensors 0.13, since later versions no longer write `weight_g_idx`."""
    from compressed_tensors import PackedQuantizationCompressor
    from compressed_tensors import quantization as q
    from compressed_tensors.quantization.utils import calculate_qparams

    args = q.QuantizationArgs(num_bits=4, group_size=32, symmetric=False, actorder="group")
    compressor, stored, values = PackedQuantizationCompressor(), {}, {}
    for name, weight in matrices.items():
        g_idx = _groups(weight.shape[1], 32, shuffled=True)
        groups = weight[:, g_idx.argsort()].reshape(len(weight), -1, 32)
        scale, zero = calculate_qparams(groups.amin(2), groups.amax(2), args)
        own = compressor.compress_weight(weight, scale, args, zero, g_idx)
        own |= {"weight_scale": scale, "weight_g_idx": g_idx}
        stored |= {f"{name}.{key}": value for key, value in own.items()}
        values[name] = compressor.decompress_weight(own | {"weight_scale": scale.float()}, args)
    scheme = q.QuantizationScheme(targets=["Linear"], weights=args)
    config = q.QuantizationConfig(config_groups={"group_0": scheme}, format="pack-quantized")
    return stored, {"quantization_config": config.model_dump(mode="json")}, values


def fine_grained_fp8(matrices, block):
    """By Transformers, which writes what Qwen3 and DeepSeek ship."""
    from types import SimpleNamespace

    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config, stored, values = FineGrainedFP8Config(weight_block_size=block), {}, {}
    quantizer = SimpleNamespace(quantization_config=config)
    for name, weight in matrices.items():
        stored |= (own := Fp8Quantize(quantizer).convert({f"{name}.weight": [weight]}))
        codes, scales = own[f"{name}.weight"], own[f"{name}.weight_scale_inv"]
        values[name] = Fp8Dequantize(quantizer)._dequantize_one(codes, scales, torch.float32)
    return stored, {"quantization_config": json.loads(json.dumps(config.to_dict()))}, values


def mlx(matrices, **settings):
    import mlx.core as mx

    stored, values = {}, {}
    for name, weight in matrices.items():
        parts = mx.quantize(mx.array(weight.float().numpy()).astype(mx.bfloat16), **settings)
        names = (f"{name}.{part}" for part in ("weight", "scales", "biases"))
        stored |= dict(zip(names, map(from_mlx, parts), strict=False))
        values[name] = mlx_values(*parts, **settings)
    return stored, {"quantization": settings, "quantization_config": settings}, values


def mlx_values(*parts, **settings):
    import mlx.core as mx

    wide = [p.astype(mx.float32) if mx.issubdtype(p.dtype, mx.floating) else p for p in parts]
    return from_mlx(mx.dequantize(*wide, **settings, dtype=mx.float32))


def from_mlx(array):
    import mlx.core as mx

    if array.dtype == mx.bfloat16:
        return from_mlx(array.astype(mx.float32)).bfloat16()
    return torch.from_numpy(np.array(array))


def nf4(matrices, nested, **options):
    from bitsandbytes import functional
    from transformers import BitsAndBytesConfig

    stored, values = {}, {}
    for name, weight in matrices.items():
        codes, state = functional.quantize_4bit(
            weight.float(), quant_type="nf4", compress_statistics=nested, **options
        )
        stored[f"{name}.weight"] = codes
        stored |= {f"{name}.weight.{k}": v for k, v in state.as_dict(packed=True).items()}
        values[name] = functional.dequantize_4bit(codes, state).reshape(weight.shape)
    config = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=nested
    )
    return stored, {"quantization_config": json.loads(json.dumps(config.to_dict()))}, values
