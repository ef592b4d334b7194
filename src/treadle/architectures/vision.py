"""What a family provides to take images, and how that is read from a folder or an mmproj file.

An image goes through a tower's methods in this order:

1. `resize` scales it, and `tokens` and `positions` say what takes its placeholder's place.
2. `patches` cuts it up, into one tile or several.
3. For each tile, `inputs` gives the arrays from which the trace of `features` starts.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from treadle.architectures.hparams import ConfigReader, gguf_keys
from treadle.architectures.tensor_rows import Tensors, TensorTable
from treadle.checkpoints import ModelFiles, gguf_file, layout
from treadle.checkpoints.contents import FolderContents, Format
from treadle.checkpoints.ollama_gguf import TOWER_TENSORS
from treadle.checkpoints.settings import Settings
from treadle.checkpoints.transforms import concatenated
from treadle.errors import ModelError
from treadle.graph import Graph, Trace, Value
from treadle.graph.ops import EMBEDDINGS
from treadle.weights import Weights

if TYPE_CHECKING:
    from PIL.Image import Image

CHANNELS = 3
_CLIP = "clip."  # begins the keys of an mmproj file
DEFAULT_IMAGE_TOKENS = 1024
CLIP_STATISTICS = MappingProxyType(
    {
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711],
    }
)

Pixels = NDArray[np.uint8]  # [height, width, channel]


class ImagePatches(NamedTuple):
    """What a tower takes for one image."""

    patches: NDArray[np.float32]  # [tiles * rows * columns, patch width]
    grid: tuple[int, int, int]  # the tiles, and the rows and columns of patches in each


@dataclass(frozen=True, kw_only=True)
class VisionTower(ABC):
    """A family's `vision` is a subclass, and an instance is one model's settings.

    Hugging Face's keys are those of `vision_config`. GGUF's follow "clip.".
    """

    projector: ClassVar[str]  # an mmproj file's `clip.projector_type`
    # The GGUF architectures of text families that take this tower from an mmproj file.
    plugs_into: ClassVar[tuple[str, ...]] = ()
    # Those whose files from Ollama's converter hold this tower beside the language model, and the
    # parts of its tensors' names there, each with what an mmproj file has in its place.
    ollama: ClassVar[tuple[str, ...]] = ()
    ollama_names: ClassVar[Mapping[str, str]] = {}
    tensors: ClassVar[TensorTable]
    # Regular expressions: for what comes before the names of `tensors` in a folder, and for the
    # start of stored names to pass over, after that prefix or in an mmproj file.
    prefix: ClassVar[str]
    ignored: ClassVar[str | None] = None
    # What only llama.cpp wants in an mmproj file: keys for what we hold fixed, and tensors that
    # are the language model's embeddings of some tokens.
    fixed_keys: ClassVar[Mapping[str, Any]] = {}
    token_rows: ClassVar[Mapping[str, str]] = {}

    image_token: ClassVar[str]  # holds the place of each row of features in a prompt
    placeholder: ClassVar[str | None] = None  # marks an image in a prompt, if `image_token` doesn't
    margin: ClassVar[str] = ""  # line breaks that go on both sides of a placeholder in text
    video_token: ClassVar[str | None] = None  # is refused
    audio_token: ClassVar[str | None] = None  # is refused
    # Keys of the image processor's config: where it leaves one out, and where a folder has none.
    assumed_processor: ClassVar[Mapping[str, Any]] = {}
    default_processor: ClassVar[Mapping[str, Any]] = {}

    # A subclass declares these three as settings.
    patch_size: int  # pixels on a side
    merge_size: int  # patches on a side of the square that becomes one token
    output_size: int  # the language model's hidden size

    # Of each channel, on a scale of 0 to 1. In a folder they come from `read_folder`.
    mean: tuple[float, ...]
    std: tuple[float, ...]

    # The picture.

    @property
    def patch_width(self) -> int:
        return CHANNELS * self.patch_size**2

    @property
    def max_tiles(self) -> int:
        return 1

    @property
    def tile_side(self) -> int | None:
        """The patches on each side of a tile, if tiles have only one size."""
        return None

    @property
    def default_limit(self) -> int:
        """What `max_image_tokens` is if it is not given."""
        return DEFAULT_IMAGE_TOKENS

    @abstractmethod
    def max_tokens(self, limit: int) -> int:
        """The most rows of features for an image, where `limit` is `max_image_tokens`."""

    @abstractmethod
    def resize(self, picture: "Image", limit: int) -> Pixels:
        """Scales an RGB picture. It may be far smaller than its patches while it waits its turn."""

    @abstractmethod
    def patches(self, pixels: Pixels) -> ImagePatches:
        """Cuts up and normalises what `resize` gave."""

    def normalised_levels(self) -> NDArray[np.float32]:
        """[channel, 256]: the value that each level of a pixel stands for."""
        levels = (np.arange(256) * (1 / 255)).astype(np.float32)
        mean, std = np.array([self.mean, self.std], np.float32)[:, :, None]
        result: NDArray[np.float32] = (levels - mean) / std
        return result

    # The prompt. Sizes are in pixels, after `resize`.

    @abstractmethod
    def tokens(self, height: int, width: int) -> Sequence[int | str]:
        """What replaces a placeholder: a number is so many rows of features, and text is itself."""

    def positions(self, height: int, width: int) -> NDArray[np.intp] | None:
        """[3, tokens] for M-RoPE, counted from the image's start. None if they count on as text."""
        return None

    @property
    def feeds(self) -> tuple[str, ...]:
        """The inputs of the language model that the features replace or add to.

        With several, a row of features holds one hidden size for each, side by side.
        """
        return (EMBEDDINGS,)

    @property
    def embedding_scale(self) -> float:
        """What the language model multiplies its embeddings by. Features must escape that."""
        return 1.0

    # The trace.

    @abstractmethod
    def features(self, g: Graph, w: Weights) -> Value:
        """Records the ops from one tile's inputs, a row for each patch, to a row for each token."""

    def tables(self, w: Weights) -> Tensors:
        """Takes the weights that `inputs` uses, such as a table of position embeddings."""
        return {}

    def inputs(
        self,
        patches: NDArray[np.floating],
        rows: int,
        columns: int,
        tables: Mapping[str, NDArray[np.float32]],
    ) -> tuple[Sequence[NDArray[np.floating]], NDArray[np.intp] | None]:
        """The trace's inputs for one tile, and its patches' [3, patches] rotary positions."""
        return [patches], None

    def trace(self, tensors: Tensors) -> tuple[Trace, Tensors]:
        """The trace and the `tables`. Refuses a missing, unused or misshapen tensor."""
        graph, weights = Graph(), Weights(tensors)
        tables = self.tables(weights)
        result = self.features(graph, weights)
        weights.check_all_taken()
        return graph.finish(result), tables

    # The files.

    @classmethod
    def read_folder(cls, config: Settings, processor: Settings) -> dict[str, Any]:
        """The fields that come from the whole model's config, or from its image processor's."""
        processor.require("do_resize", (True,))
        for key, value in ("do_rescale", True), ("rescale_factor", 1 / 255), ("do_normalize", True):
            processor.require(key, (value,))
        return _statistics(processor, "")

    def from_stored(self, renamed: Tensors, format: Format) -> Tensors:
        """The tensors that the trace takes, from a file's under their rows' names."""
        return self.tensors.read(renamed, self, format)

    @classmethod
    def from_ollama(cls, keys: Settings, tensors: Tensors) -> tuple[Settings, Tensors]:
        """An mmproj file's keys and tensors, from those of a model that holds its own tower.

        The keys that begin with "vision." are mostly the same. `ollama_names` have been applied.
        """
        return keys.updated({"vision.projection_dim": keys.get("embedding_length")}), tensors

    def to_gguf(self, tensors: Tensors) -> Tensors:
        """The opposite of `from_stored`, under the names of an mmproj file."""
        written = sorted(self.tensors.write(tensors, self, "gguf").items())
        return {self.tensors.stored_name(name, "gguf"): concatenated(t) for name, t in written}

    def mmproj_keys(self) -> dict[str, Any]:
        """The keys of an mmproj file, without the "clip." that they start with."""
        return {
            "has_vision_encoder": True,
            "projector_type": self.projector,
            "vision.image_mean": np.array(self.mean, np.float32),
            "vision.image_std": np.array(self.std, np.float32),
            **gguf_keys(self),
            **self.fixed_keys,
        }

    @classmethod
    def read(cls, path: Path) -> Self:
        """The settings in a folder or an mmproj file."""
        if path.is_dir():
            config, stated = Settings.read(path / "config.json"), _processor_settings(path)
            processor = stated or Settings(cls.default_processor, "the defaults")
            values = {key: value for key, value in processor.values.items() if value is not None}
            processor = replace(processor, values={**cls.assumed_processor, **values})
            reader = ConfigReader(cls, config.section("vision_config"), "hf")
            given = cls.read_folder(config, processor)
        else:
            clip, stored = cls._read_gguf(path)
            reader = ConfigReader(cls, clip, "gguf", cls.tensors.rename(stored, "gguf"))
            given = _statistics(clip, "vision.")
        reader.refuse_unsupported()
        return reader.config(**given)

    def read_tensors(self, path: Path) -> Tensors:
        """The weights in a folder or an mmproj file, by our names. A folder may have none."""
        format: Format = "hf" if path.is_dir() else "gguf"
        if format == "hf":
            # These may be quantised, as the language model's are.
            contents = FolderContents(path, layout.list_folder(path)) if tower_files(path) else None
            found = contents.tensors().items() if contents else ()
            stored = {name[m.end() :]: t for name, t in found if (m := re.match(self.prefix, name))}
        else:
            stored = self._read_gguf(path)[1]
        kept = {
            name: tensor
            for name, tensor in stored.items()
            if name not in self.token_rows and not (self.ignored and re.match(self.ignored, name))
        }
        return self.from_stored(self.tensors.rename(kept, format), format)

    @classmethod
    def _read_gguf(cls, path: Path) -> tuple[Settings, Tensors]:
        header = gguf_file.read_header(path)
        keys = _tower_settings(header.metadata, path)
        _by_projector(keys, [cls])
        stored = gguf_file.read_tensors([path], header)
        if keys.prefix == _CLIP:
            return keys, stored
        own = {}
        for name in filter(TOWER_TENSORS.match, stored):
            usual = name
            for theirs, ours in cls.ollama_names.items():
                usual = usual.replace(theirs, ours)
            own[usual] = stored[name]
        processor = {**cls.assumed_processor, **cls.default_processor}
        assumed = {f"vision.{key}": processor[key] for key in ("image_mean", "image_std")}
        return cls.from_ollama(keys.updated({k: keys.get(k) or v for k, v in assumed.items()}), own)


def text_size(config: Settings, default: int) -> int:
    """The language model's hidden size, from the whole model's config."""
    return config.section("text_config").integer("hidden_size", default)


def find_tower(files: ModelFiles) -> Path | None:
    """The mmproj file or the folder that holds a model's tower, if its files have one."""
    if files.gguf:
        is_mmproj = files.metadata.get("general.architecture") == "clip"
        if files.mmproj and not is_mmproj:
            return files.mmproj
        return files.gguf[0] if _holds_tower(files.metadata) else None
    config = files.folder / "config.json"
    return files.folder if config.is_file() and "vision_config" in Settings.read(config) else None


def tower_files(path: Path) -> list[Path]:
    """The files that hold the weights of the tower that `find_tower` gave."""
    if not path.is_dir():
        return [path]
    return [path / name for name in layout.weight_files(path, layout.list_folder(path))]


def tower_of_mmproj(path: Path, known: Sequence[type[VisionTower]]) -> type[VisionTower]:
    """The one of the `known` towers that an mmproj file holds."""
    return _by_projector(_tower_settings(gguf_file.read_metadata(path), path), known)


def _by_projector(clip: Settings, known: Sequence[type[VisionTower]]) -> type[VisionTower]:
    if clip.prefix != _CLIP:
        architecture = clip.prefix.removesuffix(".")
        if found := next((tower for tower in known if architecture in tower.ollama), None):
            return found
        raise ModelError(f"the {architecture} vision tower in {clip.origin} is not supported here")
    # A file that has an audio projector too names each under a key of its own.
    key = "vision.projector_type" if "vision.projector_type" in clip else "projector_type"
    towers = {tower.projector: tower for tower in reversed(known)}  # the first has a shared name
    if clip.text(key) not in towers:
        raise clip.invalid(key, " or ".join(map(repr, towers)))
    return towers[clip.text(key)]


def _holds_tower(metadata: Mapping[str, Any]) -> bool:
    """Whether these are the keys of an mmproj file, or of a model of Ollama's with a tower."""
    architecture = str(metadata.get("general.architecture"))
    return architecture == "clip" or f"{architecture}.vision.block_count" in metadata


def _tower_settings(metadata: Mapping[str, Any], path: Path) -> Settings:
    if not _holds_tower(metadata):
        raise ModelError(f"{path} is not an mmproj file: its architecture is not 'clip'")
    keys = {key: value for key, value in metadata.items() if not key.startswith("tokenizer.")}
    values = {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in keys.items()}
    return Settings(values, str(path), f"{metadata['general.architecture']}.")


def _processor_settings(folder: Path) -> Settings | None:
    """Transformers 5 nests them in the whole processor's file. Before, they had their own."""
    whole, own = folder / "processor_config.json", folder / "preprocessor_config.json"
    if whole.is_file() and "image_processor" in (settings := Settings.read(whole)):
        return settings.section("image_processor")
    return Settings.read(own) if own.is_file() else None


def _statistics(settings: Settings, prefix: str) -> dict[str, Any]:
    def per_channel(key: str, above: float) -> tuple[float, ...]:
        given = settings.get(key)
        values = given if isinstance(given, list) else [given] * CHANNELS
        are_numbers = all(type(value) in (int, float) and above < value < 1e30 for value in values)
        if len(values) != CHANNELS or not are_numbers:
            raise settings.invalid(key, f"{CHANNELS} {'positive ' if above == 0 else ''}numbers")
        return tuple(np.array(values, np.float32).tolist())

    return {
        "mean": per_channel(f"{prefix}image_mean", -1e30),
        "std": per_channel(f"{prefix}image_std", 0),
    }
