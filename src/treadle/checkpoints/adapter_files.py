"""Reads a LoRA adapter: a PEFT folder, here or on the hub, or one of llama.cpp's GGUF files."""

import math
import os
import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from treadle.checkpoints import gguf_file, safetensors_file
from treadle.checkpoints.contents import Format
from treadle.checkpoints.held import HeldFile, hold
from treadle.checkpoints.settings import Settings
from treadle.errors import ModelError
from treadle.lora import MAX_RANK
from treadle.weights import Tensor

CONFIG = "adapter_config.json"
_WEIGHTS = "adapter_model.safetensors", "adapter_model.bin"
_PEFT_NAME = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+?)"
    r"\.(?P<part>lora_[AB]\.weight|lora_embedding_[AB]|(?:base_layer\.)?(?:weight|bias))"
)
# PEFT's settings that are read here, or that do not matter once an adapter has been trained.
_UNDERSTOOD = {
    *("peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "bias"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "ensure_weight_tying", "fan_in_fan_out", "init_lora_weights"),
    *("task_type", "base_model_name_or_path", "revision", "auto_mapping", "peft_version"),
    *("inference_mode", "lora_dropout", "runtime_config", "eva_config", "merge_weights"),
    *("megatron_core", "qalora_group_size"),  # which have values even when their methods are off
}
_METHODS = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "alora_invocation_tokens": "activated LoRA",
    "lora_bias": "a bias on lora_B",
    "layer_replication": "layer replication",
    "trainable_token_indices": "trainable tokens",
    "target_parameters": "LoRA on parameters, such as fused experts",
}
# The other ways to start training change the base model's weights, which the adapter then needs.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_REMEDY = "merge it with PEFT's merge_and_unload()"


class StoredFactors(NamedTuple):
    """The low-rank update of one tensor, as `WeightUpdate` has it."""

    down: Tensor
    up: Tensor
    scale: float
    is_down_transposed: bool = False


@dataclass(frozen=True, eq=False)
class AdapterFiles:
    """An adapter's tensors, mapped but not read, by the names that its format gives the model's."""

    name: str  # for people
    format: Format
    file: HeldFile
    factors: Mapping[str, StoredFactors]
    saved: Mapping[str, Tensor]  # whole tensors, in place of the model's
    own_copies: tuple[str, ...] = ()  # modules that were trained apart from any that they share
    architecture: str | None = None  # GGUF's
    covers_all_layers: bool = False  # it claims to update its modules in every layer

    @property
    def size(self) -> int:
        """The number of its weights."""
        pairs = (tensor for each in self.factors.values() for tensor in (each.down, each.up))
        return sum(math.prod(tensor.shape) for tensor in (*pairs, *self.saved.values()))


def open_adapter(source: str | os.PathLike[str]) -> AdapterFiles:
    """Opens a folder, a file or a hub id. A method or setting that is not implemented raises."""
    try:
        path = Path(source).expanduser().absolute()
        if not path.exists():
            path = _download(source)
        if path.is_file() and path.name not in (CONFIG, *_WEIGHTS):
            return _open_gguf(path)
        folder = path if path.is_dir() else path.parent
        if not (folder / CONFIG).is_file():
            raise ModelError(f"{folder} has no {CONFIG}: give a PEFT folder or a GGUF adapter")
        return _open_peft(folder)
    except (OSError, RuntimeError) as cause:
        raise ModelError(f"cannot read the adapter {source}: {cause}") from cause


def _download(source: str | os.PathLike[str]) -> Path:
    from treadle.checkpoints import hub

    address = hub.parse_id(source) if isinstance(source, str) else None
    is_local = str(source).endswith(".gguf") or (
        "/" in str(source) and Path(source).parent.is_dir()
    )
    if address is None or address.tag or is_local:
        raise ModelError(f"there is no file or folder {source}")

    from huggingface_hub import snapshot_download

    from treadle.checkpoints.hub_client import explained

    with explained(address.repo):
        for name in _WEIGHTS:
            folder = Path(snapshot_download(address.repo, allow_patterns=[CONFIG, name]))
            if (folder / name).is_file():
                break
    return folder


def _open_peft(folder: Path) -> AdapterFiles:
    settings = Settings.read(folder / CONFIG)
    _check_settings(settings)
    path = next((folder / name for name in _WEIGHTS if (folder / name).is_file()), None)
    if path is None:
        raise ModelError(f"{folder} has no {_WEIGHTS[0]}")
    file = hold(path)
    if path.suffix == ".bin":
        from treadle.checkpoints import torch_file

        tensors = torch_file.read_tensors(path)
    else:
        tensors = safetensors_file.read_tensors(path)

    halves: dict[str, dict[str, Tensor]] = {}
    saved: dict[str, Tensor] = {}
    for tensor in tensors:
        found = _PEFT_NAME.fullmatch(tensor.name)
        if not found or "lora_" in found["module"]:
            raise ModelError(f"{path} has the tensor {tensor.name}, which is no part of plain LoRA")
        module, part = found.groups()
        if part.startswith("lora_"):
            halves.setdefault(module, {})[part.removesuffix(".weight")[-1].lower()] = tensor
        else:
            saved[f"{module}.{part.removeprefix('base_layer.')}"] = tensor

    factors = {}
    is_stabilized = settings.flag("use_rslora", False)
    for module, pair in halves.items():
        down, up = _factors(pair, path)
        rank = _for_module(settings, "rank_pattern", "r", module)
        if rank != down.shape[0]:
            raise ModelError(
                f"tensor {down.name} has rank {down.shape[0]}, but {CONFIG} says {rank:g}"
            )
        alpha = _for_module(settings, "alpha_pattern", "lora_alpha", module)
        scale = alpha / (math.sqrt(rank) if is_stabilized else rank)
        factors[f"{module}.weight"] = StoredFactors(down, up, scale)

    targets, copies = settings.get("target_modules"), settings.get("modules_to_save") or []
    if not isinstance(copies, list):
        raise settings.invalid("modules_to_save", "a list of names")
    is_plain = isinstance(targets, list) and not re.search(r"\.[0-9]+\b", str(targets))
    is_chosen = "layers_to_transform" in settings or settings.get("exclude_modules")
    own_copies = () if settings.get("ensure_weight_tying") else tuple(map(str, copies))
    return AdapterFiles(
        folder.name, "hf", file, factors, saved, own_copies, None, is_plain and not is_chosen
    )


def _check_settings(settings: Settings) -> None:
    def refusal(what: str) -> ModelError:
        return ModelError(f"{settings.origin} asks for {what}, which is not supported: {_REMEDY}")

    if (method := settings.text("peft_type")) != "LORA":
        raise ModelError(
            f"{settings.origin} is for the method {method:.40}: only LORA is supported"
        )
    if (start := settings.get("init_lora_weights", True)) not in _PLAIN_STARTS:
        raise refusal(f"init_lora_weights={reprlib.repr(start)}, and so a base that it has changed")
    if (bias := settings.get("bias", "none")) != "none":
        raise refusal(f"trained biases (bias={reprlib.repr(bias)})")
    for key, value in settings.values.items():
        if (
            value and key not in _UNDERSTOOD
        ):  # PEFT writes the methods that are off as null or false
            raise refusal(f"{_METHODS.get(key, 'an unknown setting')} ({key:.80})")


def _for_module(settings: Settings, patterns: str, key: str, module: str) -> float:
    """The value of the first pattern that matches the end of a module's name, or else `key`'s."""
    section = settings.section(patterns)
    for pattern in section.values:
        try:
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return section.number(pattern, zero=True)
        except re.error:
            raise settings.invalid(patterns, "keyed by regular expressions") from None
    return settings.number(key, 8, zero=True)


def _open_gguf(path: Path) -> AdapterFiles:
    header = gguf_file.read_header(path)
    settings = Settings(header.metadata, str(path))
    if settings.get("general.type") != "adapter":
        raise ModelError(f"{path} is not an adapter: its general.type does not say so")
    settings.require("adapter.type", ("lora",))
    if "adapter.alora.invocation_tokens" in settings:
        raise ModelError(f"{path} is an activated LoRA, which is not supported")
    alpha = settings.number("adapter.lora.alpha", 0, zero=True)

    halves: dict[str, dict[str, Tensor]] = {}
    saved: dict[str, Tensor] = {}
    for name, tensor in gguf_file.read_tensors([path], header).items():
        if name.endswith((".lora_a", ".lora_b")):
            halves.setdefault(name.rpartition(".")[0], {})[name[-1]] = _widened(tensor)
        else:
            saved[name] = _widened(tensor)
    factors = {}
    for name, pair in halves.items():
        is_table = name == "token_embd.weight"  # whose lora_a has a row for each token
        down, up = _factors(pair, path, is_down_transposed=is_table)
        factors[name] = StoredFactors(down, up, alpha / up.shape[1] if alpha else 1, is_table)
    architecture = settings.text("general.architecture")
    # Ollama's converter states the heads where it reorders rows by them, and does so to lora_a.
    is_reordered = (
        "general.name" not in settings and f"{architecture}.attention.head_count" in settings
    )
    if is_reordered and any(name.endswith(("_q.weight", "_k.weight")) for name in factors):
        raise ModelError(
            f"{path} is an adapter whose queries and keys Ollama's converter has scrambled: "
            "load the base model, and give the original PEFT folder as its adapter"
        )
    return AdapterFiles(path.name, "gguf", header.file.held, factors, saved, (), architecture)


def _widened(tensor: Tensor) -> Tensor:
    """llama.cpp's converter can write an adapter in Q8_0."""
    if tensor.type.is_float:
        return tensor
    import gguf

    kinds: Any = gguf.GGMLQuantizationType
    values = gguf.dequantize(tensor.read(), kinds(tensor.type.gguf_id))
    return Tensor.of(values.reshape(tensor.shape), tensor.name)


def _factors(
    pair: Mapping[str, Tensor], path: Path, *, is_down_transposed: bool = False
) -> tuple[Tensor, Tensor]:
    if len(pair) < 2:
        [alone] = pair.values()
        raise ModelError(f"{path} has the tensor {alone.name}, but not the other of its pair")
    down, up = pair["a"], pair["b"]
    if (len(down.shape), len(up.shape)) != (2, 2):
        raise ModelError(
            f"tensor {down.name} updates a stack of experts or a convolution, "
            f"which is not supported: {_REMEDY}"
        )
    if not 0 < down.shape[is_down_transposed] == up.shape[1] <= MAX_RANK:
        raise ModelError(
            f"tensors {down.name} and {up.name} have shapes {list(down.shape)} and "
            f"{list(up.shape)}, but must share a rank of 1 to {MAX_RANK:,}"
        )
    return down, up
