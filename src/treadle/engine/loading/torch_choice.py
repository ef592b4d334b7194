"""Fills in the torch back end's settings that the caller left open, and checks the others."""

import logging
from dataclasses import replace
from importlib.util import find_spec
from typing import TypeVar

from treadle.backends.torch import devices
from treadle.backends.torch.settings import Settings
from treadle.engine.loading.torch_placement import TorchPlacement
from treadle.errors import InputError
from treadle.options.loading import LoadOptions
from treadle.system import gpus, machine

_CUDA_BATCH_TOKENS = 2048
_DECODE_PADDING, _PREFILL_PADDING = 16, 128  # about twenty graphs of each kind
_T = TypeVar("_T")


def place_on(device: str, setup: LoadOptions, asked: str, has_batch_size: bool) -> TorchPlacement:
    """`asked` is the option that led here, for messages."""
    settings = _settings(setup, device)
    if setup.mmap and setup.gpu_layers is None:
        raise InputError(f"mmap leaves the weights in their file, which {asked} cannot do")
    is_cuda = settings.is_cuda
    setup = replace(
        setup,
        backend="torch",
        device=settings.device,
        dtype=settings.dtype,
        kernels=settings.kernels,
        overlap=_either(setup.overlap, is_cuda),
        warmup=_either(setup.warmup, is_cuda),
        max_batch_tokens=(
            _CUDA_BATCH_TOKENS
            if is_cuda and not has_batch_size and setup.gpu_layers is None
            else setup.max_batch_tokens
        ),
    )
    if settings.device == "cpu" and setup.threads:
        devices.use_threads(setup.threads)
    if setup.tensor_parallel > 1:
        from treadle.engine.loading.rank_placement import RankPlacement

        return RankPlacement(setup, settings)
    return TorchPlacement(setup, settings)


def _settings(setup: LoadOptions, device: str) -> Settings:
    is_cuda, kernels = device.startswith("cuda"), _kernels(setup.kernels, device)
    persistent = _either(setup.persistent_buffers, True)
    needs = {"a CUDA device": devices.has_graphs(device), "persistent_buffers": persistent}
    decode = _graphs("decode_graphs", setup.decode_graphs, needs)
    needs["kernels='fused'"] = kernels == "fused"
    prefill = _graphs("prefill_graphs", setup.prefill_graphs, needs)
    usual = "f32" if device == "cpu" else "bf16" if devices.has_bf16(device) else "f16"
    dtype = setup.dtype or usual
    if kernels == "fused" and dtype == "bf16" and not devices.has_bf16(device):
        where = "this GPU" if is_cuda else "Triton's interpreter"
        raise InputError(f"{where} cannot multiply in bf16: use dtype='f16' or kernels='plain'")
    return Settings(
        device=device,
        dtype=dtype,
        kv_types=setup.kv_type,
        kernels=kernels,
        threads=setup.threads or machine.default_threads(),
        # Metal shares the host's memory, where the native sampler is the quicker.
        device_sampling=_either(setup.device_sampling, device != "mps"),
        persistent_buffers=persistent,
        decode_graphs=decode,
        prefill_graphs=prefill,
        compile_level=setup.compile_level,
        decode_padding=setup.decode_padding or (_DECODE_PADDING if decode else 1),
        prefill_padding=setup.prefill_padding or (_PREFILL_PADDING if prefill else 1),
    )


def _kernels(asked: str | None, device: str) -> str:
    has_triton = find_spec("triton") is not None
    if asked == "plain" or not (asked or (has_triton and devices.has_bf16(device))):
        return "plain"
    if device == "mps":
        raise InputError("kernels='fused' are Triton's, which has no Metal: use kernels='plain'")
    if not has_triton:
        raise InputError(f"kernels='fused' needs Triton, on Linux: {gpus.INSTALL}")
    from treadle.backends.torch.kernels import fused

    if device == "cpu" and not fused.INTERPRETED:
        raise InputError(
            "kernels='fused' needs a CUDA device, or TRITON_INTERPRET=1 to try them on the CPU"
        )
    if not (obstacle := fused.obstacle()):
        return "fused"
    if asked:
        raise InputError(f"kernels='fused' cannot run. {obstacle}")
    logging.getLogger("treadle").warning("using kernels='plain', which are slower. %s", obstacle)
    return "plain"


def _graphs(name: str, asked: bool | None, needs: dict[str, bool]) -> bool:
    lacking = [need for need, is_met in needs.items() if not is_met]
    if asked and lacking:
        raise InputError(f"{name} needs {' and '.join(lacking)}")
    return _either(asked, not lacking)


def _either(asked: _T | None, usual: _T) -> _T:
    return usual if asked is None else asked
