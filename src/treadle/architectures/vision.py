"""What a family provides to take images, and how that is read from a folder or an mmproj file.

An image goes through a tower's methods in this order:

1. `resize` scales it, and `tokens` and `positions` say what takes its placeholder's place.
2. `patches` cuts it up, into one tile or several.
3. For each tile, `inputs` gives the arrays from which the trace of `features` starts.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from treadle.architectures.hparams import ConfigReader, gguf_keys
from treadle.architectures.tensor_rows import Tensors, TensorTable
from treadle.checkpoints import ModelFiles, gguf_file, layout
from treadle.checkpoints.contents import Format, read_weight_files
from treadle.checkpoints.settings import Settings
from treadle.checkpoints.transforms import concatenated
from treadle.errors import ModelError
from treadle.graph import Graph, Trace, Value
from treadle.weights import Weights

if TYPE_CHECKING:
    from PIL.Image import Image

CHANNELS = 3

Pixels = NDArray[np.uint8]  # [height, width, channel]


class ImagePatches(NamedTuple):
    """Transformers' `pixel_values` and `image_grid_thw`, for one image."""

    patches: NDArray[np.float32]  # [tiles * rows * columns, patch width]
    grid: tuple[int, int, int]  # the tiles, and the rows and columns of patches in each


@dataclass(frozen=True, kw_only=True)
class VisionTower(ABC):
    """A family's `vision` is a subclass, and an instance is one model's settings.

    Hugging Face's keys are those of `vision_config`. GGUF's follow "clip.".
    """

    projector: ClassVar[str]  # an mmproj file's `clip.projector_type`
    tensors: ClassVar[TensorTable]
    # A regular expression for what comes before the names of `tensors` in a folder.
    prefix: ClassVar[str]
    image_token: ClassVar[str]  # holds the place of each row of features in a prompt
    placeholder: ClassVar[str | None] = None  # marks an image in a prompt, if `image_token` doesn't
    video_token: ClassVar[str | None] = None  # is refused
    default_processor: ClassVar[Mapping[str, Any]] = {}  # for a folder that has no such config
    max_tiles: ClassVar[int] = 1
    # The inputs of the language model that the features replace or add to. With several, a row of
    # features holds one hidden size for each, side by side.
    feeds: ClassVar[tuple[str, ...]] = ("embeddings",)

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
    def read_folder(cls, tower: Settings, processor: Settings) -> dict[str, Any]:
        """The fields that come from the image processor's config. `tower` is `vision_config`."""
        for key, value in ("do_rescale", True), ("rescale_factor", 1 / 255), ("do_normalize", True):
            processor.require(key, (value,))
        return _statistics(processor, "")

    def from_stored(self, renamed: Tensors, format: Format) -> Tensors:
        """The tensors that the trace takes, from a file's under their rows' names."""
        return self.tensors.read(renamed, self, format)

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
        }

    @classmethod
    def read(cls, path: Path) -> Self:
        """The settings in a folder or an mmproj file."""
        if path.is_dir():
            tower = Settings.read(path / "config.json").section("vision_config")
            processor = _processor_settings(path) or Settings(cls.default_processor, "the defaults")
            reader, given = ConfigReader(cls, tower, "hf"), cls.read_folder(tower, processor)
        else:
            clip = _clip_settings(path)
            _by_projector(clip, [cls])
            reader, given = ConfigReader(cls, clip, "gguf"), _statistics(clip, "vision.")
        reader.refuse_unsupported()
        return reader.config(**given)

    def read_tensors(self, path: Path) -> Tensors:
        """The weights in a folder or an mmproj file, by our names. A folder may have none."""
        if not path.is_dir():
            stored = gguf_file.read_tensors([path], gguf_file.read_header(path))
            return self.from_stored(self.tensors.rename(stored, "gguf"), "gguf")
        found = read_weight_files(tower_files(path)).items()
        stored = {name[m.end() :]: t for name, t in found if (m := re.match(self.prefix, name))}
        return self.from_stored(self.tensors.rename(stored, "hf"), "hf")


def find_tower(files: ModelFiles) -> Path | None:
    """The mmproj file or the folder that holds a model's tower, if its files have one."""
    if files.gguf:
        is_mmproj = files.metadata.get("general.architecture") == "clip"
        return files.gguf[0] if is_mmproj else files.mmproj
    config = files.folder / "config.json"
    return files.folder if config.is_file() and "vision_config" in Settings.read(config) else None


def tower_files(path: Path) -> list[Path]:
    """The files that hold the weights of the tower that `find_tower` gave."""
    if not path.is_dir():
        return [path]
    return [path / name for name in layout.weight_files(path, layout.list_folder(path))]


def tower_of_mmproj(path: Path, known: Sequence[type[VisionTower]]) -> type[VisionTower]:
    """The one of the `known` towers that an mmproj file holds."""
    return _by_projector(_clip_settings(path), known)


def _by_projector(clip: Settings, known: Sequence[type[VisionTower]]) -> type[VisionTower]:
    # A file that has an audio projector too names each under a key of its own.
    key = "vision.projector_type" if "vision.projector_type" in clip else "projector_type"
    towers = {tower.projector: tower for tower in reversed(known)}  # the first has a shared name
    if clip.text(key) not in towers:
        raise clip.invalid(key, " or ".join(map(repr, towers)))
    return towers[clip.text(key)]


def _clip_settings(path: Path) -> Settings:
    metadata = gguf_file.read_metadata(path)
    if metadata.get("general.architecture") != "clip":
        raise ModelError(f"{path} is not an mmproj file: its architecture is not 'clip'")
    values = {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in metadata.items()}
    return Settings(values, str(path), "clip.")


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
