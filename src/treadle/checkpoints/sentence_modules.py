"""What sentence-transformers adds to a folder: pooling, dense layers, prompts and a length limit.

`modules.json` lists the steps after the transformer, and each has a subfolder of its own.
"""

import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from treadle.checkpoints.settings import MAX_INTEGER, Settings
from treadle.errors import ModelError
from treadle.system.textfiles import read_text

MODULES = "modules.json"
POOLING_KEY = "sentence_pooling"  # among `SentenceModules.settings`, if the folder has that step
REFUSAL_KEY = "sentence_refusal"  # why its steps cannot run. A generator has no need of them
DENSE_NAMES = ("dense_2", "dense_3")  # as llama.cpp numbers them

_OWN_FILES = (MODULES, "sentence_bert_config.json", "config_sentence_transformers.json")
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_POOLINGS = {"mean": "mean", "cls": "cls", "max": "max", "lasttoken": "last"}
_ACTIVATIONS = {
    "Identity": "identity",
    "Tanh": "tanh",
    "ReLU": "relu",
    "GELU": "gelu",
    "SiLU": "silu",
    "Sigmoid": "sigmoid",
}


def module_files(listing: Collection[str]) -> list[str]:
    """Those of a repository's files that belong to its modules."""
    if MODULES not in listing:
        return []
    names = [name for name in _OWN_FILES if name in listing]
    for config in sorted(n for n in listing if re.fullmatch(r"\d+_\w+/config\.json", n)):
        weights = (config.replace("config.json", name) for name in _WEIGHT_FILES)
        names += [config, *[name for name in weights if name in listing][:1]]
    return names


def module_paths(folder: Path, listing: Collection[str]) -> list[Path]:
    """The files in the subfolders of a folder's modules."""
    if MODULES not in listing:
        return []
    inside = [path.relative_to(folder).as_posix() for path in folder.glob("[0-9]*_*/*")]
    return [folder / name for name in module_files([MODULES, *inside]) if "/" in name]


class SentenceModules:
    """A folder's modules, as more keys for its config and more files of weights."""

    def __init__(self, folder: Path) -> None:
        self.settings: dict[str, Any] = {}
        self.dense_files: dict[str, Path] = {}  # by the layer's name
        self._folder = folder
        self._activations: list[str] = []
        try:
            for module in self._modules():
                self._add(module.text("type").rpartition(".")[2], module.text("path", ""))
            self._read_limit_and_prompts()
        except ModelError as error:
            self.settings[REFUSAL_KEY] = str(error)
        self.settings["sentence_activations"] = ",".join(self._activations)

    def _modules(self) -> list[Settings]:
        path = self._folder / MODULES
        try:
            listed = json.loads(read_text(path, error=ModelError))
        except (ValueError, RecursionError) as error:
            raise ModelError(f"{path} is not valid JSON: {error}") from None
        if not (isinstance(listed, list) and all(isinstance(each, dict) for each in listed)):
            raise ModelError(f"{path} must be a list of modules")
        return [Settings(each, str(path)) for each in listed]

    def _add(self, kind: str, subfolder: str) -> None:
        is_pooled, is_over = POOLING_KEY in self.settings, "sentence_normalize" in self.settings
        if not re.fullmatch(r"\w*", subfolder):
            raise ModelError(f"{self._folder / MODULES} names the folder {subfolder!r:.80}")
        if kind == "Pooling" and not is_pooled:
            self._add_pooling(Settings.read(self._folder / subfolder / "config.json"))
        elif kind == "Dense" and is_pooled and not is_over and len(self._activations) < 2:
            self._add_dense(self._folder / subfolder)
        elif kind == "Normalize":
            self.settings["sentence_normalize"] = True
        elif kind == "LogitScore":
            self.settings["sentence_logit_score"] = True
        elif kind != "Transformer":
            raise ModelError(
                f"the module {kind!r:.80} in {self._folder / MODULES} is not supported "
                "(supported, in this order: Transformer, Pooling, up to two Dense, Normalize)"
            )

    def _add_pooling(self, config: Settings) -> None:
        flags = (re.fullmatch(r"pooling_mode_(\w+?)(_tokens?)?", key) for key in config.values)
        older = [flag[1] for flag in flags if flag and config.get(flag[0])]
        modes = config.get("pooling_mode", older or "mean")
        modes = modes if isinstance(modes, list) else [modes]
        config = config.updated({"pooling_mode": modes})
        config.require("pooling_mode", tuple(_POOLINGS))
        if len(modes) != 1:
            raise config.invalid("pooling_mode", "one mode")
        self.settings[POOLING_KEY] = _POOLINGS[modes[0]]
        self.settings["sentence_include_prompt"] = config.flag("include_prompt", True)

    def _add_dense(self, folder: Path) -> None:
        config = Settings.read(folder / "config.json")
        config.require("use_residual", (False,))
        for key in ("module_input_name", "module_output_name"):
            config.require(key, ("sentence_embedding",))
        function = config.text("activation_function", "Tanh").rpartition(".")[2]
        if function not in _ACTIVATIONS:
            raise config.invalid("activation_function", f"one of {', '.join(_ACTIVATIONS)}")
        weights = [folder / name for name in _WEIGHT_FILES if (folder / name).is_file()]
        if not weights:
            raise ModelError(f"{folder} has no {' or '.join(_WEIGHT_FILES)}")
        self.dense_files[DENSE_NAMES[len(self._activations)]] = weights[0]
        self._activations.append(_ACTIVATIONS[function])

    def _read_limit_and_prompts(self) -> None:
        own, tokenizer, model = (
            Settings.read(path) if (path := self._folder / name).is_file() else Settings({}, name)
            for name in (_OWN_FILES[1], "tokenizer_config.json", _OWN_FILES[2])
        )
        stated = tokenizer.get("model_max_length")  # 1e30 stands for none
        longest = stated if type(stated) is int and 0 < stated <= MAX_INTEGER else 0
        self.settings |= {
            "sentence_max_length": own.integer("max_seq_length", longest, least=0),
            "sentence_lowercase": own.flag("do_lower_case", False),
            "sentence_prompts": json.dumps(model.section("prompts").values),
            "sentence_default_prompt": model.text("default_prompt_name", ""),
        }
