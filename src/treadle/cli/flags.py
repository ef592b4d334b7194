"""The flags that commands share. Most are the library's options, spelled with dashes."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import treadle
from treadle.cli.command import FlagGroup, parse_json
from treadle.cli.terminal import progress_bars, say
from treadle.errors import InputError
from treadle.options import Option, declared, scheduling
from treadle.options.loading import LoadOptions
from treadle.system import gpus
from treadle.system.textfiles import read_json

LOAD_OPTIONS = declared(LoadOptions)
SOURCE_HELP = "A name from `treadle list`, a folder, a GGUF file, a hub id, or owner/repo:Q4_K_M."
model_flag = partial(Option, flags=("--model", "-m"), metavar="SOURCE")

Source = Annotated[str, model_flag(SOURCE_HELP, env=True)]
System = Annotated[str | None, Option("A system message.")]
JsonLines = Annotated[bool, Option("Print JSON lines.", flags=("--json",))]
JsonSchema = Annotated[str | None, Option("A JSON schema that replies must fit, or its file.")]


class LoadFlags(dict[str, Any], FlagGroup):
    """The options of `treadle.load` that the user gave."""

    @classmethod
    def declarations(cls) -> Iterable[Option]:
        static = Option("Short for --batching static.", section=scheduling.SECTION)
        adapter = Option(
            "A LoRA adapter.", flags=("--adapter",), section="Loading", metavar="[NAME=]SOURCE"
        )
        more = (
            static.bind("static", bool, False),
            adapter.bind("adapter_sources", Sequence[str], ()),
        )
        return [*LOAD_OPTIONS.values(), *more]

    def prepare(self) -> None:
        """On torchrun's other ranks this never returns, so they take no port and no input."""
        if self.pop("static", False):
            self["batching"] = "static"
        if given := self.pop("adapter_sources", ()):
            self["adapters"] = dict(map(_named_adapter, given))
            if len(self["adapters"]) < len(given):
                raise InputError("two adapters have the same name: give each as NAME=SOURCE")
        is_follower = os.environ.get("RANK", "0") != "0" and "MASTER_ADDR" in os.environ
        if is_follower and self.get("tensor_parallel", 1) > 1:
            treadle.load(**self)

    def load(self, source: str, **overrides: Any) -> treadle.Model:
        """Loads a model with progress bars, and says where it runs."""
        with progress_bars() as progress:
            model = treadle.load(source, **self | overrides, progress=progress)
        say(f"{source}: context {model.config.context}, {_placement(model.stats())}")
        self.mention_gpu()
        return model

    def refuse_adapters(self) -> None:
        """For a command that would load them, and then measure the model without."""
        if "adapters" in self:
            raise InputError("this command takes no --adapter: merge it with `treadle convert`")

    def mention_gpu(self) -> None:
        """Points out a GPU that lies idle, unless the user chose the device."""
        if "device" not in self and (gpu := gpus.sighted()):
            say(gpu.advice())


class GenerationFlags(dict[str, Any], FlagGroup):
    """The generation options that the user gave."""

    @classmethod
    def declarations(cls) -> Iterable[Option]:
        # The model's generation config comes before a declared default, so the help shows none.
        options = declared(treadle.GenerationOptions).values()
        return [each if each.default is False else replace(each, default=None) for each in options]

    def use_lone_adapter(self, loading: LoadFlags) -> None:
        """Makes the only --adapter the one that answers."""
        if len(adapters := loading.get("adapters", ())) == 1:
            self.setdefault("adapter", *adapters)

    def with_schema(self, json_schema: str | None) -> dict[str, Any]:
        """These options, and the `response_format` that --json-schema asks for."""
        if json_schema is None:
            return dict(self)
        is_inline = json_schema.lstrip().startswith("{")
        schema = parse_json("--json-schema", json_schema) if is_inline else read_json(json_schema)
        return self | {"response_format": {"type": "json_schema", "schema": schema}}


@dataclass(frozen=True)
class PromptFlags(FlagGroup):
    """How a text becomes a prompt: as a user's message, or as it is."""

    raw: Annotated[bool, Option("Continue the text, with no chat template.")] = False
    system: System = None

    def __post_init__(self) -> None:
        if self.raw and self.system is not None:
            raise InputError("--system needs the chat template, which --raw turns off")

    def prompt(self, text: str) -> str | list[dict[str, str]]:
        """The prompt for a text. Empty text stays as it is, for the model to refuse."""
        if self.raw or not text:
            return text
        return [*system_messages(self.system), {"role": "user", "content": text}]


def system_messages(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [{"role": "system", "content": system}]


def _named_adapter(text: str) -> tuple[str, str]:
    """Reads NAME=SOURCE. A bare source is named for its folder or file."""
    name, equals, source = text.partition("=")
    if equals and not os.path.exists(text):  # noqa: PTH110 (Path's own raises for a long name)
        return name, source
    return Path(os.path.abspath(text)).name.removesuffix(".gguf"), text  # noqa: PTH100


def _placement(stats: treadle.Stats) -> str:
    if stats.backend == "native":
        return f"{stats.threads} thread{'s' * (stats.threads > 1)}, {stats.kernels}"
    part = f"{stats.gpu_layers} layers on " if stats.gpu_layers else ""
    return f"{part}{stats.device}, {stats.dtype}, {stats.kernels} kernels"
