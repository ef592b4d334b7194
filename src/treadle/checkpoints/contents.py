"""What a model's files hold, in their own spelling: settings, tensors, end ids and sampling."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from treadle.checkpoints import gguf_file, layout, quantized, safetensors_file
from treadle.checkpoints.files import ModelFiles
from treadle.checkpoints.mapped import by_name
from treadle.checkpoints.mlx_layout import from_mlx
from treadle.checkpoints.ollama_gguf import TOWER_TENSORS
from treadle.checkpoints.sentence_modules import MODULES, SentenceModules
from treadle.checkpoints.settings import Settings
from treadle.errors import ModelError
from treadle.weights import Tensor

Format = Literal["hf", "gguf"]

FAMILY_KEY = "treadle.family"  # in the GGUF files that we write
END_KEYS = [f"tokenizer.ggml.{name}_token_id" for name in ("eos", "eot", "eom")]
ALL_ENDS_KEY = "tokenizer.ggml.eos_token_ids"  # ours and Ollama's, for a model with more than three
SUPPRESSED_KEY = "tokenizer.ggml.suppress_tokens"
SAMPLING_KEYS = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
}


class FolderContents:
    """Hugging Face's folder with a config.json, or Meta's with a params.json.

    Creating it reads only the config, so the weights in `listing` need not be there yet.
    """

    format: Format = "hf"

    def __init__(self, folder: Path, listing: Collection[str]) -> None:
        self._folder, self._listing = folder, listing
        self._paths = paths = [folder / name for name in layout.weight_files(folder, listing)]
        if not paths:
            raise ModelError(f"{folder} needs a config.json and safetensors or PyTorch weights")
        is_meta = "params.json" in listing and (
            "config.json" not in listing or paths[0].name.startswith("consolidated")
        )
        if is_meta and len(paths) > 1 and paths[0].suffix == ".pth":
            raise ModelError(
                f"{folder} has its matrices cut across {len(paths)} files for as many GPUs, "
                "which is not supported: use the model's Hugging Face or GGUF release"
            )
        config = Settings.read(folder / ("params.json" if is_meta else "config.json"))
        self.model_type = None if is_meta else config.text("model_type")
        self.settings, self._config = _text_settings(config), config
        self._merge = quantized.read_merger(folder, listing, config)
        if quantized.mlx.is_stated(config):  # a family refuses any other value of this key
            self.settings = self.settings.updated({"quantization": None})
        self._dense_files: Mapping[str, Path] = {}
        if MODULES in listing:
            modules = SentenceModules(folder)
            self.settings = self.settings.updated(modules.settings)
            self._dense_files = modules.dense_files

    def tensors(self) -> dict[str, Tensor]:
        """The several tensors that store a quantised matrix come as one `.weight`."""
        tensors, first = self._merge(read_weight_files(self._paths)), self._paths[0]
        for layer, path in self._dense_files.items():
            own = read_weight_files([path])
            tensors |= {name.replace("linear", layer, 1): tensor for name, tensor in own.items()}
        is_mlx = quantized.mlx.is_stated(self._config) or safetensors_file.is_from_mlx(first)
        return from_mlx(tensors) if is_mlx else tensors

    def end_ids(self) -> list[int]:
        # A multimodal config may list more of them than its `text_config` does.
        sources = self.settings, self._config, self._generation_config()
        return [token for settings in sources for token in _token_ids(settings, "eos_token_id")]

    def suppressed_ids(self) -> list[int]:
        return _token_ids(self._generation_config(), "suppress_tokens")

    def sampling(self) -> dict[str, Any]:
        generation = self._generation_config()
        options = _sampling_options(generation, {option: option for option in SAMPLING_KEYS})
        return options if generation.flag("do_sample", True) else options | {"temperature": 0.0}

    def _generation_config(self) -> Settings:
        name = "generation_config.json"
        return Settings.read(self._folder / name) if name in self._listing else Settings({}, "")


class GgufContents:
    """A GGUF model, in one file or several."""

    format: Format = "gguf"

    def __init__(self, files: ModelFiles) -> None:
        self._files = files
        values = {key: _plain(value) for key, value in files.metadata.items()}
        self._general = general = Settings(values, str(files.gguf[0]))
        general.require("general.type", ("model",))
        self.architecture = general.text("general.architecture")
        self.model_type = general.text(FAMILY_KEY, "")  # only our own files state it
        self.settings = replace(general, prefix=f"{self.architecture}.")

    def tensors(self) -> dict[str, Tensor]:
        """The language model's, without those of any tower in the same file."""
        stored = gguf_file.read_tensors(self._files.gguf, self._files.header)
        if self.model_type:  # ours hold no tower, and a registered family's names may be any
            return stored
        return {name: tensor for name, tensor in stored.items() if not TOWER_TENSORS.match(name)}

    def end_ids(self) -> list[int]:
        return [i for key in (*END_KEYS, ALL_ENDS_KEY) for i in _token_ids(self._general, key)]

    def suppressed_ids(self) -> list[int]:
        stored = self._files.metadata.get(SUPPRESSED_KEY)  # `_plain` would cut a long list short
        listed = stored.tolist() if isinstance(stored, np.ndarray) else stored
        return _token_ids(self._general.updated({SUPPRESSED_KEY: listed}), SUPPRESSED_KEY)

    def sampling(self) -> dict[str, Any]:
        return _sampling_options(self._general, SAMPLING_KEYS)


def read_contents(files: ModelFiles) -> FolderContents | GgufContents:
    if files.gguf:
        return GgufContents(files)
    return FolderContents(files.folder, layout.list_folder(files.folder))


def read_weight_files(paths: Sequence[Path]) -> dict[str, Tensor]:
    """The tensors of one folder's safetensors or PyTorch files, by their names there."""
    tensors: list[Tensor] = []
    for path in paths:
        if path.suffix == ".safetensors":
            tensors += safetensors_file.read_tensors(path)
        else:
            from treadle.checkpoints import torch_file

            tensors += torch_file.read_tensors(path)
    return by_name(tensors, paths[0].parent) if paths else {}


def _text_settings(config: Settings) -> Settings:
    """Lifts a multimodal config's `text_config` to the top. Either level may tie the head."""
    text = config.updated(config.section("text_config").values)
    is_tied = config.flag("tie_word_embeddings", False)
    return text.updated({"tie_word_embeddings": True}) if is_tied else text


def _plain(value: Any) -> Any:
    """A value as JSON would give it: 0.6, not the float32 nearest to it, and lists, not arrays."""
    if isinstance(value, float) and abs(value) < 1e38 and float(np.float32(value)) == value:
        return float(str(np.float32(value)))
    # No setting is a long array, and a vocabulary's would be slow to convert.
    return value[:1024].tolist() if isinstance(value, np.ndarray) else value


def _token_ids(settings: Settings, key: str) -> list[int]:
    value = settings.get(key, [])
    ids = value if isinstance(value, list) else [value]
    if any(type(token) is not int for token in ids):
        raise settings.invalid(key, "a token id or a list of them")
    return ids


def _sampling_options(settings: Settings, keys: Mapping[str, str]) -> dict[str, Any]:
    """The options that are set. `keys` gives the key of each."""
    options: dict[str, Any] = {}
    for option, key in keys.items():
        if key not in settings:
            continue
        if option == "top_k":
            options[option] = max(settings.integer(key, least=-1), 0)  # both mean no limit
        elif option in ("top_p", "min_p"):
            options[option] = settings.number(key, zero=True, most=1)
        else:
            options[option] = settings.number(key, zero=option == "temperature")
    return options
