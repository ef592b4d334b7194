"""The options of `load`."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from treadle.errors import InputError
from treadle.options import Option, check_given, checks, declared, scheduling
from treadle.options.generation import GenerationOptions
from treadle.options.scheduling import SchedulingOptions

KV_TYPES = ("f32", "f16", "bf16", "q8_0")
DISK_BLOCK = 32  # tokens in each entry of the disk cache
Source = str | os.PathLike[str]


class KvTypes(NamedTuple):
    """How the KV cache stores keys, and how it stores values. Each is one of `KV_TYPES`."""

    keys: str
    values: str

    def __str__(self) -> str:
        return self.keys if self.keys == self.values else ",".join(self)


def _kv_types(name: str, value: object) -> KvTypes:
    """One type, or the keys' and the values' as a pair or with a comma."""
    names = value.split(",") if isinstance(value, str) else value
    pair = list(names) if isinstance(names, list | tuple) else []
    if len(pair) in (1, 2) and all(each in KV_TYPES for each in pair):
        return KvTypes(pair[0], pair[-1])
    wanted = f"one of {', '.join(KV_TYPES)}, or one each for keys and values"
    raise checks.refuse(name, wanted, value)


def _source(name: str, value: object) -> object:
    """A hub id passes for a path, and must stay as it is spelled."""
    checks.path(name, value)
    return value


def _adapters(name: str, value: object) -> dict[str, object]:
    if not (isinstance(value, Mapping) and all(isinstance(key, str) and key for key in value)):
        raise checks.refuse(name, "a mapping from names to sources", value)
    return {key: _source(f"adapter {key!r:.80}", source) for key, source in value.items()}


_loading = partial(Option, section="Loading", env=True)
_memory = partial(Option, section="Memory", env=True)
_reuse = partial(Option, section=scheduling.SECTION, env=True)
_gpu = partial(Option, section="GPUs", env=True)
_python_only = partial(Option, flags=())
_COUNT: dict[str, Any] = {"low": 1, "high": 2**16}
_AMOUNT: dict[str, Any] = {"low": 0, "high": 2**40, "above": True}


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class LoadOptions(SchedulingOptions):
    """The options of `load`, checked. Where one is None, the engine chooses."""

    quantize: Annotated[str | None, _loading("A recipe, such as q8_0 or q4_k_m.")] = None
    threads: Annotated[
        int | None, _loading("By default, the physical cores.", low=1, high=1024)
    ] = None
    architecture: Annotated[str | None, _loading("Refuse a model of any other.")] = None
    rope_scaling: Annotated[Mapping[str, Any] | None, _loading("JSON, as in config.json.")] = None
    tokenizer: Annotated[object, _loading("Another source for the tokenizer.")] = None
    chat_template: Annotated[str | None, _loading("Jinja text, or a name such as chatml.")] = None
    mmproj: Annotated[Source | None, _loading("The vision tower's GGUF file.")] = None
    adapters: Annotated[
        Mapping[str, Source] | None, _python_only("LoRA adapters, by name.", read=_adapters)
    ] = None
    max_image_tokens: Annotated[int | None, _loading("Scale images down to this.", low=1)] = None

    context: Annotated[
        int | None, _memory("The most tokens of a prompt and its reply.", low=1, high=2**29)
    ] = None
    kv_type: Annotated[
        KvTypes, _memory("f32, f16, bf16 or q8_0; or KEYS,VALUES.", read=_kv_types)
    ] = KvTypes("f16", "f16")  # noqa: RUF009 (it is immutable)
    kv_cache_mib: Annotated[float | None, _memory("The KV pool's size.", **_AMOUNT)] = None
    kv_cache_pages: Annotated[
        int | None, _memory("The KV pool's size in pages.", low=1, high=2**29)
    ] = None
    kv_cache_share: Annotated[
        float | None, _memory("The KV pool's share of free memory.", low=0, high=1, above=True)
    ] = None
    state_slots: Annotated[int | None, _memory("Recurrent states and snapshots.", **_COUNT)] = None
    swap_mib: Annotated[float, _memory("Room for preempted requests.", low=0, high=2**40)] = 0
    mmap: Annotated[bool | None, _memory("Leave the weights in their file.")] = None

    # A program with several models, such as the server, says what else will need the memory.
    later_models: Annotated[
        int, _python_only("Models still to load, each with a like share of the memory.", low=0)
    ] = 0
    reloadable: Annotated[bool, _python_only("Leave room for its next version beside it.")] = False
    previous_pool_mib: Annotated[
        float, _python_only("The pool of the version that it replaces, to match if it fits.", low=0)
    ] = 0
    tokenizer_process: Annotated[
        bool, _python_only("Keep the tokenizer in a process of its own, so that others run on.")
    ] = False

    prefill_ms: Annotated[float, _reuse("What prompts may add to a step.", **_AMOUNT)] = 250
    max_queue_size: Annotated[int | None, _python_only("Requests that may wait.", low=1)] = None
    cache_dir: Annotated[
        Path | None,
        _reuse("Keeps computed prefixes across restarts.", read=checks.path, metavar="FOLDER"),
    ] = None
    cache_dir_mib: Annotated[float, _reuse("The size of --cache-dir.", **_AMOUNT)] = 4096
    speculate: Annotated[
        Source | None, _reuse("Drafts: auto, ngram, none, or a smaller model.", read=_source)
    ] = "auto"

    device: Annotated[str, _gpu("cpu, cuda, cuda:N, mps or auto.", read=checks.device)] = "cpu"
    backend: Annotated[str | None, _gpu("What runs the model.", choices=("native", "torch"))] = None
    dtype: Annotated[
        str | None, _gpu("The type to compute in.", choices=("bf16", "f16", "f32"))
    ] = None
    kernels: Annotated[str | None, _gpu("fused uses Triton.", choices=("fused", "plain"))] = None
    gpu_layers: Annotated[int | None, _gpu("Layers on the GPU; the rest use the CPU.", low=0)] = (
        None
    )
    tensor_parallel: Annotated[int, _gpu("GPUs that share the model.", low=1, high=64)] = 1
    rank_timeout: Annotated[
        float, _gpu("Seconds to wait for a tensor-parallel rank.", low=0, high=10**6, above=True)
    ] = 300
    device_sampling: Annotated[bool | None, _gpu("Draw on the device.")] = None
    persistent_buffers: Annotated[bool | None, _gpu("Reuse a step's input buffers.")] = None
    decode_graphs: Annotated[bool | None, _gpu("CUDA graphs for decode.")] = None
    prefill_graphs: Annotated[bool | None, _gpu("CUDA graphs for other steps.")] = None
    decode_padding: Annotated[int | None, _gpu("Sequences between graphs' sizes.", **_COUNT)] = None
    prefill_padding: Annotated[int | None, _gpu("Tokens between graphs' sizes.", **_COUNT)] = None
    compile_level: Annotated[int, _gpu("torch.compile, 0 to 3.", low=0, high=3)] = 0
    overlap: Annotated[bool | None, _gpu("Schedule while a step runs.")] = None
    warmup: Annotated[bool | None, _gpu("Compile and capture at load.")] = None

    @staticmethod
    def read(given: Mapping[str, Any]) -> "LoadOptions":
        """Checks `load`'s keyword arguments: each alone, and then against each other."""
        checked = check_given(LoadOptions, given, "generate()", others=declared(GenerationOptions))
        if given.get("speculate", "auto") in (None, "none"):  # here None is not the default
            checked["speculate"] = None
        options = LoadOptions(**checked)
        sizes = [name for name in checked if name.startswith("kv_cache_")]
        if len(sizes) > 1:
            raise InputError(f"{' and '.join(sizes)} each size the KV pool: give only one")
        if options.cache_dir and not options.prefix_cache:
            raise InputError("cache_dir keeps the prefix cache, which prefix_cache=False turns off")
        options._check_backend()
        return options

    def _check_backend(self) -> None:
        if self.backend == "native" and self.device != "cpu":
            raise InputError(f"backend='native' runs on the CPU, not on device={self.device!r}")
        asked = [name for name in _TORCH_ONLY if vars(self)[name]]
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
        """Whether the caller chose the KV pool's size."""
        return bool(self.kv_cache_mib or self.kv_cache_pages or self.kv_cache_share)

    @property
    def draft_model(self) -> Source | None:
        """The source of the smaller model that `speculate` names, if it names one."""
        return None if self.speculate in ("auto", "ngram") else self.speculate

    def scheduling(self) -> dict[str, Any]:
        """The options that the scheduler takes as they are."""
        return {each.name: vars(self)[each.name] for each in fields(SchedulingOptions)}


_TORCH_ONLY = (
    *("dtype", "kernels", "gpu_layers", "decode_padding", "prefill_padding", "compile_level"),
    *("device_sampling", "persistent_buffers", "decode_graphs", "prefill_graphs"),
)
