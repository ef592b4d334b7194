"""The flags that commands share. Each is a Python option, spelled with dashes."""

import functools
import inspect
import json
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields, is_dataclass
from typing import Annotated, Any, cast

from typer import Option

import treadle
from treadle import gpus
from treadle.cli.terminal import progress_bars, say
from treadle.errors import InputError


def _load(name: str, help: str) -> Any:
    return Option(envvar=f"TREADLE_{name.upper()}", help=help, rich_help_panel="Loading")


def _gpu(name: str, help: str) -> Any:
    return Option(envvar=f"TREADLE_{name.upper()}", help=help, rich_help_panel="GPUs")


def _reply(help: str, *spellings: str) -> Any:
    return Option(*spellings, help=help, rich_help_panel="Replies")


SOURCE_HELP = "A Hugging Face folder, a GGUF file, a hub id, or owner/repo:Q4_K_M."
Source = Annotated[str, Option("--model", "-m", envvar="TREADLE_MODEL", help=SOURCE_HELP)]
Context = Annotated[int | None, _load("context", "The most tokens of a prompt and its reply.")]
Threads = Annotated[int | None, _load("threads", "By default, the physical cores.")]
KvType = Annotated[str, _load("kv_type", "f32, f16, bf16 or q8_0; or KEYS,VALUES.")]


@dataclass(frozen=True)
class LoadFlags:
    quantize: Annotated[str | None, _load("quantize", "A recipe, such as q8_0 or q4_k_m.")] = None
    threads: Threads = None
    context: Context = None
    kv_cache_mib: Annotated[float | None, _load("kv_cache_mib", "The KV pool's size.")] = None
    kv_type: KvType = "f16"
    max_batch_tokens: Annotated[int | None, _load("max_batch_tokens", "Tokens in a step.")] = None
    max_active: Annotated[int | None, _load("max_active", "Requests that run at once.")] = None
    page_size: Annotated[int | None, _load("page_size", "Tokens in a KV page.")] = None
    mmap: Annotated[bool | None, _load("mmap", "Leave the weights in their file.")] = None
    architecture: Annotated[str | None, _load("architecture", "Refuse any other.")] = None
    rope_scaling: Annotated[str | None, _load("rope_scaling", "JSON, as in config.json.")] = None
    tokenizer: Annotated[str | None, _load("tokenizer", "Another source for it.")] = None
    chat_template: Annotated[
        str | None, _load("chat_template", "Jinja text, or llama-2, llama-3, mistral or chatml.")
    ] = None
    mmproj: Annotated[str | None, _load("mmproj", "The vision tower's GGUF file.")] = None
    max_image_tokens: Annotated[
        int | None, _load("max_image_tokens", "Larger images are scaled down.")
    ] = None
    kv_cache_pages: Annotated[int | None, _load("kv_cache_pages", "The pool's size, in pages.")] = (
        None
    )
    kv_cache_share: Annotated[
        float | None, _load("kv_cache_share", "Or as a share of free memory.")
    ] = None
    state_slots: Annotated[int | None, _load("state_slots", "Recurrent states and snapshots.")] = (
        None
    )
    swap_mib: Annotated[float | None, _load("swap_mib", "Room for preempted requests.")] = None
    batching: Annotated[str, _load("batching", "continuous or static.")] = "continuous"
    static: Annotated[
        bool, Option("--static", help="Short for --batching static.", rich_help_panel="Loading")
    ] = False
    admission: Annotated[str, _load("admission", "preempt or reserve.")] = "preempt"
    admission_margin: Annotated[int | None, _load("admission_margin", "Pages to leave free.")] = (
        None
    )
    policy: Annotated[str, _load("policy", "fifo or prefill_first.")] = "fifo"
    prefill_ms: Annotated[float | None, _load("prefill_ms", "What prompts may add to a step.")] = (
        None
    )
    prefix_cache: Annotated[bool, _load("prefix_cache", "Reuse computed prefixes.")] = True
    cache_dir: Annotated[str | None, _load("cache_dir", "Keep them here too, across restarts.")] = (
        None
    )
    cache_dir_mib: Annotated[float | None, _load("cache_dir_mib", "That folder's size.")] = None
    speculate: Annotated[str | None, _load("speculate", "ngram, or a smaller model.")] = None

    device: Annotated[
        str | None, _gpu("device", "cpu (the default), cuda, cuda:N, mps or auto.")
    ] = None
    backend: Annotated[str | None, _gpu("backend", "native or torch.")] = None
    dtype: Annotated[str | None, _gpu("dtype", "bf16, f16 or f32.")] = None
    kernels: Annotated[str | None, _gpu("kernels", "fused (Triton) or plain.")] = None
    gpu_layers: Annotated[int | None, _gpu("gpu_layers", "The rest run on the CPU.")] = None
    tensor_parallel: Annotated[int | None, _gpu("tensor_parallel", "GPUs to share it.")] = None
    rank_timeout: Annotated[float | None, _gpu("rank_timeout", "Seconds to wait for one.")] = None
    device_sampling: Annotated[bool | None, _gpu("device_sampling", "Draw on the device.")] = None
    persistent_buffers: Annotated[
        bool | None, _gpu("persistent_buffers", "Reuse a step's input buffers.")
    ] = None
    decode_graphs: Annotated[bool | None, _gpu("decode_graphs", "CUDA graphs for decode.")] = None
    prefill_graphs: Annotated[bool | None, _gpu("prefill_graphs", "And for other steps.")] = None
    decode_padding: Annotated[int | None, _gpu("decode_padding", "A step in sequences.")] = None
    prefill_padding: Annotated[int | None, _gpu("prefill_padding", "A step in tokens.")] = None
    compile_level: Annotated[int | None, _gpu("compile_level", "torch.compile, 0 to 3.")] = None
    overlap: Annotated[bool | None, _gpu("overlap", "Schedule while a step runs.")] = None
    warmup: Annotated[bool | None, _gpu("warmup", "Compile and capture at load.")] = None

    def options(self) -> dict[str, Any]:
        """The keyword arguments for `treadle.load`."""
        options = asdict(self) | {"rope_scaling": _json("--rope-scaling", self.rope_scaling)}
        if options.pop("static"):
            options["batching"] = "static"
        return options | {"device": "cpu" if self.device is None else self.device}

    def load(self, source: str) -> treadle.Model:
        with progress_bars() as progress:
            model = treadle.load(source, **self.options(), progress=progress)
        say(f"{source}: context {model.config.context}, {_whereabouts(model.stats())}")
        self.mention_gpu()
        return model

    def follow_the_driver(self) -> None:
        """On torchrun's other ranks this never returns, so they take no port and no input."""
        is_follower = os.environ.get("RANK", "0") != "0" and "MASTER_ADDR" in os.environ
        if is_follower and (self.tensor_parallel or 1) > 1:
            treadle.load(**self.options())

    def mention_gpu(self) -> None:
        if self.device is None and (gpu := gpus.sighted()):
            say(gpu.advice())


def _whereabouts(stats: treadle.Stats) -> str:
    if stats.backend == "native":
        return f"{stats.threads} threads, {stats.kernels}"
    part = f"{stats.gpu_layers} layers on " if stats.gpu_layers else ""
    return f"{part}{stats.device}, {stats.dtype}, {stats.kernels} kernels"


@dataclass(frozen=True)
class ReplyFlags:
    """Whatever is left out comes from the model's own generation config."""

    max_new_tokens: Annotated[int | None, _reply("The longest reply.")] = None
    temperature: Annotated[float | None, _reply("0 is greedy.")] = None
    top_k: Annotated[int | None, _reply("Keep this many tokens; 0 keeps all.")] = None
    top_p: Annotated[float | None, _reply("Keep this share of the probability.")] = None
    min_p: Annotated[float | None, _reply("Keep tokens this likely, beside the best.")] = None
    repetition_penalty: Annotated[float | None, _reply("1 is none.")] = None
    presence_penalty: Annotated[float | None, _reply("0 is none.")] = None
    frequency_penalty: Annotated[float | None, _reply("0 is none.")] = None
    logit_bias: Annotated[str | None, _reply('JSON, such as {"42": -5}.')] = None
    seed: Annotated[int | None, _reply("Makes sampling repeatable.")] = None
    stop: Annotated[list[str] | None, _reply("End before this text. Repeatable.")] = None
    eos_token_ids: Annotated[list[int] | None, _reply("End on this id instead. Repeatable.")] = None
    ignore_eos: Annotated[bool, _reply("Go on after an end token.", "--ignore-eos")] = False
    logprobs: Annotated[int | None, _reply("Add logprobs to JSON, with this many rivals.")] = None
    n: Annotated[int | None, _reply("Replies to each prompt.", "--n")] = None
    chat_template_kwargs: Annotated[str | None, _reply("JSON arguments for the template.")] = None
    add_special_tokens: Annotated[bool | None, _reply("Begin a raw prompt with BOS.")] = None
    parse_special: Annotated[bool | None, _reply("Let text spell control tokens.")] = None
    skip_special_tokens: Annotated[bool | None, _reply("Hide control tokens.")] = None

    def options(self, **defaults: Any) -> treadle.GenerationOptions:
        values = asdict(self)
        for name in ("logit_bias", "chat_template_kwargs"):
            values[name] = _json(f"--{name.replace('_', '-')}", values[name])
        given = {name: value for name, value in values.items() if value is not None}
        return cast(treadle.GenerationOptions, defaults | given)


@dataclass(frozen=True)
class PromptFlags:
    raw: Annotated[bool, Option("--raw", help="Continue the text, with no chat template.")] = False
    system: Annotated[str | None, Option(help="A system message.")] = None

    def __post_init__(self) -> None:
        if self.raw and self.system is not None:
            raise InputError("--system needs the chat template, which --raw turns off")

    def prompt(self, text: str) -> str | list[dict[str, str]]:
        """Empty text stays as it is, for the model to refuse."""
        if self.raw or not text:
            return text
        return [*system_messages(self.system), {"role": "user", "content": text}]


def system_messages(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [{"role": "system", "content": system}]


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer each field of a dataclass parameter as a flag of its own."""
    parameters = inspect.signature(command).parameters.values()
    groups: dict[str, Any] = {
        p.name: p.annotation for p in parameters if is_dataclass(p.annotation)
    }

    @functools.wraps(command)
    def flat(**flags: Any) -> None:
        for name, group in groups.items():
            flags[name] = group(**{field.name: flags.pop(field.name) for field in fields(group)})
            if group is LoadFlags:
                flags[name].follow_the_driver()
        command(**flags)

    shown = [p for p in parameters if p.name not in groups]
    shown += [p for group in groups.values() for p in inspect.signature(group).parameters.values()]
    signature = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in shown])
    vars(flat)["__signature__"] = signature
    flat.__annotations__ = {p.name: p.annotation for p in shown}
    return flat


def _json(flag: str, text: str | None) -> Any:
    try:
        return None if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{flag} is not valid JSON: {error}") from None
