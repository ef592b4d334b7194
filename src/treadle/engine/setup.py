"""The options of `load`, checked."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any

from treadle.backends import KvTypes
from treadle.engine import checks
from treadle.errors import InputError
from treadle.scheduling import Limits

DEFAULT_BATCH_TOKENS = 512
Source = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class Setup:
    """None leaves the choice to us."""

    quantize: str | None = None
    device: str = "cpu"
    threads: int | None = None
    mmap: bool | None = None
    architecture: str | None = None
    rope_scaling: Mapping[str, Any] | None = None
    tokenizer: object = None
    chat_template: str | None = None
    mmproj: Source | None = None
    max_image_tokens: int | None = None

    context: int | None = None
    kv_type: KvTypes = KvTypes("f16", "f16")  # noqa: RUF009 (it is immutable)
    kv_cache_mib: float | None = None
    kv_cache_pages: int | None = None
    kv_cache_share: float | None = None
    state_slots: int | None = None
    swap_mib: float = 0

    page_size: int = 16
    max_active: int = 256
    max_batch_tokens: int = DEFAULT_BATCH_TOKENS
    max_in_flight: int = 1
    batching: str = "continuous"
    admission: str = "preempt"
    admission_margin: int | None = None
    policy: str = "fifo"
    prefill_ms: float = 250
    max_queue_size: int | None = None

    prefix_cache: bool = True
    cache_dir: Path | None = None
    cache_dir_mib: float = 4096
    speculate: Source | None = None

    @staticmethod
    def read(given: Mapping[str, Any]) -> "Setup":
        """An option without a check here is checked by the code that uses it."""
        checks.known_names(given, [field.name for field in fields(Setup)])
        chosen = {name: value for name, value in given.items() if value is not None}
        setup = Setup(**{k: _CHECKS[k](k, v) if k in _CHECKS else v for k, v in chosen.items()})
        sizes = [name for name in chosen if name.startswith("kv_cache_")]
        if len(sizes) > 1:
            raise InputError(f"{' and '.join(sizes)} each size the KV pool: give only one")
        if setup.cache_dir and not setup.prefix_cache:
            raise InputError("cache_dir keeps the prefix cache, which prefix_cache=False turns off")
        setup.limits(pages=1)
        return setup

    def limits(self, **sizes: Any) -> Limits:
        shared = {f.name for f in fields(Limits)} & {f.name for f in fields(self)} - {"state_slots"}
        return Limits(**{name: getattr(self, name) for name in shared} | sizes)


_size = partial(checks.number, low=0, high=2**40, above=True)
_small_count = partial(checks.integer, low=1, high=2**16)
_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "device": partial(checks.choice, choices=["cpu"]),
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
