"""A vision tower on a back end, and the loading of it and its processor for use alone."""

import math
import numbers
import os
import threading
from collections.abc import Callable, Generator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from treadle.architectures.old_tower import trace_tower
from treadle.backends import Function, KvTypes
from treadle.backends.cpu.function import CpuFunction
from treadle.backends.cpu.memory import footprint
from treadle.checkpoints import locate
from treadle.checkpoints.vision import find_tower, read_vision_config
from treadle.engine.loading import promises
from treadle.engine.vision.tower import Tower
from treadle.errors import InputError, ModelError, ResourceError
from treadle.graph import Trace, fuse
from treadle.images.processor import ImageProcessor, checked_token_limit, patch_places
from treadle.options import checks

FilePath = str | os.PathLike[str]
MakeFunction = Callable[[Trace, int], Function]
Slices = Generator[NDArray[np.float32] | None]
_MAX_THREADS = 1024


class VisionEncoder:
    """Turns an image's patches into embeddings. Get one from `treadle.load_vision_encoder`."""

    def __init__(
        self, tower: Tower, make_function: MakeFunction, max_image_tokens: int | None = None
    ) -> None:
        self._config = c = tower.config
        self.processor = ImageProcessor(c.patching, max_image_tokens)
        self._max_patches = self.processor.max_tokens * c.patching.merge_size**2
        if not tower.tensors:
            raise no_tower(str(tower.path))
        trace, table = trace_tower(c, tower.tensors)
        self._check_memory(trace)
        tower.check()
        self._table = table.floats().reshape(c.table_side, c.table_side, -1)
        # A back end's threads take calls in turn, so steps go on between the tower's matrices.
        self._function = make_function(trace, self._max_patches)
        tower.check()
        self._lock = threading.Lock()

    @property
    def output_size(self) -> int:
        return self._config.output_size

    def encode(self, patches: NDArray[np.floating], grid: Sequence[int]) -> NDArray[np.float32]:
        """The [tokens, output_size] features of what the processor gave for one image."""
        rows, columns = self._checked_grid(grid)
        shape = rows * columns, self._config.patching.patch_width
        if not isinstance(patches, np.ndarray) or patches.dtype.kind != "f":
            raise checks.refuse("patches", "an array of floats", patches)
        if patches.shape != shape:
            raise InputError(
                f"patches has shape {list(patches.shape)}, but its grid calls for {list(shape)}"
            )
        with self._lock:
            return next(x for x in self._slices(patches, rows, columns) if x is not None)

    def _slices(self, patches: NDArray[np.floating], rows: int, columns: int) -> Slices:
        """Yields None while there is more to do, and then the features."""
        down, across = patch_places(rows, columns, self._config.patching.merge_size)
        narrowed = _resample(self._table.swapaxes(0, 1), columns).swapaxes(0, 1)
        embeddings = _resample(narrowed, rows)[down, across]
        yield None
        positions = np.stack([np.zeros_like(down), down, across])
        yield from self._function.slices([patches, embeddings], positions)

    def _checked_grid(self, grid: object) -> tuple[int, int]:
        sides, merge = checks.items("grid", grid), self._config.patching.merge_size
        whole = [int(side) for side in sides if isinstance(side, numbers.Integral)]
        fits = len(sides) == len(whole) == 3 and whole[0] == 1
        if not fits or any(side < 1 or side % merge for side in whole[1:]):
            raise checks.refuse("grid", f"(1, rows, columns), in multiples of {merge}", grid)
        if math.prod(whole) > self._max_patches:
            raise InputError(
                f"the grid has {math.prod(whole) // merge**2:,} tokens, "
                f"but the limit is {self.processor.max_tokens:,} (max_image_tokens)"
            )
        return whole[1], whole[2]

    def _check_memory(self, trace: Trace) -> None:
        c, sizes = self._config, footprint(fuse(trace), KvTypes("f32", "f32"))
        inputs = 4 * (c.patching.patch_width + 2 * c.hidden_size)  # bytes, as NumPy makes them
        # The layers take turns with one cache of keys and values.
        per_patch = inputs + sizes.per_batch_token + sizes.per_cached_token // c.num_layers
        work, available = per_patch * self._max_patches, max(promises.available_memory(), 0)
        if sizes.weights + work > available:
            raise ResourceError(
                f"the vision tower needs {sizes.weights >> 20:,} MiB, and {work >> 20:,} MiB more "
                f"for an image of {self.processor.max_tokens:,} tokens, but {available >> 20:,} "
                "MiB are available: lower max_image_tokens or kv_cache_mib"
            )


def load_image_processor(
    source: FilePath, mmproj: FilePath | None = None, *, max_image_tokens: int | None = None
) -> ImageProcessor:
    """The processor of a model, or of an mmproj file. It reads no weights."""
    limit = checked_token_limit(max_image_tokens)
    tower = _locate_tower(source, mmproj, weights=False)
    return ImageProcessor(read_vision_config(tower).patching, limit)


def load_vision_encoder(
    source: FilePath,
    mmproj: FilePath | None = None,
    *,
    max_image_tokens: int | None = None,
    threads: int | None = None,
) -> VisionEncoder:
    """The vision tower of a model, or of an mmproj file, without the language model."""
    limit = checked_token_limit(max_image_tokens)
    count = None if threads is None else checks.integer("threads", threads, 1, _MAX_THREADS)
    tower = _locate_tower(source, mmproj, weights=True)
    return VisionEncoder(Tower(tower), partial(CpuFunction, cpu=count), limit)


def checked_mmproj(mmproj: object) -> Path:
    text = os.fspath(mmproj) if isinstance(mmproj, str | os.PathLike) else None
    if not isinstance(text, str):
        raise checks.refuse("mmproj", "the path of a GGUF file", mmproj)
    path = os.path.expanduser(text)  # noqa: PTH111 (Path's own raises for "~nobody")
    if not os.path.isfile(path):  # noqa: PTH113 (and for a name that is too long)
        raise ModelError(f"mmproj is {text!r}, but there is no such file")
    return Path(path).absolute()


def no_tower(name: str) -> ModelError:
    return ModelError(
        f"{name} has no vision tower: for Qwen3.5, load the multimodal checkpoint, or put its "
        "mmproj file beside the GGUF file, or name that file with mmproj= (--mmproj)"
    )


def _locate_tower(source: FilePath, mmproj: FilePath | None, *, weights: bool) -> Path:
    if mmproj is not None:
        return checked_mmproj(mmproj)
    files = locate(source, weights=weights)
    if files.gguf and not weights:
        files = locate(source)  # on the hub, an mmproj file comes with the weights
    if (tower := find_tower(files)) is None:
        raise no_tower(files.name)
    return tower


def _resample(table: NDArray[np.float32], count: int) -> NDArray[np.float32]:
    """Linear interpolation along the first of three axes, from its first entry to its last."""
    places = np.linspace(0, len(table) - 1, count)
    before = places.astype(np.intp)
    after = np.minimum(before + 1, len(table) - 1)
    share = (places - before).astype(np.float32)[:, None, None]
    result: NDArray[np.float32] = table[before] * (1 - share) + table[after] * share
    return result
