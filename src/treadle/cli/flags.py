"""The flags that commands share. Each is a Python option, spelled with dashes."""

import json
import os
from dataclasses import asdict, dataclass
from functools import partial
from typing import Annotated, Any, cast

import treadle
from treadle.cli.declaring import Flag, FlagGroup
from treadle.cli.terminal import progress_bars, say
from treadle.errors import InputError
from treadle.system import gpus

_load = partial(Flag, section="Loading", variable=True)
_memory = partial(Flag, section="Memory", variable=True)
_schedule = partial(Flag, section="Scheduling and reuse", variable=True)
_gpu = partial(Flag, section="GPUs", variable=True)
_reply = partial(Flag, section="Replies")
model_flag = partial(Flag, spellings=("--model", "-m"), metavar="SOURCE")

SOURCE_HELP = "A Hugging Face folder, a GGUF file, a hub id, or owner/repo:Q4_K_M."
Source = Annotated[str, model_flag(SOURCE_HELP, variable=True)]
Context = Annotated[int | None, _memory("The most tokens of a prompt and its reply.")]
Threads = Annotated[int | None, _load("By default, the physical cores.")]
KvType = Annotated[str, _memory("f32, f16, bf16 or q8_0; or KEYS,VALUES.")]
System = Annotated[str | None, Flag("A system message.")]
JsonLines = Annotated[bool, Flag("Print JSON lines.", ("--json",))]


@dataclass(frozen=True)
class LoadFlags(FlagGroup):
    quantize: Annotated[str | None, _load("A recipe, such as q8_0 or q4_k_m.")] = None
    threads: Threads = None
    architecture: Annotated[str | None, _load("Refuse a model of any other.")] = None
    rope_scaling: Annotated[str | None, _load("JSON, as in config.json.")] = None
    tokenizer: Annotated[str | None, _load("Another source for the tokenizer.")] = None
    chat_template: Annotated[str | None, _load("Jinja text, or a name such as chatml.")] = None
    mmproj: Annotated[str | None, _load("The vision tower's GGUF file.")] = None
    max_image_tokens: Annotated[int | None, _load("Larger images are scaled down.")] = None

    context: Context = None
    kv_type: KvType = "f16"
    kv_cache_mib: Annotated[float | None, _memory("The KV pool's size.")] = None
    kv_cache_pages: Annotated[int | None, _memory("Its size in pages.")] = None
    kv_cache_share: Annotated[float | None, _memory("Its size as a share of free memory.")] = None
    page_size: Annotated[int | None, _memory("Tokens in a KV page.")] = None
    state_slots: Annotated[int | None, _memory("Recurrent states and snapshots.")] = None
    swap_mib: Annotated[float | None, _memory("Room for preempted requests.")] = None
    mmap: Annotated[bool | None, _memory("Leave the weights in their file.")] = None

    max_batch_tokens: Annotated[int | None, _schedule("Tokens in a step.")] = None
    max_active: Annotated[int | None, _schedule("Requests that run at once.")] = None
    batching: Annotated[str, _schedule("continuous or static.")] = "continuous"
    static: Annotated[bool, _schedule("Short for --batching static.", variable=False)] = False
    admission: Annotated[str, _schedule("preempt or reserve.")] = "preempt"
    admission_margin: Annotated[int | None, _schedule("Pages that admission leaves free.")] = None
    policy: Annotated[str, _schedule("fair, fifo or prefill_first.")] = "fair"
    prefill_ms: Annotated[float | None, _schedule("What prompts may add to a step.")] = None
    prefix_cache: Annotated[bool, _schedule("Reuse computed prefixes. On by default.")] = True
    cache_dir: Annotated[str | None, _schedule("A folder that keeps them across restarts.")] = None
    cache_dir_mib: Annotated[float | None, _schedule("That folder's size.")] = None
    speculate: Annotated[str | None, _schedule("Draft with ngram, or a smaller model.")] = None

    device: Annotated[str | None, _gpu("cpu (the default), cuda, cuda:N, mps or auto.")] = None
    backend: Annotated[str | None, _gpu("native or torch.")] = None
    dtype: Annotated[str | None, _gpu("bf16, f16 or f32.")] = None
    kernels: Annotated[str | None, _gpu("fused (Triton) or plain.")] = None
    gpu_layers: Annotated[int | None, _gpu("Layers on it; the rest run on the CPU.")] = None
    tensor_parallel: Annotated[int | None, _gpu("GPUs that share the model.")] = None
    rank_timeout: Annotated[float | None, _gpu("Seconds to wait for one.")] = None
    device_sampling: Annotated[bool | None, _gpu("Draw on the device.")] = None
    persistent_buffers: Annotated[bool | None, _gpu("Reuse a step's input buffers.")] = None
    decode_graphs: Annotated[bool | None, _gpu("CUDA graphs for decode.")] = None
    prefill_graphs: Annotated[bool | None, _gpu("CUDA graphs for other steps.")] = None
    decode_padding: Annotated[int | None, _gpu("Sequences between graphs' sizes.")] = None
    prefill_padding: Annotated[int | None, _gpu("Tokens between graphs' sizes.")] = None
    compile_level: Annotated[int | None, _gpu("torch.compile, 0 to 3.")] = None
    overlap: Annotated[bool | None, _gpu("Schedule while a step runs.")] = None
    warmup: Annotated[bool | None, _gpu("Compile and capture at load.")] = None

    def options(self) -> dict[str, Any]:
        """The keyword arguments for `treadle.load`."""
        options = asdict(self) | {"rope_scaling": parse_json("--rope-scaling", self.rope_scaling)}
        if options.pop("static"):
            options["batching"] = "static"
        return options | {"device": "cpu" if self.device is None else self.device}

    def load(self, source: str) -> treadle.Model:
        with progress_bars() as progress:
            model = treadle.load(source, **self.options(), progress=progress)
        say(f"{source}: context {model.config.context}, {_whereabouts(model.stats())}")
        self.mention_gpu()
        return model

    def prepare(self) -> None:
        """On torchrun's other ranks this never returns, so they take no port and no input."""
        is_follower = os.environ.get("RANK", "0") != "0" and "MASTER_ADDR" in os.environ
        if is_follower and (self.tensor_parallel or 1) > 1:
            treadle.load(**self.options())

    def mention_gpu(self) -> None:
        if self.device is None and (gpu := gpus.sighted()):
            say(gpu.advice())


def _whereabouts(stats: treadle.Stats) -> str:
    if stats.backend == "native":
        return f"{stats.threads} thread{'s' * (stats.threads > 1)}, {stats.kernels}"
    part = f"{stats.gpu_layers} layers on " if stats.gpu_layers else ""
    return f"{part}{stats.device}, {stats.dtype}, {stats.kernels} kernels"


@dataclass(frozen=True)
class ReplyFlags(FlagGroup):
    """Whatever is left out comes from the model's own generation config."""

    max_new_tokens: Annotated[int | None, _reply("The longest reply, in tokens.")] = None
    min_tokens: Annotated[int | None, _reply("Tokens before it may stop.")] = None
    temperature: Annotated[float | None, _reply("0 is greedy.")] = None
    top_k: Annotated[int | None, _reply("Keep this many tokens; 0 keeps all.")] = None
    top_p: Annotated[float | None, _reply("Keep this share of the probability.")] = None
    min_p: Annotated[float | None, _reply("Keep tokens this likely, beside the best.")] = None
    repetition_penalty: Annotated[float | None, _reply("1 is none.")] = None
    presence_penalty: Annotated[float | None, _reply("0 is none.")] = None
    frequency_penalty: Annotated[float | None, _reply("0 is none.")] = None
    logit_bias: Annotated[str | None, _reply('JSON, such as {"42": -5}.')] = None
    seed: Annotated[int | None, _reply("Makes sampling repeatable; -1 is random.")] = None
    stop: Annotated[list[str] | None, _reply("End before this text. Repeatable.")] = None
    stop_token_ids: Annotated[list[int] | None, _reply("End on this id too. Repeatable.")] = None
    eos_token_ids: Annotated[list[int] | None, _reply("End on this id instead. Repeatable.")] = None
    ignore_eos: Annotated[bool, _reply("Go on after an end token.")] = False
    logprobs: Annotated[int | None, _reply("In JSON: logprobs, and N likeliest tokens.")] = None
    n: Annotated[int | None, _reply("Replies to each prompt.")] = None
    chat_template_kwargs: Annotated[str | None, _reply("JSON arguments for the template.")] = None
    add_special_tokens: Annotated[bool | None, _reply("Begin a raw prompt with BOS.")] = None
    parse_special: Annotated[bool | None, _reply("Let text spell control tokens.")] = None
    skip_special_tokens: Annotated[bool | None, _reply("Hide control tokens.")] = None

    def options(self, **defaults: Any) -> treadle.GenerationOptions:
        values = asdict(self)
        for name in ("logit_bias", "chat_template_kwargs"):
            values[name] = parse_json(f"--{name.replace('_', '-')}", values[name])
        given = {name: value for name, value in values.items() if value is not None}
        return cast(treadle.GenerationOptions, defaults | given)


@dataclass(frozen=True)
class PromptFlags(FlagGroup):
    raw: Annotated[bool, Flag("Continue the text, with no chat template.")] = False
    system: System = None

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


def parse_json(flag: str, text: str | None) -> Any:
    try:
        return None if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{flag} is not valid JSON: {error}") from None
