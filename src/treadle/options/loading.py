"""The options of `load`, checked."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any

from treadle.backends import KvTypes
from treadle.errors import InputError
from treadle.options import checks
from treadle.scheduling import Limits
from treadle.system.machine import Company

DEFAULT_BATCH_TOKENS = 512
DISK_BLOCK = 32  # tokens in each entry of the disk cache
Source = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """None leaves the choice to us."""

    quantize: str | None = None
    threads: int | None = None
    mmap: bool | None = None
    architecture: str | None = None
    rope_scaling: Mapping[str, Any] | None = None
    tokenizer: object = None
    chat_template: str | None = None
    mmproj: Source | None = None
    max_image_tokens: int | None = None

    device: str = "cpu"
    backend: str | None = None
    dtype: str | None = None
    kernels: str | None = None
    gpu_layers: int | None = None
    tensor_parallel: int = 1
    rank_timeout: float = 300
    device_sampling: bool | None = None
    persistent_buffers: bool | None = None
    decode_graphs: bool | None = None
    prefill_graphs: bool | None = None
    decode_padding: int | None = None
    prefill_padding: int | None = None
    compile_level: int = 0
    overlap: bool | None = None
    warmup: bool | None = None

    context: int | None = None
    kv_type: KvTypes = KvTypes("f16", "f16")  # noqa: RUF009 (it is immutable)
    kv_cache_mib: float | None = None
    kv_cache_pages: int | None = None
    kv_cache_share: float | None = None
    state_slots: int | None = None
    swap_mib: float = 0
    _company: Company = Company()  # noqa: RUF009 (it is immutable)

    page_size: int = 16
    max_active: int = 256
    max_batch_tokens: int = DEFAULT_BATCH_TOKENS
    max_in_flight: int = 1
    batching: str = "continuous"
    admission: str = "preempt"
    admission_margin: int | None = None
    policy: str = "fair"
    prefill_ms: float = 250
    max_queue_size: int | None = None

    prefix_cache: bool = True
    cache_dir: Path | None = None
    cache_dir_mib: float = 4096
    speculate: Source | None = None

    @staticmethod
    def read(given: Mapping[str, Any]) -> "LoadOptions":
        """An option without a check here is checked by the code that uses it."""
        checks.known_names(given, [field.name for field in fields(LoadOptions)])
        chosen = {name: value for name, value in given.items() if value is not None}
        setup = LoadOptions(
            **{k: _CHECKS[k](k, v) if k in _CHECKS else v for k, v in chosen.items()}
        )
        sizes = [name for name in chosen if name.startswith("kv_cache_")]
        if len(sizes) > 1:
            raise InputError(f"{' and '.join(sizes)} each size the KV pool: give only one")
        if setup.cache_dir and not setup.prefix_cache:
            raise InputError("cache_dir keeps the prefix cache, which prefix_cache=False turns off")
        setup._check_backend()
        setup.limits(pages=1)
        return setup

    def _check_backend(self) -> None:
        if self.backend == "native" and self.device != "cpu":
            raise InputError(f"backend='native' runs on the CPU, not on device={self.device!r}")
        asked = [name for name in _TORCH_ONLY if getattr(self, name)]
        asked += ["tensor_parallel"] * (self.tensor_parallel > 1)
        if asked and self.device == "cpu" and self.backend != "torch":
            raise InputError(
                f"{asked[0]} is an option of the torch back end: "
                "give a device such as 'cuda', or backend='torch'"
            )
        if self.tensor_parallel > 1 and self.gpu_layers is not None:
            raise InputError("tensor_parallel and gpu_layers each divide the model: give only one")
        if self.tensor_parallel > 1 and self.device in ("mps", "auto"):
            raise InputError(f"tensor_parallel needs device 'cuda' or 'cpu', not {self.device!r}")

    @property
    def sizes_pool(self) -> bool:
        return bool(self.kv_cache_mib or self.kv_cache_pages or self.kv_cache_share)

    def limits(self, **sizes: Any) -> Limits:
        shared = {f.name for f in fields(Limits)} & {f.name for f in fields(self)} - {"state_slots"}
        return Limits(**{name: getattr(self, name) for name in shared} | sizes)


_SWITCHES = ("device_sampling", "persistent_buffers", "decode_graphs", "prefill_graphs")
_TORCH_ONLY = (
    *("dtype", "kernels", "gpu_layers", "decode_padding", "prefill_padding", "compile_level"),
    *_SWITCHES,
)
_size = partial(checks.number, low=0, high=2**40, above=True)
_small_count = partial(checks.integer, low=1, high=2**16)
_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "device": checks.device,
    "backend": partial(checks.choice, choices=["native", "torch"]),
    "dtype": partial(checks.choice, choices=["bf16", "f16", "f32"]),
    "kernels": partial(checks.choice, choices=["fused", "plain"]),
    "gpu_layers": partial(checks.integer, low=0),
    "tensor_parallel": partial(checks.integer, low=1, high=64),
    "rank_timeout": partial(checks.number, low=0, high=10**6, above=True),
    **dict.fromkeys((*_SWITCHES, "overlap", "warmup"), checks.flag),
    "decode_padding": _small_count,
    "prefill_padding": _small_count,
    "compile_level": partial(checks.integer, low=0, high=3),
    "threads": partial(checks.integer, low=1, high=1024),
    "mmap": checks.flag,
    "context": partial(checks.integer, low=1, high=2**29),
    "kv_type": lambda name, value: checks.kv_types(value),
    "kv_cache_mib": _size,
    "kv_cache_pages": partial(checks.integer, low=1, high=2**29),
    "kv_cache_share": partial(checks.number, low=0, high=1, above=True),
    "state_slots": _small_count,
    "swap_mib": partial(checks.number, low=0, high=2**40),
    "page_size": _small_count,
    "max_active": _small_count,
    "max_batch_tokens": _small_count,
    "prefill_ms": _size,
    "max_queue_size": partial(checks.integer, low=1),
    "prefix_cache": checks.flag,
    "cache_dir": checks.path,
    "cache_dir_mib": _size,
    "speculate": lambda name, value: checks.path(name, value) and value,
}
