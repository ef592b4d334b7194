"""From the options of `load` to a device, a back end and its settings."""

from dataclasses import replace
from importlib.util import find_spec
from typing import NamedTuple

from treadle.engine.loading.budget import USEFUL_CONTEXT, Budget, working_bytes
from treadle.engine.loading.placement import Placement
from treadle.engine.loading.traced import TracedModel
from treadle.errors import InputError, ResourceError
from treadle.options.loading import LoadOptions
from treadle.system import gpus

_DRAFT_SHARE = 0.1  # of the free memory, for a draft model's pool


class Candidates(NamedTuple):
    first: Placement
    fallback: Placement | None = None  # for `device="auto"`, if the model does not fit


class Fit(NamedTuple):
    place: Placement
    budget: Budget
    draft_memory: int


def candidates(setup: LoadOptions, *, has_batch_size: bool) -> Candidates:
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


def fit(candidates: Candidates, traced: TracedModel, draft: TracedModel | None) -> Fit:
    first, fallback = candidates
    try:
        chosen = _fit(first, traced, draft)
        if fallback:
            _check_room(chosen, traced)
    except ResourceError as error:
        if fallback is None:
            raise
        _say(f"using the CPU: {error}")
        return _fit(fallback, traced, draft)
    if fallback:
        from treadle.backends.torch import devices

        _say(f"using {devices.name(chosen.place.setup.device)}")
    return chosen


def _check_room(chosen: Fit, traced: TracedModel) -> None:
    """Weights that leave room for only a few tokens do not count as fitting."""
    s, context = chosen.place.setup, chosen.budget.context
    is_sized = s.context or s.sizes_pool
    if not is_sized and context < min(traced.checkpoint.config.context, USEFUL_CONTEXT):
        raise ResourceError(f"{s.device} has room for a context of only {context:,} tokens")


def _fit(place: Placement, traced: TracedModel, draft: TracedModel | None) -> Fit:
    place = place.for_model(traced)
    available, draft_memory = place.available(), 0
    if draft:
        need = place.for_draft().footprint(draft)
        own = need.weights + working_bytes(need, draft.setup.max_batch_tokens)
        draft_memory = own + int((available - own) * _DRAFT_SHARE)
    return Fit(place, place.plan(traced, available - draft_memory), draft_memory)


def _place(setup: LoadOptions, has_batch_size: bool) -> Placement:
    if setup.device == "cpu" and setup.backend != "torch":
        return Placement(setup)
    asked = "backend='torch'" if setup.device == "cpu" else f"device={setup.device!r}"
    device = _find(setup.device, asked)
    from treadle.engine.loading.torch_choice import place_on

    return place_on(device, setup, asked, has_batch_size)


def _find(device: str, asked: str) -> str:
    if find_spec("torch") is None:
        raise InputError(f"{asked} needs torch, which is not installed: {gpus.INSTALL}")
    from treadle.backends.torch import devices

    return devices.find(device)


def _say(message: str) -> None:
    """Python shows a warning on standard error, unless the program handles its own logging."""
    import logging

    logging.getLogger("treadle").warning("device='auto': %s", message)
