"""Runs a family's vision tower on a back end, within a model or alone."""

import hashlib
import math
import numbers
import os
import threading
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from treadle.architectures import families
from treadle.architectures.towers import all_towers
from treadle.architectures.vision import VisionTower, find_tower, tower_files, tower_of_mmproj
from treadle.backends import Function
from treadle.backends.cpu import CpuFunction, footprint
from treadle.checkpoints import locate
from treadle.checkpoints.held import Snapshot, hold
from treadle.checkpoints.settings import Settings
from treadle.engine.loading import digests, reservations
from treadle.errors import InputError, ModelError, ResourceError
from treadle.graph import Trace, fuse, ops
from treadle.images.processor import ImageProcessor, checked_token_limit
from treadle.options import checks
from treadle.options.loading import KvTypes

FilePath = str | os.PathLike[str]
MakeFunction = Callable[[Trace, int], Function]  # from a trace and its most rows
# Yields None after each slice of work, and last the [tokens, features] result.
Slices = Generator[NDArray[np.float32] | None]
_MAX_THREADS = 1024


class TowerCheckpoint:
    """A tower's settings and mapped weights, opened together so that they are one model's."""

    def __init__(self, kind: type[VisionTower], path: Path) -> None:
        self.path = path
        with Snapshot(path.name, partial(tower_files, path)).reading():
            self.tower = kind.read(path)
            self.tensors = self.tower.read_tensors(path)
            self.files = [hold(file) for file in tower_files(path)]
        self._digest: str | None = None

    def learn_digest(self) -> None:
        """For weights that are read later: then only a change to their own bytes can stop that.

        Nothing but an earlier digest tells a touch from a write. It is kept in the cache folder,
        so only the first load of these files reads the weights for it.
        """

        def compute() -> str:
            digest = self._hash()
            self.check()
            return digest

        def learn() -> None:
            with suppress(ModelError):  # the first image reports it
                self._digest = digests.remembered("tower-", self.files, size, compute)

        size = sum(tensor.nbytes for tensor in self.tensors.values())
        digests.hash_aside(learn, size)

    def check(self) -> None:
        """Raises unless the tensors have the bytes that they were opened with."""
        try:
            for file in self.files:
                file.check()
        except ModelError:
            if self._digest is None or self._hash() != self._digest:
                raise

    def _hash(self) -> str:
        digest = hashlib.sha256()
        for _, tensor in sorted(self.tensors.items()):
            digest.update(tensor.read().data)
            tensor.release()
        return digest.hexdigest()


class VisionEncoder:
    """Turns an image's patches into embeddings. Get one from `treadle.load_vision_encoder`."""

    def __init__(
        self,
        checkpoint: TowerCheckpoint,
        make_function: MakeFunction,
        max_image_tokens: int | None = None,
    ) -> None:
        self._tower = tower = checkpoint.tower
        self.processor = ImageProcessor(tower, max_image_tokens)
        most, side = self.processor.max_tokens * tower.merge_size**2, tower.tile_side
        self._max_patches = side**2 if side else most  # of one tile
        if not checkpoint.tensors:
            raise no_tower(str(checkpoint.path))
        trace, tables = tower.trace(checkpoint.tensors)
        self._check_memory(trace)
        checkpoint.check()
        self._tables = {name: table.floats() for name, table in tables.items()}
        # A back end's threads take calls in turn, so steps go on between the tower's matrices.
        self._function = make_function(trace, self._max_patches)
        checkpoint.check()
        self._lock = threading.Lock()

    @property
    def output_size(self) -> int:
        """The width of a token's features."""
        return self._tower.output_size * len(self._tower.feeds)

    def encode(self, patches: NDArray[np.floating], grid: Sequence[int]) -> NDArray[np.float32]:
        """The [tokens, output_size] features of what the processor gave for one image."""
        sides = self._checked_grid(grid)
        shape = math.prod(sides), self._tower.patch_width
        if not isinstance(patches, np.ndarray) or patches.dtype.kind != "f":
            raise checks.refuse("patches", "an array of floats", patches)
        if patches.shape != shape:
            raise InputError(
                f"patches has shape {list(patches.shape)}, but its grid calls for {list(shape)}"
            )
        with self._lock:
            return next(x for x in self.slices(patches, sides) if x is not None)

    def slices(self, patches: NDArray[np.floating], grid: Sequence[int]) -> Slices:
        """The engine's form of `encode`: a little at a time, with neither checks nor a lock."""
        tiles, rows, columns = grid
        features = []
        for tile in np.split(patches, tiles):
            inputs, positions = self._tower.inputs(tile, rows, columns, self._tables)
            yield None
            for result in self._function.slices(inputs, positions):
                if result is None:
                    yield None
                else:
                    features.append(result)
        yield np.concatenate(features)

    def _checked_grid(self, grid: object) -> list[int]:
        sides, merge = checks.items("grid", grid), self._tower.merge_size
        whole = [int(side) for side in sides if isinstance(side, numbers.Integral)]
        most = self._tower.max_tiles
        fits = len(sides) == len(whole) == 3 and 1 <= whole[0] <= most
        if not fits or any(side < 1 or side % merge for side in whole[1:]):
            tiles = "1" if most == 1 else f"1 to {most}"
            raise checks.refuse("grid", f"({tiles}, rows, columns), in multiples of {merge}", grid)
        if (side := self._tower.tile_side) and whole[1:] != [side, side]:
            raise checks.refuse("grid", f"(tiles, {side}, {side})", grid)
        if math.prod(whole) > self.processor.max_tokens * merge**2:
            raise InputError(
                f"the grid has {math.prod(whole) // merge**2:,} tokens, "
                f"but the limit is {self.processor.max_tokens:,} (max_image_tokens)"
            )
        return whole

    def _check_memory(self, trace: Trace) -> None:
        sizes = footprint(fuse(trace), KvTypes("f32", "f32"))
        patches, *others = (op.outputs[0].width for op in trace.ops if isinstance(op, ops.Input))
        inputs = 4 * (patches + 2 * sum(others))  # bytes. NumPy makes the others in two steps
        work = (inputs + sizes.per_batch_token) * self._max_patches
        available = max(reservations.available_memory(), 0)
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
    kind, path = _locate_tower(source, mmproj, weights=False)
    return ImageProcessor(kind.read(path), limit)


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
    checkpoint = TowerCheckpoint(*_locate_tower(source, mmproj, weights=True))
    return VisionEncoder(checkpoint, partial(CpuFunction, cpu=count, int16=True), limit)


def checked_mmproj(mmproj: object) -> Path:
    """The file that the option `mmproj` names."""
    text = os.fspath(mmproj) if isinstance(mmproj, str | os.PathLike) else None
    if not isinstance(text, str):
        raise checks.refuse("mmproj", "the path of a GGUF file", mmproj)
    path = os.path.expanduser(text)  # noqa: PTH111 (Path's own raises for "~nobody")
    if not os.path.isfile(path):  # noqa: PTH113 (and for a name that is too long)
        raise ModelError(f"mmproj is {text!r}, but there is no such file")
    return Path(path).absolute()


def no_tower(name: str) -> ModelError:
    """The error for an image that is given to a model whose files hold no tower."""
    return ModelError(
        f"{name} has no vision tower: load a multimodal checkpoint, or put its "
        "mmproj file beside the GGUF file, or name that file with mmproj= (--mmproj)"
    )


def _locate_tower(
    source: FilePath, mmproj: FilePath | None, *, weights: bool
) -> tuple[type[VisionTower], Path]:
    """A folder's family says which tower it has, and an mmproj file says so itself."""
    if mmproj is not None:
        path: Path | None = checked_mmproj(mmproj)
    else:
        files = locate(source, weights=weights)
        if files.gguf and not weights:
            files = locate(source)  # on the hub, an mmproj file comes with the weights
        path = find_tower(files)
    if path and not path.is_dir():
        return tower_of_mmproj(path, all_towers()), path
    if path:  # by its config alone, since the weights need not be there
        known = *families.REGISTERED.values(), *families.all_families()
        model_type = Settings.read(path / "config.json").get("model_type")
        kind = next((f.vision for f in known if model_type in (f.name, *f.aliases)), None)
        if kind:
            return kind, path
    raise no_tower(files.name)
