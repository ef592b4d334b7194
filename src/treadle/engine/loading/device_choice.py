"""From the options of `load` to a device, a back end and its settings."""

from dataclasses import replace
from importlib.util import find_spec
from typing import NamedTuple, TypeVar

from treadle import gpus, machine
from treadle.backends.split import count_layers
from treadle.backends.torch.settings import Settings
from treadle.engine.loading.blueprint import Blueprint
from treadle.engine.loading.budget import USEFUL_CONTEXT, Budget, working_bytes
from treadle.engine.loading.placement import Placement, SplitPlacement, TorchPlacement
from treadle.engine.loading.setup import Setup
from treadle.errors import InputError, ResourceError

_CUDA_BATCH_TOKENS = 2048
_DECODE_PADDING, _PREFILL_PADDING = 16, 128  # about twenty graphs of each kind
_DRAFT_SHARE = 0.1  # of the free memory, for a draft model's pool
_T = TypeVar("_T")


class Candidates(NamedTuple):
    first: Placement
    fallback: Placement | None = None  # for `device="auto"`, if the model does not fit


class Fit(NamedTuple):
    place: Placement
    budget: Budget
    draft_memory: int


def candidates(setup: Setup, *, has_batch_size: bool) -> Candidates:
    """Before any download, so that an absent device is refused at once."""
    if setup.device != "auto":
        return Candidates(_place(setup, has_batch_size))
    # What was asked of a GPU does not bind the CPU.
    on_cpu = replace(setup, device="cpu", gpu_layers=None, kernels=None)
    cpu = _place(replace(on_cpu, decode_graphs=None, prefill_graphs=None), has_batch_size)
    try:
        _find("cuda", "a GPU")
    except InputError as error:
        _say(f"using the CPU: {error}")
        return Candidates(cpu)
    return Candidates(_place(replace(setup, device="cuda"), has_batch_size), cpu)


def fit(candidates: Candidates, blueprint: Blueprint, draft: Blueprint | None) -> Fit:
    first, fallback = candidates
    try:
        chosen = _fit(first, blueprint, draft)
        if fallback:
            _check_room(chosen, blueprint)
    except ResourceError as error:
        if fallback is None:
            raise
        _say(f"using the CPU: {error}")
        return _fit(fallback, blueprint, draft)
    if fallback:
        from treadle.backends.torch import devices

        _say(f"using {devices.name(chosen.place.setup.device)}")
    return chosen


def _check_room(chosen: Fit, blueprint: Blueprint) -> None:
    """Weights that leave room for only a few tokens do not count as fitting."""
    s, context = chosen.place.setup, chosen.budget.context
    is_sized = s.context or s.kv_cache_mib or s.kv_cache_pages or s.kv_cache_share
    if not is_sized and context < min(blueprint.checkpoint.config.context, USEFUL_CONTEXT):
        raise ResourceError(f"{s.device} has room for a context of only {context:,} tokens")


def _fit(place: Placement, blueprint: Blueprint, draft: Blueprint | None) -> Fit:
    setup = place.setup
    if isinstance(place, TorchPlacement) and setup.gpu_layers is not None:
        if setup.gpu_layers == 0:
            place = Placement(replace(setup, device="cpu", backend="native"))
        elif setup.gpu_layers < count_layers(blueprint.trace):
            place = SplitPlacement(setup, place.settings)
    available, draft_memory = place.available(), 0
    if draft:
        need = place.for_draft().footprint(draft)
        own = need.weights + working_bytes(need, draft.setup.max_batch_tokens)
        draft_memory = own + int((available - own) * _DRAFT_SHARE)
    return Fit(place, place.plan(blueprint, available - draft_memory), draft_memory)


def _place(setup: Setup, has_batch_size: bool) -> Placement:
    if setup.device == "cpu" and setup.backend != "torch":
        return Placement(setup)
    asked = "backend='torch'" if setup.device == "cpu" else f"device={setup.device!r}"
    settings = _settings(setup, _find(setup.device, asked))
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
        from treadle.backends.torch import devices

        devices.use_threads(setup.threads)
    if setup.tensor_parallel > 1:
        from treadle.engine.loading.rank_placement import RankPlacement

        return RankPlacement(setup, settings)
    return TorchPlacement(setup, settings)


def _find(device: str, asked: str) -> str:
    if find_spec("torch") is None:
        raise InputError(f"{asked} needs torch, which is not installed: {gpus.INSTALL}")
    from treadle.backends.torch import devices

    return devices.find(device)


def _settings(setup: Setup, device: str) -> Settings:
    from treadle.backends.torch import devices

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
    from treadle.backends.torch import devices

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
    _warn(f"using kernels='plain', which are slower. {obstacle}")
    return "plain"


def _graphs(name: str, asked: bool | None, needs: dict[str, bool]) -> bool:
    lacking = [need for need, is_met in needs.items() if not is_met]
    if asked and lacking:
        raise InputError(f"{name} needs {' and '.join(lacking)}")
    return _either(asked, not lacking)


def _either(asked: _T | None, usual: _T) -> _T:
    return usual if asked is None else asked


def _say(message: str) -> None:
    _warn(f"device='auto': {message}")


def _warn(message: str) -> None:
    """Python shows a warning on standard error, unless the program handles its own logging."""
    import logging

    logging.getLogger("treadle").warning(message)
